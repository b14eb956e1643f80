"""The distribution of new ratings for some pairs, as an even mixture over draws."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx, log_ndtr, ndtr, ndtri

from bayesmf.data.levels import boundaries, nearest
from bayesmf.data.units import Units
from bayesmf.runtime.threads import blocks


class Ends(NamedTuple):
    """Continuous ratings, except that one at or beyond an end stands for all that lie beyond it."""

    low: Any
    high: Any

    def enclosing(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return whether each value is at an end and, if it is, its bounds."""
        top = values >= self.high
        bounds = np.where(top, self.high, -np.inf), np.where(top, np.inf, self.low)
        return top | (values <= self.low), *bounds


type Levels = np.ndarray | Ends | None
"""Which ratings are scored by a probability: all, those at the ends, or none."""


class Predictive(ABC):
    """Each method returns one value a pair, in rating units and not clipped to the scale."""

    expected: np.ndarray
    """The expected rating under each draw, with shape (draw, pair)."""

    def mean(self) -> np.ndarray:
        return self.expected.mean(0, dtype=float)

    @abstractmethod
    def sd(self) -> np.ndarray:
        """Return the sd of a new rating."""

    @abstractmethod
    def cdf(self, values: np.ndarray) -> np.ndarray:
        """Return the probability that a new rating is below each value."""

    @abstractmethod
    def quantile(self, probability: float) -> np.ndarray:
        """Invert `cdf`."""

    @abstractmethod
    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        """Return, for each draw, the log probability of each value's level, or its log density."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Return a new rating for each draw and pair."""

    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        """Return the probability of each level, with shape (pair, level)."""
        below = np.column_stack([self.cdf(edge) for edge in boundaries(levels)])
        return np.diff(below, prepend=0, append=1)

    def crps(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return ``integral (cdf(x) - [value <= x])^2 dx``, with values rounded to the levels."""
        below = self.level_probabilities(levels).cumsum(1)[:, :-1]
        return (below - (values[:, None] <= boundaries(levels))) ** 2 @ np.diff(levels)

    def log_score(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        """Return the log of `log_likelihood`'s mean over draws."""
        each = self.log_likelihood(values, levels)
        # Not SciPy's logsumexp, whose look for JAX fails when two threads make it at once.
        return np.logaddexp.reduce(each, axis=0, dtype=float) - np.log(len(each))


@dataclass(frozen=True)
class NormalPredictive(Predictive):
    """Gaussian noise around the expected rating. ``noise`` is its scale, and broadcasts.

    Another symmetric distribution overrides the methods that take ``z``, `sd` and `sample`.
    """

    expected: np.ndarray
    noise: np.ndarray

    def _cdf(self, z: np.ndarray) -> np.ndarray:
        return ndtr(z)

    def _log_cdf(self, z: np.ndarray) -> np.ndarray:
        return log_ndtr(z)

    def _log_pdf(self, z: np.ndarray) -> np.ndarray:
        return -(z**2 + math.log(2 * math.pi)) / 2

    @cached_property
    def _outline(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pair's mean, its sd were the noise Gaussian, and its least noise under any draw."""
        mean = self.mean()
        deviations = self.expected - mean.astype(self.expected.dtype)
        noise = np.broadcast_to(self.noise, deviations.shape)
        squares = (np.einsum("sp,sp->p", x, x).astype(float) for x in (deviations, noise))
        return mean, np.sqrt(sum(squares) / len(noise)), noise.min(0)

    def sd(self) -> np.ndarray:
        return self._outline[1]

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self._cdf((values - self.expected) / self.noise).mean(0)

    def quantile(self, probability: float) -> np.ndarray:
        (mean, sd, least_noise), target = self._outline, ndtri(probability)
        guess = mean + target * sd
        active = np.arange(len(guess))
        # Newton's method on the probit of the cdf, which is nearly a straight line.
        for iteration in range(50):
            below, slope = self._cdf_and_density(guess, active if iteration else slice(None))
            probit = ndtri(np.clip(below, 1e-15, 1 - 1e-15))
            slope = slope * np.sqrt(2 * np.pi) * np.exp(probit**2 / 2)
            # The reach shrinks, so that the steps cannot cycle. A heavy tail needs it to be long.
            reach = np.maximum(sd, np.abs(guess - mean) / 2)[active] * 0.8**iteration
            step = np.clip((target - probit) / np.maximum(slope, 1e-30), -reach, reach)
            guess[active] += step
            active = active[np.abs(step) > 0.01 * np.minimum(sd, least_noise)[active]]
            if not len(active):
                break
        return guess

    def _cdf_and_density(self, values: np.ndarray, at: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `cdf` and its derivative for some of the pairs."""
        expected = self.expected[:, at]
        noise = np.broadcast_to(self.noise, self.expected.shape)[:, at]
        values = values[at].astype(expected.dtype)
        if type(self) is NormalPredictive and expected.dtype == np.float32:
            return cdf_and_density(values, expected, noise)
        z = (values - expected) / noise
        return self._cdf(z).mean(0, dtype=float), np.mean(np.exp(self._log_pdf(z)) / noise, axis=0)

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        if isinstance(levels, np.ndarray):
            return self.log_between(*enclosing(boundaries(levels), nearest(levels, values)))
        density = self._log_pdf((values - self.expected) / self.noise) - np.log(self.noise)
        if levels is None:
            return density
        at_an_end, *bounds = levels.enclosing(values)
        return np.where(at_an_end, self.log_between(*bounds), density)

    def log_between(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return, for each draw, the log probability of falling between two bounds."""
        a, b, _ = lower_tail(*((x - self.expected) / self.noise for x in (low, high)))
        upper = self._log_cdf(b)
        return upper + np.log(-np.expm1(self._log_cdf(a) - upper))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.expected + self.noise * rng.standard_normal(self.expected.shape)


@dataclass(frozen=True)
class InUnits(Predictive):
    """The distribution of standardised ratings, in each pair's own ``units``."""

    standard: Predictive
    units: Units

    @cached_property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self.units.restored(self.standard.expected)

    def sd(self) -> np.ndarray:
        return self.units.spread * self.standard.sd()

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self.standard.cdf(self.units.standard(values))

    def quantile(self, probability: float) -> np.ndarray:
        return self.units.restored(self.standard.quantile(probability))

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        jacobian, ends = -np.log(self.units.spread), None
        if isinstance(levels, Ends):  # a probability has none
            jacobian = np.where(levels.enclosing(values)[0], 0, jacobian)
            ends = Ends(*map(self.units.standard, levels))
        return self.standard.log_likelihood(self.units.standard(values), ends) + jacobian

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.units.restored(self.standard.sample(rng))


def enclosing(cuts: np.ndarray, level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cut points below and above each level. The end levels are open."""
    end = np.full((*cuts.shape[:-1], 1), np.inf)
    edges = np.concatenate([-end, cuts, end], axis=-1)
    return edges[..., level], edges[..., level + 1]


def lower_tail(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reflect standard bounds to where the cdf keeps its precision, and return -1 where so."""
    return np.minimum(a, -b), np.minimum(b, -a), np.where(b > -a, -1, 1)


_CACHE_ENTRIES = 1 << 16
_KNEE = 3.5
_FARTHEST = 15.0
"""Beyond this many sds, single precision rounds the tail to zero."""


def _tail_series() -> list[float]:
    """Fit ``ndtr(-x) exp(x^2 / 2) / t``, which is nearly flat in ``t = 1 / (_KNEE + x)``."""
    series = Chebyshev.interpolate(
        lambda t: erfcx((1 / t - _KNEE) / np.sqrt(2)) / (2 * t),
        deg=6,
        domain=[1 / (_KNEE + _FARTHEST), 1 / _KNEE],
    )
    return series.convert(kind=Polynomial).coef[::-1].tolist()


_SERIES = _tail_series()


def quick_ndtr(z: np.ndarray) -> np.ndarray:
    """Return the standard normal cdf, using ``z`` up. In single precision it has five digits."""
    if z.dtype != np.float32:
        return ndtr(z)
    flat = z.ravel()
    for at in blocks(len(flat), _CACHE_ENTRIES):
        flat[at] = _cdf_and_bell(flat[at])[0]
    return flat.reshape(z.shape)


def _cdf_and_bell(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Work in place, since fresh memory is much of the cost. The lower tail keeps its digits."""
    above, x = z > 0, np.abs(z, out=z)
    t = np.add(x, _KNEE)
    np.divide(1, t, out=t)
    tail = _SERIES[0] * t
    for coefficient in _SERIES[1:]:
        tail += coefficient
        tail *= t
    x *= x
    x *= -0.5
    bell = np.exp(x, out=x)
    tail *= bell
    tail -= above
    return np.abs(tail, out=tail), bell


def cdf_and_density(
    values: np.ndarray, means: np.ndarray, sds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both at each value, for an even mixture of the Gaussians in its column."""
    sums = np.zeros((2, len(values)))
    for some in blocks(len(means), _CACHE_ENTRIES // max(len(values), 1)):
        z = values - means[some]
        z /= sds[some]
        below, bell = _cdf_and_bell(z)
        sums[0] += below.sum(0)
        bell /= sds[some]
        sums[1] += bell.sum(0)
    return sums[0] / len(means), sums[1] / (len(means) * np.sqrt(2 * np.pi))
