"""Rank the items that users have not rated, wherever their ratings lie."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from bayesmf.data.distributed.parts import Part, joined
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.fold_in.merging import Entries, merged
from bayesmf.fit.recommend.rules import Rule
from bayesmf.fit.recommend.top import Top, discounted, row_blocks, top
from bayesmf.fit.record import Record
from bayesmf.runtime.threads import blocks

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
            raise DataError(
                "This fit cannot tell what its users rated, since that was on a cluster that it no "
                "longer reaches. Fold in all of a user's ratings first: "
                "fit.fold_in(their_ratings).recommend(user)."
            )
        yield rows, futures


def holding(record: Record, fetched: Sequence[Part]) -> Record:
    """Return the record with all the pairs of the users that a run of `batches` fetched."""
    if not fetched:
        return record
    train, theirs = record.train, Entries(*joined(fetched), {})
    own = theirs.ratings(train, train.users)
    return replace(record, train=replace(merged(train, np.unique(theirs.users), own)))


def is_rated(record: Record, pairs: Pairs) -> np.ndarray:
    """Return which pairs have a training rating, among those kept or on a cluster in reach."""
    found, users = np.zeros(len(pairs), bool), np.unique(pairs.users)
    for rows in blocks(len(users), MOST_USERS_A_BATCH if record.sharded else len(users)):
        own = holding(record, [part.result() for part in record.request(users[rows]) or ()])
        found |= own.rated[pairs.users, pairs.items] & ~pairs.cold
    return found


def best_items(
    record: Record,
    rule: Rule,
    users: np.ndarray,
    items: np.ndarray,
    n: int,
    barred: Sequence[sparse.csr_array],
    offers: sparse.csr_array | None,
) -> Top:
    """Rank ``items`` for each user, or their row of ``offers``, but not the ``barred`` pairs."""
    unrated = unrated_scores(record, rule, items, barred)

    def scores_of(rows: slice) -> np.ndarray:
        scores = unrated(users[rows])
        if offers is not None:
            scores[~offers[rows].toarray()] = -np.inf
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
