"""What a fit knows of its model, and the names under which each kind of part is saved."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from bayesmf.errors import DataError
from bayesmf.model.likelihoods.base import Likelihood
from bayesmf.model.likelihoods.censored import Censored
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.likelihoods.student import Student
from bayesmf.model.links import Link
from bayesmf.model.part import Part
from bayesmf.model.priors.means.base import PriorMean
from bayesmf.model.priors.means.history import History
from bayesmf.model.score import Score
from bayesmf.model.terms.extra import ExtraScore
from bayesmf.model.terms.rows import Bias, Interaction, Offset

PARTS: list[type[Part]] = [
    Offset,
    Bias,
    Interaction,
    ExtraScore,
    History,
    Normal,
    Student,
    Censored,
    Ordinal,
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

    def to_json(self) -> str:
        def written(part: Any) -> Any:
            if not isinstance(part, Part):
                return part.item()  # a NumPy number
            return {"kind": part.kind} | asdict(part)

        parts = {"terms": self.score.terms, "likelihood": self.likelihood, "means": self.means}
        return json.dumps(
            parts | {"link": asdict(self.link), "reported": self.reported}, default=written
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        parts = json.loads(text, object_hook=_part)
        score, link = Score(tuple(parts["terms"])), Link(**parts["link"])
        return cls(score, link, parts["likelihood"], parts["means"], tuple(parts["reported"]))


def _part(fields: dict[str, Any]) -> Any:
    if (kind := fields.pop("kind", None)) is None:
        return fields
    for part in PARTS:
        if part.kind == kind:
            return part(**{name: tuple(x) if type(x) is list else x for name, x in fields.items()})
    raise DataError(f"This bayesmf cannot use a model with a {kind!r} part. Upgrade bayesmf.")
