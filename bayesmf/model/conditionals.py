"""The Gaussian regression that gives one user's or item's whole row, given the other side."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class RowSystem:
    """``-log density(x) = x' gram x / 2 - linear' x + constant``.

    The systems of a prior and of any sets of ratings add up to that of the posterior. Leading axes
    broadcast. `kernels.row_draws` accumulates and solves the same sums, compiled, for a sweep.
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
        cls, design: np.ndarray, weights: np.ndarray, targets: np.ndarray, gram: Any = None
    ) -> Self:
        """Return ``targets ~ Normal(design @ x, 1 / weights)``, whose ``gram`` may be known."""
        if gram is None:
            gram = design.mT * weights[..., None, :] @ design
        weighted = weights * targets
        return cls(gram, times(design.mT, weighted), np.vecdot(weighted, targets) / 2)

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
        rows, root = rng.standard_normal(self.mode.shape), self._root
        # Back substitution for all draws at once: several times faster than a general solve.
        for at in reversed(range(rows.shape[-1])):
            rows[..., at] /= root[..., at, at]
            rows[..., :at] -= root[..., at, :at] * rows[..., at, None]
        return self.mode + rows

    def pick(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Keep the row of a random component on axis 1 or, without ``rng``, of the likeliest."""
        if rows.shape[1] == 1:
            return rows
        noise = 0 if rng is None else rng.gumbel(size=self.log_mass.shape)
        return np.take_along_axis(rows, (self.log_mass + noise).argmax(1)[:, None, None], axis=1)

    @cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(self.gram)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply a stack of matrices by a stack of vectors."""
    return (matrices @ vectors[..., None])[..., 0]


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
