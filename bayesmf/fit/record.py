"""The contents of a fit."""

import json
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf.choice import Choices, Interactions, shape_of
from bayesmf.data import Ratings, ShardedRatings
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import Scale, rating_levels
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import Units
from bayesmf.errors import DataError
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.predictors import BLOCK_ENTRIES, CompactPredictor, Predictor
from bayesmf.model.likelihoods.own import Likelihood, given_again
from bayesmf.runtime.threads import blocks


class ErrorProfile(NamedTuple):
    """A pair's squared error, as a multiple of the fit's average one.

    It is ``floor``, plus an excess for each side. A row with no ratings has the whole excess, and
    one with ``half`` ratings has half of it.
    """

    floor: float
    user_excess: float
    user_half: float
    item_excess: float
    item_half: float

    def at(self, user_counts: np.ndarray, item_counts: np.ndarray) -> np.ndarray:
        return (
            self.floor
            + self.user_excess * novelty(user_counts, self.user_half)
            + self.item_excess * novelty(item_counts, self.item_half)
        )


def novelty(counts: np.ndarray, half: float) -> np.ndarray:
    """Return the share of a row's prior variance that its ratings leave."""
    return half / (half + counts)


@dataclass(frozen=True, repr=False)
class Recipe:
    """The call that made a public model, as data. Without ``options``, ``name`` is mere text."""

    name: str
    options: dict[str, Any] | None = None

    @classmethod
    def of(cls, value: Any) -> Any:
        """Return the recipe of a model, or an option's value as a recipe holds it."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float | Likelihood):
            return value
        if type(value) is tuple:
            return tuple(map(cls.of, value))
        if not is_dataclass(value):
            return cls(repr(value))
        own = {x.name: cls.of(getattr(value, x.name)) for x in fields(value) if x.repr}
        return cls(type(value).__name__, own)

    def __repr__(self) -> str:
        if self.options is None:
            return self.name
        return f"{self.name}({', '.join(f'{name}={x!r}' for name, x in self.options.items())})"

    def make(self) -> Any:
        """Return the model. A recipe can name only bayesmf's own, so a file runs no other code."""
        homes = map(import_module, ("bayesmf", "bayesmf.baselines"))
        kind: Any = next((getattr(x, self.name) for x in homes if self.name in x.__all__), None)
        try:
            if self.options is None or not (hasattr(kind, "fit") or self.name == "Priors"):
                raise TypeError("It is no model.")
            return kind(
                **{
                    name: x.make() if isinstance(x, Recipe) else x
                    for name, x in self.options.items()
                }
            )
        except (TypeError, DataError) as error:
            raise DataError(
                f"{self} is not one of bayesmf's own models, so its fit cannot make it again.",
                "Call the model's own fit or sample.",
            ) from error

    def to_json(self) -> str:
        def written(x: Any) -> Any:
            return (
                {"Likelihood": repr(x)}
                if isinstance(x, Likelihood)
                else {"Recipe": [x.name, x.options]}
            )

        return json.dumps(self, default=written)

    @classmethod
    def from_json(cls, text: str) -> Self:
        def read(given: dict[str, Any]) -> Any:
            if "Likelihood" in given:
                return given_again(given["Likelihood"])
            if "Recipe" in given:
                return cls(*given["Recipe"])
            return {name: tuple(x) if type(x) is list else x for name, x in given.items()}

        return json.loads(text, object_hook=read)


type Status = Literal[
    "converged", "early_stopped", "completed", "max_iter", "collapsed", "interrupted"
]

STATE = "sampler_state"
"""The group from which a Gibbs run can go on."""

_FROM_TRAIN = np.empty(0)


