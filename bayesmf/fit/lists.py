"""Each user's best items, each item's best users, and the whole matrix of predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf.choice.base import Choices
from bayesmf.data.distributed.parts import Part
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataWarning, show, warn
from bayesmf.fit import estimates, rules
from bayesmf.fit.record import Record
from bayesmf.fit.rules import RankBy, batches, best_items, holding, unrated_scores
from bayesmf.fit.top import (
    Top,
    check_size,
    discounted,
    eligible,
    known_request,
    listed,
    offers,
    request,
    row_blocks,
    top,
    whose,
)
from bayesmf.runtime import cluster, memory
from bayesmf.runtime.threads import share_out

type _Piece = tuple[pd.Index, np.ndarray, sparse.csr_array | None, list[Part]]
"""Some users' ids and positions, any candidates of their own, and their ratings on a cluster."""


@dataclass(frozen=True)
class _Query:
    """All that decides a user's list."""

    record: Record
    items: np.ndarray
    n: int
    discovery: float
    rank_by: RankBy
    ci_prob: float | None
    include_noise: bool
    seed: int | None


def recommend(
    record: Record,
    users: Any,
    *,
    n: int,
    candidates: Any,
    min_ratings: int,
    discovery: float,
    rank_by: RankBy,
    ci_prob: float | None,
    include_noise: bool,
    seed: int | None,
    client: Any,
) -> pd.DataFrame:
    cluster.check(client)
    train = record.train
    rules.check(record, rank_by, discovery)
    estimates.warn_if_no_interval(record, ci_prob)
    if record.is_posterior:
        ci_prob = estimates.probability(ci_prob)  # a worker's default may be another
    candidates = listed(candidates)
    asked, users = request(train.users, whose(users, candidates, "user"), "user")
    if len(users) and users.max() < 0:
        warn(
            f"No user asked for, such as {show(asked[0])}, is in the training ratings, whose ids "
            f"look like {show(train.users[0])}. Every list is the prior's. Is the id written "
            "another way? If the user is new, fold their ratings in.",
            DataWarning,
        )
    items = eligible(record, candidates, min_ratings)
    check_size((len(users), len(items)), n)
    query = _Query(record, items, n, discovery, rank_by, ci_prob, include_noise, seed)
    own = offers(candidates, asked, train.items[items])

    def piece(rows: slice, parts: list[Any]) -> _Piece:
        return asked[rows], users[rows], None if own is None else own[rows], parts

    if client is None:
        lists = [
            _lists(query, piece(rows, [part.result() for part in parts]))
            for rows, parts in batches(record, users, len(items))
        ]
    else:
        runs = batches(record, users, len(items), 4 * max(sum(client.nthreads().values()), 1))
        pieces = [piece(*run) for run in runs]
        # The groups repeat the predictor's arrays, and would each be sent.
        query = replace(query, record=replace(record, groups={}, sharded=None))
        lists = cluster.run(client, _lists, query, pieces)
    return pd.concat(lists, ignore_index=True)


def _lists(query: _Query, piece: _Piece) -> pd.DataFrame:
    asked, users, own, fetched = piece
    record = holding(query.record, fetched)
    rule = rules.rule_of(
        record,
        discovery=query.discovery,
        rank_by=query.rank_by,
        ci_prob=query.ci_prob,
        include_noise=query.include_noise,
        seed=query.seed,
    )
    barred = record.rated, record.withheld
    picks = best_items(record, rule, users, query.items, query.n, barred, own)
    who, what = users[picks.row], query.items[picks.column]
    columns = described(record, Pairs(who, what), picks.score, query.ci_prob, query.include_noise)
    head = {"user": asked[picks.row], "rank": picks.rank, "item": record.train.items[what]}
    return pd.DataFrame(head | columns | {"known_user": who >= 0})


def described(
    record: Record, pairs: Pairs, score: np.ndarray, ci_prob: float | None, include_noise: bool
) -> estimates.Columns:
    """Return what a list says of its pairs, which were ranked by ``score``."""
    columns = {} if record.choices is None else {"score": score.astype(float)}
    if record.choices is None and not record.is_posterior:
        columns["mean"] = np.clip(score.astype(float), *record.train.scale)
    elif has_values(record.train):
        columns |= estimates.estimates(record, pairs, ci_prob, include_noise)
    return columns


def to_dense(record: Record) -> xr.DataArray:
    train = record.train
    shape = len(train.users), len(train.items)
    what = f"A matrix of {shape[0]:,} users by {shape[1]:,} items"
    memory.room_for(8 * shape[0] * shape[1], what, "Use recommend or predict instead.")
    users, items, dense = np.arange(shape[0]), np.arange(shape[1]), np.empty(shape)

    def fill(rows: slice) -> None:
        dense[rows] = record.predictor.matrix(users[rows], items)
        dense[rows].clip(*train.scale, out=dense[rows])

    share_out(fill, row_blocks(shape))
    return xr.DataArray(dense, {"user": train.users, "item": train.items}, ("user", "item"), "mean")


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
