"""The ratings and pairs that a user gives to a fit: checked against it, and added to its own."""

from dataclasses import fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_new_ratings, as_pairs, features, ids
from bayesmf.data.feedback import as_new_pairs, has_values
from bayesmf.data.ids import pair_keys
from bayesmf.data.pairs import Pairs, pair_table
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.record import Record
from bayesmf.model.context import numbers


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


_BATCH = 10
"""So many pairs are unlikely all to be by new users of new items."""


def arrivals(
    record: Record, given: Any, withheld: Any, new_items: bool
) -> tuple[pd.Index, pd.Index, Entries]:
    """Return the fit's users and its items, with any new ones after them, and the entries."""
    train, parts, columns = record.train, [], record.train._columns
    if given is None and withheld is None:
        return train.users, train.items, Entries.of(train, np.array([], int))
    if given is not None:
        ratings = as_new_ratings(given) if has_values(train) else as_new_pairs(given)
        _check_values(record, ratings.values)
        _check_numbering(train, ratings)
        users, items = (
            ratings.users[np.r_[ratings.user_index, ratings.withheld_user_index]],
            ratings.items[np.r_[ratings.item_index, ratings.withheld_item_index]],
        )
        values = np.r_[ratings.values, np.full(len(users) - len(ratings), np.nan)]
        parts.append(pd.DataFrame({"user": users, "item": items, "rating": values}))
        columns = _context(train, given) | _times(record, ratings)
    if withheld is not None:
        parts.append(as_pairs(withheld).assign(rating=np.nan))
    new = parts[0]
    if len(parts) > 1:  # as objects, since pandas would round a long integer joined to floats
        new = pd.concat([part.astype({"user": object, "item": object}) for part in parts])
    if new_items:
        _warn_if_unconnected(train, new)
    catalogue = ids.extend(train.items, new["item"]) if new_items else train.items
    items = ids.locate(catalogue, new["item"])
    if (unknown := items < 0).any():
        warn(
            f"{unknown.sum():,} of the {len(new):,} pairs were left out, since the model does not "
            f"know their items, such as {show(new['item'][unknown].iloc[0])}. A user with no other "
            "pair stays unknown.",
            DataWarning,
            "Add the items with {new_items} or {item_features}, or refit.",
        )
    # A withheld pair's time and context are not kept, so any will do.
    columns = {name: np.resize(x[: len(new)], len(new))[~unknown] for name, x in columns.items()}
    users = ids.extend(train.users, (new := new[~unknown])["user"])
    positions = ids.locate(users, new["user"])
    return users, catalogue, Entries(positions, items[~unknown], new["rating"].to_numpy(), columns)


def _warn_if_unconnected(train: Ratings, new: pd.DataFrame) -> None:
    known = ids.locate(train.users, new["user"]), ids.locate(train.items, new["item"])
    if len(new) >= _BATCH and np.max(known) < 0:
        warn(
            f"The {len(new):,} new pairs share no user and no item with the model, whose ids look "
            f"like {show(train.users[0])} and {show(train.items[0])}. Are the columns swapped, or "
            "the ids written another way?",
            DataWarning,
        )


def _times(record: Record, ratings: Ratings) -> dict[str, np.ndarray]:
    """Return the ratings' times or, if they have none like the training ratings', the latest."""
    train = record.train
    if (old := train.times) is None:
        return {}
    if ratings.times is not None and (ratings.times.dtype.kind == "M") == (old.dtype.kind == "M"):
        return {"time": ratings.times if has_values(train) else _latest(train, ratings)}
    if ratings.times is None and "time" in ratings.source_columns:  # each is a gap
        return {"time": np.full(len(ratings), None, old.dtype if old.dtype.kind == "M" else float)}
    if "time" in record.predictor.columns:
        raise DataError("This model needs each rating's time, written like its training ratings'.")
    return {"time": np.full(len(ratings), np.nanmax(old))}


def _latest(train: Ratings, clicks: Ratings) -> np.ndarray:
    """Return each click's time, or that of the same pair in training if it is later."""
    new, times = Pairs.locate(train, clicks), np.asarray(clicks.times)
    old = Entries.of(train, new.users)
    rated = old.take(~np.isnan(old.values))
    known = pd.Series(rated.columns["time"], pair_keys(rated.users, rated.items))
    before = known.reindex(pair_keys(new.users, new.items)).to_numpy()
    later = (before > times) | (pd.isna(times) & pd.notna(before))
    return np.where(later, before, times) if later.any() else times


def _check_numbering(train: Ratings, new: Ratings) -> None:
    """Row 0 of another matrix could be a new user. Its columns line up if none is lacking."""
    for side, matrix in new._numbering.items():
        known, given = getattr(train, f"{side}s"), getattr(new, f"{side}s")
        lined_up = side == "item" and len(given) >= len(known)
        if lined_up or train._numbering.get(side) == matrix:
            continue
        if len(shared := given[ids.locate(known, given) >= 0]):
            raise DataError(
                f"The new ratings' {side}s are only numbered by their place in a matrix, and the "
                f"model knows {side} {shared[0]} already. Give from_dense or from_sparse their ids "
                f"as {side}s=, or pass ratings.to_frame() if the numbers are the ids."
            )


def _context(train: Ratings, given: Any) -> dict[str, np.ndarray]:
    if not train.context:
        return {}
    table = pair_table(given, train.context)
    if missing := ", ".join(show(name) for name in train.context if name not in table):
        warn(f"The new ratings have no context {missing}, so it is left as a gap.", DataWarning)
    table = table.reindex(columns=list(train.context))
    return {
        name: numbers(table[name].to_numpy(), name)
        if old.dtype.kind == "f"
        else features.labels(table[name]).to_numpy(object, na_value=None)
        for name, old in train.context.items()
    }


def _check_values(record: Record, values: np.ndarray) -> None:
    low, high = record.train.scale
    if len(outside := values[(values < low) | (values > high)]):
        raise DataError(
            f"The rating {outside[0]:.15g} is outside the model's scale, "
            f"{low:.15g} to {high:.15g}.",
            "Correct it, or refit with {scale:(low, high)} wide enough for it.",
        )
    levels = None if (model := record.factor_model) is None else model.likelihood.support
    if levels is not None and len(between := values[~np.isin(values, levels)]):
        raise DataError(
            f"The rating {between[0]:g} is not one of this ordinal model's levels: "
            f"{', '.join(f'{level:g}' for level in levels)}. To allow it, fit the model with "
            'likelihood="censored".'
        )
