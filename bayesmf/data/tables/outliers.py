"""Ratings that lie apart from the others: a slip, or a marker for "not rated"."""

import numpy as np
import pandas as pd

from bayesmf.data.tables.columns import PAIRS
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataWarning, warn

_SAMPLE = 50_000
_UNIX_TIMES = (6e8, 3e9), (6e11, 1e12)
"""The years 1989 to 2065 in seconds, and in milliseconds as far as a rating may go."""


def warn_of_any(table: Table, values: np.ndarray, ends: tuple[float, float]) -> None:
    """Warn once, at the first such rating. A sample and the ``ends`` clear most ratings."""
    if any(low <= ends[0] and ends[1] <= high for low, high in _UNIX_TIMES):
        cause = table.locate("rating", values == values[0], "the rating {} looks like a time")
        warn(
            cause,
            DataWarning,
            "Pass {rating} if this is the wrong column, or else {scale}." + PAIRS,
        )
        return
    if not len(_apart(np.append(values[:: len(values) // _SAMPLE + 1], ends))):
        return
    if (apart := np.isin(values, _apart(values))).any():
        others = values[~apart]
        problem = (
            f"the rating {{}} lies apart from the others, {others.min():g} to {others.max():g}"
        )
        cure = (
            "Correct it if it is a slip. If it marks a gap, pass it as {missing}, or as {unrated} "
            "if the user saw the item. If it is right, pass {scale}."
        )
        warn(table.locate("rating", apart, problem), DataWarning, cure)


def _apart(values: np.ndarray) -> np.ndarray:
    counted = pd.Series(values).value_counts().sort_index()
    levels, counts = counted.index.to_numpy(), counted.to_numpy()
    if len(levels) < 3 or len(values) < 5:
        return levels[:0]
    gaps = np.diff(levels)
    few, many = sorted(np.split(levels, [gaps.argmax() + 1]), key=len)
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
