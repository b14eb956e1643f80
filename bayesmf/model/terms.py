"""The terms that add up to a pair's score, and their sum. A new one is usually an `Effect`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataWarning, warn
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.parts import Data, Part, Symbols


@dataclass(frozen=True)
class Term(Part):
    """A share of the score: the product of a user's row and an item's, where no row counts as 1."""

    has_intercept: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of `Pairs.columns` that it reads."""
        return ()

    @property
    def width(self) -> int:
        return 1

    def data(self) -> Data:
        return {}

    def block(self, side: str) -> str | None:
        """Return the variable that has its row for each member of a side."""
        return None

    def intercept(self, side: str, values: Symbols) -> Any:
        """Return its share for each row of a side, if that does not depend on the other side."""
        return 0

    def by_pair(self, values: Symbols, pairs: Pairs) -> Any:
        """Return any share that the pairs themselves supply, for values with an axis of draws."""
        return 0

    def warn_left_out(self, cure: str) -> None:
        warn(
            f"This result leaves out the model's term {self.kind}, which is unknown here.",
            DataWarning,
            cure,
        )


@dataclass(frozen=True)
class Effect(Term, ABC):
    """``coefficients[group] * value``: a grouped effect, a covariate, or a slope for each group.

    The coefficients are the variable ``name``, and share a learned variance. A subclass needs a
    ``kind``, its ``columns`` and `design`. ``pairs.columns`` then has an array for each of those:
    ``"user"`` or ``"item"`` for the ids, ``"time"``, or a column of the context. A preset takes it
    in its ``_model(train)``, as ``super()._model(train).with_effect(Yours(name, groups), sd)``.
    """

    name: str
    groups: int = 1

    @abstractmethod
    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's group, or -1 for one that was not trained, and its value."""

    @property
    def title(self) -> str:
        """What a summary calls it."""
        return self.name

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any] | None:
        """Return its mean and variance over the training ratings, for a row of each draw.

        They stand in for a pair whose columns are not given. None says that nothing can.
        """
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedEffect(Effect):
    """A number for each group, which holds one of ``shares`` of the training ratings."""

    shares: np.ndarray

    @abstractmethod
    def locate(self, pairs: Pairs) -> np.ndarray:
        """Return each pair's group, or -1."""

    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        return self.locate(pairs), np.ones(len(pairs))

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any]:
        shares = self.shares.astype(coefficients.dtype)[:, None]
        mean = coefficients @ shares
        return mean, np.maximum(coefficients**2 @ shares - mean**2, 0)


@dataclass(frozen=True)
class Offset(Term):
    """``offset ~ Normal(mean, sd**2)``."""

    kind = "offset"
    has_intercept = True
    mean: float = 0.0
    sd: float = 1.0

    def data(self) -> Data:
        return {"offset_mean": ((), self.mean), "offset_sd": ((), self.sd)}

    def with_data(self, data: Symbols) -> Self:
        return type(self)(data.get("offset_mean", self.mean), data.get("offset_sd", self.sd))

    def intercept(self, side: str, values: Symbols) -> Any:
        return values["offset"][..., None] if side == "item" else 0


@dataclass(frozen=True)
class Bias(Term):
    kind = "bias"
    has_intercept = True
    side: str

    def block(self, side: str) -> str | None:
        return f"{side}_bias" if side == self.side else None

    def intercept(self, side: str, values: Symbols) -> Any:
        return values[f"{side}_bias"] if side == self.side else 0


@dataclass(frozen=True)
class Interaction(Term):
    kind = "interaction"
    rank: int

    @property
    def width(self) -> int:
        return self.rank

    def block(self, side: str) -> str:
        return f"{side}_factors"


@dataclass(frozen=True)
class ExtraScore(Term):
    """It is known for the training ratings if the trace kept it, and else has to be given."""

    kind = "extra_score"
    columns = ("extra_score",)

    def by_pair(self, values: Symbols, pairs: Pairs) -> Any:
        if "obs" in pairs.columns and "extra_score" in values:
            return values["extra_score"][:, pairs.columns["obs"]]
        if "extra_score" in pairs.columns:
            return pairs.columns["extra_score"].astype(float)
        self.warn_left_out("Give predict() a table with its values in a column 'extra_score'.")
        return 0


