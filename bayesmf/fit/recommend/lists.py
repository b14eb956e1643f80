"""Each user's best items, and the whole matrix of predictions."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data.distributed.parts import Part
from bayesmf.data.pairs import Pairs
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.predict import estimates
from bayesmf.fit.recommend.top import check_size, request, row_blocks
from bayesmf.fit.recommend.unrated import Scorer, batches, best_items
from bayesmf.fit.record import Record
from bayesmf.runtime import cluster, memory, options
from bayesmf.runtime.threads import blocks, share_out

type RankBy = Literal["mean", "lower", "thompson"]


@dataclass(frozen=True)
class _Query:
    """All that decides a user's list."""

    record: Record
    items: np.ndarray
    n: int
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
    rank_by: RankBy,
    ci_prob: float | None,
    include_noise: bool,
    seed: int | None,
    client: Any,
) -> pd.DataFrame:
    cluster.check(client)
    train = record.train
    options.choice("rank_by", rank_by, ("mean", "lower", "thompson"))
    if rank_by != "mean" and not record.is_posterior:
        raise DataError(f"Ranking by {rank_by!r} needs a posterior. Sample the model for one.")
    estimates.warn_if_no_interval(record, ci_prob)
    if record.is_posterior:
        ci_prob = estimates.probability(ci_prob)  # a worker's default may be another
    asked, users = request(train.users, users, "user")
    if len(users) and users.max() < 0:
        warn(
            f"No user asked for, such as {show(asked[0])}, is in the training ratings, whose ids "
            f"look like {show(train.users[0])}. Every list is the prior's. Is the id written "
            "another way? If the user is new, fold their ratings in.",
            DataWarning,
        )
    items = _candidates(train.items, candidates)
    check_size((len(users), len(items)), n)
    query = _Query(record, items, n, rank_by, ci_prob, include_noise, seed)
    if client is None:
        lists = [
            _lists(query, (asked[rows], users[rows], [part.result() for part in parts]))
            for rows, parts in batches(record, users, len(items))
        ]
    else:
        runs = batches(record, users, len(items), 4 * max(sum(client.nthreads().values()), 1))
        pieces = [(asked[rows], users[rows], parts) for rows, parts in runs]
        # The groups repeat the predictor's arrays, and would each be sent.
        query = replace(query, record=replace(record, groups={}, sharded=None))
        lists = cluster.run(client, _lists, query, pieces)
    return pd.concat(lists, ignore_index=True)


def _lists(query: _Query, piece: tuple[pd.Index, np.ndarray, list[Part]]) -> pd.DataFrame:
    record, (asked, users, fetched) = query.record, piece
    scorer: Scorer = record.predictor.matrix
    if query.rank_by == "lower":
        scorer = _lower_bound(record, estimates.tails_of(query.ci_prob)[0], query.include_noise)
    elif query.rank_by == "thompson":
        scorer = _thompson(record, query.seed)
    picks = best_items(record, scorer, users, query.items, query.n, fetched)
    who, what = users[picks.row], query.items[picks.column]
    if record.is_posterior:
        columns = estimates.estimates(record, Pairs(who, what), query.ci_prob, query.include_noise)
    else:
        columns = {"mean": np.clip(picks.score.astype(float), *record.train.scale)}
    head = {"user": asked[picks.row], "rank": picks.rank, "item": record.train.items[what]}
    return pd.DataFrame(head | columns | {"known_user": who >= 0})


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


def _candidates(known: pd.Index, candidates: Any) -> np.ndarray:
    asked, items = request(known, candidates, "item")
    if len(unknown := asked[items < 0]):
        warn(
            f"{len(unknown):,} of the {len(asked):,} candidates, such as {show(unknown[0])}, are "
            "not among the model's items, and were left out.",
            DataWarning,
        )
    return np.sort(items[items >= 0])


def _lower_bound(record: Record, tail: float, include_noise: bool) -> Scorer:
    predictor = record.predictor

    def scorer(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        bounds = np.empty((len(users), len(items)))
        for some in blocks(len(items), estimates.BLOCK_ENTRIES // predictor.draws):
            for row, user in enumerate(users):
                predictive = predictor.predictive(
                    Pairs(np.full_like(items[some], user), items[some])
                )
                if include_noise:
                    bounds[row, some] = predictive.quantile(tail)
                else:
                    bounds[row, some] = np.quantile(predictive.expected, tail, axis=0)
        return bounds

    return scorer


def _thompson(record: Record, seed: int | None) -> Scorer:
    # A user's draw depends on the seed alone, and not on who else is in the request.
    rng, predictor = options.generator(seed), record.predictor
    draws = rng.integers(predictor.draws, size=len(record.train.users) + 1)

    def scorer(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = np.empty((len(users), len(items)))
        for draw in np.unique(draws[users]):
            rows = draws[users] == draw
            scores[rows] = predictor.matrix_under(draw, users[rows], items)
        return scores

    return scorer
