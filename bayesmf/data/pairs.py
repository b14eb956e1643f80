"""Who rates what, and in which context: all that a model is asked about."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_pairs, ids
from bayesmf.data.tables import times
from bayesmf.data.tables.table import select, to_pandas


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
        users, items = (
            ids.locate(train.users, asked["user"]),
            ids.locate(train.items, asked["item"]),
        )
        return cls(users, items, found)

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
    if (
        "time" in columns
        and "time" in (table := select(whole, dict.fromkeys(("user", "item", "time")))).columns
    ):
        found["time"] = times.parse(table, cure="Write times as 2024-01-31 or as numbers.")
    return frame.assign(**found)
