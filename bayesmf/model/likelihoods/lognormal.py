"""Gaussian noise on the log of a rating, for heavy-tailed amounts such as hours or counts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from bayesmf.data import Ratings
from bayesmf.data.levels import ANY_SCALE, Scale, boundaries, nearest, rating_levels
from bayesmf.data.shapes import shifted_lognormal
from bayesmf.errors import DataError
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.location_scale import LocationScale, beyond_ends
from bayesmf.model.likelihoods.normal import jittered_logp
from bayesmf.model.likelihoods.predictive import (
    Ends,
    Levels,
    NormalPredictive,
    Predictive,
    enclosing,
)
from bayesmf.model.parts import Data, State, Symbols, pm, pt

SHIFT_QUANTILE = 0.1
"""The shift is this quantile of the positive ratings, so that a zero lies just below them."""

TAIL_QUANTILE = 0.995
"""Beyond this quantile of the ratings, too few are seen to tell whether the tail is lognormal."""

_PILED = 0.05
_DATA = ("log_shift", "log_intercept", "log_slope")


def _logp(value: Any, location: Any, sd: Any, jitter: Any, floor: Any, *warp: Any) -> Any:
    shift, intercept, slope = warp
    log = pt.log(value + shift)
    density = jittered_logp(warped := intercept + slope * log, location, sd, jitter)
    beyond = pm.logcdf(pm.Normal.dist(), (warped - location) / sd)
    return pt.where(value <= floor, beyond, density + pt.log(slope) - log)


def _simulate(location: Any, sd: Any, jitter: Any, floor: Any, *warp_and_size: Any) -> Any:
    *warp, size = warp_and_size
    return pt.maximum(_unwarped(pm.Normal.dist(location, sd, size=size), pt, *warp), floor)


def _unwarped(location: Any, xp: Any, *warp: Any) -> Any:
    shift, intercept, slope = warp
    return xp.exp((location - intercept) / slope) - shift


@dataclass(frozen=True, eq=False, kw_only=True)
class LogNormal(LocationScale):
    """``intercept + slope * log(rating + shift) ~ Normal(location, sd**2)``.

    The line gives the logs the mean and the sd of the ratings, so priors are sized as for any
    other likelihood. A new rating is clipped to its bounds, ``low`` and ``high``. If ratings are
    ``piled`` at the first, as zeros may be, each of those only bounds its latent value.

    A lognormal's mean can be ruled by values beyond any that were seen. So in an expected rating,
    all that exceed ``tail`` count as ``tail_mean``, the mean of such training ratings.
    """

    kind = "lognormal"
    is_bounded = True
    low: float
    high: float
    shift: float
    intercept: float
    slope: float
    tail: float
    tail_mean: float
    piled: bool = False

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        low, values = ratings.scale[0], ratings._local.values
        if low < 0:
            raise DataError(
                f"The lognormal likelihood needs ratings of 0 or more, and this scale starts at "
                f"{low:g}. For heavy tails on both sides, use likelihood='student'."
            )
        if not np.ptp(values):  # a sample of sharded ratings may not vary
            values = ratings._distinct_values
        shift = float(np.quantile(values[values > 0], SHIFT_QUANTILE))
        logs = np.log(values + shift)
        mean, sd = logs.mean(), logs.std()
        is_limit = low == ratings.bounds[0] and not (low and rating_levels(ratings) is not None)
        if piled := bool(is_limit and np.mean(values == low) >= _PILED):
            shift, mean, sd = shifted_lognormal(values)
        slope = float(ratings._sd / sd)
        intercept = float(ratings._mean - slope * mean)
        tail = float(np.quantile(values[values > low], TAIL_QUANTILE))
        top: dict[str, Any] = {"tail": tail, "tail_mean": float(values[values >= tail].mean())}
        return cls(
            sd=float(ratings._sd),
            low=max(ratings.bounds[0], 0.0),
            high=ratings.bounds[1],
            piled=piled,
            shift=shift,
            intercept=intercept,
            slope=slope,
            **top,
        )

    def bounds(self, train: Ratings) -> Scale:
        return self.low, self.high

    @property
    def ends(self) -> Ends | None:
        return Ends(self.low, ANY_SCALE[1]) if self.piled else None

    def log(self, ratings: Any) -> Any:
        # A test rating can lie below the scale. It is then very unlikely, and not an error.
        return np.log(np.maximum(ratings + self.shift, 1e-12 * self.shift))

    def warped(self, ratings: Any) -> Any:
        return self.intercept + self.slope * self.log(ratings)

    def unwarped(self, location: Any, model: Symbols | None = None) -> Any:
        if model is None:
            return _unwarped(np.asarray(location, float), np, *self._warp)
        return _unwarped(location, pt, *(model[name] for name in _DATA))

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        return {f"{name}_of_log": size * self.unit / self.slope for name, size in sizes.items()}

    @property
    def _warp(self) -> tuple[float, float, float]:
        return self.shift, self.intercept, self.slope

    def data(self) -> Data:
        floor = {"log_floor": ((), self.low if self.piled else -self.shift)}
        return super().data() | floor | {x: ((), y) for x, y in zip(_DATA, self._warp, strict=True)}

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        parameters = location, sd, *(model[x] for x in ("jitter", "log_floor", *_DATA))
        shifted = {"dist": _simulate, "logp": _logp, "class_name": "ShiftedLogNormal"}
        pm.CustomDist("rating", *parameters, **shifted, **observed)

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        if not self.piled:
            return Working(self.warped(ratings), variance=self.jitter**2)
        ends = Ends(self.warped(self.low), np.inf)
        return beyond_ends(ends, self.warped(ratings), location, sd, self.jitter, rng)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        mean = (np.asarray(location, float) - self.intercept) / self.slope
        return LogNormalPredictive(NormalPredictive(mean, np.asarray(sd, float) / self.slope), self)


@dataclass(frozen=True)
class LogNormalPredictive(Predictive):
    """``logs`` is the distribution of ``log(rating + shift)``.

    `sd` and `sample` are those of the rating clipped to its bounds.
    """

    logs: NormalPredictive
    likelihood: LogNormal

    def _moment(self, power: int, top: float, beyond: float) -> np.ndarray:
        """Return each draw's ``E[(rating + shift) ** power]``, with ``beyond`` for all over top."""
        own, mean, sd = self.likelihood, self.logs.expected, self.logs.noise
        low, high = own.log(own.low), own.log(top)
        # A Gaussian density times exp(power * x) is another Gaussian, moved and scaled.
        moved = NormalPredictive(mean + power * sd**2, sd).log_between(low, high)
        inside = np.exp(power * mean + (power * sd) ** 2 / 2 + moved)
        below, above = ndtr((low - mean) / sd), ndtr((mean - high) / sd)
        return inside + below * np.exp(power * low) + above * (beyond + own.shift) ** power

    @cached_property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        own = self.likelihood
        return self._moment(1, own.tail, own.tail_mean) - own.shift

    def sd(self) -> np.ndarray:
        high = self.likelihood.high
        first, second = (self._moment(power, high, high).mean(0) for power in (1, 2))
        return np.sqrt(np.maximum(second - first**2, 0))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self.logs.cdf(self.likelihood.log(values))

    def quantile(self, probability: float) -> np.ndarray:
        return np.exp(self.logs.quantile(probability)) - self.likelihood.shift

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        log = self.likelihood.log
        if isinstance(levels, np.ndarray):
            cuts = log(boundaries(levels))
            return self.logs.log_between(*enclosing(cuts, nearest(levels, values)))
        logs, levels = log(values), levels or self.likelihood.ends
        if levels is None:
            return self.logs.log_likelihood(logs, None) - logs
        jacobian = np.where(levels.enclosing(values)[0], 0, -logs)  # a probability has none
        return self.logs.log_likelihood(logs, Ends(*map(log, levels))) + jacobian

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        own = self.likelihood
        return np.clip(np.exp(self.logs.sample(rng)) - own.shift, own.low, own.high)
