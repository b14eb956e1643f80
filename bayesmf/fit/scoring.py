"""The rules by which any fit is scored on test ratings."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings, as_new_ratings
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import MAX_LEVELS
from bayesmf.data.pairs import Pairs, count_seen, resembles, sketch
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import estimates
from bayesmf.fit.predictors import NoRatings
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.predictive import Levels, Predictive


def score(record: Record, test: Any, ci_prob: float | None) -> pd.Series:
    if not has_values(record.train):
        NoRatings.refuse()
    estimates.warn_if_no_interval(record, ci_prob)
    test, scale = ratings_for([record], test), record.train.scale
    pairs = locate_unseen(record, test)
    more = {}
    if record.is_posterior:
        tails = estimates.tails_of(ci_prob)
        levels = common_levels({record.recipe.name: record}, test.values)

        def judge(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            values = test.values[at]
            inside = covered(predictive.cdf(values), values, scale, tails)
            density = predictive.log_score(values, levels)
            return {"mean": predictive.mean(), "inside": inside, "density": density}

        columns = estimates.over_predictive(record, pairs, judge)
        mean = columns["mean"]
        more = {"elpd": columns["density"].sum(), "coverage": columns["inside"].mean()}
    else:
        mean = estimates.means(record, pairs)
    counts = {"n": len(test), "n_cold": pairs.cold.sum()}
    return pd.Series(average_errors(clipped_error(mean, test.values, scale)) | counts | more)


def clipped_error(means: np.ndarray, values: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """Return the error of each prediction as a user sees it: within the scale."""
    return np.clip(means, *scale) - values


def average_errors(error: np.ndarray) -> dict[str, float]:
    return {"rmse": np.sqrt(np.mean(error**2)), "mae": np.mean(np.abs(error))}


def covered(
    below: np.ndarray, values: np.ndarray, scale: tuple[float, float], tails: tuple[float, float]
) -> np.ndarray:
    """Return whether each rating is inside its interval, given the probability below it."""
    low, high = scale
    # Intervals are clipped to the scale, so one that reaches an end covers that end.
    inside = ((below >= tails[0]) | (values == high)) & ((below <= tails[1]) | (values == low))
    return inside & (values >= low) & (values <= high)


def ratings_for(records: Collection[Record], ratings: Any) -> Ratings:
    """Return ratings to score on, with a warning if any is outside a fit's scale."""
    ratings = as_new_ratings(ratings, context_of(records))
    values = ratings.values
    for model in filter(None, (record.predictor.model for record in records)):
        model.likelihood.check(ratings)
    for low, high in dict.fromkeys(record.train.scale for record in records):
        if len(outside := values[(values < low) | (values > high)]):
            warn(
                f"{len(outside):,} of the {len(values):,} ratings, such as {outside[0]:.15g}, are "
                f"outside the model's scale, {low:.15g} to {high:.15g}. They count, but no "
                "prediction reaches them.",
                DataWarning,
                "If they are right, refit with {scale:(low, high)}.",
            )
    return ratings


def context_of(records: Collection[Record]) -> list[str]:
    """Return the names of the context that any of the fits was trained with."""
    return list(dict.fromkeys(name for record in records for name in record.train.context))


def locate_unseen(record: Record, test: Ratings, name: str = "The model") -> Pairs:
    """Return the test pairs, with a warning if the fit was trained or tuned on them."""
    pairs = estimates.locate(record, test)
    if seen := count_seen(record.train, pairs.users, pairs.items):
        warn(
            f"{name} was trained on {seen:,} of the {len(test):,} test pairs, so its scores "
            "flatter it. Split the ratings before you fit.",
            DataWarning,
        )
    elif any(resembles(pairs, x.to_numpy()) for x in record.groups.get("validation", {}).values()):
        warn(
            f"{name} had some or all of the test pairs as validation ratings, so its scores "
            "flatter it. Test it on others.",
            DataWarning,
        )
    return pairs


def validation_group(pairs: Pairs, members: Collection[Record] = ()) -> dict[str, xr.Dataset]:
    """Return the group by which a fit knows its validation pairs again, and its members'."""
    theirs = (x.to_numpy() for one in members for x in one.groups.get("validation", {}).values())
    each = {f"sketch_{k}": (f"sum_{k}", x) for k, x in enumerate([sketch(pairs), *theirs])}
    return {"validation": xr.Dataset(each)}


def common_levels(records: Mapping[Hashable, Record], values: np.ndarray) -> Levels:
    """Return the levels on which all the fits can be scored, or None for densities.

    A value between two levels becomes a level. One beyond every scale belongs to the end level,
    which is open-ended. If continuous ratings are censored in one fit, all fits give those at the
    ends a probability, which could not be compared with a density.
    """
    each = [record.levels for record in records.values() if record.levels is not None]
    levels = None
    if len(each) == len(records):
        known = np.concatenate(each)
        union = np.union1d(known, pd.unique(values).clip(known.min(), known.max()))
        levels = union if len(union) <= MAX_LEVELS else None
    described = {name: record.predictor.model for name, record in records.items()}
    likelihoods = {name: parts.likelihood for name, parts in described.items() if parts}
    for name, support in ((name, x.support) for name, x in likelihoods.items()):
        if support is not None and (levels is None or not np.array_equal(levels, support)):
            raise DataError(
                f"{name!r} is ordinal, and gives no probability to some values in the test "
                "ratings or in another fit's. Fit every model to ratings with all the levels, "
                'or with likelihood="censored".'
            )
    ends = (x.ends for x in likelihoods.values() if x.ends)
    return next(ends, None) if levels is None else levels
