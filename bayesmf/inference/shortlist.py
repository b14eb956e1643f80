"""The likelihoods that are worth a trial, from simple facts of the ratings."""

from typing import NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.levels import rating_levels

FEW_LEVELS = 11
"""As from 0 to 10. Each cut point costs time in every prediction, and finer ones gain little."""

PILED = 0.05
"""The share of the ratings at the ends of the scale from which a limit is suspected."""

SKEWED = 2.0
"""The skewness of an exponential distribution. Amounts with more have a heavy tail."""

WILD = 3.0
"""The excess kurtosis of a Laplace distribution. Ratings with more may have outliers."""


class Shortlist(NamedTuple):
    """Likelihoods in order of preference, and the fact about the ratings behind them."""

    likelihoods: tuple[str, ...]
    fact: str


def shortlist(train: Ratings, *, posterior: bool, logs: bool = True) -> Shortlist:
    """Return what to try. ``logs`` is whether the model can take the lognormal likelihood.

    A posterior's intervals come from its likelihood, which must therefore describe the ratings.
    A point fit has only its means to get right, for which the normal is a sound default.
    """
    values, levels = train._local.values, rating_levels(train)
    if levels is not None and len(levels) <= FEW_LEVELS:
        fact = f"the ratings are on {len(levels)} levels"
        if not posterior:
            return Shortlist(("normal", "censored"), fact)
        # An uneven scale may have levels that nobody has used yet, which an ordinal fit refuses.
        is_even = np.allclose(np.diff(levels), levels[1] - levels[0])
        return Shortlist(("ordinal" if is_even else "censored",), fact)
    if logs and train.scale[0] >= 0 and _moment(values, 3) > SKEWED:
        fact = "the ratings are amounts with a heavy tail"
        return Shortlist(("lognormal",) if posterior else ("lognormal", "normal"), fact)
    if (piled := np.isin(values, train.scale).mean()) >= PILED:
        fact = f"{piled:.0%} of the ratings are at an end of the scale"
        return Shortlist(("censored", "normal") if posterior else ("normal", "censored"), fact)
    if _moment(values, 4) - 3 > WILD:
        return Shortlist(("student", "normal"), "the ratings have heavy tails")
    return Shortlist(("normal",), "the ratings have neither heavy tails nor a pile at an end")


def _moment(values: np.ndarray, order: int) -> float:
    """Return a standardised moment. ``scipy.stats`` would add half a second to every start."""
    return float(np.mean(((values - values.mean()) / (values.std() or 1)) ** order))
