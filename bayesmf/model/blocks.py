"""Random variables with a row for each user, item or other member of an axis."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesmf import kernels
from bayesmf.data import Ratings
from bayesmf.model.parts import Data, Part, Symbols, pm
from bayesmf.model.shards import ByUser, Shards, local_cuts

SIDES = ("user", "item")
OTHER = {"user": "item", "item": "user"}


@dataclass(frozen=True, eq=False)
class Axis(Part):
    """A dimension of the model. Its members are numbered, unless they have ``labels``."""

    kind = "axis"
    name: str
    size: int = 0
    labels: Any = None

    @property
    def coords(self) -> Any:
        return np.arange(self.size) if self.labels is None else list(self.labels)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each row's number of ratings."""
        return np.zeros(self.size, int)


class Side(Axis):
    """The ratings as seen by users, or by items. ``index`` is the row of each rating.

    If these are one shard, ``run`` is where its rows lie among those of `whole`, and ``positions``
    where its ratings do. It is saved as a plain axis, since a fit keeps the ratings itself.
    """

    run: slice = slice(None)
    positions: Any = slice(None)

    def __init__(self, name: str, ratings: Ratings) -> None:
        self.ratings, self.ids = ratings, getattr(ratings, f"{name}s")
        self.index = getattr(ratings._local, f"{name}_index")
        self.designs: dict[str, Any] = {}
        super().__init__(name, len(self.ids))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "shards"}

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        return change(self)

    @property
    def coords(self) -> Any:
        return self.ids

    @property
    def whole(self) -> "Side":
        return self

    @cached_property
    def other(self) -> "Side":
        other = self._turned()
        other.other = self
        return other

    def _turned(self) -> "Side":
        return type(self)(OTHER[self.name], self.ratings)

    def named(self, name: str) -> "Side":
        return self if name == self.name else self.other

    @cached_property
    def counts(self) -> np.ndarray:
        return self.whole.ratings._counts[self.name][self.run]

    @cached_property
    def history_counts(self) -> np.ndarray:
        return self.counts + self.whole.ratings._withheld_counts[self.name][self.run]

    @cached_property
    def history(self) -> np.ndarray:
        """Like ``index``, for every pair known to be rated, withheld ones included."""
        if not len(withheld := getattr(self.ratings._local, f"withheld_{self.name}_index")):
            return self.index
        history = np.concatenate([self.index, withheld])
        history.flags.writeable = False  # like `index`, or numba would compile again
        return history

    @cached_property
    def groups(self) -> Any:
        """The ratings, grouped by this side's rows."""
        return kernels.groups.group(self.index, self.other.index, self.size)

    @cached_property
    def history_groups(self) -> Any:
        """Like `groups`, withheld pairs included."""
        if self.history is self.index:
            return self.groups
        return kernels.groups.group(self.history, self.other.history, self.size)

    def history_sums(self, matrix: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of the rows of ``matrix`` that it is paired with."""
        return kernels.products.pair_sum(matrix, self.history, self.other.history, self.size)

    def sums(self, values: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return each row's sum of its ratings' values, times the other side's rows or numbers."""
        product = kernels.groups.weighted_sums if other.ndim == 1 else kernels.products.sparse_dot
        return product(values, other, self.index, self.other.index, self.size)

    def products(self, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the dot product of each rating's two rows."""
        return kernels.products.sampled_dot(own, other, self.index, self.other.index)

    def marked(self, rows: Any) -> Any:
        """Return this side's rows as `Shards` take and give them."""
        return ByUser(rows) if self.name == "user" else rows

    def sums_over(self, values: Shards[Any], other: np.ndarray) -> np.ndarray:
        """Return the `sums` of all the shards, each of which has its users' side and its values."""
        return values.total(_sums, self.name, self.other.marked(other))

    @cached_property
    def shards(self) -> "Shards[Side]":
        """The users' side of each run of users."""
        runs, positions = local_cuts(
            self.named("user").index, self.named("user").size, self.named("item").size
        )
        return Shards(runs, list(map(self.shard, positions, runs)))

    def shard(self, positions: Any, run: slice = slice(0, None)) -> "Side":
        """Return the users' side of some ratings, which are by a ``run`` of the users."""
        own = self.ratings._local
        arrays: dict[str, Any] = {
            "user_index": own.user_index[positions] - np.int32(run.start),
            "item_index": own.item_index[positions],
            "values": own.values[positions],
            "weights": None if own.weights is None else own.weights[positions],
        }
        arrays |= {f"withheld_{side}_index": own.user_index[:0] for side in SIDES}
        return ShardSide(
            self.named("user"), replace(own, users=own.users[run], **arrays), run, positions
        )


def _sums(held: tuple[Side, np.ndarray], name: str, other: np.ndarray) -> Any:
    side = held[0].named(name)
    return side.marked(side.sums(held[1], other))


class ShardSide(Side):
    """One shard's users, or all the items. Sums cover the shard, and counts the whole."""

    def __init__(self, whole: Side, ratings: Ratings, run: slice, positions: Any) -> None:
        super().__init__(whole.name, ratings)
        self._whole, self.run, self.positions = whole, run, positions

    @property
    def whole(self) -> Side:
        return self._whole

    def _turned(self) -> Side:
        return ShardSide(self.whole.other, self.ratings, slice(None), self.positions)


@dataclass(frozen=True)
class Hyperprior(Part):
    """``precision ~ Gamma(1 + strength, (1 + strength) * sd**2)``, whose mean is ``sd**-2``.

    It is the prior of the variable ``{name}_precision``.
    """

    kind = "hyperprior"
    name: str
    sd: float = 1.0
    strength: float = 1.0

    def data(self) -> Data:
        return {f"{self.name}_spread": ((), self.sd), f"{self.name}_strength": ((), self.strength)}

    def with_data(self, data: Symbols) -> Self:
        sd, strength = (data[x] if x in data else own for x, (_, own) in self.data().items())  # noqa: SIM401
        return replace(self, sd=sd, strength=strength)

    @property
    def inflation(self) -> float:
        """The mean of the variance over ``sd**2``, or 2 where that would be more."""
        return 1 + 1 / max(self.strength, 1)

    def declare(self, model: Symbols, dims: tuple[str, ...] = ()) -> Any:
        return pm.Gamma(f"{self.name}_precision", *self.with_data(model).given(), dims=dims or None)

    def given(self, count: Any = 0, squares: Any = 0) -> tuple[Any, Any]:
        """Return the Gamma's shape and rate after so many deviations, with this sum of squares."""
        shape = 1 + self.strength
        return shape + count / 2, shape * self.sd**2 + squares / 2

    def update(self, count: Any, squares: Any, rng: np.random.Generator | None) -> Any:
        """Draw the precision or, without ``rng``, return its mode."""
        shape, rate = self.given(count, squares)
        return (shape - 1) / rate if rng is None else rng.gamma(shape, 1 / rate)


@dataclass(frozen=True, eq=False)
class Block(Part):
    """A variable with a row for each member of an axis: ``width`` factors, or one number.

    ``hyperprior`` holds its name, and the size to expect of an entry before seeing any rating.
    """

    kind = "block"
    hyperprior: Hyperprior
    axis: Axis
    width: int = 1
    column_dims: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.hyperprior.name

    @property
    def dims(self) -> tuple[str, ...]:
        return (self.axis.name, *self.column_dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.axis.size, self.width)[: len(self.dims)]

    def scaled(self, factor: float) -> Self:
        return replace(self, hyperprior=replace(self.hyperprior, sd=factor * self.hyperprior.sd))

    def start_precision(self, tapered: bool) -> np.ndarray:
        """Return a precision for each column to start from.

        An optimiser needs them ``tapered``, with most room for the first: equal shares starve every
        factor at a high rank, as do narrow ones. A sampler needs them equal, being slow to revive
        a small factor.
        """
        shares = 1 / np.arange(2, self.width + 2) if tapered else np.ones(self.width)
        variance = self.hyperprior.sd**2 * (
            self.hyperprior.inflation if tapered and self.column_dims else 1
        )
        return np.sqrt(np.mean(shares**2)) / shares / variance

    def rows(self, values: Any) -> Any:
        """View an array or tensor shaped like this variable as a matrix."""
        return values if self.column_dims else values[..., None]

    def unrows(self, matrix: Any) -> Any:
        """Undo `rows`."""
        return matrix if self.column_dims else matrix[..., 0]
