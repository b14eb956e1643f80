"""A fit's own ratings, user by user: adding to them, and fetching those on a cluster."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.data.ids import pair_keys
from bayesmf.data.pairs import Pairs
from bayesmf.distributed import Triples, cluster, joined
from bayesmf.errors import DataError
from bayesmf.fit.record import Record
from bayesmf.fit.top import row_blocks
from bayesmf.runtime.threads import blocks

MOST_USERS_A_BATCH = 20_000
"""Sharded ratings are fetched for this many users at a time."""


class Entries(NamedTuple):
    """Pairs by position, each with a rating that is NaN if withheld, and any other columns."""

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

    def in_order(self) -> Self:
        """Return the entries in order of pair."""
        return self.take(np.argsort(pair_keys(self.users, self.items)))

    def over(self, older: Self, *, repeats: bool = False) -> Self:
        """Join entries, in order of pair. A rating beats a withheld pair, then the new the old.

        With ``repeats``, every rated entry stays.
        """
        users, items, values = map(np.concatenate, zip(self[:3], older[:3], strict=True))
        # Ties are settled after the sort, since a stable one is several times slower.
        order, count = np.argsort(keys := pair_keys(users, items)), len(values)
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        keep = np.minimum.reduceat(order + count * np.isnan(values)[order], starts) % count
        if repeats:
            keep = np.union1d(keep, np.flatnonzero(~np.isnan(values)))
        columns = {name: np.r_[x, older.columns[name]] for name, x in self.columns.items()}
        return type(self)(users, items, values, columns).take(keep)

    def ratings(self, train: Ratings, users: pd.Index | None = None) -> Ratings:
        """Return only these entries, as ratings like ``train``, whose ``users`` may be more."""
        rated = ~np.isnan(self.values)
        context = {name: x[rated] for name, x in self.columns.items()}
        ends = np.r_[train.scale, self.values[rated]]  # one may set a record
        return replace(
            train,
            scale=(float(ends.min()), float(ends.max())),
            users=train.users if users is None else users,
            user_index=self.users[rated],
            item_index=self.items[rated],
            values=self.values[rated],
            withheld_user_index=self.users[~rated],
            withheld_item_index=self.items[~rated],
            times=context.pop("time", None),
            weights=None if train.weights is None else context.pop("weight"),
            context=context,
        )


def with_entries(train: Ratings, users: pd.Index, new: Entries) -> Ratings:
    """Return ``train`` with these entries by ``users``, who are its own and then any new ones."""
    both = new.over(Entries.of(train, new.users), repeats=not has_values(train))
    return merged(train, new.users, both.ratings(train, users))


def merged(train: Ratings, returning: np.ndarray, new: Ratings) -> Ratings:
    """Return ``train`` without the ``returning`` users' pairs, and then ``new``."""
    if not isinstance(train, _Merged):
        return _Merged(train, returning, new)
    both = replace(_Merged(train._new, returning, new))
    return _Merged(train._old, np.union1d(train._returning, returning), both)


def _joined_field(name: str) -> Any:
    def get(self: "_Merged") -> Any:
        def join(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            dropped = self._dropped["withheld" in name]
            both = np.concatenate([np.delete(old, dropped) if len(dropped) else old, new])
            both.flags.writeable = False
            return both

        old, new = getattr(self._old, name), getattr(self._new, name)
        if isinstance(old, dict):
            return {key: join(old[key], new[key]) for key in old}
        return None if old is None else join(old, new)

    return property(get)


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

    user_index, item_index, values = map(_joined_field, ("user_index", "item_index", "values"))
    times, weights, context = map(_joined_field, ("times", "weights", "context"))
    withheld_user_index = _joined_field("withheld_user_index")
    withheld_item_index = _joined_field("withheld_item_index")

    def __len__(self) -> int:
        return len(self._old) - len(self._dropped[0]) + len(self._new)


def at_hand(record: Record, users: np.ndarray, *, required: bool = True) -> Record:
    """Return the record with all of these users' pairs, fetched if a cluster holds them.

    Unless they are ``required``, a fit that no longer reaches its cluster comes back as it is.
    """
    return _with_parts(record, cluster.gather(_requested(record, users, required)))


def map_batches[R](
    task: Callable[[Record, slice], R],
    record: Record,
    users: np.ndarray,
    items: int,
    client: Any = None,
) -> Iterable[R]:
    """Return ``task(record, batch)`` for runs of ``users``, each with their pairs `at_hand`.

    Runs are whole blocks of the scores of so many ``items``, so no score depends on their number.
    """
    tasks = 1 if client is None else 4 * cluster.thread_count(client)
    size, block = -(-len(users) // tasks), max(row_blocks((len(users), items))[0].stop, 1)
    if record.totals is not None:
        size = min(size, MOST_USERS_A_BATCH)
    batches = blocks(len(users), -(-size // block) * block)
    if client is None:
        return (task(at_hand(record, users[batch]), batch) for batch in batches)
    pieces = [(batch, _requested(record, users[batch], required=True)) for batch in batches]
    # The groups repeat the predictor's arrays, and would each be sent.
    return cluster.run(client, _on_worker, (task, replace(record, groups={}, sharded=None)), pieces)


def is_rated(record: Record, pairs: Pairs) -> np.ndarray:
    """Return which pairs have a training rating, among those kept or on a cluster in reach."""
    found, users = np.zeros(len(pairs), bool), np.unique(pairs.users)
    for batch in blocks(len(users), MOST_USERS_A_BATCH if record.sharded else len(users)):
        found |= at_hand(record, users[batch], required=False).rated[pairs.users, pairs.items]
    return found & ~pairs.cold


def _requested(record: Record, users: np.ndarray, required: bool) -> list[Any]:
    if (request := record.request(users)) is None and required:
        raise DataError(
            "This fit cannot tell what its users rated, since that was on a cluster that it no "
            "longer reaches. Fold in all of a user's ratings first: fit.fold_in(their_ratings)."
        )
    return request or []


def _with_parts(record: Record, parts: Sequence[Triples]) -> Record:
    if not parts:
        return record
    theirs = Entries(*joined(parts), {})
    train = merged(record.train, np.unique(theirs.users), theirs.ratings(record.train))
    return replace(record, train=replace(train))


def _on_worker(
    shared: tuple[Callable[..., Any], Record], piece: tuple[slice, list[Triples]]
) -> Any:
    (task, record), (batch, parts) = shared, piece
    return task(_with_parts(record, parts), batch)
