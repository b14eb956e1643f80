"""The conjugate prior of a precision, which the noise and the learned spreads share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import gammainc, gammaincinv, ndtr, ndtri

from bayesmf import kernels
from bayesmf.data import Ratings
from bayesmf.model.parts import Data, Symbols, pm


@dataclass(frozen=True)
class PrecisionPrior:
    """``precision ~ Gamma(1 + strength, (1 + strength) * sd**2)``, whose mean is ``sd**-2``."""

    name: str
    sd: float
    strength: float = 1.0

    def data(self) -> Data:
        return {f"{self.name}_spread": ((), self.sd), f"{self.name}_strength": ((), self.strength)}

    def with_data(self, data: Symbols) -> Self:
        """Return the prior that the model has after ``pm.set_data``."""
        sd, strength = (data[name] for name in self.data())
        return replace(self, sd=sd, strength=strength)

    def declare(self, model: Symbols, dims: tuple[str, ...] = ()) -> Any:
        return pm.Gamma(f"{self.name}_precision", *self.with_data(model).given(), dims=dims or None)

    def given(self, count: Any = 0, squares: Any = 0) -> tuple[Any, Any]:
        """Return the Gamma's shape and rate after so many deviations, with this sum of squares."""
        shape = 1 + self.strength
        return shape + count / 2, shape * self.sd**2 + squares / 2

    def mode(self, count: Any, squares: Any) -> Any:
        shape, rate = self.given(count, squares)
        return (shape - 1) / rate

    def draw(self, count: Any, squares: Any, rng: Any) -> Any:
        shape, rate = self.given(count, squares)
        return rng.gamma(shape, 1 / rate)

    def reflect(self, old: Any, count: Any, squares: Any, rng: Any, overshoot: float) -> Any:
        """Like `draw`, over-relaxed from the ``old`` value on the scale of normal quantiles."""
        shape, rate = self.given(count, squares)
        score = ndtri(gammainc(shape, rate * old)).clip(-6, 6)
        score = (1 - overshoot**2) ** 0.5 * rng.standard_normal() - overshoot * score
        return gammaincinv(shape, ndtr(score)) / rate


SIDES = ("user", "item")
FACING = {"user": "item", "item": "user"}


class Axis:
    """A dimension of the model. Its members are numbered, unless they have ``labels``."""

    def __init__(self, name: str, size: int, labels: Any = None) -> None:
        self.name, self.size = name, size
        self.labels = np.arange(size) if labels is None else labels

    @cached_property
    def counts(self) -> np.ndarray:
        """Each row's number of ratings."""
        return np.zeros(self.size, int)


class Side(Axis):
    """The ratings as seen by users, or by items. ``index`` is the row of each rating.

    ``run`` is where its rows lie among those of `whole`.
    """

    run = slice(None)

    def __init__(self, name: str, ratings: Ratings) -> None:
        self.other, self.ratings, self.ids = FACING[name], ratings, getattr(ratings, f"{name}s")
        self.index = getattr(ratings, f"{name}_index")
        super().__init__(name, len(self.ids), self.ids)

    @property
    def whole(self) -> "Side":
        """The side of all the ratings, of which these may be one shard."""
        return self

    @cached_property
    def facing(self) -> "Side":
        facing = self._turned()
        facing.facing = self
        return facing

    def _turned(self) -> "Side":
        return Side(self.other, self.ratings)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.index, minlength=self.size)

    @cached_property
    def history(self) -> np.ndarray:
        """Like ``index``, for every pair known to be rated, withheld ones included."""
        if not len(withheld := getattr(self.ratings, f"withheld_{self.name}_index")):
            return self.index
        history = np.concatenate([self.index, withheld])
        history.flags.writeable = False  # like `index`, or numba would compile again
        return history

    @cached_property
    def history_counts(self) -> np.ndarray:
        return self.counts + np.bincount(self.history[len(self.index) :], minlength=self.size)

    @cached_property
    def groups(self) -> Any:
        """The ratings, grouped by this side's rows."""
        return kernels.groups.group(self.index, self.facing.index, self.size)

    @cached_property
    def history_groups(self) -> Any:
        """Like `groups`, withheld pairs included."""
        if self.history is self.index:
            return self.groups
        return kernels.groups.group(self.history, self.facing.history, self.size)

    def history_sums(self, matrix: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of the rows of ``matrix`` that it is paired with."""
        return kernels.products.pair_sum(matrix, self.history, self.facing.history, self.size)

    def weighted_sums(self, values: Any, weights: np.ndarray) -> np.ndarray:
        """Return each row's sum of its ratings' values, times the weights of the facing rows."""
        return kernels.groups.weighted_sums(
            values, weights, self.index, self.facing.index, self.size
        )


@dataclass(frozen=True, eq=False)
class Block:
    """A variable with a row for each member of an axis: ``width`` factors, or one number.

    ``expected`` holds its name, and the size to expect of an entry before seeing any rating.
    """

    expected: PrecisionPrior
    axis: Axis
    width: int = 1
    column_dims: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.expected.name

    @property
    def dims(self) -> tuple[str, ...]:
        return (self.axis.name, *self.column_dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.axis.size, self.width)[: len(self.dims)]

    def scaled(self, factor: float) -> Self:
        return replace(self, expected=replace(self.expected, sd=factor * self.expected.sd))

    def start_precision(self, tapered: bool) -> np.ndarray:
        """Return a precision for each column to start from.

        An optimiser needs them ``tapered``, with most room for the first: equal shares starve every
        factor at a high rank. A sampler needs them equal, being slow to revive a small factor.
        """
        room = 1 / np.arange(2, self.width + 2) if tapered else np.ones(self.width)
        return np.sqrt(np.mean(room**2)) / room / self.expected.sd**2

    def rows(self, values: Any) -> Any:
        """View an array or tensor shaped like this variable as a matrix."""
        return values if self.column_dims else values[..., None]

    def unrows(self, matrix: Any) -> Any:
        """Undo `rows`."""
        return matrix if self.column_dims else matrix[..., 0]
