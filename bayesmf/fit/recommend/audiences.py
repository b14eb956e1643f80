"""Each item's best users."""

from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.pairs import Pairs
from bayesmf.fit.predict import estimates
from bayesmf.fit.recommend import rules
from bayesmf.fit.recommend.candidates import eligible, listed, offers, whose
from bayesmf.fit.recommend.lists import described
from bayesmf.fit.recommend.top import Top, check_size, discounted, known_request, row_blocks, top
from bayesmf.fit.recommend.unrated import batches, holding, unrated_scores
from bayesmf.fit.record import Record


def recommend_users(
    record: Record, item: Any, n: int, candidates: Any, ci_prob: float | None
) -> pd.DataFrame:
    estimates.warn_if_no_interval(record, ci_prob)
    candidates = listed(candidates)
    asked, items = known_request(record.train.items, whose(item, candidates, "item"), "item")
    users = eligible(record, candidates, 0, "user")
    check_size((len(items), len(users)), n)
    # A model of choices scores a user's whole catalogue at once, so users come a block at a time.
    width = len(items) if record.choices is None else len(record.train.items)
    offered, best = offers(candidates, asked, record.train.users), Top.none()
    for run, futures in batches(record, users, width):
        rule = rules.rule_of(own := holding(record, [x.result() for x in futures]))
        scores_of = unrated_scores(own, rule, items, (own.rated, own.withheld))
        for rows in row_blocks((run.stop - run.start, width)) if len(users) else ():
            some = users[run][rows]
            scores = scores_of(some).T
            if offered is not None:
                scores[~offered[:, some].toarray()] = -np.inf
            best = _merged(best, _best_of(scores, rule, some, items, n), n)
    who, what = best.column, items[best.row]
    head = {"item": asked[best.row], "rank": best.rank, "user": record.train.users[who]}
    return pd.DataFrame(head | described(record, Pairs(who, what), best.score, ci_prob, True))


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
