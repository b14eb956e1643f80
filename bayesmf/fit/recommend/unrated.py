"""Rank the items that users have not rated, wherever their ratings lie."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bayesmf.data.distributed.parts import Part, joined
from bayesmf.errors import DataWarning, warn
from bayesmf.fit.recommend.top import Top, row_blocks, top
from bayesmf.fit.record import Record
from bayesmf.runtime.threads import blocks

type Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]

MOST_USERS_A_BATCH = 20_000
"""Sharded ratings are fetched for this many users at a time."""


def batches(
    record: Record, users: np.ndarray, items: int, at_least: int = 1
) -> Iterator[tuple[slice, list[Any]]]:
    """Yield runs of ``users``, each with futures of those of their ratings that a cluster holds.

    Runs are whole blocks of `top`, so no score depends on their number.
    """
    size = -(-len(users) // at_least)
    if record.totals is not None:
        size = min(size, MOST_USERS_A_BATCH)
    block = max(row_blocks((len(users), items))[0].stop, 1)
    for rows in blocks(len(users), -(-size // block) * block):
        if (futures := record.request(users[rows])) is None:
            warn(
                "This fit's training ratings were on a cluster that it no longer reaches, so "
                "items that a user rated may be listed. Fold in all of a user's ratings first.",
                DataWarning,
            )
        yield rows, futures or []


def best_items(
    record: Record,
    scorer: Scorer,
    users: np.ndarray,
    items: np.ndarray,
    n: int,
    fetched: Sequence[Part],
    *,
    keep_withheld: bool = False,
) -> Top:
    """Rank ``items`` for each user, leaving out the record's pairs and the ``fetched`` ones."""
    seen = [record.rated] if keep_withheld else [record.rated, record.withheld]
    if fetched:
        seen.append(record.pairs(*joined(fetched)[:2]))
    column_of = np.full(len(record.train.items), -1)
    column_of[items] = np.arange(len(items))

    def scores_of(rows: slice) -> np.ndarray:
        scores = scorer(users[rows], items)
        for pairs in seen:
            row, item = pairs[users[rows]].tocoo().coords
            listed = column_of[item] >= 0
            scores[row[listed], column_of[item[listed]]] = -np.inf
        return scores

    return top(scores_of, (len(users), len(items)), n)
