"""Each column's own likelihood: a rising map from a latent Gaussian to its values."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from bayesmf.data.levels import bounds_of
from bayesmf.data.shapes import FEW_LEVELS, is_skewed, latent_normal, shifted_lognormal

_REACH = 8.0
_GRID = np.linspace(-_REACH, _REACH, 321)
_NODES = ndtri((np.arange(32) + 0.5) / 32)
_NODES /= _NODES.std()
_FAR = 1e3
_SHOWS_A_SHAPE = 30

_MISFIT = 0.15
"""A formula whose quantiles are off by over this share of the spread gives way to the data's."""


class Marginal(NamedTuple):
    """Straight lines through ``(latents, values)``. A flat stretch is a level or a pile.

    ``kind`` is ``"binary"``, ``"ordinal"``, ``"count"``, ``"amount"``, ``"normal"`` or
    ``"empirical"``.
    """

    kind: str
    latents: np.ndarray
    values: np.ndarray
    is_whole: bool

    @classmethod
    def of(cls, seen: np.ndarray) -> Self:
        """Return the map under which a standard Gaussian is like these values."""
        levels, counts = np.unique_counts(seen)
        is_whole = bool(np.all(levels % 1 == 0))
        if len(levels) <= min(FEW_LEVELS, max(len(seen) // 3, 1)) or set(levels) <= {0, 1}:
            cuts = np.r_[-_REACH, ndtri(counts.cumsum()[:-1] / len(seen)).repeat(2), _REACH]
            return cls(
                "binary" if len(levels) == 2 else "ordinal", cuts, levels.repeat(2), is_whole
            )
        kind, values = _curve(seen)
        # Beyond the grid the map goes straight on, so that a new record has a latent value.
        values = _extended(np.r_[-_FAR, _GRID, _FAR], _GRID, values)
        latents, (low, high) = np.r_[-_FAR, _GRID, _FAR], _bounds(seen)
        knots = np.union1d(latents, np.interp([low, high], values, latents))
        return cls(kind, knots, np.interp(knots, latents, values).clip(low, high), is_whole)

    @property
    def is_stepped(self) -> bool:
        return self.kind in ("binary", "ordinal")

    def interval(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest latent value that give each value."""
        if self.is_stepped and len(self.values) > 2:  # a new level lies between the others' middles
            middles = ndtri(ndtr(self.latents).reshape(-1, 2).mean(1))
            exact = _extended(values, self.values[::2], middles).clip(-_REACH, _REACH)
        else:
            values = values.clip(self.values[0], self.values[-1])
            exact = np.interp(values, self.values, self.latents)
        first, last = (self.values.searchsorted(values, side) for side in ("left", "right"))
        is_flat, low = last > first + 1, self.latents.take(first, mode="clip")
        return np.where(is_flat, low, exact), np.where(is_flat, self.latents[last - 1], exact)

    def value(self, latents: np.ndarray) -> np.ndarray:
        values = np.interp(latents, self.latents, self.values)
        return values.round() if self.is_whole else values

    def expected(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the mean value of Gaussian latents."""
        if self.is_stepped:
            above = ndtr((mean[:, None] - self.latents[1:-1:2]) / sd[:, None])
            return self.values[0] + above @ np.diff(self.values[::2])
        return np.interp(mean[:, None] + sd[:, None] * _NODES, self.latents, self.values).mean(1)


def _curve(seen: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the kind of a column that is not on levels, and its values on the `_GRID`."""
    (mean, sd), kind = latent_normal(seen), "normal"
    values = mean + sd * _GRID
    if len(seen) < _SHOWS_A_SHAPE:
        return kind, seen.mean() + seen.std() * _GRID
    if seen.min() >= 0 and is_skewed(seen):
        (shift, mean, sd), kind = shifted_lognormal(seen), "amount" if np.any(seen % 1) else "count"
        values = np.exp(mean + sd * _GRID) - shift
    own, scores = np.sort(seen), ndtri((np.arange(len(seen)) + 0.5) / len(seen))
    formula = np.interp(scores, _GRID, values).clip(*_bounds(seen))
    if np.median(np.abs(formula - own)) + abs(formula.mean() - own.mean()) < _MISFIT * np.mean(
        np.abs(own - np.median(own))
    ):
        return kind, values
    # The tails go on as the outer quarters do on average, and do not follow one wild value.
    quarters = np.diff(np.quantile(seen, [0.025, 0.25, 0.75, 0.975]))[::2] / 1.29
    beyond = _GRID - _GRID.clip(scores[0], scores[-1])
    return "empirical", np.interp(_GRID, scores, own) + beyond * quarters[1 * (beyond > 0)]


def _bounds(seen: np.ndarray) -> tuple[float, float]:
    """Return the `bounds_of` a column, which may also crowd up to zero from below, or up to one."""
    ends = seen.min(), seen.max()
    low, high = bounds_of(seen, ends) or ends
    if ends[1] <= 1:
        top = float(ends[1] > 0)
        high = min(high, top) if np.mean(seen > top - seen.std() / 2) > 0.02 else high
    return low, high


def _extended(x: np.ndarray, knots: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Interpolate, and go straight on beyond the knots."""
    slopes, beyond = np.diff(images) / np.diff(knots), x - x.clip(knots[0], knots[-1])
    return np.interp(x, knots, images) + beyond * np.where(beyond < 0, slopes[0], slopes[-1])
