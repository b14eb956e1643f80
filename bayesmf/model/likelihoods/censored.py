"""Gaussian noise, except that a rating at an end of the scale only bounds its latent value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from bayesmf.data import Ratings
from bayesmf.data.levels import boundaries, rating_levels
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.location_scale import LocationScale, beyond_ends
from bayesmf.model.likelihoods.normal import jittered_logp
from bayesmf.model.likelihoods.predictive import Ends, Levels, NormalPredictive, Predictive
from bayesmf.model.parts import Data, State, Symbols, pm, pt

_ENDS = ("low", "high", "below", "above")
_NEVER = 1e4
"""So many spans stand in for infinity, whose gradients would be NaN."""


def _logp(value: Any, location: Any, sd: Any, jitter: Any, *bounds: Any) -> Any:
    _, _, below, above = bounds
    margin = pt.where(value >= above, location - above, below - location) / sd
    beyond = pm.logcdf(pm.Normal.dist(), margin)
    inside = (value > below) & (value < above)
    return pt.where(inside, jittered_logp(value, location, sd, jitter), beyond)


def _simulate(location: Any, sd: Any, jitter: Any, *bounds_and_size: Any) -> Any:
    low, high, below, above, size = bounds_and_size
    return _observed(pm.Normal.dist(location, sd, size=size), low, high, below, above, pt)


def _observed(latent: Any, low: Any, high: Any, below: Any, above: Any, xp: Any = np) -> Any:
    return xp.where(latent >= above, high, xp.where(latent <= below, low, latent))


@dataclass(frozen=True, eq=False, kw_only=True)
class Censored(LocationScale):
    """A latent ``Normal(location, sd**2)`` rating is seen as it is from ``below`` to ``above``.

    Beyond them it is seen as ``low`` or ``high``. For ratings on levels they lie half a step
    inside the scale. An end that is no bound lies out of reach.
    """

    kind = "censored"
    is_bounded = True
    low: float
    high: float
    below: float
    above: float

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        levels, reach = rating_levels(ratings), _NEVER * np.ptp(ratings.scale)
        low, high = np.clip(ratings.bounds, ratings._mean - reach, ratings._mean + reach).tolist()
        below, above = low, high
        if levels is not None:
            below = float(levels[:2].mean()) if low == levels[0] else low
            above = float(levels[-2:].mean()) if high == levels[-1] else high
        return cls(sd=float(ratings._sd), low=low, high=high, below=below, above=above)

    @property
    def ends(self) -> Ends:
        return Ends(self.below, self.above)

    def cuts_seen(self, ratings: np.ndarray) -> np.ndarray:
        seen = np.unique(np.quantile(ratings, np.linspace(0, 1, 41), method="nearest"))
        return boundaries(seen)

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        """The ratings within the scale measure the noise itself."""
        return super().for_summary(sizes, gain) | {"sigma": sizes["sigma"] * self.unit}

    def data(self) -> Data:
        return super().data() | {f"censored_{x}": ((), getattr(self, x)) for x in _ENDS}

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        bounds = (model[f"censored_{x}"] for x in _ENDS)
        censored = {"dist": _simulate, "logp": _logp, "class_name": "CensoredNormal"}
        jitter = model["jitter"]
        pm.CustomDist("rating", location, sd, jitter, *bounds, **censored, **observed)

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        return beyond_ends(self.ends, ratings, location, sd, self.jitter, rng)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        return CensoredPredictive(NormalPredictive(location, sd), self)


@dataclass(frozen=True)
class CensoredPredictive(Predictive):
    """`cdf` and `quantile` are those of the latent rating, which an interval clips to the scale."""

    latent: NormalPredictive
    censoring: Censored

    def _moments(self, square: bool) -> np.ndarray:
        """Return each draw's first or second moment, measured from its latent mean."""
        ends, mean, sd = self.censoring, self.latent.expected, self.latent.noise
        a, b = (ends.below - mean) / sd, (ends.above - mean) / sd
        at_a, at_b = (np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5 for z in (a, b))
        bottom, top, low, high = ndtr(a), ndtr(-b), ends.low - mean, ends.high - mean
        if not square:
            return low * bottom + high * top + sd * (at_a - at_b)
        return low**2 * bottom + high**2 * top + sd**2 * (1 - top - bottom + a * at_a - b * at_b)

    @cached_property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self.latent.expected + self._moments(square=False)

    def sd(self) -> np.ndarray:
        within = self._moments(square=True) - (self.expected - self.latent.expected) ** 2
        return np.sqrt(
            np.maximum(within.mean(0, dtype=float), 0) + self.expected.var(0, dtype=float)
        )

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self.latent.cdf(values)

    def quantile(self, probability: float) -> np.ndarray:
        return self.latent.quantile(probability)

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        return self.latent.log_likelihood(values, self.censoring.ends if levels is None else levels)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        ends = self.censoring
        return _observed(self.latent.sample(rng), ends.low, ends.high, ends.below, ends.above)
