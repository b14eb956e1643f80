"""Each user's best items, and the whole matrix of predictions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf.data.distributed.parts import Part
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.data.tables.table import show
from bayesmf.errors import DataWarning, warn
from bayesmf.fit.predict import estimates
from bayesmf.fit.recommend import rules
from bayesmf.fit.recommend.candidates import eligible, listed, offers, whose
from bayesmf.fit.recommend.rules import RankBy
from bayesmf.fit.recommend.top import check_size, request, row_blocks
from bayesmf.fit.recommend.unrated import batches, best_items, holding
from bayesmf.fit.record import Record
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
