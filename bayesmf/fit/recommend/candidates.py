"""What a list is chosen from: the same ids for every list, or a dict of each one's own."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.data import ids
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.recommend.top import request
from bayesmf.fit.record import Record
from bayesmf.runtime import options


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
