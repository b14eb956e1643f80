"""The effects of a rating's occasion: its covariates, and when it was given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, features, ids
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.model.means import WILD, ordinary, tamed
from bayesmf.model.terms import Effect, GroupedEffect


@dataclass(frozen=True, eq=False, kw_only=True)
class Covariate(Effect):
    """A slope on a standardised number. A gap, or a number out of ``reach``, counts as the mean."""

    kind = "covariate"
    column: str
    centre: float
    sd: float
    reach: float = np.inf

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def title(self) -> str:
        return self.column

    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        given = numbers(pairs.columns[self.column], self.column)[:, None]
        standard = tamed(given, np.array(self.centre), self.reach, self.column)[:, 0] / self.sd
        return np.zeros(len(pairs), np.int32), np.nan_to_num(standard)

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any]:
        return 0 * coefficients, coefficients**2


@dataclass(frozen=True, eq=False, kw_only=True)
class Category(GroupedEffect):
    """An effect for each value of a category. A gap is one more value."""

    kind = "category"
    column: str
    labels: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def title(self) -> str:
        return self.column

    def locate(self, pairs: Pairs) -> np.ndarray:
        return ids.locate(pd.Index(self.labels), _text(pairs.columns[self.column]))

    def warn_if_unmatched(self, pairs: Pairs) -> None:
        given = _text(pairs.columns[self.column])
        features.warn_of_strangers(given[given != ""], self.labels, f"context {show(self.column)}")


def context_effects(ratings: Ratings) -> list[Effect]:
    """Return a term for each covariate that varies."""
    effects: list[Effect] = []
    for number, (column, values) in enumerate(ratings.context.items()):
        name = f"context_{number}"  # a column's own name may not suit a variable
        if values.dtype.kind != "f" and (text := _text(values)).nunique() > 1:
            index, labels = ids.encode(text)
            shares = np.bincount(index) / len(index)
            effects.append(
                Category(name, len(labels), column=column, labels=tuple(labels), shares=shares)
            )
        elif values.dtype.kind == "f" and (known := pd.Series(values).dropna()).min() < known.max():
            centre, size, offsets = ordinary(known.to_numpy()[:, None])
            sd, reach = size * offsets.std(), WILD * size
            effects.append(Covariate(name, column=column, centre=centre[0], sd=sd, reach=reach))
        else:
            warn(f"The context {show(column)} is left out, since it never varies.", DataWarning)
    return effects


def numbers(values: np.ndarray, column: str) -> np.ndarray:
    """Return a covariate's values as floats, with NaN for a gap."""
    given = pd.Series(values)
    floats = pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~np.isfinite(floats) & given.notna()).any():
        wrong = show(given[bad].iloc[0])
        raise DataError(f"The column {show(column)} must hold numbers, not {wrong}.")
    return floats


def _text(values: np.ndarray) -> pd.Series:
    return features.labels(values).fillna("")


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
