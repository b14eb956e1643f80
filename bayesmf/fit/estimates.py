"""Predictions and scores for pairs of the user's own ids, worked out in blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs, pair_table, weights_in
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.predictors import BLOCK_ENTRIES
from bayesmf.fit.record import Record
from bayesmf.fit.top import row_blocks
from bayesmf.model.context import Category
from bayesmf.model.likelihoods.general import General
from bayesmf.model.likelihoods.predictive import InUnits, NormalPredictive, Predictive
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, in_parallel, share_out

type Columns = dict[str, np.ndarray]

_BAND_ENTRIES = 1 << 25
"""How many draws x pairs have their scores worked out together."""

_PIECE_ENTRIES = 1 << 19
"""How many of those are summarised at once, which is few enough to stay in the cache."""

_USUAL_PAIRS = 5000
_MOST_COUNTS = 1000


def predict(record: Record, asked: Any, ci_prob: float | None, include_noise: bool) -> pd.DataFrame:
    warn_if_no_interval(record, ci_prob, include_noise)
    frame = pair_table(asked, record.predictor.columns)
    pairs = locate(record, frame)
    columns = estimates(record, pairs, ci_prob, include_noise)
    return frame.assign(**columns, known_user=pairs.users >= 0, known_item=pairs.items >= 0)


def estimates(record: Record, pairs: Pairs, ci_prob: float | None, include_noise: bool) -> Columns:
    """Return ``mean`` and, for a posterior, ``sd``, ``lower`` and ``upper``, within the scale."""
    scale = record.bounds
    if not record.is_posterior:
        return {"mean": np.clip(means(record, pairs), *scale)}
    tails = tails_of(ci_prob)

    def summarise(predictive: Predictive, at: np.ndarray) -> Columns:
        if include_noise:
            sd, bounds = predictive.sd(), np.array([predictive.quantile(tail) for tail in tails])
        else:
            sd = predictive.expected.std(0, dtype=float)
            bounds = credible(record, pairs[at], predictive, tails)
        mean, (lower, upper) = np.clip(predictive.mean(), *scale), np.clip(bounds, *scale)
        return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}

    return over_predictive(record, pairs, summarise)


def predict_proba(record: Record, pairs: Any) -> pd.DataFrame:
    levels = record.levels
    if (model := record.predictor.model) and model.likelihood.is_discrete:
        both = zip(record.train.scale, record.bounds, strict=True)
        low, high = (seen if abs(bound - seen) > _MOST_COUNTS else bound for seen, bound in both)
        if high - low > _MOST_COUNTS:
            raise DataError(f"There are over {_MOST_COUNTS:,} counts to list. Use predict().")
        levels = np.arange(low, high + 1)
    if levels is None:
        raise DataError("These ratings are continuous, so they have no levels. Use predict().")
    frame = pair_table(pairs, record.predictor.columns)
    table = over_predictive(
        record, locate(record, frame), lambda p, _: {"each": p.level_probabilities(levels)}
    )
    index = pd.MultiIndex.from_frame(frame[["user", "item"]])
    return pd.DataFrame(table["each"], index, pd.Index(levels, name="rating"))


def locate(record: Record, asked: Ratings | pd.DataFrame) -> Pairs:
    """Return the pairs as the fit numbers them, with the columns that its terms read."""
    train, pairs = record.train, Pairs.locate(record.train, asked, record.predictor.columns)
    if train.weights is not None and "weight" in pairs.columns:
        pairs = replace(pairs, columns={**pairs.columns, "weight": weights_in(pairs.columns)})
    if len(pairs) and pairs.users.max() < 0 and pairs.items.max() < 0:
        warn(
            "No user and no item asked for is in the training ratings, whose ids look like "
            f"{train.users.tolist()[0]!r} and {train.items.tolist()[0]!r}. Every prediction is the "
            "prior's. Are the columns swapped, or the ids written another way?",
            DataWarning,
        )
    if missing := ", ".join(map(show, sorted(record.predictor.averaged - set(pairs.columns)))):
        warn(
            f"This model uses each rating's {missing}. None is given, so it assumes an occasion "
            "like an average training rating's.",
            DataWarning,
            "Give it a table that has such a column.",
        )
    for effect in model.score.effects if (model := record.predictor.model) else ():
        if isinstance(effect, Category) and effect.column in pairs.columns:
            effect.warn_if_unmatched(pairs)
    return pairs


def means(record: Record, pairs: Pairs) -> np.ndarray:
    """Return each pair's expected rating, not clipped."""
    predict = record.predictor.mean
    found = _in_blocks(record, pairs.users, lambda at: {"mean": predict(pairs[at])})
    return record.restored(found["mean"], pairs.items)


