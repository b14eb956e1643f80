"""Items that have their own units, as the columns of a table do. They are fitted standardised."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import gammaincinv

from bayesmf.data.levels import ANY_SCALE, rating_levels
from bayesmf.data.ratings import Ratings
from bayesmf.data.shapes import is_skewed, some

_ENOUGH = 8
"""So many values show an item's spread. In a smaller table, as few as three must do."""

_MOST = 2_000_000
_NO_SPREAD = 1e-9


class Units(NamedTuple):
    """``rating = centre[item] + spread[item] * standard``. Last entries serve any other item.

    ``usual_weight`` is the median of an item's weights, which may be in its units too.
    """

    centre: np.ndarray
    spread: np.ndarray
    usual_weight: np.ndarray
    is_constant: np.ndarray

    @classmethod
    def of(cls, ratings: Ratings) -> Self | None:
        """Return the items' units, or None if the ratings are all on one scale.

        So are levels, values that share an upper limit, and amounts.
        """
        own = ratings._local
        is_on_levels = (levels := rating_levels(ratings)) is not None and len(ratings) >= 3 * len(
            levels
        )
        if is_on_levels or not _are_unlike(own) or are_amounts(own):
            return None
        ends = pd.Series(own.values).groupby(own.item_index).agg(["min", "max"])
        reaches, spans = ends["max"] == ratings.bounds[1], ends["max"] - ends["min"]
        if reaches.mean() > 0.5 and (reaches | (spans > np.ptp(ratings.scale) / 20)).all():
            return None
        return cls.pooled(own)

    @classmethod
    def pooled(cls, ratings: Ratings) -> Self:
        """Return each item's mean and sd, shrunk to the common ones as far as they are in doubt."""
        items, size = ratings.item_index, len(ratings.items)
        counts, means, sds = _moments(items, ratings.values, size)
        varies = sds > _NO_SPREAD * np.abs(means)
        logs = np.log(sds, where=varies, out=np.zeros(size + 1))
        spread = np.exp(_shrunk(logs, 2 * (counts - 1) * varies))  # Var(log sd) = 1 / (2 (n - 1))
        spread[is_constant := ~varies & (counts >= _ENOUGH)] *= _NO_SPREAD
        weights = np.full(size + 1, ratings._usual_weight or 1.0)
        if ratings.weights is not None:
            weights[np.unique(items)] = pd.Series(ratings.weights).groupby(items).median()
        return cls(_shrunk(means, counts / spread**2), spread, weights, is_constant)

    def at(self, items: np.ndarray) -> Self:
        """Return those of each of these positions, which may be of unknown or later items."""
        return type(self)(*(x[np.minimum(items, len(x) - 1)] for x in self))

    def standard(self, values: Any) -> np.ndarray:
        return (values - self.centre) / self.spread

    def restored(self, standard: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * standard

    def learned_from(self, ratings: Ratings, items: np.ndarray) -> Self:
        """Return the units with these items' own, as the ratings give them."""
        new = self.at(np.arange(len(ratings.items) + 1))
        for old, fresh in zip(new, self.pooled(ratings), strict=True):
            old[items] = fresh[items]
        return new


def standardised(ratings: Ratings, units: Units | None, items: np.ndarray | None = None) -> Ratings:
    """Return ratings in any units' standard ones. ``items`` places their own among the units'."""
    if units is None:
        return ratings
    own = units.at(ratings.item_index if items is None else items[ratings.item_index])
    values = own.standard(ratings.values)
    # A constant says nothing, and as exact zeros it would pass for a tiny noise.
    values[own.is_constant] = np.random.default_rng(0).normal(0, 0.5, own.is_constant.sum())
    scale = float(values.min(initial=-1)), float(values.max(initial=1))
    weights = None if ratings.weights is None else ratings.weights / own.usual_weight
    return replace(ratings, values=values, weights=weights, scale=scale, _bounds=ANY_SCALE)


def are_amounts(ratings: Ratings) -> bool:
    """Return whether values of 0 or more are skewed, and their logs vary most within items."""
    items, values = ratings.item_index, ratings.values
    if values.min() < 0 or not values.any():
        return False
    if not _are_unlike(ratings):
        return is_skewed(some(values))
    logs = np.log(values[values > 0])
    counts, _, sds = _moments(items[values > 0], logs, len(ratings.items))
    within = np.average(sds**2, weights=np.maximum(counts - 1, 1e-9))
    standard = Units.pooled(ratings).at(items).standard(values)
    return bool(within > logs.var() / 2) and is_skewed(some(standard))


def _are_unlike(ratings: Ratings) -> bool:
    """Return whether the items differ in spread and middle, or in one beyond what factors give.

    It goes by quantiles, which a few wild values do not move.
    """
    at = slice(None, None, len(ratings) // _MOST + 1)
    by_item = pd.Series(ratings.values[at]).groupby(ratings.item_index[at])
    counts = by_item.size().to_numpy()
    full = counts >= np.clip(np.median(counts.repeat(counts)), 3, _ENOUGH)
    low, middles, high = by_item.quantile([0.1, 0.5, 0.9]).to_numpy().reshape(-1, 3)[full].T
    sds = np.where(high > low, (high - low) / 2.56, by_item.std().to_numpy()[full])
    if len(sds) < 2 or not (varies := sds > _NO_SPREAD * np.abs(middles)).any():
        return False
    # Chance alone takes the largest and the smallest sd this far, as chi-squared has it.
    half, tail = (counts[full][varies] - 1) / 3, 0.05 / len(sds)
    least, most = (np.sqrt(gammaincinv(half, x) / half) for x in (tail, 1 - tail))
    usual, sds = np.median(sds[varies]), sds[varies]
    widest, narrowest = np.max(sds / most) / usual, np.min(sds / least) / usual
    if widest > 6 or narrowest * max(6, len(sds)) < 1:
        return True
    # Middles that alone are apart are biases, which features may be there to explain.
    is_far = np.ptp(middles) > 12 * np.median(most) * usual and ratings.item_features is None
    return bool(is_far or (widest > 3 * narrowest and middles.std() > usual))


def _moments(items: np.ndarray, values: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Return each item's count, mean and sd, and those of one more that has no values."""
    counts = np.bincount(items, minlength=size + 1)
    means = np.bincount(items, values, size + 1) / np.maximum(counts, 1)
    squares = np.bincount(items, (values - means[items]) ** 2, size + 1)
    return counts, means, np.sqrt(squares / np.maximum(counts - 1, 1))


def _shrunk(estimates: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """Return posterior means, under a Gaussian prior with the known estimates' own moments."""
    known = estimates[precisions > 0]
    weight = precisions * known.var()
    return (weight * estimates + known.mean()) / (weight + 1)
