"""The values that ratings can take: their scale, bounds and levels, and those that lie apart."""

import numpy as np

from bayesmf.data.shapes import FEW_LEVELS, are_counts, is_skewed, some
from bayesmf.data.splits import RatingArrays
from bayesmf.data.table import PAIRS, Table
from bayesmf.errors import DataError, DataWarning, warn

type Scale = tuple[float, float]

MAX_LEVELS = 41
# Squares of ratings, and the precision of their noise, must fit in the sampler's single precision.
MAX_MAGNITUDE = 1e12
MIN_SPAN = 1e-12
ANY_SCALE = (-MAX_MAGNITUDE, MAX_MAGNITUDE)

_UNIX_TIMES = (6e8, 3e9), (6e11, 1e12)
"""The years 1989 to 2065 in seconds, and in milliseconds as far as a rating may go."""


def rating_levels(ratings: RatingArrays) -> np.ndarray | None:
    """Return the sorted levels, or None if the ratings are continuous.

    Ratings on an even grid get every step of it, so a half star that nobody gave still counts.
    """
    return _levels(np.union1d(ratings._distinct_values, ratings.scale), len(ratings))


def _levels(seen: np.ndarray, count: int) -> np.ndarray | None:
    if len(seen) > MAX_LEVELS:
        return None
    steps = (seen - seen[0]) / np.diff(seen).min()
    if steps[-1] < MAX_LEVELS and np.allclose(steps, steps.round()):
        grid = np.linspace(seen[0], seen[-1], round(steps[-1]) + 1)
        grid[steps.round().astype(int)] = seen
        return grid
    return seen if count >= 5 * len(seen) else None


def bounds_of(values: np.ndarray, scale: Scale) -> Scale | None:
    """Return what a rating cannot pass, given only the range seen, or None if that is the range.

    A few levels end where they are seen to, and so do values that pile up there. Counts, amounts
    and positive values that crowd up to zero end at that. Any other extreme is only a record.
    """
    values = some(values)
    seen, counts = np.unique_counts(np.r_[values, scale])
    is_count, levels = are_counts(values), _levels(seen, len(values))
    if levels is not None and len(levels) <= FEW_LEVELS and not is_count:
        return None
    least, times = max(3, len(values) / 100), 2 * (levels is None)
    piled = [counts[end] > max(least, times * counts[inner]) for end, inner in ((0, 1), (-1, -2))]
    crowds_zero = np.sum(values < values.std() / 10) > least
    from_zero = scale[0] >= 0 and (is_count or crowds_zero or is_skewed(values))
    low = scale[0] if piled[0] and not is_count else 0.0 if from_zero else ANY_SCALE[0]
    bounds = low, scale[1] if piled[1] else ANY_SCALE[1]
    return None if bounds == scale else bounds


def in_words(low: float, high: float) -> str:
    """Name some bounds, of which one may be open."""
    if high == ANY_SCALE[1]:
        return f"{low:.15g} or more"
    return f"{high:.15g} or less" if low == ANY_SCALE[0] else f"{low:.15g} to {high:.15g}"


def levels_or_quantiles(ratings: RatingArrays) -> np.ndarray:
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


def scale_of(table: Table, values: np.ndarray, scale: Scale | None) -> Scale:
    """Return the scale that was given, if the ratings are on it, or else their range."""
    low, high = _ends(table, values, scale)
    if high - low < MIN_SPAN:
        raise DataError(
            f"{table.source}: the scale is only {high - low:g} wide, and the limit is "
            f"{MIN_SPAN:g}. Multiply the ratings by a constant."
        )
    return low, high


def _ends(table: Table, values: np.ndarray, scale: Scale | None) -> Scale:
    if scale is None:
        low, high = float(values.min()), float(values.max())
        if low == high:
            raise DataError(
                f"{table.source}: ratings must vary, but every one is {low:g}.",
                "Clicks and purchases are not ratings; if these are, pass {scale:(low, high)}.",
            )
        return low, high
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -MAX_MAGNITUDE <= low < high <= MAX_MAGNITUDE:
        raise DataError(
            f"scale must be two finite numbers, low then high, of size at most {MAX_MAGNITUDE:g}, "
            f"not {scale!r}."
        )
    if (outside := (values < low) | (values > high)).any():
        problem = f"the rating {{}} is outside the scale {low:g} to {high:g}"
        cure = f"Widen {{scale}}, or {table.wrong_column}."
        table.refuse("rating", outside, problem, cure)
    return low, high


def warn_of_outliers(table: Table, values: np.ndarray, ends: Scale) -> None:
    """Warn once of ratings that lie apart: a slip, a marker for "not rated", or a wrong column."""
    if any(low <= ends[0] and ends[1] <= high for low, high in _UNIX_TIMES):
        cause = table.locate("rating", values == values[0], "the rating {} looks like a time")
        cure = "Pass {rating} if this is the wrong column, or else {scale}." + PAIRS
        warn(cause, DataWarning, cure)
        return
    sample = np.append(some(values), ends)  # which clears most ratings
    if len(_apart(sample)) and (apart := np.isin(values, _apart(values))).any():
        low, high = values[~apart].min(), values[~apart].max()
        problem = f"the rating {{}} lies apart from the others, {low:g} to {high:g}"
        cure = (
            "Correct it if it is a slip. If it marks a gap, pass it as {missing}, or as {unrated} "
            "if the user saw the item. If it is right, pass {scale}."
        )
        warn(table.locate("rating", apart, problem), DataWarning, cure)


def _apart(values: np.ndarray) -> np.ndarray:
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 3 or len(values) < 5:
        return levels[:0]
    gaps = np.diff(levels)
    few, many = sorted(np.split(levels, [gaps.argmax() + 1]), key=len)
    if levels[0] >= 0 and len(levels) > FEW_LEVELS and is_skewed(values):
        return few[: len(few) * (gaps.max() >= 100 * np.ptp(many))]  # amounts set records by leaps
    if len(few) <= 10 and gaps.max() >= np.ptp(many) and gaps.max() > 3 * np.diff(many).max():
        return few  # such as 99 beside -10 to 10
    below = np.count_nonzero(levels < 0)
    if 1 < below <= 3 and 3 * below < len(levels) and gaps[below - 1] >= 2 and levels[below] > 0:
        return levels[:below]  # several codes, as surveys have, below a positive scale
    # A common 0 or -1 is a marker if it breaks the steps of the scale, or the fall of the counts.
    common = counts[0] >= max(3, len(values) / 20)
    stepped = gaps[0] > 1.5 * np.median(gaps[1:]) or levels[0] < 0 == levels[1] < levels[-1] / 4
    heaped = counts[0] > 20 * counts[1] and counts[1:].argmax() >= len(gaps) / 2
    marker = levels[0] <= 0 <= levels[1] and len(levels) > 3 and common and (stepped or heaped)
    return levels[: int(marker)]
