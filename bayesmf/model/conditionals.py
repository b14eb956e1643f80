"""The updates that samplers are made of: of one whole row given the other side, or of a number.

A likelihood is replaced by its second-order expansion in the score, which makes a row's conditional
a Gaussian regression. That is exact if the likelihood is conjugate, and else it is a proposal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.optimize import minimize_scalar


class Expansion(NamedTuple):
    """Each rating's log-likelihood, its gradient in the score, and a positive curvature there."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: Any


class Approximation(Protocol):
    """The Gaussian that the rows' priors and the likelihood's expansion at some rows give them."""

    log_likelihood: np.ndarray
    """That of each row's ratings, at those rows."""

    def step(self, start: Any, end: Any, inertia: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``end``, drawn if it is None, and the log of ``prior(start) * step(start, end)``.

        A step keeps the share ``inertia`` of the distance from the mean, and has the noise that
        preserves the Gaussian.
        """


def metropolis(
    rows: np.ndarray, approximate: Callable[[np.ndarray], Approximation], rng: Any, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows after a Metropolis-Hastings step of each (Gamerman, 1997), and which moved.

    Far from the posterior, the test refuses nearly every step, however much better it is. So a step
    that need not be ``exact`` is taken unless it makes the fit clearly worse.
    """
    # Where the expansion is poor a full step can be refused for ever, so some are far shorter.
    inertia = 0.999 * np.minimum(1.05 * rng.random(rows.shape[:-1]) ** 3, 1)
    here = approximate(rows)
    proposal, forth = here.step(rows, None, inertia)
    with np.errstate(all="ignore"):  # a proposal that overflows is refused
        there = approximate(proposal)
        gain = there.log_likelihood - here.log_likelihood
        ratio = gain + (there.step(proposal, rows, inertia)[1] - forth if exact else rows.shape[-1])
    moved = ratio > -rng.exponential(size=ratio.shape)
    return np.where(moved[..., None], proposal, rows), moved


@dataclass(frozen=True)
class RowSystem:
    """``-log density(x) = x' gram x / 2 - linear' x + constant``.

    The systems of a prior and of any sets of ratings add up to that of the posterior. Leading axes
    broadcast. `kernels.rows` accumulates and solves the same sums, compiled, for a sweep.
    """

    gram: Any = 0.0
    linear: Any = 0.0
    constant: Any = 0.0

    @classmethod
    def of_prior(cls, share: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> Self:
        """Return the components of a mixture of Gaussians."""
        linear, constant = times(precision, mean), 0.0
        if share.shape[-1] > 1:
            volume = np.linalg.slogdet(precision)[1]
            constant = (np.vecdot(mean, linear) - volume) / 2 - np.log(share)
        return cls(precision, linear, constant)

    @classmethod
    def of_ratings(
        cls, design: np.ndarray, at: np.ndarray, expansion: Expansion, gram: Any = None
    ) -> Self:
        """Return the expansion around ``design @ x = at``, whose ``gram`` may be known."""
        value, gradient, curvature = expansion
        if gram is None:
            gram = design.mT * curvature[..., None, :] @ design
        constant = np.sum(at * (gradient + curvature * at / 2) - value, axis=-1)
        return cls(gram, times(design.mT, gradient + curvature * at), constant)

    def __add__(self, other: Self) -> Self:
        sums = self.gram + other.gram, self.linear + other.linear, self.constant + other.constant
        return type(self)(*sums)

    def cost(self, rows: np.ndarray) -> np.ndarray:
        return np.vecdot(rows, times(self.gram, rows) / 2 - self.linear) + self.constant

    def gradient(self, rows: np.ndarray) -> np.ndarray:
        return times(self.gram, rows) - self.linear

    @cached_property
    def mode(self) -> np.ndarray:
        return np.linalg.solve(self.gram, self.linear[..., None])[..., 0]

    @cached_property
    def log_mass(self) -> np.ndarray:
        """The log of the density's integral, up to a constant."""
        return -self.cost(self.mode) - np.linalg.slogdet(self.gram)[1] / 2

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        rows, root = rng.standard_normal(self.mode.shape), self.root
        # Back substitution for all draws at once: several times faster than a general solve.
        for at in reversed(range(rows.shape[-1])):
            rows[..., at] /= root[..., at, at]
            rows[..., :at] -= root[..., at, :at] * rows[..., at, None]
        return self.mode + rows

    def pick(self, values: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Keep a random component's values on axis 1 or, without ``rng``, the likeliest's."""
        if values.shape[1] == 1:
            return values
        noise = 0 if rng is None else rng.gumbel(size=self.log_mass.shape)
        return np.take_along_axis(values, (self.log_mass + noise).argmax(1)[:, None, None], axis=1)

    @cached_property
    def root(self) -> np.ndarray:
        return np.linalg.cholesky(self.gram)


class Regression:
    """The `Approximation` in NumPy. That of the sampler's sides is in `kernels.rows`."""

    def __init__(self, prior: RowSystem, ratings: RowSystem, rows: np.ndarray, rng: Any) -> None:
        self.prior, self.rng, self.log_likelihood = prior, rng, -ratings.cost(rows)
        usable = np.isfinite(self.log_likelihood) & (np.abs(self.log_likelihood) < 1e12)
        self.log_likelihood[~usable] = -np.inf  # and its Gram matrix would have no root
        self.system = prior + RowSystem(
            np.where(usable[..., None, None], ratings.gram, 0), ratings.linear
        )

    def step(self, start: Any, end: Any, inertia: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        system, kept = self.system, inertia[..., None]
        aim, fresh = system.mode + kept * (start - system.mode), np.sqrt(1 - kept**2)
        if end is None:
            end = aim + fresh * (system.sample(self.rng) - system.mode)
        gaps = times(system.root.mT, end - aim) / fresh
        density = np.sum(np.log(np.diagonal(system.root, 0, -2, -1)) - gaps**2 / 2, axis=-1)
        return end, density - self.prior.cost(start)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply a stack of matrices by a stack of vectors."""
    return (matrices @ vectors[..., None])[..., 0]


def gaussian(gram: np.ndarray, linear: np.ndarray, rng: Any, relaxation: float = 0.0) -> np.ndarray:
    """Draw from the density ``exp(linear . x - x' gram x / 2)``, over-relaxed from zero."""
    noise = np.linalg.cholesky(gram) @ rng.standard_normal(len(linear))
    return np.linalg.solve(gram, (1 + relaxation) * linear + math.sqrt(1 - relaxation**2) * noise)


def slice_step(
    log_density: Callable[[float], float], x: float, width: float, rng: np.random.Generator
) -> float:
    """Neal's slice sampler, shrinking a window placed at random around ``x``."""
    height = log_density(x) - rng.exponential()
    low = x - width * rng.random()
    high = low + width
    while log_density(new := low + (high - low) * rng.random()) < height:
        low, high = (new, high) if new < x else (low, new)
    return new


def update_scalar(
    log_density: Callable[[float], float], x: float, bounds: Any, width: float, rng: Any
) -> float:
    """Take a `slice_step` or, without ``rng``, return the mode within the bounds."""
    if rng is not None:
        return slice_step(log_density, x, width, rng)
    return minimize_scalar(lambda x: -log_density(x), bounds=bounds).x


def update_pareto(
    log_likelihood: Callable[[float], float], x: Any, bounds: Any, width: float, rng: Any
) -> np.ndarray:
    """Like `update_scalar` in its log, for a number that is Pareto(1) above the lower bound."""
    low, high = np.log(bounds)

    def log_density(log: float) -> float:
        return log_likelihood(math.exp(log)) - log if log > low else -np.inf

    return np.array(math.exp(update_scalar(log_density, math.log(x), (low, high), width, rng)))
