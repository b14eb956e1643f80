"""Student-t noise, under which a few wild ratings count for little."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaln, stdtr

from bayesmf.data import Ratings
from bayesmf.model.conditionals import slice_step
from bayesmf.model.likelihoods.base import Evidence, Likelihood, Working
from bayesmf.model.likelihoods.predictive import NormalPredictive
from bayesmf.model.parts import State, Symbols, pm, pt

LEAST_NU = 2.0
"""The degrees of freedom are Pareto above this, so that a rating has a variance."""

_LARGEST_NU = 1e4
_KNOTS = np.linspace(0, 8, 1025)


def _logp(value: Any, location: Any, sd: Any, nu: Any, blur: Any) -> Any:
    blurred = pt.log1p(blur**2 / (nu * sd**2 + (value - location) ** 2))
    return pm.logp(_simulate(location, sd, nu, blur, None), value) - (nu + 1) / 2 * blurred


def _simulate(location: Any, sd: Any, nu: Any, blur: Any, size: Any) -> Any:
    return pm.StudentT.dist(nu, mu=location, sigma=sd, size=size)


def _log_density(nu: Any, squares: np.ndarray) -> np.ndarray:
    return -(nu + 1) / 2 * np.log1p(squares / nu) - np.log(nu) / 2 - betaln(nu / 2, 0.5)


@dataclass(frozen=True, kw_only=True)
class Student(Likelihood):
    """``rating ~ Normal(location, sd**2 / weight)``, with ``weight ~ Gamma(nu / 2, nu / 2)``.

    ``span`` is the width of the rating scale.
    """

    kind = "student"
    span: float

    @classmethod
    def of(cls, ratings: Ratings, blur: float) -> Self:
        return cls(blur=blur, span=ratings.scale[1] - ratings.scale[0])

    @staticmethod
    def spread(ratings: Ratings) -> float:
        """Leave out the wild ratings, which would inflate every prior."""
        values = ratings._local.values
        distance = np.abs(values - np.median(values))
        return (
            max(values[distance <= 4 * distance.mean()].std(), distance.mean() / 2) or ratings._sd
        )

    def declare(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        parameters = location, sd, pm.Pareto("nu", 1, LEAST_NU), self.declared_blur(model)
        student = {"dist": _simulate, "logp": _logp, "class_name": "BlurredStudentT"}
        pm.CustomDist("rating", *parameters, **student, **observed)

    def start(self) -> State:
        return {"nu": np.array(10.0)}

    def working(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any = None
    ) -> Working:
        nu, squares = state["nu"][..., None], self._squares(ratings, location, sd)
        shape = (nu + 1) / 2
        gamma = shape if rng is None else rng.standard_gamma(shape, squares.shape)
        return Working(ratings, 2 * gamma / (nu + squares), self.blur**2)

    def predictive(self, state: State, location: np.ndarray, sd: np.ndarray) -> "StudentPredictive":
        return StudentPredictive(location, sd, state["nu"][..., None].astype(float), self.span)

    def update(
        self, state: State, ratings: np.ndarray, location: np.ndarray, sd: Any, variance: Any
    ) -> State:
        squares = self._squares(ratings, location, sd) + variance / sd**2
        evidence, bounds = partial(_log_likelihood, squares), np.log([LEAST_NU, _LARGEST_NU])
        best = minimize_scalar(lambda x: -_log_posterior(evidence, x), bounds=bounds)
        return {"nu": np.array(np.exp(best.x))}

    def evidence(self, ratings: np.ndarray, location: Any, sd: Any) -> Evidence:
        return partial(_log_likelihood, self._squares(ratings, location, sd))

    def draw(self, state: State, evidence: Evidence, count: int, rng: Any, settled: bool) -> State:
        now, width = float(np.log(state["nu"])), min(4.0, 200 / np.sqrt(count))
        log_nu = slice_step(partial(_log_posterior, evidence), now, width, rng)
        return {"nu": np.array(np.exp(log_nu))}

    def _squares(self, ratings: np.ndarray, location: Any, sd: Any) -> np.ndarray:
        return ((ratings - location) ** 2 + self.blur**2) / sd**2


def _log_likelihood(squares: np.ndarray, log_nu: float) -> float:
    return float(_log_density(np.exp(log_nu), squares).sum())


def _log_posterior(evidence: Evidence, log_nu: float) -> float:
    return evidence(log_nu) - log_nu if log_nu > np.log(LEAST_NU) else -np.inf


@dataclass(frozen=True)
class StudentPredictive(NormalPredictive):
    """``nu`` has the shape (draw, 1)."""

    nu: np.ndarray
    span: float

    def _cdf(self, z: np.ndarray) -> np.ndarray:
        return np.exp(self._log_cdf(z))

    def _log_cdf(self, z: np.ndarray) -> np.ndarray:
        """Interpolate a table of each draw's tail: twenty times as fast, and good to 1e-4."""
        table = _log_tails(tuple(self.nu.ravel().tolist()))
        at = np.minimum(np.arcsinh(np.abs(z)), 700) / _KNOTS[1]
        knot = np.minimum(at, len(_KNOTS) - 2).astype(np.intp)
        first = knot + len(_KNOTS) * np.arange(self.nu.size).reshape(self.nu.shape)
        below = table.take(first)
        tail = below + (at - knot) * (table.take(first + 1) - below)
        return np.where(z < 0, tail, np.log1p(-np.exp(tail)))

    def _log_pdf(self, z: np.ndarray) -> np.ndarray:
        return _log_density(self.nu, z**2)

    def sd(self) -> np.ndarray:
        """Near 2 degrees of freedom it would exceed what the rating scale allows."""
        noise = self.noise * np.sqrt(self.nu / np.maximum(self.nu - 2, 1e-6))
        return np.minimum(NormalPredictive(self.expected, noise).sd(), self.span / 2)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.expected + self.noise * rng.standard_t(self.nu, self.expected.shape)


@lru_cache(maxsize=4)
def _log_tails(nu: tuple[float, ...]) -> np.ndarray:
    """Return the log cdf at ``-sinh(knot)``, which straightens out as the tail goes on."""
    nus, z = np.array(nu)[:, None], np.sinh(_KNOTS)
    exact = stdtr(nus, -z)
    # Where that underflows, the tail is the density over its log slope.
    far = _log_density(nus, z**2) + np.log((nus + z**2) / nus / np.maximum(z, 1))
    return np.where(exact > 1e-280, np.log(np.maximum(exact, 1e-300)), far)
