"""How many of the items that users went on to like are at the top of their lists."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.tables.checks import pair_keys
from bayesmf.errors import DataError
from bayesmf.fit.predict import estimates, scoring
from bayesmf.fit.recommend.unrated import batches, best_items
from bayesmf.fit.record import Record
from bayesmf.runtime import options


def score(
    record: Record, test: Any, k: int, threshold: float | None, among: Literal["unrated", "test"]
) -> pd.Series:
    train = record.train
    options.whole("k", k)
    options.choice("among", among, ("unrated", "test"))
    if threshold is None:
        threshold = train.scale[0] + 0.75 * (train.scale[1] - train.scale[0])
    options.number("threshold", threshold, *train.scale)
    test = scoring.ratings_for([record], test)
    liked = test.values >= threshold
    wanted = np.bincount(test.user_index[liked], minlength=len(test.users))
    if not len(judged := np.flatnonzero(wanted)):
        raise DataError(f"No test rating reaches {threshold:g}. Lower the threshold.")

    pairs = scoring.locate_unseen(record, test)
    if among == "test":
        # Ties go by id, since the order of the file could give the ratings away.
        order = np.lexsort((test.item_index, -estimates.means(record, pairs), test.user_index))
        who = test.user_index[order]
        rank = np.arange(len(who)) - np.searchsorted(who, who) + 1
        hit = liked[order] & (rank <= k)
    else:
        who, rank, what = _top_unrated(record, ids.locate(train.users, test.users[judged]), k)
        who, reachable = judged[who], liked & (pairs.items >= 0)
        good = pair_keys(test.user_index[reachable], pairs.items[reachable])
        hit = np.isin(pair_keys(who, what), good)

    hits = np.bincount(who, hit, len(wanted))[judged]
    gain = np.bincount(who, hit / np.log2(rank + 1), len(wanted))[judged]
    possible = np.minimum(wanted[judged], min(k, len(test)))
    ideal = np.cumsum(1 / np.log2(np.arange(possible.max()) + 2))[possible - 1]
    each = {"precision": hits / k, "recall": hits / wanted[judged], "ndcg": gain / ideal}
    return pd.Series({name: x.mean() for name, x in each.items()} | {"n_users": len(judged)})


def _top_unrated(record: Record, users: np.ndarray, k: int) -> np.ndarray:
    """Return each pick's position in ``users``, its rank and its item."""
    items, scorer, found = np.arange(len(record.train.items)), record.predictor.matrix, []
    for rows, parts in batches(record, users, len(items)):
        fetched = [part.result() for part in parts]
        # Withheld pairs stay in the running, since they may be the test pairs themselves.
        picks = best_items(record, scorer, users[rows], items, k, fetched, keep_withheld=True)
        found.append((rows.start + picks.row, picks.rank, picks.column))
    return np.hstack(found)
