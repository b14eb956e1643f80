"""Add pairs to the training ratings, at the cost of one copy of them."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.tables.checks import pair_keys


class Entries(NamedTuple):
    """Pairs by position, each with a rating that is NaN if withheld, and any time and context."""

    users: np.ndarray
    items: np.ndarray
    values: np.ndarray
    columns: dict[str, np.ndarray]

    @classmethod
    def of(cls, train: Ratings, users: np.ndarray) -> Self:
        """Return all that ``train`` holds of these users."""
        mine = np.flatnonzero(np.isin(train.user_index, users))
        held = np.flatnonzero(np.isin(train.withheld_user_index, users))
        return cls(
            np.r_[train.user_index[mine], train.withheld_user_index[held]],
            np.r_[train.item_index[mine], train.withheld_item_index[held]],
            np.r_[train.values[mine], np.full(len(held), np.nan)],
            {name: x[np.r_[mine, 0 * held]] for name, x in train._columns.items()},
        )

    def then(self, *older: Self) -> Self:
        """Join entries, in order of pair. A rating beats a withheld pair, then the new the old."""
        parts = self, *older
        users, items, values = (np.concatenate([part[k] for part in parts]) for k in range(3))
        order = np.argsort(np.isnan(values), kind="stable")
        keep = order[np.unique(pair_keys(users, items)[order], return_index=True)[1]]
        columns = {
            x: np.concatenate([part.columns[x] for part in parts])[keep] for x in self.columns
        }
        return type(self)(users[keep], items[keep], values[keep], columns)

    def ratings(self, train: Ratings, users: pd.Index) -> Ratings:
        """Return only these entries, as ratings like ``train`` by the given users."""
        rated = ~np.isnan(self.values)
        return replace(
            train,
            users=users,
            user_index=self.users[rated],
            item_index=self.items[rated],
            values=self.values[rated],
            withheld_user_index=self.users[~rated],
            withheld_item_index=self.items[~rated],
            **_fields({name: x[rated] for name, x in self.columns.items()}),
        )


def merged(train: Ratings, returning: np.ndarray, new: Ratings) -> Ratings:
    """Return ``train`` without the ``returning`` users' pairs, and then ``new``."""
    mine, held = (
        np.flatnonzero(np.isin(x, returning)) for x in (train.user_index, train.withheld_user_index)
    )

    def join(old: np.ndarray, more: np.ndarray, rows: np.ndarray) -> Any:
        return np.concatenate([np.delete(old, rows) if len(rows) else old, more])

    dropped = dict.fromkeys(("user_index", "item_index", "values"), mine)
    dropped |= dict.fromkeys(("withheld_user_index", "withheld_item_index"), held)
    arrays = {x: join(getattr(train, x), getattr(new, x), rows) for x, rows in dropped.items()}
    columns = {name: join(x, new._columns[name], mine) for name, x in train._columns.items()}
    return replace(new, **arrays, **_fields(columns))


def _fields(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {"times": columns.pop("time", None), "context": columns}
