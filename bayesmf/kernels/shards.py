"""The ratings cut into runs of whole users, so that threads or workers can share a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesmf.kernels.groups import weighted_sums
from bayesmf.kernels.products import pair_sum, sampled_dot, sparse_dot
from bayesmf.runtime.threads import call_all, in_parallel


class Shard(NamedTuple):
    """The ratings of a run of users, from whose first ``user_index`` counts.

    ``history`` has the users and the items of all their pairs, if some are withheld.
    """

    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]
    history: tuple[np.ndarray, np.ndarray] | None = None

    def pairs(self, side: int) -> np.ndarray:
        """Like `rows`, withheld pairs included."""
        return self.rows(side) if self.history is None else self.history[side]

    def rows(self, side: int) -> np.ndarray:
        """Return each pair's user, for side 0, or its item."""
        return self.item_index if side else self.user_index

    def sampled(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the dot product of each pair's rows."""
        return sampled_dot(users, items, self.user_index, self.item_index)


class ByUser(NamedTuple):
    """Marks an argument with a row for each user. A shard's task gets only its own rows."""

    rows: np.ndarray


class ByPair(NamedTuple):
    """Like `ByUser`, for what `Shards.fill` returned."""

    values: Any


class Shards(ABC):
    """Runs ``task(shard, **arguments)`` on each shard. Tasks must be module-level functions.

    ``users`` holds each shard's run of users.
    """

    shape: tuple[int, int]
    users: list[slice]

    @abstractmethod
    def calls[R](self, task: Callable[..., R], /, **arguments: Any) -> list[Callable[[], R]]:
        """Return, for each shard, a function that gives the task's result."""

    @abstractmethod
    def fill(self, task: Callable[..., Any], dtype: type = float, /, **arguments: Any) -> Any:
        """Return one value a pair, kept where the pairs are. It has a ``len`` and a ``sum``."""

    def map[R](self, task: Callable[..., R], /, **arguments: Any) -> list[R]:
        return call_all(self.calls(task, **arguments))

    def to_users(self, values: Any, items: np.ndarray) -> np.ndarray:
        """Return, for each user, the sum over their pairs of the value times the item's row.

        ``values`` comes from `fill`, or is None for ones, which withheld pairs get too.
        """
        given = None if values is None else ByPair(values)
        return np.concatenate(self.map(_product, side=0, values=given, facing=items))

    def to_items(self, values: Any, users: np.ndarray) -> np.ndarray:
        """Like `to_users`, the other way round."""
        given = None if values is None else ByPair(values)
        parts = self.map(_product, side=1, values=given, facing=ByUser(users))
        return sum(parts, np.zeros((), users.dtype))

    def product_sums(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the sum over all pairs of their rows' dot product, and of its square."""
        return np.sum(self.map(_product_sums, users=ByUser(users), items=items), axis=0)

    def _own(self, k: int, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with each `ByUser` cut down to shard ``k``."""
        return {
            name: x.rows[self.users[k]] if isinstance(x, ByUser) else x
            for name, x in arguments.items()
        }


def _product(shard: Shard, side: int, values: np.ndarray | None, facing: np.ndarray) -> np.ndarray:
    pairs, size = (shard.rows(side), shard.rows(1 - side)), shard.shape[side]
    if values is None:
        return pair_sum(facing, shard.pairs(side), shard.pairs(1 - side), size)
    if facing.ndim == 1:
        return weighted_sums(values, facing, *pairs, size)
    return sparse_dot(values, facing, *pairs, size)


def _product_sums(shard: Shard, users: np.ndarray, items: np.ndarray) -> tuple[float, float]:
    products = shard.sampled(users, items)
    return products.sum(), products @ products


class LocalShards(Shards):
    """Shards for threads. The cuts depend on the pairs alone, so no sum depends on the threads.

    Pairs that are not in order of user make a single shard.
    """

    def __init__(self, whole: Shard) -> None:
        user_index, item_index, values, self.shape, _ = whole
        self._size = size = len(values)
        # Each shard works through all the items' rows once, which has to stay a small part of it.
        count = 2 ** int(np.log2(np.clip(size / max(40 * self.shape[1], 30_000), 1, 64)))
        users, pairs = [0, self.shape[0]], [0, size]
        if count > 1 and np.all(user_index[1:] >= user_index[:-1]):
            firsts = user_index[np.arange(1, count) * size // count]
            firsts = np.unique(firsts[firsts > user_index[0]])
            users = [0, *firsts.tolist(), self.shape[0]]
            pairs = [0, *user_index.searchsorted(firsts), size]
        self.users, self._pairs = (list(map(slice, cuts, cuts[1:])) for cuts in (users, pairs))
        self._each = [
            Shard(
                frozen(user_index[own] - np.int32(run.start)),
                frozen(item_index[own]),
                frozen(values[own]),
                (run.stop - run.start, self.shape[1]),
            )
            for own, run in zip(self._pairs, self.users, strict=True)
        ]

    def calls[R](self, task: Callable[..., R], /, **arguments: Any) -> list[Callable[[], R]]:
        by_pair = {name: x.values for name, x in arguments.items() if isinstance(x, ByPair)}
        return [
            partial(task, shard, **self._own(k, arguments) | {n: x[at] for n, x in by_pair.items()})
            for k, (shard, at) in enumerate(zip(self._each, self._pairs, strict=True))
        ]

    def fill(self, task: Callable[..., Any], dtype: type = float, /, **arguments: Any) -> Any:
        values: np.ndarray = np.empty(self._size, dtype)
        calls = self.calls(task, **arguments)
        in_parallel(lambda k: np.copyto(values[self._pairs[k]], calls[k]()), range(len(calls)))
        return values


def frozen(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. numba would compile again if only some data were read-only."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
