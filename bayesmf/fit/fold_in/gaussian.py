"""A mixture of Gaussians over one user's row, under each draw."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.model.priors.population import activity


def row_prior(
    predictor: FactorPredictor, history: np.ndarray, count: int, draws: slice
) -> Gaussians:
    """Return the prior of the factors, then any bias, of a user with ``count`` ratings.

    ``history`` holds the items of those ratings and of the user's withheld pairs.
    """
    names = [name for name in ("user_factors", "user_bias") if name in predictor.populations]
    share = predictor.populations["user_factors"].share[draws]
    width = predictor.rank + len(names) - 1
    mean, precision = np.zeros((*share.shape, width)), np.zeros((*share.shape, width, width))
    for name, at in zip(names, (slice(predictor.rank), slice(predictor.rank, None)), strict=False):
        mean[..., at], precision[..., at, at] = _block_prior(predictor, name, history, count, draws)
    return Gaussians(np.log(share), mean, precision)


def _block_prior(
    predictor: FactorPredictor, name: str, history: np.ndarray, count: int, draws: slice
) -> tuple[np.ndarray, np.ndarray]:
    population = predictor.populations[name]
    mean = population.mean[draws]
    if population.slope is not None:
        count = len(history)
        mean = mean + activity(count) * population.slope[draws, None]
    precision = population.precision[draws] * population.tightness(count)[draws, None, None, None]
    if population.history_power is None:
        return mean, precision
    total = predictor.rows(f"{name}_history", history, draws).sum(1, dtype=float)
    mean = mean + total.reshape(len(mean), 1, -1) / len(history) ** population.history_power
    if (own := len(history) / max(population.few_pairs or 0, 1)) >= 1:
        return mean, precision
    # A short history is more likely the start of a usual one, so lean towards an unknown user.
    average, covariance = (x[draws, None] for x in predictor.moments[name])
    covariance = own * np.linalg.inv(precision) + (1 - own) * covariance
    return own * mean + (1 - own) * average, np.linalg.inv(covariance)


@dataclass(frozen=True)
class Gaussians:
    """Arrays start with the axes (draw, component). The shares need not sum to one."""

    log_share: np.ndarray
    mean: np.ndarray
    precision: np.ndarray

    def given(
        self,
        design: np.ndarray,
        weights: np.ndarray,
        targets: np.ndarray,
        gram: np.ndarray | None = None,
    ) -> Gaussians:
        """Condition on ``targets ~ Normal(design @ row, 1 / weights)``.

        ``gram`` is the weighted product of the design with itself, if that is already known.
        """
        if gram is None:
            gram = design.mT * weights[..., None, :] @ design
        precision, residual = self.precision + gram, targets - times(design, self.mean)
        pull = times(design.mT, weights * residual)
        step = np.linalg.solve(precision, pull[..., None])[..., 0]
        log_share = self.log_share
        if log_share.shape[1] > 1:
            misfit = np.sum(weights * residual**2, axis=-1) - np.sum(pull * step, axis=-1)
            narrowing = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(self.precision)[1]
            log_share = log_share - (misfit + narrowing) / 2
        return Gaussians(log_share, self.mean + step, precision)

    def distance(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's squared Mahalanobis distance from its component's mean."""
        return np.sum((rows - self.mean) * times(self.precision, rows - self.mean), axis=-1)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a row from each component."""
        rows, root = rng.standard_normal(self.mean.shape), self._root
        # Back substitution for all draws at once: several times faster than a general solve.
        for at in reversed(range(rows.shape[-1])):
            rows[..., at] /= root[..., at, at]
            rows[..., :at] -= root[..., at, :at] * rows[..., at, None]
        return self.mean + rows

    def pick(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Keep the row of a random component or, without ``rng``, of the most probable."""
        noise = 0 if rng is None else rng.gumbel(size=self.log_share.shape)
        return np.take_along_axis(rows, (self.log_share + noise).argmax(1)[:, None, None], axis=1)

    @cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(self.precision)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply a stack of matrices by a stack of vectors."""
    return (matrices @ vectors[..., None])[..., 0]