class Automatic(NamedTuple):
    """A model as it was given, with ``"auto"``, and from how many ratings to choose again."""

    recipe: Recipe
    until: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """All that a fit consists of. The package's own code works on this, and users on `Fit`.

    Attributes
    ----------
    recipe
        The public model and its options.
    automatic
        What ``recipe`` was before it chose any of its options, so that it can choose again.
    method
        ``"map"``, ``"variational EM"``, ``"gibbs"``, ``"nuts"``, or the name of another solver.
    message
        Why the fit stopped, and what to do if that is a problem.
    error_sd
        For a point fit, the RMSE to expect on new ratings, estimated without any test rating.
    error_profile
        How that error follows the user's and the item's numbers of ratings, if it is known.
    fitted_item_counts
        Each item's number of ratings before any fold-in, which tells the items nothing. It is None
        if that is still their number, or if there is no ``error_profile`` to need it.
    excess_error
        The share by which the RMSE on held-out ratings was above that of `baselines.Biases`, if
        it was by enough to matter. The fit is then not `ok`.
    threshold
        The lowest rating that counts as liked by default, if ``train`` has no values to tell.
    groups
        More groups for ``idata``, such as ``sample_stats``.
    levels
        The values that a rating can take, or None if ratings are continuous. By default they are
        found in ``train``, once: ratings that are folded in later do not change them.
    totals
        None if ``train`` holds all the training ratings. Of sharded ones it keeps only a sample,
        and this says how many each ``"user"`` and ``"item"`` had when the model was fitted.
    sharded
        The ratings on the cluster, which are not saved.
    units
        The items' own, if they have any. The predictor, ``error_sd`` and ``history`` are then of
        standardised ratings.
    choices
        The model of which items users pick, if lists are ranked by one and not by ratings alone.
    """

    predictor: Predictor
    train: Ratings
    recipe: Recipe
    method: str
    status: Status
    message: str
    automatic: Automatic | None = None
    is_posterior: bool = False
    error_sd: float | None = None
    error_profile: ErrorProfile | None = None
    fitted_item_counts: np.ndarray | None = None
    excess_error: float | None = None
    threshold: float | None = None
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    levels: np.ndarray | None = field(default_factory=lambda: _FROM_TRAIN)
    totals: dict[str, np.ndarray] | None = None
    sharded: ShardedRatings | None = None
    units: Units | None = None
    choices: Choices | None = None

    def __post_init__(self) -> None:
        if self.levels is _FROM_TRAIN:
            object.__setattr__(self, "levels", rating_levels(self.train))
        if isinstance(train := self.train, ShardedRatings):
            vars(self).update(train=train._local, totals=train._counts, sharded=train)

    @property
    def factor_model(self) -> FactorPredictor | None:
        """The predictor, if it is a sum of terms."""
        return self.predictor if isinstance(self.predictor, FactorPredictor) else None

    @property
    def compact(self) -> CompactPredictor | None:
        """The predictor, if `Fit.compact` made it from a posterior's draws."""
        return self.predictor if isinstance(self.predictor, CompactPredictor) else None

    @property
    def is_compact(self) -> bool:
        """Whether `Fit.compact` made the record. Any ratings in ``train`` are then NaN."""
        return self.threshold is not None or self.compact is not None

    def whole(self, purpose: str) -> Self:
        """Return the record, or refuse if it is compact. Pairs alone have lost nothing."""
        if self.is_compact and has_values(self.train):
            raise DataError(
                f"{purpose} needs what a compact fit has dropped. Use the fit it was made from."
            )
        return self

    @property
    def hyperparameters(self) -> str | None:
        """What a Gibbs run says that it did with the priors' parameters, such as ``"tuned"``."""
        return self.groups.get("sample_stats", xr.Dataset()).attrs.get("hyperparameters")

    @cached_property
    def bounds(self) -> Scale:
        """What predictions are clipped to."""
        model = self.predictor.model
        return model.likelihood.bounds(self.train) if model else self.train.bounds

    def in_units(self, units: Units | None, train: Ratings) -> Self:
        """Return a fit of `standardised` ratings as one of ``train`` itself."""
        return self if units is None else replace(self, train=train, units=units, levels=None)

    def restored(self, standard: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return in rating units what the predictor says of these items, on the last axis."""
        return standard if self.units is None else self.units.at(items).restored(standard)

    def spread(self, items: np.ndarray) -> Any:
        """Return the rating units of these items in one of the predictor's."""
        return 1.0 if self.units is None else self.units.at(items).spread

    @property
    def ok(self) -> bool:
        ended_well = self.status in ("converged", "early_stopped", "completed")
        return ended_well and self.excess_error is None

    def error_sds(self, pairs: Pairs) -> np.ndarray:
        """Return the sd that a point fit expects of its error on each pair. It broadcasts."""
        sd = np.full(1, self.error_sd)
        if self.error_profile is None:
            return sd
        return sd * np.sqrt(self.error_profile.at(*self.counts_of(pairs)))

    def counts_of(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Return how many ratings each pair's user and item were learned from, if any."""
        users, items = self._padded_counts
        return users[pairs.users], items[pairs.items]

    @cached_property
    def _padded_counts(self) -> list[np.ndarray]:
        return [np.append(x, 0) for x in (self.counts("user"), self.learned_item_counts())]

    def learned_item_counts(self) -> np.ndarray:
        """Return the items' `counts`, less any ratings that were folded in."""
        if (fitted := self.fitted_item_counts) is None:
            return self.counts("item")
        return np.pad(fitted, (0, len(self.train.items) - len(fitted)))

    @property
    def training_pairs(self) -> Pairs:
        pairs = Pairs.of(self.train, self.predictor.columns)
        if not self.predictor.columns:
            return pairs
        return replace(pairs, columns={**pairs.columns, "obs": np.arange(len(pairs))})

    def counts(self, side: str) -> np.ndarray:
        """Return how many training ratings each ``"user"`` or ``"item"`` has."""
        counts = self.train._counts[side].copy()
        if self.totals is not None:
            total = self.totals[side]
            counts[: len(total)] = np.maximum(counts[: len(total)], total)
        return counts

    def absent(self, users: np.ndarray) -> np.ndarray:
        """Return those of these users some of whose training ratings ``train`` lacks."""
        if self.totals is None:
            return users[:0]
        lacking = self.train._counts["user"] < self.counts("user")
        return users[np.isin(users, np.flatnonzero(lacking))]

    def request(self, users: np.ndarray) -> list[Any] | None:
        """Return a `Parts.request` of the `absent` users' pairs, or None if they cannot be had."""
        if not len(users := self.absent(users)):
            return []
        if self.sharded is None or not self.sharded.parts.is_reachable:
            return None
        return self.sharded.parts.request(users)

    @cached_property
    def rated(self) -> sparse.csr_array:
        """Which items each user rated. A last, empty row serves the unknown user's -1."""
        return self.pairs(self.train.user_index, self.train.item_index)

    @cached_property
    def withheld(self) -> sparse.csr_array:
        """Like `rated`, for the pairs whose rating is unknown."""
        return self.pairs(self.train.withheld_user_index, self.train.withheld_item_index)

    @cached_property
    def serving(self) -> tuple[Choices, Interactions]:
        """``choices``, caught up with any fold-in, and what they know of each user."""
        assert self.choices is not None
        guessed = self.choices.liked_from is not None and np.isnan(self.train.values[0])
        train = self.as_predicted() if guessed else self.train
        return self.choices.serving(train, complete=self.totals is None)

    @cached_property
    def interactions(self) -> Interactions:
        """Each user's pairs."""
        return Interactions.of(self.train) if self.choices is None else self.serving[1]

    def as_predicted(self) -> Ratings:
        """Return ``train`` with each rating replaced by its prediction, on an average occasion."""
        pairs = Pairs.of(self.train)
        parts = blocks(len(pairs), BLOCK_ENTRIES // self.predictor.draws)
        means = np.hstack([self.predictor.mean(pairs[x]) for x in parts])
        return replace(self.train, values=self.restored(means, pairs.items))

    def pairs(self, users: np.ndarray, items: np.ndarray) -> sparse.csr_array:
        """Like `rated`, for any pairs."""
        return sparse.csr_array((np.ones(len(users), bool), (users, items)), shape_of(self.train))
