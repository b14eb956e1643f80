"""Each user's best items, and the whole matrix of predictions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf import options
from bayesmf.data.tables import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.results import prediction
from bayesmf.results.record import Record
from bayesmf.results.top import Top, request, row_blocks, top
from bayesmf.threads import blocks, share_out

type RankBy = Literal["mean", "lower", "thompson"]
type Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]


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
) -> pd.DataFrame:
    train = record.train
    options.choice("rank_by", rank_by, ("mean", "lower", "thompson"))
    if rank_by != "mean" and not record.is_posterior:
        raise DataError(f"Ranking by {rank_by!r} needs a posterior. Sample the model for one.")
    prediction.warn_if_no_interval(record, ci_prob)
    scorer: Scorer = record.predictor.matrix
    if record.is_posterior:
        tail = prediction.tails_of(ci_prob)[0]
        if rank_by == "lower":
            scorer = _lower_bound(record, tail, include_noise)
        elif rank_by == "thompson":
            scorer = _thompson(record, seed)
    asked, users = request(train.users, users, "user")
    if len(users) and users.max() < 0:
        warn(
            f"No user asked for, such as {show(asked[0])}, is in the training ratings, whose ids "
            f"look like {show(train.users[0])}. Every list is the prior's. Is the id written "
            "another way? If the user is new, fold their ratings in.",
            DataWarning,
        )
    items = _candidates(train.items, candidates)
    picks = best_items(scorer, users, items, n, (record.rated, record.withheld))
    who, what = users[picks.row], items[picks.column]
    if record.is_posterior:
        columns = prediction.estimates(record, who, what, ci_prob, include_noise)
    else:
        columns = {"mean": np.clip(picks.score.astype(float), *train.scale)}
    head = {"user": asked[picks.row], "rank": picks.rank, "item": train.items[what]}
    return pd.DataFrame(head | columns | {"known_user": who >= 0})


def best_items(
    scorer: Scorer, users: np.ndarray, items: np.ndarray, n: int, seen: Sequence[sparse.csr_array]
) -> Top:
    """Rank ``items`` for each user, leaving out the pairs that are in any of ``seen``."""
    column_of = np.full(seen[0].shape[1], -1)
    column_of[items] = np.arange(len(items))

    def scores_of(rows: slice) -> np.ndarray:
        scores = scorer(users[rows], items)
        for pairs in seen:
            row, item = pairs[users[rows]].tocoo().coords
            listed = column_of[item] >= 0
            scores[row[listed], column_of[item[listed]]] = -np.inf
        return scores

    return top(scores_of, (len(users), len(items)), n)


def to_dense(record: Record) -> xr.DataArray:
    train = record.train
    shape = len(train.users), len(train.items)
    what = f"A matrix of {shape[0]:,} users by {shape[1]:,} items"
    options.room_for(8 * shape[0] * shape[1], what, "Use recommend or predict instead.")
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
        for some in blocks(len(items), prediction.BLOCK_ENTRIES // predictor.draws):
            for row, user in enumerate(users):
                predictive = predictor.predictive(np.full_like(items[some], user), items[some])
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
