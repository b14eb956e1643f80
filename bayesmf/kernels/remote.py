"""Shards that stay on the workers of a Dask cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesmf.data import ShardedRatings
from bayesmf.data.distributed.parts import Part
from bayesmf.kernels.shards import ByPair, Shard, Shards, frozen
from bayesmf.runtime import cluster
from bayesmf.runtime.threads import one_blas_thread


@dataclass(frozen=True)
class RemoteValues:
    """One value a pair, as a future for each shard."""

    futures: list[Any]
    size: int

    def __len__(self) -> int:
        return self.size

    def sum(self, dtype: type = float) -> float:
        total = partial(np.sum, dtype=dtype)
        return sum(cluster.gather([cluster.submit(x.client, total, x) for x in self.futures]))


class RemoteShards(Shards):
    """A task depends on nothing but its shard, so Dask runs it where that shard lies."""

    def __init__(self, ratings: ShardedRatings) -> None:
        self._ratings, self.users = ratings, ratings.runs
        self.shape = len(ratings.users), len(ratings.items)

    def calls[R](self, task: Callable[..., R], /, **arguments: Any) -> list[Callable[[], R]]:
        return [future.result for future in self._start(task, None, arguments)]

    def fill(self, task: Callable[..., Any], dtype: type = float, /, **arguments: Any) -> Any:
        return RemoteValues(self._start(task, dtype, arguments), len(self._ratings))

    def _start(
        self, task: Callable[..., Any], dtype: type | None, arguments: dict[str, Any]
    ) -> list[Any]:
        by_pair = {name: x.values for name, x in arguments.items() if isinstance(x, ByPair)}
        others = {name: x for name, x in arguments.items() if name not in by_pair}
        futures = []
        for k, (part, run) in enumerate(zip(self._ratings.parts, self.users, strict=True)):
            shape = run.stop - run.start, self.shape[1]
            bound = partial(_on_shard, task, dtype, shape, self._own(k, others))
            values = {name: x.futures[k] for name, x in by_pair.items()}
            futures.append(cluster.submit(part.client, bound, part, by_pair=values))
        return futures


def _on_shard(
    task: Callable[..., Any],
    dtype: type | None,
    shape: tuple[int, int],
    arguments: dict[str, Any],
    part: Part,
    by_pair: dict[str, np.ndarray],
) -> Any:
    # An array that came over the network may be unaligned or read-only, unlike its copy.
    arguments = {
        name: x.copy() if isinstance(x, np.ndarray) else x for name, x in arguments.items()
    }
    (users, items, values), _ = part.of_shard()
    history = frozen(part.user_index), frozen(part.item_index)
    shard = Shard(frozen(users), frozen(items), frozen(values), shape, history)
    with one_blas_thread:
        result = task(shard, **arguments, **by_pair)
    return result if dtype is None else np.full(len(shard.values), result, dtype)
