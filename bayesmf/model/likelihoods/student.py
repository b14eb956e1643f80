"""Student-t noise, under which a few wild ratings count for little."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from scipy.special import betaln, stdtr

from bayesmf.data import Ratings
from bayesmf.model.conditionals import update_pareto
from bayesmf.model.likelihoods.base import LogLikelihood, Working
from bayesmf.model.likelihoods.location_scale import LocationScale
from bayesmf.model.likelihoods.predictive import NormalPredictive
from bayesmf.model.parts import State, Symbols, pm, pt

_LARGEST_NU = 1e4
_KNOTS = np.linspace(0, 8, 1025)


def _logp(value: Any, location: Any, sd: Any, nu: Any, jitter: Any) -> Any:
    jittered = pt.log1p(jitter**2 / (nu * sd**2 + (value - location) ** 2))
    return pm.logp(_simulate(location, sd, nu, jitter, None), value) - (nu + 1) / 2 * jittered


def _simulate(location: Any, sd: Any, nu: Any, jitter: Any, size: Any) -> Any:
    return pm.StudentT.dist(nu, mu=location, sigma=sd, size=size)


def _log_density(nu: Any, squares: np.ndarray) -> np.ndarray:
    return -(nu + 1) / 2 * np.log1p(squares / nu) - np.log(nu) / 2 - betaln(nu / 2, 0.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class Student(LocationScale):
    """``rating ~ Normal(location, sd**2 / weight)``, with ``weight ~ Gamma(nu / 2, nu / 2)``.

    ``nu`` is Pareto above ``least_nu``, so that a rating has a variance.
    """

    kind = "student"
    least_nu: float = 2.0

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        """Its sd leaves out the wild ratings, which would inflate every prior."""
        values = ratings._local.values
        distance = np.abs(values - np.median(values))
        sd = max(values[distance <= 4 * distance.mean()].std(), distance.mean() / 2)
        return cls(sd=float(sd or ratings._sd))

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        parameters = location, sd, pm.Pareto("nu", 1, self.least_nu), model["jitter"]
        student = {"dist": _simulate, "logp": _logp, "class_name": "JitteredStudentT"}
        pm.CustomDist("rating", *parameters, **student, **observed)

    def start(self) -> State:
        return {"nu": np.array(max(10.0, 1.2 * self.least_nu))}

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        nu, squares = state["nu"][..., None], ((ratings - location) ** 2 + self.jitter**2) / sd**2
        shape = (nu + 1) / 2
        gamma = shape if rng is None else rng.standard_gamma(shape, squares.shape)
        return Working(ratings, 2 * gamma / (nu + squares), self.jitter**2)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> "StudentPredictive":
        return StudentPredictive(location, sd, state["nu"][..., None].astype(float), self.link.span)

    def log_likelihood(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, variance: Any = 0.0
    ) -> LogLikelihood:
        squares = (
            self.squares(Working(self.link.to_unit(ratings)), scores, variance) + self.jitter**2
        )
        return partial(_log_likelihood, squares * self.noise.precision(state) * weight)

    def update(
        self, state: State, log_likelihood: LogLikelihood, count: int, rng: Any, exact: bool
    ) -> State:
        bounds, width = (self.least_nu, _LARGEST_NU), min(4.0, 200 / np.sqrt(count))
        return {"nu": update_pareto(log_likelihood, state["nu"], bounds, width, rng)}


def _log_likelihood(squares: np.ndarray, nu: float) -> float:
    return float(_log_density(nu, squares).sum())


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