def credible(record: Record, pairs: Pairs, predictive: Predictive, tails: Any) -> np.ndarray:
    """Return quantiles of the pairs' expected ratings, given their distribution."""
    own = predictive.standard if isinstance(predictive, InUnits) else predictive
    return record.restored(record.predictor.credible(pairs, own, tails), pairs.items)


def to_dense(record: Record) -> xr.DataArray:
    train = record.train
    shape = len(train.users), len(train.items)
    what = f"A matrix of {shape[0]:,} users by {shape[1]:,} items"
    memory.room_for(8 * shape[0] * shape[1], what, "Use recommend or predict instead.")
    users, items, dense = np.arange(shape[0]), np.arange(shape[1]), np.empty(shape)

    def fill(rows: slice) -> None:
        dense[rows] = record.restored(record.predictor.matrix(users[rows], items), items)
        dense[rows].clip(*record.bounds, out=dense[rows])

    share_out(fill, row_blocks(shape))
    return xr.DataArray(dense, {"user": train.users, "item": train.items}, ("user", "item"), "mean")


def over_predictive(
    record: Record, pairs: Pairs, summarise: Callable[[Predictive, np.ndarray], Columns]
) -> Columns:
    """Call ``summarise`` with each block's distribution and positions, and join the columns."""
    predictor, units = record.predictor, record.units
    if units is not None and record.train.weights is not None and "weight" in pairs.columns:
        weights = pairs.columns["weight"] / units.at(pairs.items).usual_weight
        pairs = replace(pairs, columns={**pairs.columns, "weight": weights})

    def summary(predictive: Predictive, at: np.ndarray) -> Columns:
        own = predictive if units is None else InUnits(predictive, units.at(pairs.items[at]))
        return summarise(own, at)

    def one_band(band: np.ndarray) -> list[Columns]:
        predictive = predictor.predictives(pairs[band])
        pieces = blocks(len(band), _PIECE_ENTRIES // predictor.draws)
        return in_parallel(lambda at: summary(predictive(at), band[at]), pieces)

    if not record.is_posterior:
        around = _around_point(record)
        return _in_blocks(record, pairs.users, lambda at: summary(around(pairs[at]), at))
    order = np.argsort(pairs.users, kind="stable")
    bands = blocks(len(order), _BAND_ENTRIES // predictor.draws)
    return _in_first_order([part for at in bands for part in one_band(order[at])], order)


def _around_point(record: Record) -> Callable[[Pairs], Predictive]:
    """Return a point fit's distribution, which has the error that the fit expects on each pair.

    It is Gaussian, unless the likelihood has no noise that could be widened.
    """
    fit, sds = record.factor_model, record.error_sds
    if fit is None or not isinstance(family := fit.likelihood, General):
        return lambda x: NormalPredictive(record.predictor.mean(x)[None], sds(x)[None])
    usual = fit.scores(record.training_pairs[:: 1 + len(record.train) // _USUAL_PAIRS])
    variance = family.score_variance(fit.values, usual.astype(float))
    return lambda x: family.of_point_fit(fit.values, fit.scores(x).astype(float), variance(sds(x)))


def _in_blocks(record: Record, users: np.ndarray, task: Callable[[np.ndarray], Columns]) -> Columns:
    # A user's draws are fetched from memory once when their pairs are together.
    order = np.argsort(users, kind="stable")
    size = min(BLOCK_ENTRIES // record.predictor.draws, 1 << 16)
    return _in_first_order(in_parallel(task, (order[at] for at in blocks(len(order), size))), order)


def _in_first_order(parts: list[Columns], order: np.ndarray) -> Columns:
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return {name: np.concatenate([part[name] for part in parts])[back] for name in parts[0]}


def probability(ci_prob: float | None) -> float:
    """Return the probability inside an interval, which is ArviZ's by default."""
    if ci_prob is None:
        from arviz_base import rcParams

        return rcParams["stats.ci_prob"]
    options.number("ci_prob", ci_prob, 0, 1, ends=False)
    return ci_prob


def tails_of(ci_prob: float | None) -> tuple[float, float]:
    """Return the probabilities at the ends of an equal-tailed interval."""
    inside = probability(ci_prob)
    return (1 - inside) / 2, (1 + inside) / 2


def warn_if_no_interval(record: Record, ci_prob: float | None, include_noise: bool = True) -> None:
    if not record.is_posterior and (ci_prob is not None or not include_noise):
        option = "leaving out the noise" if ci_prob is None else "{ci_prob}"
        cure = f"So {option} is ignored. Sample the model for them."
        warn("A point fit has no intervals.", DataWarning, cure)
