"""The shapes and units that a set of ratings gives to the parts of a model."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.data.distributed.parts import Part, fields
from bayesmf.kernels.groups import group
from bayesmf.kernels.remote import RemoteShards
from bayesmf.kernels.shards import LocalShards, Shard, Shards
from bayesmf.model.blocks import Block, PrecisionPrior, Side
from bayesmf.model.links import Link
from bayesmf.model.sizes import Priors


class _ShardedSide(Side):
    """Counts and sums cover the whole. ``ratings`` is its sample, enough to declare a model."""

    def __init__(self, name: str, sharded: ShardedRatings) -> None:
        super().__init__(name, sharded._local)
        self.sharded, self.counts = sharded, sharded._counts[name]
        self.history_counts = self.counts + sharded._withheld_counts[name]

    def _turned(self) -> Side:
        return _ShardedSide(self.other, self.sharded)

    def history_sums(self, matrix: np.ndarray) -> np.ndarray:
        return self.weighted_sums(None, matrix)

    def weighted_sums(self, values: Any, weights: np.ndarray) -> np.ndarray:
        shards = RemoteShards(self.sharded)
        return (shards.to_users if self.name == "user" else shards.to_items)(values, weights)


class _SideOfShard(Side):
    """One shard's users, or all the items. Sums cover the shard, and counts the whole."""

    def __init__(self, whole: Side, ratings: Ratings, run: slice) -> None:
        super().__init__(whole.name, ratings)
        self._whole, self.run = whole, run
        self.counts, self.history_counts = whole.counts[run], whole.history_counts[run]

    @property
    def whole(self) -> Side:
        return self._whole

    def _turned(self) -> Side:
        return _SideOfShard(self.whole.facing, self.ratings, slice(None))


class Layout:
    """Both sides of some ratings, and their size in the units of the score.

    ``local`` holds the ratings that are in this process: all, or a sample of sharded ones.
    ``sd`` is their spread, and ``unit`` is what a unit of score adds to an average rating.
    """

    def __init__(self, ratings: Ratings, rank: int, link: str, priors: Priors, sd: float) -> None:
        self.priors, self.sd = priors, sd
        self.ratings, self.local, self.rank = ratings, ratings._local, rank
        if isinstance(ratings, ShardedRatings):
            self.user: Side = _ShardedSide("user", ratings)
            self.shards = RemoteShards(ratings)
        else:
            self.user = Side("user", ratings)
        self.sides = _, self.item = self.user, self.user.facing
        low, high = map(float, ratings.scale)
        self.link = Link(link, low, high - low)
        self.centre, self.unit = self.link.invert(ratings._mean), self.link.slope(ratings._mean)
        self.score_sd = sd / self.unit

    @property
    def is_sharded(self) -> bool:
        return self.local is not self.ratings

    def of_shard(self, part: Part, run: slice) -> Self:
        """Return the layout of one shard of these ratings, in the units of them all."""
        own = copy(self)
        own.ratings = replace(self.local, users=self.local.users[run], **fields(*part.of_shard()))
        own.local, own.user = own.ratings, _SideOfShard(self.user, own.ratings, run)
        own.sides = _, own.item = own.user, own.user.facing
        del own.shards
        return own

    def side(self, name: str) -> Side:
        return self.user if name == "user" else self.item

    @cached_property
    def shards(self) -> Shards:
        return self.shards_of(slice(None))

    def shards_of(self, rows: slice | np.ndarray) -> Shards:
        """Return the shards of some of the ratings."""
        arrays = self.user.index[rows], self.item.index[rows], self.ratings.values[rows]
        return LocalShards(Shard(*arrays, (self.user.size, self.item.size)))

    @cached_property
    def unit_ratings(self) -> np.ndarray:
        return self.link.to_unit(self.ratings.values).astype(np.float32)

    def noise(self) -> PrecisionPrior:
        # Models of real ratings leave about two thirds of their variance unexplained.
        return PrecisionPrior("noise", *self.priors._held("noise_sd", 0.8 * self.sd))

    def factors(self, side: Side) -> Block:
        # By default the dot product is expected to have a fifth of the ratings' variance.
        size, strength = self.priors._held("interaction_sd", 0.2**0.5 * self.sd)
        sd = ((size / self.unit) ** 2 / self.rank) ** 0.25
        expected = PrecisionPrior(f"{side.name}_factors", sd, strength)
        return Block(expected, side, self.rank, ("factor",))

    def bias(self, side: Side) -> Block:
        size, strength = self.priors._held(f"{side.name}_sd", 0.4 * self.sd)
        return Block(PrecisionPrior(f"{side.name}_bias", size / self.unit, strength), side)


def by_user(ratings: Ratings) -> Ratings:
    """Return the ratings in order of user, in which every pass over them is quickest."""
    users = ratings._local.user_index
    if np.all(users[1:] >= users[:-1]):
        return ratings
    order = group(users, ratings.item_index, len(ratings.users)).positions
    return splits.take(ratings, order, compact=False)
