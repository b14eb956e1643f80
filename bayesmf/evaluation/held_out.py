"""What the tools that judge fits on held-out ratings share."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_ratings
from bayesmf.data.checks import pair_keys
from bayesmf.errors import DataError
from bayesmf.levels import MAX_LEVELS
from bayesmf.results import prediction
from bayesmf.results.factors import FactorPredictor
from bayesmf.results.fit import Fit
from bayesmf.results.predictive import Predictive
from bayesmf.results.record import Record

type Fits = Mapping[Any, Fit]


class Scores(NamedTuple):
    """Each rating's log score, and the error of its clipped prediction."""

    log: np.ndarray
    error: np.ndarray

    def errors(self) -> dict[str, float]:
        return {"rmse": np.sqrt(np.mean(self.error**2)), "mae": np.mean(np.abs(self.error))}


def records_of(fits: Fits) -> dict[Hashable, Record]:
    """Check a dict of fits, and open them."""
    if not isinstance(fits, Mapping) or not fits:
        raise DataError("Give a dict from names to fits, such as {'pmf': fit}, with at least one.")
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise DataError(
                f"{name!r} is a {type(fit).__name__}, not a Fit. Pass what a model's fit or "
                "sample returns."
            )
    return {name: fit._record for name, fit in fits.items()}


def ratings_for(records: Collection[Record], ratings: Any) -> Ratings:
    """Return ratings on the fits' scale, so that they need not vary."""
    lows, highs = zip(*(record.train.scale for record in records), strict=True)
    return as_ratings(ratings, scale=(min(lows), max(highs)))


def count_seen(train: Ratings, users: np.ndarray, items: np.ndarray) -> int:
    """Return how many of these pairs have a training rating."""
    known = (users >= 0) & (items >= 0)
    asked = pd.Index(pair_keys(users[known], items[known]))
    return int(asked.isin(pair_keys(train.user_index, train.item_index)).sum())


def same_rows(a: Ratings, b: Ratings) -> bool:
    """Return whether both hold the same ratings in the same order."""
    if not np.array_equal(a.values, b.values):
        return False
    users, items = prediction.locate(a, b)
    return np.array_equal(users, a.user_index) and np.array_equal(items, a.item_index)


def common_levels(records: dict[Hashable, Record], values: np.ndarray) -> np.ndarray | None:
    """Return the levels on which all the fits can be scored, or None for densities."""
    each = [record.levels for record in records.values() if record.levels is not None]
    levels = np.unique(np.concatenate([*each, pd.unique(values)]))
    discrete = len(each) == len(records) and len(levels) <= MAX_LEVELS
    for name, record in records.items():
        predictor = record.predictor
        ordinal = isinstance(predictor, FactorPredictor) and "cutpoints" in predictor.posterior
        if ordinal and not (discrete and np.array_equal(levels, np.asarray(record.levels))):
            raise DataError(
                f"{name!r} is ordinal, and gives no probability to some values in the test "
                "ratings or in another fit's. Fit every model to ratings with all the levels."
            )
    return levels if discrete else None


def score(
    record: Record,
    users: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    levels: np.ndarray | None,
) -> Scores:
    """Score any fit on these ratings."""

    def judge(predictive: Predictive, at: np.ndarray) -> prediction.Columns:
        return {"log": predictive.log_score(values[at], levels), "mean": predictive.mean()}

    columns = prediction.over_predictive(record, users, items, judge)
    error = np.clip(columns["mean"], *record.train.scale) - values
    return Scores(columns["log"].astype(float), error)
