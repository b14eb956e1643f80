"""Judge a table of lists that anyone made, by the rules for a fit's own."""

from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_pairs, ids
from bayesmf.data.pairs import Pairs
from bayesmf.data.table import to_pandas
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.entries import is_rated
from bayesmf.fit.record import Record
from bayesmf.fit.scoring import Judged, ListProtocol
from bayesmf.fit.top import Top


def judge(
    table: Any,
    record: Record | None,
    test: Ratings,
    liked: np.ndarray,
    protocol: ListProtocol,
    name: str,
) -> Judged:
    """Count the hits in a table. Any ``record`` says what users have, and numbers the items."""
    listed, (judged, wanted) = _in_order(table, name), protocol.wanted(test, liked)
    rows = ids.locate(test.users[judged], listed.users)[listed.user_index]
    if len(lacking := np.setdiff1d(np.arange(len(judged)), rows)):
        warn(
            f"{name} has no list for {len(lacking):,} of the {len(judged):,} test users, such as "
            f"{show(test.users[judged[lacking[0]]])}. They count as having no hits.",
            DataWarning,
        )
    allowed, known = (rows >= 0) & protocol.offered(listed), np.full(len(listed), -1)
    if record is not None:
        pairs = Pairs.locate(record.train, listed)
        known = pairs.items
        allowed &= protocol.rule.repeats | ~is_rated(record, pairs)
        allowed &= np.append(record.counts("item"), 0)[known] >= protocol.candidates.min_ratings
    at = np.flatnonzero(allowed)
    row, rank, at, _ = Top.of(rows[at], at, -at, protocol.k)
    good = ids.pair_keys(test.user_index[liked], test.item_index[liked])
    items = ids.locate(test.items, listed.items)[listed.item_index[at]]
    hit = np.isin(ids.pair_keys(judged[row], items), good)
    return Judged(protocol.measures(row, rank, hit, wanted), row, known[at])


def _in_order(table: Any, name: str) -> Ratings:
    """Return the pairs from the best, each once."""
    frame = to_pandas(table, "(user, item)")
    columns = {str(x).lower(): x for x in frame.columns}
    if by := next((x for x in ("rank", "score") if x in columns), None):
        values = pd.to_numeric(frame[columns[by]], errors="coerce").to_numpy(float)
        if np.isnan(values).any():
            raise DataError(f"Every {by} in the lists of {name} must be a number.")
        frame = frame.iloc[np.argsort(values if by == "rank" else -values, kind="stable")]
    if frame.empty:
        raise DataError(f"{name} holds no lists.")
    return Ratings.from_pairs(as_pairs(frame).drop_duplicates())
