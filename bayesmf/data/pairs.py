"""Who rates what, and in which context: all that a model is asked about."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmf.data import checks, ids
from bayesmf.data.ratings import Ratings, as_pairs
from bayesmf.data.table import Table, select, to_pandas
from bayesmf.runtime.threads import blocks


@dataclass(frozen=True)
class Pairs:
    """Positions among the training ids, with -1 for an unknown id.

    ``columns`` holds whatever else the model's terms read of each pair, such as its ``"time"``.
    Those named ``"user"`` and ``"item"`` hold the ids themselves, and so tell unknown ones apart.
    """

    users: np.ndarray
    items: np.ndarray
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, ratings: Ratings, columns: Collection[str] = ()) -> Self:
        """Return the pairs that are rated, with those of the columns that the ratings have."""
        found = {name: x for name, x in ratings._columns.items() if name in columns}
        for side in (x for x in ("user", "item") if x in columns):
            found[side] = getattr(ratings, f"{side}s").to_numpy()[getattr(ratings, f"{side}_index")]
        return cls(ratings.user_index, ratings.item_index, found)

    @classmethod
    def locate(cls, train: Ratings, asked: Any, columns: Collection[str] = ()) -> Self:
        """Like `of`, for other ratings or a table, numbered as in ``train``."""
        if isinstance(asked, Ratings):
            users = ids.locate(train.users, asked.users)[asked.user_index]
            items = ids.locate(train.items, asked.items)[asked.item_index]
            return cls(users, items, cls.of(asked, columns).columns)
        found = {name: asked[name].to_numpy() for name in columns if name in asked}
        users = ids.locate(train.users, asked["user"])
        return cls(users, ids.locate(train.items, asked["item"]), found)

    @property
    def cold(self) -> np.ndarray:
        """Whether each pair has an unknown user or item."""
        return (self.users < 0) | (self.items < 0)

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, at: np.ndarray | slice) -> Self:
        columns = {name: x[at] for name, x in self.columns.items()}
        return type(self)(self.users[at], self.items[at], columns)


def pair_table(asked: Any, columns: Collection[str]) -> pd.DataFrame:
    """Return `as_pairs`, with those of the columns that ``asked`` has."""
    frame = as_pairs(asked)
    if not columns:
        return frame
    if isinstance(asked, Ratings):
        return frame.assign(**Pairs.of(asked, columns).columns)
    whole = to_pandas(asked, "(user, item)")
    found = {name: whole[name].to_numpy() for name in columns if name in whole}
    if "time" in columns:
        table = select(whole, dict.fromkeys(("user", "item", "time")))
        if "time" in table.columns:
            cure = "Write times as 2024-01-31 or as numbers."
            found["time"] = checks.time_column(table, cure=cure)
    return frame.assign(**found)


def weights_in(columns: Any) -> np.ndarray:
    """Return a table's column ``"weight"``, checked as that of ratings is."""
    column = pd.Series(np.asarray(columns["weight"]), name="weight")
    return checks.weight_column(Table({"weight": column}, "The table", "row {}".format))


def count_seen(train: Ratings, users: np.ndarray, items: np.ndarray) -> int:
    """Return how many of these pairs of positions have a rating in ``train``. -1 is unknown.

    The training pairs pass once through a sieve of the others, and only the few that it catches
    are looked up: several times as fast as looking up all.
    """
    known = (users >= 0) & (items >= 0)
    if not known.any():
        return 0
    users, items = users[known], items[known]
    asked = pd.Index(ids.pair_keys(users, items)).unique()
    seen = np.zeros(len(asked) + 1, bool)  # the last takes the -1 of a pair that is not asked for
    sieve = np.zeros(1 << min(max((16 * len(asked)).bit_length(), 18), 28), bool)

    def slots(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        mixed = users.astype(np.uint32) * np.uint32(2654435761) + items.astype(np.uint32)
        return mixed & np.uint32(len(sieve) - 1)

    sieve[slots(users, items)] = True
    for rows in blocks(len(train), 1 << 18):
        who, what = train.user_index[rows], train.item_index[rows]
        caught = np.flatnonzero(sieve.take(slots(who, what)))
        seen[asked.get_indexer(ids.pair_keys(who[caught], what[caught]))] = True
    return int(seen[:-1].sum())


def sketch(pairs: Pairs, size: int | None = None) -> np.ndarray:
    """Return a count sketch of the known pairs: each adds 1 or -1 to a sum that its hash picks.

    There are far fewer sums than pairs, so the pairs cannot be read back from them.
    """
    hashes = pd.util.hash_array(ids.pair_keys(pairs.users, pairs.items)[~pairs.cold]).view(np.int64)
    size = size or int(np.clip(len(hashes) // 4, 16, 1024))
    return np.bincount(hashes % size, np.sign(hashes), size)


def resembles(pairs: Pairs, sums: np.ndarray) -> bool:
    """Return whether these are the pairs of a `sketch`, or share more than chance could explain."""
    own = sketch(pairs, len(sums))
    # Between sets with no pair in common, the cosine has an sd of one over the root of the size.
    cosine = min(6 / np.sqrt(len(sums)), 0.999)
    return bool(own @ sums > cosine * np.linalg.norm(own) * np.linalg.norm(sums))
