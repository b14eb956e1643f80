"""What the tools that judge fits on held-out ratings share."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit import estimates, scoring
from bayesmf.fit.fit import Fit
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.predictive import Levels, Predictive

type Fits = Mapping[Any, Fit]


class Scores(NamedTuple):
    """Each rating's log score, and the error of its clipped prediction, and how many are cold."""

    log: np.ndarray
    error: np.ndarray
    n_cold: int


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


def same_rows(a: Ratings, b: Ratings) -> bool:
    """Return whether both hold the same ratings in the same order."""
    if not np.array_equal(a.values, b.values):
        return False
    pairs = Pairs.locate(a, b)
    return np.array_equal(pairs.users, a.user_index) and np.array_equal(pairs.items, a.item_index)


def score(record: Record, pairs: Pairs, values: np.ndarray, levels: Levels) -> Scores:
    """Score any fit on these ratings."""

    def judge(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        return {"log": predictive.log_score(values[at], levels), "mean": predictive.mean()}

    columns = estimates.over_predictive(record, pairs, judge)
    error = scoring.clipped_error(columns["mean"], values, record.train.scale)
    return Scores(columns["log"].astype(float), error, int(pairs.cold.sum()))
