"""The best few candidates in each row of a matrix that is never held whole."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.data import ids
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.record import Record
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, share_out

BLOCK_ENTRIES = 1 << 20
"""How many entries of the matrix each thread holds at once."""

_MOST_ROWS = 1024
_BYTES_A_RESULT = 160


class Top(NamedTuple):
    """An entry for each pick, in order of row and then of rank, which counts from 1."""

    row: np.ndarray
    rank: np.ndarray
    column: np.ndarray
    score: np.ndarray

    @classmethod
    def none(cls) -> "Top":
        nothing = np.empty(0, np.intp)
        return cls(nothing, nothing, nothing, np.empty(0))


def top(scores_of: Callable[[slice], np.ndarray], shape: tuple[int, int], n: int) -> Top:
    """Pick each row's ``n`` highest scores above minus infinity. Ties go to the earlier column."""
    check_size(shape, n)
    n = min(n, shape[1])
    if not shape[0] * n:
        return Top.none()

    def pick(rows: slice) -> Top:
        scores = scores_of(rows)
        columns = _best_columns(scores, n)
        best = np.take_along_axis(scores, columns, axis=1)
        row, place = np.nonzero(best > -np.inf)
        return Top(rows.start + row, place + 1, columns[row, place], best[row, place])

    return Top(*map(np.concatenate, zip(*share_out(pick, row_blocks(shape)), strict=True)))


def discounted(
    scores: np.ndarray, discount: Callable[[np.ndarray, np.ndarray], np.ndarray], n: int
) -> np.ndarray:
    """Return the scores times ``discount(rows, columns)``, as far as each row's best ``n`` go.

    Scores are not negative and a discount is at most 1, so an entry whose score is below the
    ``n``-th best product so far cannot win. It is never discounted, and becomes minus infinity.
    """
    products, waiting = np.full(scores.shape, -np.inf), scores > -np.inf
    width, n = scores.shape[1], min(n, scores.shape[1])
    for depth in (3 * n, 12 * n, width):
        bar = np.partition(products, -n, axis=1)[:, -n, None]
        if depth < width:
            bar = np.maximum(bar, np.partition(scores, -depth, axis=1)[:, -depth, None])
        at = np.nonzero(waiting & (scores >= bar))
        if len(at[0]):
            products[at], waiting[at] = scores[at] * discount(*at), False
    return products


def check_size(shape: tuple[int, int], n: int) -> None:
    """Refuse lists that would not fit in memory."""
    options.whole("n", n)
    n = min(n, shape[1])
    # Asking the system takes a fifth of the time of one user's list.
    if (size := _BYTES_A_RESULT * shape[0] * n) > BLOCK_ENTRIES:
        memory.room_for(size, f"{shape[0]:,} lists of {n:,}", "Ask for fewer at a time.")


def row_blocks(shape: tuple[int, int]) -> list[slice]:
    # With few columns, the rows are still cut finely enough to be shared out.
    return blocks(shape[0], min(BLOCK_ENTRIES // max(shape[1], 1), _MOST_ROWS))


def request(known: pd.Index, wanted: Any, role: str) -> tuple[pd.Index, np.ndarray]:
    """Return one id, many, or all for None, without repeats, and their positions or -1."""
    if wanted is None:
        return known, np.arange(len(known))
    if getattr(wanted, "ndim", 1) > 1:
        raise DataError(f"Give one {role} or a list of them, not a table.")
    wanted = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
    if any(map(pd.api.types.is_list_like, wanted)):
        raise DataError(f"Give one {role} or a flat list of them.")
    codes, distinct = ids.encode(wanted)
    if (codes < 0).any():
        raise DataError(f"The {role} at position {codes.argmin()} of the request is missing.")
    asked = distinct[pd.unique(codes)]
    positions = ids.locate(known, asked)
    # Where they can, ids come back as the fit writes them.
    return (known[positions] if np.all(positions >= 0) else asked), positions


def known_request(known: pd.Index, wanted: Any, role: str) -> tuple[pd.Index, np.ndarray]:
    """Like `request`, and refuse an id that is not known."""
    asked, positions = request(known, wanted, role)
    if len(unknown := asked[positions < 0]):
        raise DataError(
            f"The model has no {role} {show(unknown[0])}. Its ids look like {show(known[0])}."
        )
    return asked, positions


def _best_columns(scores: np.ndarray, n: int) -> np.ndarray:
    last = np.partition(scores, -n, axis=1)[:, -n, None]
    chosen = scores >= last
    if len(crowded := np.flatnonzero(np.count_nonzero(chosen, axis=1) > n)):
        tied = scores[crowded] == last[crowded]
        surplus = np.count_nonzero(chosen[crowded], axis=1) - n
        chosen[crowded] &= ~tied | (tied[:, ::-1].cumsum(1)[:, ::-1] > surplus[:, None])
    columns = np.flatnonzero(chosen).reshape(-1, n) % scores.shape[1]
    order = np.argsort(-np.take_along_axis(scores, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def listed(candidates: Any) -> Any:
    """Return the candidates in a form that can be read more than once."""
    if isinstance(candidates, Mapping):
        is_many = pd.api.types.is_list_like
        return {key: list(x) if is_many(x) else [x] for key, x in candidates.items()}
    return list(candidates) if isinstance(candidates, Iterator) else candidates


def whose(wanted: Any, candidates: Any, role: str) -> Any:
    """Return who gets a list: those of a dict unless others are wanted, who must be in it."""
    if not isinstance(candidates, Mapping):
        return wanted
    keys = request(pd.Index([]), candidates, role)[0]
    asked, positions = request(keys, wanted, role)
    if len(lacking := asked[positions < 0]):
        raise DataError(f"The dict of candidates has no entry for the {role} {show(lacking[0])}.")
    return asked


def pooled(candidates: Any) -> Any:
    """Return the ids that are on offer to anyone."""
    return chain(*candidates.values()) if isinstance(candidates, Mapping) else candidates


def eligible(record: Record, candidates: Any, min_ratings: int, side: str = "item") -> np.ndarray:
    """Return the sorted positions of the candidates that have enough training ratings."""
    options.whole("min_ratings", min_ratings, 0)
    asked, items = request(getattr(record.train, f"{side}s"), pooled(candidates), side)
    if len(unknown := asked[items < 0]):
        warn(
            f"{len(unknown):,} of the {len(asked):,} candidates, such as {show(unknown[0])}, are "
            f"not among the model's {side}s, and were left out.",
            DataWarning,
        )
    items = np.sort(items[items >= 0])
    if not min_ratings or not len(items):
        return items
    counts = record.counts(side)[items]
    if counts.max() < min_ratings:
        cause = f"No {side} on offer has over {counts.max():,} ratings, so the lists are empty."
        warn(cause, DataWarning, "Lower {min_ratings}.")
    return items[counts >= min_ratings]


def offers(candidates: Any, rows: pd.Index, columns: pd.Index) -> sparse.csr_array | None:
    """Return which of the ids in ``columns`` a dict offers to each in ``rows``. A list has None."""
    if not isinstance(candidates, Mapping):
        return None
    row = ids.locate(rows, candidates).repeat([len(x) for x in candidates.values()])
    column = ids.locate(columns, pooled(candidates))
    known, shape = (row >= 0) & (column >= 0), (len(rows), len(columns))
    return sparse.csr_array((known[known], (row[known], column[known])), shape)
