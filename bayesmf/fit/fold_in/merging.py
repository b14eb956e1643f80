"""Add pairs to the training ratings, at the cost of one copy of them."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.tables.checks import pair_keys


class Entries(NamedTuple):
    """Pairs by position, each with a rating that is NaN if withheld, and a time."""

    users: np.ndarray
    items: np.ndarray
    values: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, train: Ratings, users: np.ndarray) -> Self:
        """Return all that ``train`` holds of these users."""
        mine = np.flatnonzero(np.isin(train.user_index, users))
        held = np.flatnonzero(np.isin(train.withheld_user_index, users))
        return cls(
            np.r_[train.user_index[mine], train.withheld_user_index[held]],
            np.r_[train.item_index[mine], train.withheld_item_index[held]],
            np.r_[train.values[mine], np.full(len(held), np.nan)],
            times_of(train, np.r_[mine, 0 * held]),
        )

    def then(self, *older: Self) -> Self:
        """Join entries, in order of pair. A rating beats a withheld pair, then the new the old."""
        users, items, values, _ = joined = [
            np.concatenate(x) for x in zip(self, *older, strict=True)
        ]
        order = np.argsort(np.isnan(values), kind="stable")
        keep = order[np.unique(pair_keys(users, items)[order], return_index=True)[1]]
        return type(self)(*(column[keep] for column in joined))

    def ratings(self, train: Ratings, users: pd.Index) -> Ratings:
        """Return only these entries, as ratings like ``train`` by the given users."""
        rated = ~np.isnan(self.values)
        return replace(
            train,
            users=users,
            user_index=self.users[rated],
            item_index=self.items[rated],
            values=self.values[rated],
            times=None if train.times is None else self.times[rated],
            withheld_user_index=self.users[~rated],
            withheld_item_index=self.items[~rated],
        )


def times_of(ratings: Ratings, rows: np.ndarray) -> np.ndarray:
    return np.zeros(len(rows)) if ratings.times is None else ratings.times[rows]


def merged(train: Ratings, returning: np.ndarray, new: Ratings) -> Ratings:
    """Return ``train`` without the ``returning`` users' pairs, and then ``new``."""
    mine, held = (
        np.flatnonzero(np.isin(x, returning)) for x in (train.user_index, train.withheld_user_index)
    )
    dropped = dict.fromkeys(("user_index", "item_index", "values", "times"), mine)
    dropped |= dict.fromkeys(("withheld_user_index", "withheld_item_index"), held)
    arrays = {
        name: np.concatenate([np.delete(old, rows) if len(rows) else old, getattr(new, name)])
        for name, rows in dropped.items()
        if (old := getattr(train, name)) is not None
    }
    return replace(new, **arrays)  # type: ignore[arg-type]
