"""Which ids a list is for, which it may hold, and the best few of those."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import sparse

from bayesmf.data import Ratings, as_pairs, ids
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.record import Record
from bayesmf.model.blocks import OTHER
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, share_out

BLOCK_SCORES = 1 << 20
"""How many scores each thread holds at once."""

_MOST_ROWS = 1024
_BYTES_A_PICK = 160

type Exact = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From some entries' rows, columns and upper bounds to their scores."""


def look_up(known: pd.Index, wanted: Any, side: str) -> tuple[pd.Index, np.ndarray]:
    """Return one id, many, or all for None, without repeats, and their positions or -1."""
    if wanted is None:
        return known, np.arange(len(known))
    if getattr(wanted, "ndim", 1) > 1:
        raise DataError(f"Give one {side} or a list of them, not a table.")
    wanted = list(wanted) if is_list_like(wanted) else [wanted]
    if any(map(is_list_like, wanted)):
        raise DataError(f"Give one {side} or a flat list of them.")
    codes, distinct = ids.encode(wanted)
    if (codes < 0).any():
        raise DataError(f"The {side} at position {codes.argmin()} of the request is missing.")
    asked = distinct[pd.unique(codes)]
    positions = ids.locate(known, asked)
    # Where they can, ids come back as the fit writes them.
    return (known[positions] if np.all(positions >= 0) else asked), positions


def look_up_known(record: Record, wanted: Any, side: str) -> tuple[pd.Index, np.ndarray]:
    """Like `look_up` among a fit's users or items, and refuse an id that is not one."""
    options.choice("side", side, ("user", "item"))
    asked, positions = look_up(known := getattr(record.train, f"{side}s"), wanted, side)
    if len(unknown := asked[positions < 0]):
        raise DataError(
            f"The model has no {side} {show(unknown[0])}. Its ids look like {show(known[0])}."
        )
    return asked, positions


class Selection:
    """Ids for every list alike, or each list's own: a dict, or pairs of a user and an item.

    ``pool`` has the ids of this ``side``. If lists have their own, ``owners`` says whose each is,
    and ``keys`` who has any, or has an empty entry.
    """

    def __init__(self, given: Any, side: str) -> None:
        self.pool = given = list(given) if isinstance(given, Iterator) else given
        self.keys: Any = None
        if isinstance(given, Mapping):
            each = [list(x) if is_list_like(x) else [x] for x in given.values()]
            self.keys, self.pool = list(given), list(chain(*each))
            self.owners: Any = [key for key, x in zip(given, each, strict=True) for _ in x]
        elif _holds_pairs(given):
            pairs = as_pairs(given)
            self.pool, self.owners = pairs.pop(side), pairs.iloc[:, 0]
            self.keys = self.owners.unique()

    def matrix(self, rows: pd.Index, columns: pd.Index) -> sparse.csr_array | None:
        """Return which ids of ``columns`` each of ``rows`` has as its own, if lists have any."""
        if self.keys is None:
            return None
        row, column = ids.locate(rows, self.owners), ids.locate(columns, self.pool)
        known, shape = (row >= 0) & (column >= 0), (len(rows), len(columns))
        return sparse.csr_array((known[known], (row[known], column[known])), shape)

    def holds(self, ratings: Ratings) -> np.ndarray:
        """Return which of the ratings' pairs are selected, where the ids are items."""
        if (own := self.matrix(ratings.users, ratings.items)) is not None:
            return own[ratings.user_index, ratings.item_index]
        return np.isin(ratings.item_index, look_up(ratings.items, self.pool, "item")[1])


def _holds_pairs(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return bool(given) and all(isinstance(x, tuple) and len(x) == 2 for x in given)
    return isinstance(given, Ratings) or hasattr(given, "columns")


class Grid(NamedTuple):
    """Users by items, as positions. Only any ``offers`` may be listed, and no ``vetoes``."""

    users: np.ndarray
    items: np.ndarray
    offers: sparse.csr_array | None = None
    vetoes: sparse.csr_array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)

    def part(self, rows: slice) -> "Grid":
        own = (None if x is None else x[rows] for x in (self.offers, self.vetoes))
        return Grid(self.users[rows], self.items, *own)

    def pairs(self, row: np.ndarray, column: np.ndarray) -> Pairs:
        return Pairs(self.users[row], self.items[column])

    def transposed_pairs(self, item: np.ndarray, user: np.ndarray) -> Pairs:
        return self.pairs(user, item)


