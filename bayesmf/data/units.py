"""Items that have their own units, as the columns of a table do. They are fitted standardised."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from bayesmf.data.levels import ANY_SCALE, rating_levels
from bayesmf.data.ratings import Ratings
from bayesmf.data.shapes import is_skewed, some

_ENOUGH = 8
"""So many values show an item's spread."""

_MOST = 0.9
"""The share of the ratings that such items must have, for each to be worth its own units."""

_NO_SPREAD = 1e-9


class Units(NamedTuple):
    """``rating = centre[item] + spread[item] * standard``. Last entries serve any other item."""

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, ratings: Ratings) -> Self | None:
        """Return the items' units, or None if the ratings are all on one scale.

        So are levels, values that share an upper limit, and amounts.
        """
        own = ratings._local
        items, values = own.item_index, own.values
        if rating_levels(ratings) is not None or not _are_unlike(items, values):
            return None
        at_the_limit = np.unique(items[values == ratings.bounds[1]])
        if len(at_the_limit) > len(np.unique(items)) / 2 or are_amounts(own):
            return None
        return cls.pooled(items, values, len(ratings.items))

    @classmethod
    def pooled(cls, items: np.ndarray, values: np.ndarray, size: int) -> Self:
        """Return each item's mean and sd, shrunk to the common ones as far as they are in doubt."""
        counts, means, sds = _moments(items, values, size)
        varies = sds > _NO_SPREAD * np.abs(means)
        logs = np.log(sds, where=varies, out=np.zeros(size + 1))
        spread = np.exp(_shrunk(logs, 2 * (counts - 1) * varies))  # Var(log sd) = 1 / (2 (n - 1))
        spread[~varies & (counts >= _ENOUGH)] *= _NO_SPREAD
        return cls(_shrunk(means, counts / spread**2), spread)

    def at(self, items: np.ndarray) -> Self:
        """Return those of each of these positions, which may be of unknown or later items."""
        items = np.minimum(items, len(self.centre) - 1)
        return type(self)(self.centre[items], self.spread[items])

    def standard(self, values: Any) -> np.ndarray:
        return (values - self.centre) / self.spread

    def restored(self, standard: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * standard

    def learned_from(self, ratings: Ratings, items: np.ndarray) -> Self:
        """Return the units with these items' own, as the ratings give them."""
        size = len(ratings.items)
        new, fresh = (
            self.at(np.arange(size + 1)),
            self.pooled(ratings.item_index, ratings.values, size),
        )
        new.centre[items], new.spread[items] = fresh.at(items)
        return new


def standardised(ratings: Ratings, units: Units | None, items: np.ndarray | None = None) -> Ratings:
    """Return ratings in any units' standard ones. ``items`` places their own among the units'."""
    if units is None:
        return ratings
    at = ratings.item_index if items is None else items[ratings.item_index]
    values = units.at(at).standard(ratings.values)
    scale = float(values.min(initial=-1)), float(values.max(initial=1))
    return replace(ratings, values=values, scale=scale, _bounds=ANY_SCALE)


def are_amounts(ratings: Ratings) -> bool:
    """Return whether values of 0 or more are skewed, and their logs vary most within items."""
    items, values = ratings.item_index, ratings.values
    if values.min() < 0 or not values.any():
        return False
    if not _are_unlike(items, values):
        return is_skewed(some(values))
    standard = Units.pooled(items, values, len(ratings.items)).at(items).standard(values)
    logs, rows = np.log(values[values > 0]), items[values > 0]
    within = logs - _moments(rows, logs, len(ratings.items))[1][rows]
    return is_skewed(some(standard)) and within.var() > logs.var() / 2


def _are_unlike(items: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the items differ in both sd and mean, or in one beyond what factors give."""
    counts, means, sds = _moments(items, values, items.max() + 1)
    if counts @ (full := counts >= _ENOUGH) < _MOST * len(items):
        return False
    counts, means, sds = (
        x[full & (sds > _NO_SPREAD * np.abs(means))] for x in (counts, means, sds)
    )
    if len(counts) < 2:
        return False
    doubt = np.exp(np.sqrt(np.log(len(counts)) * 2 / counts))  # how far chance takes the extremes
    usual = np.median(sds)
    widest, narrowest = np.max(sds / doubt) / usual, np.min(sds * doubt) / usual
    if widest > 3 * narrowest and means.std() > usual:
        return True
    return bool(widest > 6 or narrowest < 0.01 or np.ptp(means) > 12 * usual)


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
