"""Which pairs a fit has seen, in its training or its validation ratings."""

import numpy as np
import pandas as pd

from bayesmf.data.pairs import Pairs
from bayesmf.data.ratings import Ratings
from bayesmf.data.tables.checks import pair_keys

_BLOCK = 1 << 18
_MIN_BITS, _MAX_BITS = 18, 28


def count_seen(train: Ratings, users: np.ndarray, items: np.ndarray) -> int:
    """Return how many of these pairs of positions have a rating in ``train``. -1 is unknown.

    The training pairs pass once through a sieve of the others, and only the few that it catches
    are looked up. They are never sorted, copied whole or put in a table.
    """
    known = (users >= 0) & (items >= 0)
    if not known.any():
        return 0
    users, items = users[known], items[known]
    asked = pd.Index(pair_keys(users, items)).unique()
    bits = min(max((16 * len(asked)).bit_length(), _MIN_BITS), _MAX_BITS)
    sieve = np.zeros(1 << bits, bool)

    def slots(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        mixed = users.astype(np.uint32) * np.uint32(2654435761) + items.astype(np.uint32)
        return mixed & np.uint32(len(sieve) - 1)

    sieve[slots(users, items)] = True
    seen = 0
    for start in range(0, len(train), _BLOCK):
        who, what = (x[start : start + _BLOCK] for x in (train.user_index, train.item_index))
        caught = np.flatnonzero(sieve.take(slots(who, what)))
        seen += int(np.sum(asked.get_indexer(pair_keys(who[caught], what[caught])) >= 0))
    return seen


def sketch(pairs: Pairs, size: int | None = None) -> np.ndarray:
    """Return a count sketch of the known pairs: each adds 1 or -1 to a sum that its hash picks.

    There are far fewer sums than pairs, so the pairs cannot be read back from them.
    """
    hashes = pd.util.hash_array(pair_keys(pairs.users, pairs.items)[~pairs.cold]).view(np.int64)
    size = size or int(np.clip(len(hashes) // 4, 16, 1024))
    return np.bincount(hashes % size, np.sign(hashes), size)


def resembles(pairs: Pairs, sums: np.ndarray) -> bool:
    """Return whether these are the pairs of a `sketch`, or share more than chance could explain."""
    own = sketch(pairs, len(sums))
    # Between sets with no pair in common, the cosine has an sd of one over the root of the size.
    cosine = min(6 / np.sqrt(len(sums)), 0.999)
    return bool(own @ sums > cosine * np.linalg.norm(own) * np.linalg.norm(sums))
