"""The rated pairs cut into runs of whole users, so that threads can share a pass over them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesmf.ops.kernels import sampled_dot, sparse_dot
from bayesmf.threads import in_parallel


class Shard(NamedTuple):
    """A run of pairs and the run of their users, from whose first ``user_index`` counts."""

    pairs: slice | np.ndarray
    users: slice
    user_index: np.ndarray
    item_index: np.ndarray

    def sampled(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the dot product of each pair's rows."""
        return sampled_dot(users[self.users], items, self.user_index, self.item_index)


class Shards:
    """The cuts depend on the pairs alone, so no sum depends on the number of threads.

    Pairs that are not in order of user make a single shard.
    """

    def __init__(
        self, user_index: np.ndarray, item_index: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.shape, self.size = shape, len(user_index)
        # Each shard works through all the items' rows once, which has to stay a small part of it.
        count = 2 ** int(np.log2(np.clip(self.size / max(40 * shape[1], 30_000), 1, 64)))
        users, pairs = [0, shape[0]], [0, self.size]
        if count > 1 and np.all(user_index[1:] >= user_index[:-1]):
            firsts = user_index[np.arange(1, count) * self.size // count]
            firsts = np.unique(firsts[firsts > user_index[0]])
            users, pairs = [0, *firsts, shape[0]], [0, *user_index.searchsorted(firsts), self.size]
        self.each = []
        for own_pairs, own_users in zip(
            map(slice, pairs, pairs[1:]), map(slice, users, users[1:]), strict=True
        ):
            local = user_index[own_pairs] - np.int32(own_users.start)
            self.each.append(
                Shard(own_pairs, own_users, frozen(local), frozen(item_index[own_pairs]))
            )

    def fill(self, of_shard: Callable[[Shard], np.ndarray], dtype: type = float) -> np.ndarray:
        """Return one value a pair. Temporaries are no larger than a shard."""
        values: np.ndarray = np.empty(self.size, dtype)
        in_parallel(lambda shard: np.copyto(values[shard.pairs], of_shard(shard)), self.each)
        return values

    def to_users(self, values: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return, for each user, the sum over their pairs of the value times the item's row."""

        def of_shard(shard: Shard) -> np.ndarray:
            size = int(shard.users.stop - shard.users.start)
            return sparse_dot(values[shard.pairs], items, shard.user_index, shard.item_index, size)

        return np.vstack(in_parallel(of_shard, self.each))

    def to_items(self, values: np.ndarray, users: np.ndarray) -> np.ndarray:
        """Like `to_users`, the other way round."""

        def of_shard(shard: Shard) -> np.ndarray:
            pairs = shard.item_index, shard.user_index
            return sparse_dot(values[shard.pairs], users[shard.users], *pairs, self.shape[1])

        return sum(in_parallel(of_shard, self.each), np.zeros((), users.dtype))


def frozen(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. numba would compile again if only some data were read-only."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
