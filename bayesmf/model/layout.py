"""The shapes and units that a set of ratings gives to the parts of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.model.links import Link
from bayesmf.ops.groups import Groups, group
from bayesmf.ops.kernels import pair_sum
from bayesmf.ops.remote import RemoteShards
from bayesmf.ops.shards import LocalShards, Shard, Shards, frozen

type State = dict[str, np.ndarray]
"""The value of each random variable, under its name in the PyMC model."""

type Data = dict[str, tuple[tuple[str, ...], Any]]
"""The dims and value of each ``pm.Data``. Nothing that varies with the ratings is a constant in
the graph, so new ratings or options reuse compiled code."""

type Dims = dict[str, tuple[str, ...]]

type Symbols = Mapping[str, Any]
"""The PyMC model under construction, which gives its variables by name."""


@dataclass(frozen=True, eq=False)
class Side:
    """The ratings as seen by users, or by items."""

    name: str
    other: str
    ratings: Ratings

    @property
    def size(self) -> int:
        return len(getattr(self.ratings, f"{self.name}s"))

    @property
    def index(self) -> np.ndarray:
        """The row on this side that each rating belongs to."""
        return getattr(self.ratings, f"{self.name}_index")

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.index, minlength=self.size)

    @cached_property
    def history(self) -> np.ndarray:
        """Like `index`, for every pair known to be rated, withheld ones included."""
        withheld = getattr(self.ratings, f"withheld_{self.name}_index")
        return frozen(np.concatenate([self.index, withheld])) if len(withheld) else self.index

    @cached_property
    def history_counts(self) -> np.ndarray:
        return (
            self.counts
            if self.history is self.index
            else np.bincount(self.history, minlength=self.size)
        )

    @cached_property
    def groups(self) -> Groups:
        """The ratings, grouped by this side's rows."""
        return group(self.index, getattr(self.ratings, f"{self.other}_index"), self.size)

    @cached_property
    def history_groups(self) -> Groups:
        """Like `groups`, withheld pairs included."""
        if self.history is self.index:
            return self.groups
        return group(self.history, Side(self.other, self.name, self.ratings).history, self.size)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum one value a rating into one a row."""
        return np.bincount(self.index, values, self.size)

    def history_sums(self, facing: "Side", matrix: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of the rows of ``matrix`` that it is paired with."""
        return pair_sum(matrix, self.history, facing.history, self.size)


@dataclass(frozen=True, eq=False)
class _ShardedSide(Side):
    """Counts and sums cover the ``whole``. ``ratings`` is its sample, enough to declare a model."""

    whole: ShardedRatings

    @cached_property
    def counts(self) -> np.ndarray:
        return self.whole._counts[self.name]

    def history_sums(self, facing: Side, matrix: np.ndarray) -> np.ndarray:
        shards = RemoteShards(self.whole)
        return (shards.to_users if self.name == "user" else shards.to_items)(None, matrix)


@dataclass(frozen=True, eq=False)
class Block:
    """A random variable with a row of factors, or one bias, for each member of a side.

    ``spread`` is the size to expect of an entry before seeing any rating, and ``rank`` is None
    for a bias.
    """

    name: str
    side: Side
    rank: int | None
    spread: float

    @property
    def column_dims(self) -> tuple[str, ...]:
        return () if self.rank is None else ("factor",)

    @property
    def dims(self) -> tuple[str, ...]:
        return (self.side.name, *self.column_dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.side.size,) if self.rank is None else (self.side.size, self.rank)

    @property
    def width(self) -> int:
        return self.rank or 1

    def start_precision(self, tapered: bool) -> np.ndarray:
        """Return a precision for each column to start from.

        MAP needs them ``tapered``, with most room for the first: equal shares starve every factor
        at a high rank. A sampler needs them equal, being slow to revive a factor that starts small.
        """
        room = 1 / np.arange(2, self.width + 2) if tapered else np.ones(self.width)
        return np.sqrt(np.mean(room**2)) / room / self.spread**2

    def rows(self, values: Any) -> Any:
        """View an array or tensor shaped like this variable as a matrix, a bias as one column."""
        return values[..., None] if self.rank is None else values

    def unrows(self, matrix: Any) -> Any:
        """Undo `rows`."""
        return matrix[..., 0] if self.rank is None else matrix


class Layout:
    """Both sides of some ratings, and their size in the units of the score inside the link.

    ``local`` holds the ratings that are in this process: all, or a sample of sharded ones.
    """

    def __init__(self, ratings: Ratings, rank: int, link: Link) -> None:
        self.ratings, self.rank, self.link = ratings, rank, link
        self.local, self.rating_mean, self.rating_sd = ratings._local, ratings._mean, ratings._sd
        side = partial(_ShardedSide, whole=ratings) if isinstance(ratings, ShardedRatings) else Side
        self.user, self.item = side("user", "item", self.local), side("item", "user", self.local)
        self.sides = (self.user, self.item)
        self.low, self.span = ratings.scale[0], ratings.scale[1] - ratings.scale[0]
        mean = (self.rating_mean - self.low) / self.span
        self.centre = float(link.invert(mean))
        self.slope = float(link.slope(mean))
        self.score_sd = self.rating_sd / self.span / self.slope

    @cached_property
    def shards(self) -> Shards:
        if isinstance(self.ratings, ShardedRatings):
            return RemoteShards(self.ratings)
        return self.shards_of(slice(None))

    def shards_of(self, rows: slice | np.ndarray) -> Shards:
        """Return the shards of some of the ratings."""
        arrays = self.user.index[rows], self.item.index[rows], self.ratings.values[rows]
        return LocalShards(Shard(*arrays, (self.user.size, self.item.size)))

    def facing(self, side: Side) -> Side:
        return self.item if side is self.user else self.user

    def factors(self, side: Side) -> Block:
        # Sized so that the dot product starts out with a fifth of the ratings' variance.
        spread = (0.2 * self.score_sd**2 / self.rank) ** 0.25
        return Block(f"{side.name}_factors", side, self.rank, spread)

    def bias(self, side: Side) -> Block:
        return Block(f"{side.name}_bias", side, None, 0.4 * self.score_sd)

    def expected(self, scores: np.ndarray) -> np.ndarray:
        """Return the ratings that these scores predict."""
        return self.low + self.span * self.link.apply(scores)


def by_user(ratings: Ratings) -> Ratings:
    """Return the ratings in order of user, in which every pass over them is quickest."""
    if isinstance(ratings, ShardedRatings):
        return ratings
    if np.all(ratings.user_index[1:] >= ratings.user_index[:-1]):
        return ratings
    order = group(ratings.user_index, ratings.item_index, len(ratings.users)).positions
    return splits.take(replace(ratings, times=None), order, compact=False)
