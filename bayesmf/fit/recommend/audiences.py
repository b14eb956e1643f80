"""Each item's best users."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.data.pairs import Pairs
from bayesmf.fit.choices.base import Choices
from bayesmf.fit.predict import estimates
from bayesmf.fit.recommend import rules
from bayesmf.fit.recommend.candidates import eligible, listed, offers, whose
from bayesmf.fit.recommend.lists import described
from bayesmf.fit.recommend.top import Top, check_size, discounted, known_request, row_blocks, top
from bayesmf.fit.recommend.unrated import batches, holding, unrated_scores
from bayesmf.fit.record import Record

type Offers = sparse.csr_array | None

_FEW_ITEMS = 20
"""Among the lists of more, nearly every user is a contender for one."""


def recommend_users(
    record: Record, item: Any, n: int, candidates: Any, ci_prob: float | None
) -> pd.DataFrame:
    estimates.warn_if_no_interval(record, ci_prob)
    candidates = listed(candidates)
    asked, items = known_request(record.train.items, whose(item, candidates, "item"), "item")
    users = eligible(record, candidates, 0, "user")
    check_size((len(items), len(users)), n)
    offered, best = offers(candidates, asked, record.train.users), Top.none()
    for run, futures in batches(record, users, _width(record, items)):
        own, some = holding(record, [x.result() for x in futures]), users[run]
        if own.choices is not None and 0 < len(items) <= min(_FEW_ITEMS, len(some) // (12 * n)):
            some = _contenders(own, own.choices, some, items, n, offered)
        best = _merged(best, _best_among(own, some, items, n, offered), n)
    who, what = best.column, items[best.row]
    head = {"item": asked[best.row], "rank": best.rank, "user": record.train.users[who]}
    return pd.DataFrame(head | described(record, Pairs(who, what), best.score, ci_prob, True))


def _width(record: Record, items: np.ndarray) -> int:
    """A model of choices scores a user's whole catalogue at once."""
    return len(items) if record.choices is None else len(record.train.items)


def _scores(
    record: Record, rule: rules.Rule, users: np.ndarray, items: np.ndarray, offered: Offers
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of users, and their scores with a row for each item, before any discount."""
    scores_of = unrated_scores(record, rule, items, (record.rated, record.withheld))
    for rows in row_blocks((len(users), _width(record, items))) if len(users) else ():
        scores = scores_of(users[rows]).T
        if offered is not None:
            scores[~offered[:, users[rows]].toarray()] = -np.inf
        yield users[rows], scores


def _best_among(
    record: Record, users: np.ndarray, items: np.ndarray, n: int, offered: Offers
) -> Top:
    rule, best = rules.rule_of(record), Top.none()
    for some, scores in _scores(record, rule, users, items, offered):
        best = _merged(best, _best_of(scores, rule, some, items, n), n)
    return best


def _contenders(
    record: Record, choices: Choices, users: np.ndarray, items: np.ndarray, n: int, offered: Offers
) -> np.ndarray:
    """Return the users whose ceiling for some item passes a score that ``n`` others have."""
    ceilings = rules.Rule(partial(choices.ceilings, record.interactions))
    hopes = np.hstack([x for _, x in _scores(record, ceilings, users, items, offered)])
    if (discount := rules.rule_of(record).discount) is not None:
        row, column = np.indices(hopes.shape).reshape(2, -1)
        hopes *= discount(Pairs(users[column], items[row])).reshape(hopes.shape)
    leaders = np.unique(top(lambda rows: hopes[rows], hopes.shape, 3 * n).column)
    found = _best_among(record, users[leaders], items, n, offered)
    bars = np.full(len(items), -np.inf)
    bars[found.row[found.rank == n]] = found.score[found.rank == n]
    return users[(hopes > bars[:, None]).any(0)]


def _best_of(
    scores: np.ndarray, rule: rules.Rule, users: np.ndarray, items: np.ndarray, n: int
) -> Top:
    if (discount := rule.discount) is not None and len(items):
        scores = discounted(scores, lambda row, at: discount(Pairs(users[at], items[row])), n)
    picks = top(lambda rows: scores[rows], (len(items), len(users)), n)
    return picks._replace(column=users[picks.column])


def _merged(first: Top, second: Top, n: int) -> Top:
    row, _, column, score = map(np.concatenate, zip(first, second, strict=True))
    order = np.lexsort((column, -score, row))
    rank = 1 + np.arange(len(row)) - np.searchsorted(row[order], row[order])
    kept = order[rank <= n]
    return Top(row[kept], rank[rank <= n], column[kept], score[kept])
