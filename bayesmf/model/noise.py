"""Noise levels that differ between users, or between items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from bayesmf.model.layout import Side, State, Symbols
from bayesmf.model.slice_sampling import slice_step

LEAST_SHAPE = 1.5
"""The Gamma shape is Pareto above this. At 1 or less, a new row's variance would have no mean."""


@dataclass(frozen=True, eq=False)
class RowNoise:
    """Multiplies the precision of a row's ratings by a weight ``~ Gamma(shape, shape)``.

    Methods take ``squares``: each row's sum of squared errors, every error weighted by all of
    its precision but this weight.
    """

    side: Side

    @property
    def weight(self) -> str:
        return f"{self.side.name}_noise_weight"

    @property
    def shape(self) -> str:
        return f"{self.side.name}_noise_shape"

    def declare(self, model: Symbols) -> Any:
        """Add the weights to the PyMC model, and return each rating's."""
        shape = pm.Pareto(self.shape, 1, LEAST_SHAPE)
        weight = pm.Gamma(self.weight, shape, shape, dims=self.side.name)
        return weight[model[f"{self.side.name}_index"]]

    def start(self) -> State:
        return {self.shape: np.array(10.0), self.weight: np.ones(self.side.size)}

    def update(self, squares: np.ndarray) -> State:
        """Return the most probable shape with the weights integrated out, and their means."""
        density = self._log_density(squares)
        shape = np.array(
            np.exp(minimize_scalar(lambda x: -density(x), bounds=(np.log(LEAST_SHAPE), 8)).x)
        )
        weight = (shape + self.side.counts / 2) / (shape + squares / 2)
        return {self.shape: shape, self.weight: weight}

    def draw(self, state: State, squares: np.ndarray, rng: np.random.Generator) -> State:
        """Draw the shape with the weights integrated out, and then the weights."""
        width = min(2.0, 20 / np.sqrt(self.side.size))
        log_shape = slice_step(
            self._log_density(squares), float(np.log(state[self.shape])), width, rng
        )
        shape = np.array(np.exp(log_shape))
        weight = rng.gamma(shape + self.side.counts / 2, 1 / (shape + squares / 2))
        return {self.shape: shape, self.weight: weight}

    def _log_density(self, squares: np.ndarray) -> Callable[[float], float]:
        counts, (distinct, repeats) = self.side.counts / 2, np.unique_counts(self.side.counts / 2)

        def density(log_shape: float) -> float:
            shape = np.exp(log_shape)
            rows = repeats @ gammaln(shape + distinct) - (shape + counts) @ np.log(
                shape + squares / 2
            )
            prior = -log_shape if shape > LEAST_SHAPE else -np.inf
            return rows + len(counts) * (shape * log_shape - gammaln(shape)) + prior

        return density
