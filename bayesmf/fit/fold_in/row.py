"""One user's factors and bias given the items: the mode, or a draw for each of the fit's draws."""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from bayesmf.data.levels import nearest
from bayesmf.fit.fold_in.gaussian import Gaussians, row_prior, times
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.model.likelihoods.distributions import open_ended
from bayesmf.model.links import IDENTITY
from bayesmf.runtime.threads import blocks

_BLOCK_ENTRIES = 1 << 20
_MAX_STEPS = 200
_TOLERANCE = 1e-6
_SWEEPS = 12
"""Enough for a chain on one row to forget a start at the mode."""


def solve_user(
    predictor: FactorPredictor,
    items: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator | None,
) -> dict[str, np.ndarray]:
    """Return each user variable under each draw. A NaN in ``values`` marks a withheld pair."""
    width, components = predictor.rank + 1, predictor.populations["user_factors"].share.shape[1]
    size = _BLOCK_ENTRIES // (components * width * max(len(items), width))
    parts = [
        _Row(predictor, items, values, draws).solve(rng) for draws in blocks(predictor.draws, size)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class _Row:
    """A small regression for each draw, in which the bias faces a column of ones.

    Arrays have the axes (draw, component, ...), and ratings are mapped to run from 0 to 1.
    """

    def __init__(
        self, predictor: FactorPredictor, history: np.ndarray, values: np.ndarray, draws: slice
    ) -> None:
        rated = ~np.isnan(values)
        items, values = history[rated], values[rated]
        self.link, self.rank = predictor.link, predictor.rank
        self.prior = row_prior(predictor, history, len(items), draws)
        self.design = np.ones((len(self.prior.mean), 1, len(items), self.prior.mean.shape[-1]))
        self.design[:, 0, :, : self.rank] = predictor.rows("item_factors", items, draws)
        self.level = predictor.level("item", items, draws)[:, None].astype(float)
        self.y = (values - predictor.low) / predictor.span

        def shared(name: str) -> np.ndarray | None:
            array = predictor.shared(name)
            return None if array is None else array[draws, None].astype(float)

        overall = predictor.span**2 * np.asarray(shared("noise_precision"))[..., None]
        self.precision = overall * predictor.noise_weight("item", items, draws)[:, None]
        self.noise_shape, self.bounds = shared("user_noise_shape"), None
        if (cutpoints := shared("cutpoints")) is not None:
            edges = (open_ended(cutpoints) - predictor.low) / predictor.span
            place = nearest(predictor.population.attrs["levels"], values)
            self.bounds = edges[..., place], edges[..., place + 1]

    def solve(self, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        row, weight = self._mode() if rng is None else self._draw(rng)
        row = row[:, 0]
        solved = {"user_factors": row[:, : self.rank]}
        if row.shape[1] > self.rank:
            solved["user_bias"] = row[:, self.rank]
        if self.noise_shape is not None:
            solved["user_noise_weight"] = weight[:, 0, 0]
        return solved

    def _mode(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the mode, by EM if the user has a noise level of their own."""
        weight = np.ones((1, 1, 1))
        for _ in range(_MAX_STEPS):
            modes, gaussians = self._modes(weight)
            row, last = gaussians.pick(modes), weight
            if self.noise_shape is not None:
                squares = (self.y - self._fitted(row)) ** 2
                weight = np.divide(*self._noise_gamma(self.noise_shape, squares))
            if np.abs(weight - last).max() < _TOLERANCE:
                break
        return row, weight

    def _draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw exactly where the row is Gaussian, and by a short Markov chain where it is not."""
        weight, targets = np.ones((1, 1, 1)), self.y
        if self.link is not IDENTITY:
            return self._metropolis(rng), weight
        gram = self.design.mT * self.precision[..., None, :] @ self.design
        hidden = self.noise_shape is not None or self.bounds is not None
        for _ in range(_SWEEPS if hidden else 1):
            weights, residual = weight * self.precision, targets - self.level
            gaussians = self.prior.given(self.design, weights, residual, weight[..., None] * gram)
            row = gaussians.pick(gaussians.sample(rng), rng)
            fitted = self._fitted(row)
            if self.bounds is not None:
                sd = weights**-0.5
                low, high = ((edge - fitted) / sd for edge in self.bounds)
                targets = fitted + sd * _truncated_draw(low, high, rng)
            if self.noise_shape is not None:
                shape, rate = self._noise_gamma(self.noise_shape, (targets - fitted) ** 2)
                weight = rng.gamma(shape, 1 / rate)
        return row, weight

    def _metropolis(self, rng: np.random.Generator) -> np.ndarray:
        """Propose from the model linearised at its mode, and correct for the link's curve."""
        modes, gaussians = self._modes(np.ones(()))
        fitted = self._fitted(modes)
        slope = self.link.slope(fitted)
        row, current = modes[:, :1], np.full((len(modes), 1, 1), -np.inf)
        for _ in range(2 * _SWEEPS):
            rows = gaussians.sample(rng)
            linear = fitted + slope * times(self.design, rows - modes)
            excess = (self.y - linear) ** 2 - (self.y - self._fitted(rows)) ** 2
            ratio = np.sum(self.precision * excess, axis=-1, keepdims=True) / 2
            both = gaussians.pick(np.concatenate([rows, ratio], axis=-1), rng)
            accept = both[..., -1:] + rng.exponential(size=current.shape) > current
            row = np.where(accept, both[..., :-1], row)
            current = np.where(accept, both[..., -1:], current)
        return row

    def _modes(self, weight: np.ndarray) -> tuple[np.ndarray, Gaussians]:
        """Return each component's mode by Gauss-Newton, and the Gaussians that touch there."""
        weights, rows = weight * self.precision, self.prior.mean
        if self.link is IDENTITY:
            gaussians = self.prior.given(self.design, weights, self.y - self.level)
            return gaussians.mean, gaussians

        def cost(rows: np.ndarray) -> np.ndarray:
            misfit = np.sum(weights * (self.y - self._fitted(rows)) ** 2, axis=-1)
            return (misfit + self.prior.distance(rows))[..., None]

        # A proposal needs the mode only roughly.
        tolerance = _TOLERANCE**2 if len(rows) == 1 else 0.01
        for _ in range(_MAX_STEPS):
            fitted = self._fitted(rows)
            slope = np.asarray(self.link.slope(fitted))
            design = slope[..., None] * self.design
            gaussians = self.prior.given(design, weights, self.y - fitted + times(design, rows))
            step, before = gaussians.mean - rows, cost(rows)
            for _ in range(30):
                if not (worse := cost(rows + step) > before + tolerance).any():
                    break
                step = np.where(worse, step / 2, step)
            if np.max(before - cost(rows + step)) < tolerance:
                break
            rows = rows + step
        return rows, gaussians

    def _fitted(self, rows: np.ndarray) -> np.ndarray:
        return self.link.apply(self.level + times(self.design, rows))

    def _noise_gamma(self, shape: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = np.sum(self.precision * squares, axis=-1, keepdims=True)
        return shape[..., None] + len(self.y) / 2, shape[..., None] + total / 2


def _truncated_draw(low: np.ndarray, high: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw standard Gaussians between bounds."""
    # Reflect into the lower tail, where the cdf keeps its precision.
    sign = np.where(low > -high, -1.0, 1.0)
    below, above = log_ndtr(np.minimum(low, -high)), log_ndtr(np.minimum(high, -low))
    share = rng.random(low.shape)
    return sign * ndtri_exp(np.logaddexp(below + np.log1p(-share), above + np.log(share)))
