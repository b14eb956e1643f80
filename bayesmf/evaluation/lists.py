"""How good fits' lists are, and how varied, with standard errors over users."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.fit import ranking
from bayesmf.fit.ranking import Judged, Protocol
from bayesmf.fit.record import Record


def protocol_of(**given: Any) -> Protocol | None:
    """Return the rules for scoring lists, or None if no option asks for that."""
    given = {name: value for name, value in given.items() if value is not None}
    return Protocol(**given) if given else None


def predicting(records: Mapping[Hashable, Record], test: Ratings) -> dict[Hashable, Record]:
    """Return the fits whose ratings can be scored on this test."""
    return {name: x for name, x in records.items() if has_values(x.train) and has_values(test)}


def list_table(
    records: Mapping[Hashable, Record], test: Ratings, protocol: Protocol
) -> pd.DataFrame:
    """Return a row for each fit, in order. All are judged on the same users."""
    test, liked = ranking.listable(records.values(), test, protocol)
    rows, ndcgs = [], []
    for name, record in records.items():
        judged = ranking.judge(record, test, liked, protocol, repr(name))
        measures = {x: _mean(judged.by_user[x].to_numpy()) for x in ("ndcg", "recall")}
        measures["catalogue"] = _catalogue(judged, len(record.train.items))
        measures["popularity"] = _popularity(judged, record)
        row: dict[str, float] = {}
        for measure, (value, error) in measures.items():
            row |= {measure: value, f"{measure}_se": error}
        rows.append(row)
        ndcgs.append(judged.by_user["ndcg"].to_numpy())
    best = max(ndcgs, key=np.mean)
    table = pd.DataFrame(rows)
    table[["ndcg_diff", "ndcg_dse"]] = [_mean(each - best) for each in ndcgs]
    return table.assign(n_users=len(best))


def _mean(values: np.ndarray) -> tuple[float, float]:
    """Return a mean over users and its standard error."""
    if len(values) < 2:
        return (values[0] if len(values) else np.nan), np.nan
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values))


def _catalogue(judged: Judged, size: int) -> tuple[float, float]:
    """Return the share of the items that are on some list, and its jackknife standard error."""
    users, lists = len(judged.by_user), np.bincount(judged.item, minlength=size)
    # Leaving a user out loses the items that only they were given.
    lost = np.bincount(judged.row, lists[judged.item] == 1, users)
    return np.count_nonzero(lists) / size, (users - 1) * _mean(lost)[1] / size


def _popularity(judged: Judged, record: Record) -> tuple[float, float]:
    """Return the share of the training users who rated a listed item, on average."""
    shares = record.counts("item")[judged.item] / len(record.train.users)
    lengths = np.bincount(judged.row)
    return _mean(np.bincount(judged.row, shares)[lengths > 0] / lengths[lengths > 0])
