"""Gaussian noise, except that a rating at an end of the scale only bounds its latent value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from bayesmf.data import Ratings
from bayesmf.data.levels import rating_levels
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.location_scale import LocationScale, between
from bayesmf.model.likelihoods.normal import jittered_logp
from bayesmf.model.likelihoods.predictive import Ends, Levels, NormalPredictive, Predictive
from bayesmf.model.parts import Data, State, Symbols, pm, pt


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
    inside the scale.
    """

    kind = "censored"
    is_bounded = True
    low: float
    high: float
    below: float
    above: float

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        scale, levels = ratings.scale, rating_levels(ratings)
        below, above = scale if levels is None else (levels[:2].mean(), levels[-2:].mean())
        return cls(
            sd=float(ratings._sd),
            low=scale[0],
            high=scale[1],
            below=float(below),
            above=float(above),
        )

    @property
    def ends(self) -> Ends:
        return Ends(self.below, self.above)

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        """The ratings within the scale measure the noise itself."""
        return super().for_summary(sizes, gain) | {"sigma": sizes["sigma"] * self.unit}

    def data(self) -> Data:
        ends = {"censored_below": ((), self.below), "censored_above": ((), self.above)}
        return super().data() | ends

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        scale = model["scale_low"], model["scale_low"] + model["scale_span"]
        bounds = *scale, model["censored_below"], model["censored_above"]
        censored = {"dist": _simulate, "logp": _logp, "class_name": "CensoredNormal"}
        jitter = model["jitter"]
        pm.CustomDist("rating", location, sd, jitter, *bounds, **censored, **observed)

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        at_an_end, low, high = self.ends.enclosing(ratings)
        at, sd = np.flatnonzero(at_an_end), np.broadcast_to(sd, location.shape)
        latent = between(low[at], high[at], location[..., at], sd[..., at], rng)
        target, variance = np.full(location.shape, ratings), np.full(location.shape, self.jitter**2)
        target[..., at], variance[..., at] = latent.target, latent.variance
        return Working(target, variance=variance)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        return CensoredPredictive(NormalPredictive(location, sd), self)


@dataclass(frozen=True)
class CensoredPredictive(Predictive):
    """`cdf` and `quantile` are those of the latent rating, which an interval clips to the scale."""

    latent: NormalPredictive
    censoring: Censored

    def _moments(self, square: bool) -> np.ndarray:
        """Return each draw's first or second moment, measured from the bottom of the scale."""
        ends, mean, sd = self.censoring, self.latent.expected, self.latent.noise
        a, b = (ends.below - mean) / sd, (ends.above - mean) / sd
        top, (at_a, at_b) = ndtr(-b), (np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5 for z in (a, b))
        inside, mean, span = 1 - top - ndtr(a), mean - ends.low, ends.high - ends.low
        if not square:
            return span * top + mean * inside + sd * (at_a - at_b)
        spread = sd**2 * (inside + a * at_a - b * at_b)
        return span**2 * top + mean**2 * inside + 2 * mean * sd * (at_a - at_b) + spread

    @cached_property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self.censoring.low + self._moments(square=False)

    def sd(self) -> np.ndarray:
        second = self._moments(square=True).mean(0, dtype=float)
        return np.sqrt(np.maximum(second - (self.mean() - self.censoring.low) ** 2, 0))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self.latent.cdf(values)

    def quantile(self, probability: float) -> np.ndarray:
        return self.latent.quantile(probability)

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        return self.latent.log_likelihood(values, self.censoring.ends if levels is None else levels)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        ends = self.censoring
        return _observed(self.latent.sample(rng), ends.low, ends.high, ends.below, ends.above)
