"""Each column's own likelihood: a rising map from a latent Gaussian to its values."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from bayesmf.data.levels import bounds_of
from bayesmf.data.shapes import FEW_LEVELS, is_skewed, latent_normal, shifted_lognormal

_REACH = np.linspace(-8, 8, 321)
_NODES = ndtri((np.arange(32) + 0.5) / 32)
_NODES /= _NODES.std()
_FAR = 1e3
_SHOWS_A_TAIL = 30


class Marginal(NamedTuple):
    """Straight lines through ``(latents, values)``. A flat stretch is a level or a pile.

    ``kind`` is ``"binary"``, ``"ordinal"``, ``"count"``, ``"amount"`` or ``"normal"``.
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
        if len(levels) <= max(min(FEW_LEVELS, len(seen) // 3), 2):
            cuts = np.r_[_REACH[0], ndtri(counts.cumsum()[:-1] / len(seen)).repeat(2), _REACH[-1]]
            return cls(
                "binary" if len(levels) == 2 else "ordinal", cuts, levels.repeat(2), is_whole
            )
        (mean, sd), kind = latent_normal(seen), "normal"
        values = mean + sd * _REACH
        if len(seen) >= _SHOWS_A_TAIL and levels[0] >= 0 and is_skewed(seen):
            (shift, mean, sd), kind = shifted_lognormal(seen), "count" if is_whole else "amount"
            values = np.exp(mean + sd * _REACH) - shift
        # Beyond the reach the map goes straight on, so that a new record has a latent value.
        slopes = np.diff(values)[[0, -1]] / np.diff(_REACH)[0]
        values = np.r_[values[0] - _FAR * slopes[0], values, values[-1] + _FAR * slopes[1]]
        latents = np.r_[_REACH[0] - _FAR, _REACH, _REACH[-1] + _FAR]
        low, high = bounds_of(seen, ends := (levels[0], levels[-1])) or ends
        knots = np.union1d(latents, np.interp([low, high], values, latents))
        return cls(kind, knots, np.interp(knots, latents, values).clip(low, high), is_whole)

    def interval(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest latent value that give each value."""
        values = values.clip(self.values[0], self.values[-1])
        first, last = (self.values.searchsorted(values, side) for side in ("left", "right"))
        between = np.interp(values, self.values, self.latents)
        is_flat = last > first + 1
        low, high = self.latents.take(first, mode="clip"), self.latents[last - 1]
        return np.where(is_flat, low, between), np.where(is_flat, high, between)

    def value(self, latents: np.ndarray) -> np.ndarray:
        values = np.interp(latents, self.latents, self.values)
        return values.round() if self.is_whole else values

    def expected(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the mean value of Gaussian latents."""
        if self.kind in ("binary", "ordinal"):
            above = ndtr((mean[:, None] - self.latents[1:-1:2]) / sd[:, None])
            return self.values[0] + above @ np.diff(self.values[::2])
        return np.interp(mean[:, None] + sd[:, None] * _NODES, self.latents, self.values).mean(1)
