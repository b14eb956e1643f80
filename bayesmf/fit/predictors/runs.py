"""The products of rows under each draw, for pairs that come in long runs of one user.

A user's pairs are cut into groups of one size. A group's products are then a small matrix times
a vector, and a draw's rows are fetched from memory once for all the pairs.
"""

from collections.abc import Callable

import numpy as np

from bayesmf.data.pairs import Pairs
from bayesmf.runtime.threads import blocks, share_out

_GROUP = 16
_GROUPS_AT_ONCE = 256
_DRAWS_A_TASK = 16
_FEW_PAIRS = 4096

type Packed = Callable[[str, np.ndarray, slice], np.ndarray]


def are_long(pairs: Pairs) -> bool:
    """Return whether there are enough pairs for each user and item for `products` to pay."""
    if len(pairs) < _FEW_PAIRS:
        return False
    users, items = (len(np.unique(index)) for index in (pairs.users, pairs.items))
    return len(pairs) >= max(_GROUP // 2 * users, 2 * items)


def products(packed: Packed, pairs: Pairs, draws: int, dtype: np.dtype) -> np.ndarray:
    """Return the products of ``packed`` rows, with shape (draw, pair), for pairs in user order."""
    users, firsts, counts = np.unique(pairs.users, return_index=True, return_counts=True)
    items, places = np.unique(pairs.items, return_inverse=True)
    groups = -(-counts // _GROUP)
    owners = np.arange(len(users)).repeat(groups)
    slots = np.arange(len(pairs)) + ((groups.cumsum() - groups) * _GROUP - firsts).repeat(counts)
    members = np.zeros((len(owners), _GROUP), np.intp)  # any item will do to fill a last group
    members.flat[slots] = places
    result = np.empty((draws, len(pairs)), dtype)

    def fill(some: slice) -> None:
        padded = np.empty((*members.shape, 1), dtype)
        for draw in range(some.start, some.stop):
            left = packed("user", users, slice(draw, draw + 1))[0].take(owners, 0)[..., None]
            right = packed("item", items, slice(draw, draw + 1))[0]
            for at in blocks(len(owners), _GROUPS_AT_ONCE):
                np.matmul(right.take(members[at], 0), left[at], out=padded[at])
            result[draw] = padded.take(slots)

    share_out(fill, blocks(draws, _DRAWS_A_TASK))
    return result
