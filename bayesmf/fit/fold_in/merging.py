"""Add pairs to the training ratings, without keeping a copy of those."""

from dataclasses import fields, replace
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
    def of(cls, train: Ratings, rows: np.ndarray, side: str = "user") -> Self:
        """Return all that ``train`` holds of these of a side's rows."""
        mine = np.flatnonzero(np.isin(getattr(train, f"{side}_index"), rows))
        held = np.flatnonzero(np.isin(getattr(train, f"withheld_{side}_index"), rows))
        return cls(
            np.r_[train.user_index[mine], train.withheld_user_index[held]],
            np.r_[train.item_index[mine], train.withheld_item_index[held]],
            np.r_[train.values[mine], np.full(len(held), np.nan)],
            {name: x[np.r_[mine, 0 * held]] for name, x in train._columns.items()},
        )

    def take(self, at: np.ndarray) -> Self:
        columns = {name: x[at] for name, x in self.columns.items()}
        return type(self)(self.users[at], self.items[at], self.values[at], columns)

    def then(self, *older: Self) -> Self:
        """Join entries, in order of pair. A rating beats a withheld pair, then the new the old."""
        parts = self, *older
        users, items, values = (np.concatenate([part[k] for part in parts]) for k in range(3))
        # Ties are settled after the sort, since a stable one is several times slower.
        order, count = np.argsort(keys := pair_keys(users, items)), len(values)
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        keep = np.minimum.reduceat(order + count * np.isnan(values)[order], starts) % count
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
    if not isinstance(train, _Merged):
        return _Merged(train, returning, new)
    both = replace(_Merged(train._new, returning, new))
    return _Merged(train._old, np.union1d(train._returning, returning), both)


def _joined(name: str) -> Any:
    def get(self: "_Merged") -> Any:
        rows = self._dropped["withheld" in name]
        old, new = getattr(self._old, name), getattr(self._new, name)
        if isinstance(old, dict):
            return {key: _join(old[key], rows, new[key]) for key in old}
        return None if old is None else _join(old, rows, new)

    return property(get)


def _join(old: np.ndarray, dropped: np.ndarray, new: np.ndarray) -> np.ndarray:
    joined = np.concatenate([np.delete(old, dropped) if len(dropped) else old, new])
    joined.flags.writeable = False
    return joined


class _Merged(Ratings):
    """Shares the old arrays and joins each when asked, so that it holds only what is new.

    `dataclasses.replace` gives ordinary `Ratings`.
    """

    def __new__(cls, *_: Any, **given: Any) -> Any:
        return Ratings(**given) if given else object.__new__(cls)

    def __init__(self, old: Ratings, returning: np.ndarray, new: Ratings) -> None:
        vars(self).update({field.name: getattr(new, field.name) for field in fields(new)})
        self._old, self._returning, self._new = old, returning, new
        users = old.user_index, old.withheld_user_index
        self._dropped = [np.flatnonzero(np.isin(x, returning)) for x in users]

    user_index, item_index, values = map(_joined, ("user_index", "item_index", "values"))
    times, context = _joined("times"), _joined("context")
    withheld_user_index = _joined("withheld_user_index")
    withheld_item_index = _joined("withheld_item_index")

    def __len__(self) -> int:
        return len(self._old) - len(self._dropped[0]) + len(self._new)


def _fields(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {"times": columns.pop("time", None), "context": columns}
