"""The distribution of new ratings for some pairs, as an even mixture over draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

from bayesmf.data.levels import boundaries, nearest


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
    def log_likelihood(self, values: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        """Return, for each draw, the log probability of each value's level, or its log density."""

    @abstractmethod
    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        """Return the probability of each level, with shape (pair, level)."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Return a new rating for each draw and pair."""

    def log_score(self, values: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        """Return the log of `log_likelihood`'s mean over draws."""
        return logsumexp(self.log_likelihood(values, levels), axis=0) - np.log(len(self.expected))


@dataclass(frozen=True)
class NormalPredictive(Predictive):
    """Gaussian noise around the expected rating. ``noise`` is its sd, and broadcasts."""

    expected: np.ndarray
    noise: np.ndarray

    def sd(self) -> np.ndarray:
        return np.sqrt(self.expected.var(0, dtype=float) + np.mean(self.noise**2, axis=0))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return ndtr((values - self.expected) / self.noise).mean(0)

    def quantile(self, probability: float) -> np.ndarray:
        sd, target = self.sd(), ndtri(probability)
        guess = self.mean() + target * sd
        noise = np.broadcast_to(self.noise, self.expected.shape)
        active = np.arange(len(guess))
        # Newton's method on the probit of the cdf, which is nearly a straight line.
        for iteration in range(50):
            spread = noise[:, active]
            z = (guess[active].astype(self.expected.dtype) - self.expected[:, active]) / spread
            probit = ndtri(np.clip(ndtr(z).mean(0, dtype=float), 1e-15, 1 - 1e-15))
            slope = np.mean(np.exp(-(z**2) / 2) / spread, axis=0) * np.exp(probit**2 / 2)
            reach = sd[active] * 0.8**iteration  # shrinks, so that the steps cannot cycle
            step = np.clip((target - probit) / np.maximum(slope, 1e-30), -reach, reach)
            guess[active] += step
            active = active[np.abs(step) > 0.01 * np.minimum(sd[active], spread.min(0))]
            if not len(active):
                break
        return guess

    def log_likelihood(self, values: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        if levels is None:
            z = (values - self.expected) / self.noise
            return -(z**2 + np.log(2 * np.pi)) / 2 - np.log(self.noise)
        edges, level = open_ended(boundaries(levels)), nearest(levels, values)
        return _log_between(edges[level], edges[level + 1], self.expected, self.noise)

    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        below = np.column_stack([self.cdf(edge) for edge in boundaries(levels)])
        return np.diff(below, prepend=0, append=1)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.expected + self.noise * rng.standard_normal(self.expected.shape)


@dataclass(frozen=True)
class OrdinalPredictive(Predictive):
    """The level whose cut points, of shape (draw, level - 1), enclose a noisy latent rating.

    `cdf` and `quantile` are those of the latent rating, stretched so that each cut point falls
    midway between its levels. Intervals of whole levels would cover far more than they claim.
    """

    latent: np.ndarray
    noise: np.ndarray
    cutpoints: np.ndarray
    levels: np.ndarray

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        expected, below = np.full_like(self.latent, self.levels[-1]), []
        for cut, gap in zip(self.cutpoints.T, np.diff(self.levels), strict=True):
            probability = ndtr((cut[:, None] - self.latent) / self.noise)
            expected -= gap * probability
            below.append(probability.mean(0, dtype=float))
        return expected, np.column_stack(below)

    @property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self._moments[0]

    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        return np.diff(self._moments[1], prepend=0, append=1)

    def sd(self) -> np.ndarray:
        deviations = self.levels - self.mean()[:, None]
        return np.sqrt(np.sum(self.level_probabilities(self.levels) * deviations**2, axis=1))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        latent = _stretch(values, boundaries(self.levels), self.cutpoints.mean(0))
        return NormalPredictive(self.latent, self.noise).cdf(latent)

    def quantile(self, probability: float) -> np.ndarray:
        latent = NormalPredictive(self.latent, self.noise).quantile(probability)
        return _stretch(latent, self.cutpoints.mean(0), boundaries(self.levels))

    def log_likelihood(self, values: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        edges, level = open_ended(self.cutpoints), nearest(self.levels, values)
        return _log_between(edges[:, level], edges[:, level + 1], self.latent, self.noise)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        noisy = self.latent + self.noise * rng.standard_normal(self.latent.shape)
        return self.levels[sum(noisy > cut[:, None] for cut in self.cutpoints.T)]


def expected_level(
    latent: np.ndarray, noise: np.ndarray, cutpoints: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Return the ordinal model's expected rating, for a ``latent`` of shape (draw, user, item)."""
    expected = np.full_like(latent, levels[-1])
    for cut, gap in zip(cutpoints.T, np.diff(levels).tolist(), strict=True):
        expected -= gap * ndtr((cut[:, None, None] - latent) / noise)
    return expected


def open_ended(cuts: np.ndarray) -> np.ndarray:
    """Return cut points with an infinite one at each end."""
    end = np.full((*cuts.shape[:-1], 1), np.inf)
    return np.concatenate([-end, cuts, end], axis=-1)


def _stretch(values: np.ndarray, knots: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Map knots to images, with straight lines between them and a slope of 1 beyond."""
    return values + np.interp(values, knots, images - knots)


def _log_between(low: np.ndarray, high: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the log probability that a Gaussian falls between two bounds."""
    a, b = (low - mean) / sd, (high - mean) / sd
    # Reflect into the lower tail, where the cdf keeps its precision.
    upper, lower = log_ndtr(np.minimum(b, -a)), log_ndtr(np.minimum(a, -b))
    return upper + np.log(-np.expm1(lower - upper))