class Candidates:
    """What lists of this ``side`` may hold: those ``offered``, or any for None, less the others."""

    def __init__(
        self, offered: Any, min_ratings: int = 0, exclude: Any = None, side: str = "item"
    ) -> None:
        options.whole("min_ratings", min_ratings, 0)
        self.min_ratings, self.side = min_ratings, side
        self.offered = Selection(offered, side)
        self.excluded = Selection([] if exclude is None else exclude, side)

    def whose(self, wanted: Any) -> Any:
        """Return who gets a list: those with their own candidates, or some of those."""
        if (keys := self.offered.keys) is None:
            return wanted
        side = OTHER[self.side]
        asked, positions = look_up(look_up(pd.Index([]), keys, side)[0], wanted, side)
        if len(lacking := asked[positions < 0]):
            raise DataError(f"The candidates have no entry for the {side} {show(lacking[0])}.")
        return asked

    def eligible(self, record: Record) -> np.ndarray:
        """Return the sorted positions of those that the fit knows from enough ratings."""
        known = getattr(record.train, f"{(side := self.side)}s")
        asked, positions = look_up(known, self.offered.pool, side)
        if len(unknown := asked[positions < 0]):
            warn(
                f"{len(unknown):,} of the {len(asked):,} candidates, such as {show(unknown[0])}, "
                f"are not among the model's {side}s, and were left out.",
                DataWarning,
            )
        positions = self._not_excluded(known, np.sort(positions[positions >= 0]))
        if not self.min_ratings or not len(positions):
            return positions
        counts = record.counts(side)[positions]
        if (most := counts.max()) < self.min_ratings:
            cause = f"No {side} on offer has over {most:,} ratings, so the lists are empty."
            warn(cause, DataWarning, "Lower {min_ratings}.")
        return positions[counts >= self.min_ratings]

    def _not_excluded(self, known: pd.Index, positions: np.ndarray) -> np.ndarray:
        if isinstance(pool := self.excluded.pool, list) and not pool:
            return positions
        barred = _look_up_meant(known, pool, f"{self.side} to exclude")
        return positions[~np.isin(positions, barred)] if self.excluded.keys is None else positions

    def grid(self, record: Record, asked: pd.Index, positions: np.ndarray) -> Grid:
        """Return the pairs that may be on the lists of these ids, which have these positions."""
        listed = self.eligible(record)
        columns = getattr(record.train, f"{self.side}s")[listed]
        own = [x.matrix(asked, columns) for x in (self.offered, self.excluded)]
        if (keys := self.excluded.keys) is not None and np.all(ids.locate(asked, keys) < 0):
            owners = getattr(record.train, f"{OTHER[self.side]}s")
            _look_up_meant(owners, keys, f"{OTHER[self.side]} with exclusions")
        if self.side == "item":
            return Grid(positions, listed, *own)
        return Grid(listed, positions, *(None if x is None else x.T.tocsr() for x in own))


def _look_up_meant(known: pd.Index, given: Any, what: str) -> np.ndarray:
    """Return the ids' positions, with a warning if none is known."""
    asked, positions = look_up(known, given, what)
    if len(positions) and positions.max() < 0:
        warn(
            f"No {what}, such as {show(asked[0])}, is among the model's, whose ids look like "
            f"{show(known[0])}. Is the id written another way?",
            DataWarning,
        )
    return positions


class Top(NamedTuple):
    """An entry for each pick, in order of row and then of rank, which counts from 1."""

    row: np.ndarray
    rank: np.ndarray
    column: np.ndarray
    score: np.ndarray

    @staticmethod
    def of(row: np.ndarray, column: np.ndarray, score: np.ndarray, n: int) -> "Top":
        """Pick the ``n`` highest of these entries in each row. Ties go to the earlier entry."""
        order = np.lexsort((-score, row))
        rank = 1 + np.arange(len(row)) - np.searchsorted(row[order], row[order])
        kept = order[rank <= n]
        return Top(row[kept], rank[rank <= n], column[kept], score[kept])

    def merged(self, later: "Top", n: int) -> "Top":
        """Return the best of these picks and of those from later columns."""
        row, _, column, score = map(np.concatenate, zip(self, later, strict=True))
        return Top.of(row, column, score, n)


NO_PICKS = Top(np.arange(0), np.arange(0), np.arange(0), np.empty(0))


def top(
    scores_of: Callable[[slice], np.ndarray],
    shape: tuple[int, int],
    n: int,
    exact: Exact | None = None,
) -> Top:
    """Pick each row's ``n`` highest scores above minus infinity, a block of rows at a time.

    Ties go to the earlier column. Where scores are costly, ``scores_of`` gives upper bounds and
    ``exact`` the scores themselves. An entry whose bound is below the ``n``-th best score so far
    cannot win, and is never scored.
    """
    check_size(shape, n)
    width, n = shape[1], min(n, shape[1])

    def pick(rows: slice) -> Top:
        scores = scores_of(rows)
        if exact is not None:
            bounds, scores = scores, np.full(scores.shape, -np.inf)
            waiting = np.ones(scores.shape, bool)
            for depth in (3 * n, 12 * n, width):
                bar = np.maximum(_nth(scores, n), _nth(bounds, depth))
                row, column = at = np.nonzero(waiting & (bounds >= bar))
                if len(row):
                    scores[at], waiting[at] = exact(rows.start + row, column, bounds[at]), False
        row, column = np.divmod(np.flatnonzero(scores >= _nth(scores, n)), width)
        return Top.of(rows.start + row, column, scores[row, column], n)

    if not shape[0] * n:
        return NO_PICKS
    return Top(*map(np.concatenate, zip(*share_out(pick, row_blocks(shape)), strict=True)))


def _nth(scores: np.ndarray, n: int) -> np.ndarray:
    """Return a finite bar for each row, which its ``n`` highest scores reach."""
    found = np.partition(scores, -n, axis=1)[:, -n, None] if n < scores.shape[1] else -np.inf
    return np.maximum(found, np.finfo(scores.dtype).min)


def check_size(shape: tuple[int, int], n: int) -> None:
    """Refuse lists that would not fit in memory."""
    options.whole("n", n)
    n = min(n, shape[1])
    # Asking the system takes a fifth of the time of one user's list.
    if (size := _BYTES_A_PICK * shape[0] * n) > BLOCK_SCORES:
        memory.room_for(size, f"{shape[0]:,} lists of {n:,}", "Ask for fewer at a time.")


def row_blocks(shape: tuple[int, int]) -> list[slice]:
    # With few columns, the rows are still cut finely enough to be shared out.
    return blocks(shape[0], min(BLOCK_SCORES // max(shape[1], 1), _MOST_ROWS))
