"""Effects of when a rating was given: people rate in bursts, and tastes and items drift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.model.terms.base import Effect, GroupedEffect

PAUSES = 0.5, 0.85, 0.95, 0.99
"""The users' scales are these quantiles of the pauses between one user's ratings."""

TOGETHER = 0.1
"""If this share of ratings come at the same instant as the user's last, that is a scale too."""

ITEM_SCALES, SHARED_SCALES = 12, 40
"""How many times the items' scale, and the scale that all share, fit into the whole span."""

_UNDATED = -1e300
"""A row's ratings with no time share a period, which is far from any other."""

_UNITS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True, eq=False, kw_only=True)
class Periods(GroupedEffect):
    """An effect for each stretch of time in which a user, an item or anyone was active.

    Period ``k`` is that of row ``rows[k]``, and runs from ``starts[k]`` to ``ends[k]``. Another
    time belongs to the row's nearest period, if that is within ``scale`` of it.
    """

    kind = "periods"
    columns = ("time",)
    side: str | None
    scale: float
    dated: bool
    rows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, name: str, pairs: Pairs, side: str | None, scale: float) -> Self:
        """Cut each row's ratings at pauses longer than ``scale``, and then every two scales."""
        given = pairs.columns["time"]
        keys, counts = np.unique(_rows(pairs, side) + 1j * _numbers(given), return_counts=True)
        rows, times = keys.real.astype(np.int32), keys.imag
        fresh = np.r_[True, (np.diff(rows) > 0) | (np.diff(times) > scale)]
        if scale:
            piece = (times - times[fresh][np.cumsum(fresh) - 1]) // (2 * scale)
            fresh[1:] |= np.diff(piece) > 0
        first = np.flatnonzero(fresh)
        return cls(
            name,
            len(first),
            shares=np.add.reduceat(counts, first) / len(pairs),
            side=side,
            scale=scale,
            dated=given.dtype.kind == "M",
            rows=rows[first],
            starts=times[first],
            ends=np.maximum.reduceat(times, first),
        )

    @property
    def title(self) -> str:
        unit = next((x for x, size in _UNITS.items() if self.scale >= size), "s") * self.dated
        length = np.format_float_positional(self.scale / _UNITS.get(unit, 1), 2, fractional=False)
        return f"{self.side or 'shared'}_time_{length.rstrip('.')}{unit}"

    def locate(self, pairs: Pairs) -> np.ndarray:
        rows, times = _rows(pairs, self.side), _numbers(given := pairs.columns["time"])
        if (given.dtype.kind == "M") != self.dated and (times > _UNDATED).any():
            form = "dates" if self.dated else "numbers"
            raise DataError(f"Give the times as {form}, like those of the training ratings.")
        after = np.searchsorted(self._keys, rows + 1j * times, "right")
        near = np.stack([after - 1, after]).clip(0, self.groups - 1)
        apart = np.maximum(self.starts[near] - times, times - self.ends[near])
        apart[self.rows[near] != rows] = np.inf
        nearest = np.where(apart[0] <= apart[1], *near)
        return np.where(apart.min(0) <= self.scale, nearest, -1).astype(np.int32)

    @cached_property
    def _keys(self) -> np.ndarray:
        return self.rows + 1j * self.starts  # complex numbers sort by one part and then the other


def time_effects(ratings: Ratings) -> list[Effect]:
    """Return terms at scales that follow the ratings' own spacing, whatever its units."""
    if ratings.times is None:
        raise DataError(
            "time=True needs the ratings' times, and these have none.",
            "Pass {time} when you read them.",
        )
    pairs, times = Pairs.of(ratings, ("time",)), _numbers(ratings.times)
    dated = times > _UNDATED
    if not (span := np.ptp(times[dated])):
        raise DataError("time=True needs times that vary, and these ratings all have the same.")
    keys = np.sort((pairs.users + 1j * times)[dated])
    gaps = np.diff(keys.imag)[np.diff(keys.real) == 0]
    pauses = gaps[gaps > 0]
    own = np.unique(np.quantile(pauses, PAUSES, method="lower")) if len(pauses) else pauses
    together = [0] * (len(pauses) < (1 - TOGETHER) * len(gaps))
    shared = ("item", span / ITEM_SCALES), (None, span / SHARED_SCALES)
    scales = [*(("user", x) for x in (*together, *own)), *shared]
    return [Periods.of(f"time_{k}", pairs, side, float(x)) for k, (side, x) in enumerate(scales)]


def _rows(pairs: Pairs, side: str | None) -> np.ndarray:
    return np.zeros(len(pairs), np.int32) if side is None else getattr(pairs, f"{side}s")


def _numbers(times: np.ndarray) -> np.ndarray:
    """Return numbers as they are, and dates in seconds."""
    if times.dtype.kind == "M":
        times = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return np.nan_to_num(times.astype(float), nan=_UNDATED)