@dataclass(frozen=True)
class Score:
    """``packed("user")[i] . packed("item")[j]``, plus each of `effects`.

    Methods take ``values`` that hold any selection of a side's rows. They may have leading axes,
    such as draws.
    """

    terms: tuple[Term, ...]

    @cached_property
    def effects(self) -> list[Effect]:
        return [term for term in self.terms if isinstance(term, Effect)]

    @cached_property
    def products(self) -> list[Term]:
        """The terms that have a row on each side."""
        return [term for term in self.terms if all(map(term.block, SIDES))]

    @cached_property
    def others(self) -> list[Term]:
        """The terms that `packed` leaves out."""
        return [term for term in self.terms if not (term.has_intercept or term in self.products)]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted({name for term in self.terms for name in term.columns}))

    @property
    def rank(self) -> int:
        return sum(term.width for term in self.products)

    @cached_property
    def has_intercepts(self) -> bool:
        return any(term.has_intercept for term in self.terms)

    def blocks(self, side: str) -> dict[str, slice | int]:
        """Return where each of a side's variables lies in its whole row. Factors come first."""
        return self._places[side]

    @cached_property
    def _places(self) -> dict[str, dict[str, slice | int]]:
        return {side: self._placed(side) for side in SIDES}

    def _placed(self, side: str) -> dict[str, slice | int]:
        places: dict[str, slice | int] = {}
        start = 0
        for term in sorted(self.terms, key=lambda term: term not in self.products):
            if name := term.block(side):
                places[name] = slice(start, start + term.width) if term in self.products else start
                start += term.width
        return places

    def width(self, side: str) -> int:
        return sum(term.width for term in self.terms if term.block(side))

    def intercept(self, side: str, values: Symbols, zeros: Any = 0) -> Any:
        """Return what each row of a side adds, whatever it is paired with."""
        return sum((term.intercept(side, values) for term in self.terms), zeros)

    def packed(
        self, side: str, values: Symbols, xp: Any = np, zeros: Any = 0, one: int = 1, **how: Any
    ) -> Any:
        """Return a side's factors, and its intercept facing a column of ones: one pass does it all.

        ``xp`` is NumPy or ``pytensor.tensor``. ``zeros`` gives the shape if no term has these rows.
        ``how`` goes to its ``concatenate``, as a ``dtype`` may.
        """
        columns = [values[str(term.block(side))] for term in self.products]
        if self.has_intercepts:
            intercept = self.intercept(side, values, zeros)[..., None]
            columns += [intercept, xp.full_like(intercept, one)][:: 1 if side == "user" else -1]
        return xp.concatenate(columns, axis=-1, **how) if columns[1:] or how else columns[0]

    def packed_variance(self, side: str, means: Symbols, variances: Symbols) -> np.ndarray:
        """Like `packed`, for the score's variance when all entries are independent.

        ``Var(a b) = Var(a) (b^2 + Var(b)) + a^2 Var(b)``
        """
        squares, variance = self.packed(side, means) ** 2, self.packed(side, variances, one=0)
        halves = [variance, squares] if side == "user" else [squares + variance, variance]
        return np.concatenate(halves, axis=-1, dtype=np.float32)

    def design(self, side: str, other: Symbols, out: np.ndarray, one: int = 1) -> np.ndarray:
        """Write what each of the ``other`` rows multiplies a side's whole row by, and return it.

        With ``one=0`` and their variances, it is the variance of that.
        """
        places = self.blocks(side)
        for term in self.terms:
            if name := term.block(side):
                its = term.block(OTHER[side])
                out[..., places[name]] = other[its] if its else one
        return out

    def rest(self, side: str, other: Symbols) -> Any:
        """Return what the ``other`` side's rows add whatever a side's own row is."""
        return sum(
            x.intercept(each, other) for x in self.terms if not x.block(side) for each in SIDES
        )
