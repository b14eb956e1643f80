"""What a fit knows of its model, and the names under which each kind of part is saved."""

import json
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.model.context import Category, Covariate, Periods
from bayesmf.model.encodings import Labels, Numbers
from bayesmf.model.likelihoods.base import Likelihood
from bayesmf.model.likelihoods.censored import Censored
from bayesmf.model.likelihoods.lognormal import LogNormal
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.likelihoods.student import Student
from bayesmf.model.links import Link
from bayesmf.model.means import Features, History, PriorMean
from bayesmf.model.parts import Part
from bayesmf.model.terms import Bias, ExtraScore, Interaction, Offset, Score

PARTS: list[type[Part]] = [
    Offset,
    Bias,
    Interaction,
    ExtraScore,
    Periods,
    Covariate,
    Category,
    History,
    Features,
    Labels,
    Numbers,
    Normal,
    Student,
    Censored,
    Ordinal,
    LogNormal,
]
"""Adding a class here lets it be loaded and, for a likelihood, named in ``likelihood=``."""


def likelihoods() -> dict[str, type[Likelihood]]:
    return {part.kind: part for part in PARTS if issubclass(part, Likelihood)}


@dataclass(frozen=True)
class Description:
    """All that predicting and folding in need besides numbers.

    ``means`` goes by block. ``reported`` names the scalars, beyond the noise, that summaries list.
    """

    score: Score
    link: Link = field(default_factory=Link)
    likelihood: Likelihood = field(default_factory=Normal)
    means: dict[str, list[PriorMean]] = field(default_factory=dict)
    reported: tuple[str, ...] = ()

    def features(self, side: str) -> Features:
        """Return the features of a side that the model reads, which may be none."""
        means = self.means.get(f"{side}_factors", [])
        return next((mean for mean in means if isinstance(mean, Features)), Features(()))

    def to_dataset(self) -> xr.Dataset:
        """Return a group with the JSON attribute ``description``, and any arrays as coordinates."""
        arrays: dict[int, tuple[str, np.ndarray]] = {}

        def written(part: Any) -> Any:
            if isinstance(part, Part):
                return {"kind": part.kind} | {x.name: getattr(part, x.name) for x in fields(part)}
            if not np.ndim(part):
                return part.item()  # a NumPy number
            name, _ = arrays.setdefault(id(part), (f"description_{len(arrays)}", part))
            return {"kind": "array", "name": name}

        parts = {"terms": self.score.terms, "likelihood": self.likelihood, "means": self.means}
        text = json.dumps(
            parts | {"link": asdict(self.link), "reported": self.reported}, default=written
        )
        coords = {name: ([f"{name}_{k}" for k in range(x.ndim)], x) for name, x in arrays.values()}
        return xr.Dataset(coords=coords, attrs={"description": text})

    @classmethod
    def from_dataset(cls, group: xr.Dataset) -> Self:
        parts = json.loads(group.attrs["description"], object_hook=partial(_part, group))
        score, link = Score(tuple(parts["terms"])), Link(**parts["link"])
        return cls(score, link, parts["likelihood"], parts["means"], tuple(parts["reported"]))


def _part(group: xr.Dataset, given: dict[str, Any]) -> Any:
    if (kind := given.pop("kind", None)) is None:
        return given
    if kind == "array":
        return group[given["name"]].to_numpy()
    for part in PARTS:
        if part.kind == kind:
            return part(**{name: tuple(x) if type(x) is list else x for name, x in given.items()})
    raise DataError(f"This bayesmf cannot use a model with a {kind!r} part. Upgrade bayesmf.")
