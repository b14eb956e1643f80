"""Rank the items that users have not rated, wherever their ratings lie."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from bayesmf.data.distributed.parts import Part, joined
from bayesmf.data.pairs import Pairs
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fold_in.merging import Entries, merged
from bayesmf.fit.recommend.rules import Rule
from bayesmf.fit.recommend.top import Top, discounted, request, row_blocks, top
from bayesmf.fit.record import Record
from bayesmf.runtime import options
from bayesmf.runtime.threads import blocks

MOST_USERS_A_BATCH = 20_000
"""Sharded ratings are fetched for this many users at a time."""


def eligible(record: Record, candidates: Any, min_ratings: int, side: str = "item") -> np.ndarray:
    """Return the sorted positions of the candidates that have enough training ratings."""
    options.whole("min_ratings", min_ratings, 0)
    asked, items = request(getattr(record.train, f"{side}s"), candidates, side)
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
            if record.choices is not None:
                raise DataError(
                    "This fit ranks by what each user chose, and that was on a cluster that it no "
                    "longer reaches. Fold in all of a user's ratings first."
                )
            warn(
                "This fit's training ratings were on a cluster that it no longer reaches, so "
                "items that a user rated may be listed. Fold in all of a user's ratings first.",
                DataWarning,
            )
        yield rows, futures or []


def holding(record: Record, fetched: Sequence[Part]) -> Record:
    """Return the record with all the pairs of the users that a run of `batches` fetched."""
    if not fetched:
        return record
    train, theirs = record.train, Entries(*joined(fetched), {})
    own = theirs.ratings(train, train.users)
    return replace(record, train=replace(merged(train, np.unique(theirs.users), own)))


def best_items(
    record: Record,
    rule: Rule,
    users: np.ndarray,
    items: np.ndarray,
    n: int,
    barred: Sequence[sparse.csr_array],
) -> Top:
    """Rank ``items`` for each user, leaving out the ``barred`` pairs."""
    unrated = unrated_scores(record, rule, items, barred)

    def scores_of(rows: slice) -> np.ndarray:
        scores = unrated(users[rows])
        if (discount := rule.discount) is None:
            return scores
        return discounted(scores, lambda row, at: discount(Pairs(users[rows][row], items[at])), n)

    return top(scores_of, (len(users), len(items)), n)


def unrated_scores(
    record: Record,
    rule: Rule,
    items: np.ndarray,
    barred: Sequence[sparse.csr_array],
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from users to their scores of ``items``: minus infinity if left out."""
    column_of = np.full(len(record.train.items), -1)
    column_of[items] = np.arange(len(items))

    def scores_of(users: np.ndarray) -> np.ndarray:
        scores = rule.scorer(users, items)
        for pairs in barred:
            row, item = pairs[users].tocoo().coords
            listed = column_of[item] >= 0
            scores[row[listed], column_of[item[listed]]] = -np.inf
        return scores

    return scores_of
