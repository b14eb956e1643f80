"""The executor for shards that stay on the workers of a Dask cluster.

A task depends on its shard alone, and carries all else that it needs, seeds included. So Dask runs
it where the shard lies, and can repeat it if a worker dies.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.distributed import Parts, Triples, cluster, fields
from bayesmf.model.blocks import ShardSide, Side
from bayesmf.model.shards import Shards, cut
from bayesmf.runtime import threads


class RemoteShards[T](Shards[T]):
    """``each`` holds futures."""

    def __init__(self, runs: list[slice], each: list[Any], sites: list[cluster.Site]) -> None:
        super().__init__(runs, each)
        self.sites, self.client = sites, each[0].client

    def map[R](self, task: Callable[..., R], *arguments: Any) -> "RemoteShards[R]":
        futures = [
            site.submit(partial(_on_worker, task, cut(arguments, run)), own)
            for site, own, run in zip(self.sites, self.each, self.runs, strict=True)
        ]
        return RemoteShards(self.runs, futures, self.sites)

    def rebalanced(self) -> "RemoteShards[T]":
        """Return the shards, shared out among the workers that there are now."""
        return RemoteShards(self.runs, self.each, cluster.sites([x.future for x in self.sites]))

    def calls(self, task: Callable[..., Any], *arguments: Any) -> list[Callable[[], Any]]:
        return [future.result for future in self.map(task, *arguments).each]


def _on_worker(task: Callable[..., Any], arguments: Any, _: Triples, own: Any) -> Any:
    """Dask cannot weigh ``own``, so its ratings are beside it as ballast."""
    with threads.one_blas_thread, threads.limited_to(1):
        return task(own, *usual(arguments))


def usual(value: Any) -> Any:
    """Return arrays that came over the network as numba expects them."""
    if type(value) is tuple:
        return tuple(map(usual, value))
    if type(value) is dict:
        return {name: usual(x) for name, x in value.items()}
    is_array = isinstance(value, np.ndarray)
    return np.require(value, requirements=["C", "ALIGNED", "WRITEABLE"]) if is_array else value


class RemoteSide(Side):
    """A side of sharded ratings. ``index`` is that of their sample, enough to declare a model."""

    def history_sums(self, matrix: np.ndarray) -> np.ndarray:
        return self.named("user").shards.total(_history_sums, self.name, self.other.marked(matrix))

    @cached_property
    def shards(self) -> RemoteShards[Side]:
        return self.on(cast(ShardedRatings, self.ratings).parts.reached())

    def on(self, parts: Parts) -> RemoteShards[Side]:
        """Return the users' side of each of these parts of the ratings."""
        whole = cluster.send(parts.futures[0].client, RemoteSide("user", self.ratings))
        sites = cluster.sites(parts.futures)
        sides = [
            x.submit(partial(_side, run), whole) for x, run in zip(sites, parts.runs, strict=True)
        ]
        return RemoteShards(parts.runs, sides, sites)


def _side(run: slice, part: Triples, whole: Side) -> Side:
    sample = whole.ratings._local
    own = replace(sample, users=sample.users[run], **fields(*part.of_shard()))
    return ShardSide(whole, own, run, slice(None))


def _history_sums(user: Side, name: str, matrix: np.ndarray) -> Any:
    return user.named(name).marked(user.named(name).history_sums(matrix))


def side_of(ratings: Ratings) -> Side:
    """Return the users' side of ratings, wherever they lie."""
    return (RemoteSide if isinstance(ratings, ShardedRatings) else Side)("user", ratings)
