"""The values that ratings can take, when there are few of them."""

import numpy as np

from bayesmf.data import Ratings

MAX_LEVELS = 41


def rating_levels(ratings: Ratings) -> np.ndarray | None:
    """Return the sorted levels, or None if the ratings are continuous.

    Ratings on an even grid get every step of it, so a half star that nobody gave still counts.
    """
    seen = np.union1d(ratings._distinct_values, ratings.scale)
    if len(seen) > MAX_LEVELS:
        return None
    steps = (seen - seen[0]) / np.diff(seen).min()
    if steps[-1] < MAX_LEVELS and np.allclose(steps, steps.round()):
        grid = np.linspace(seen[0], seen[-1], round(steps[-1]) + 1)
        grid[steps.round().astype(int)] = seen
        return grid
    return seen if len(ratings) >= 5 * len(seen) else None


def levels_or_quantiles(ratings: Ratings) -> np.ndarray:
    """Return the levels or, for a model that needs some, 21 quantiles of continuous ratings."""
    levels = rating_levels(ratings)
    if levels is None:
        return np.unique(np.quantile(ratings.values, np.linspace(0, 1, 21)))
    return levels


def boundaries(levels: np.ndarray) -> np.ndarray:
    """Return the midpoints between levels."""
    return (levels[1:] + levels[:-1]) / 2


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the position of the level nearest to each value."""
    return np.searchsorted(boundaries(levels), values)
