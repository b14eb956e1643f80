"""Whether intervals hold what they claim, for ratings that are rounded to levels or clipped.

A level stands for a whole stretch of the predictive distribution, from the probability below it to
the probability at or below it. It counts as inside an interval by the share of that stretch which
the interval covers. This is the non-randomised PIT (Czado, Gneiting and Held, Biometrics 2009),
and a forecast that is right has exactly the coverage that it claims by it.
"""

from collections.abc import Iterable

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.levels import nearest
from bayesmf.fit import estimates, scoring
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.predictive import Ends, Predictive


def inside(
    record: Record, test: Ratings, probabilities: Iterable[float], name: str = "The model"
) -> np.ndarray:
    """Return how much of each rating is in each central interval, with shape (interval, rating)."""
    pairs = scoring.locate_unseen(record, test, name)
    levels = scoring.common_levels({name: record}, test.values)

    def stretch(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        values = test.values[at]
        if isinstance(levels, np.ndarray):
            each, own = predictive.level_probabilities(levels), nearest(levels, values)
            high, mass = (x[np.arange(len(at)), own] for x in (each.cumsum(1), each))
            return {"low": high - mass, "high": high}
        bottom, top = levels or Ends(*record.train.scale)
        below = predictive.cdf(values.clip(bottom, top))
        return {
            "low": np.where(values <= bottom, 0, below),
            "high": np.where(values >= top, 1, below),
        }

    columns = estimates.over_predictive(record, pairs, stretch)
    low, width = columns["low"], np.maximum(columns["high"] - columns["low"], 1e-12)

    def share_below(probability: float) -> np.ndarray:
        return np.clip((probability - low) / width, 0, 1)

    tails = map(estimates.tails_of, probabilities)
    return np.array([share_below(upper) - share_below(lower) for lower, upper in tails])
