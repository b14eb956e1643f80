"""How noisy each rating is: one level for all, times any weights of its user and its item."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from bayesmf.model.blocks import SIDES, PrecisionPrior, Side
from bayesmf.model.conditionals import slice_step
from bayesmf.model.parts import Dims, State, Symbols, pm

LEAST_SHAPE = 1.5
"""The Gamma shape is Pareto above this. At 1 or less, a new row's variance would have no mean."""


def noise_weight(values: Symbols, users: Any, items: Any) -> Any:
    """Return what multiplies the overall precision for each pair."""
    weight = 1.0
    for side, index in zip(SIDES, (users, items), strict=True):
        if f"{side}_noise_weight" in values:
            weight = weight * values[f"{side}_noise_weight"][index]
    return weight


def weight_posterior(shape: Any, count: Any, squares: Any) -> tuple[Any, Any]:
    """Return the Gamma shape and rate of a row's weight. See `RowNoise` for ``squares``."""
    return shape + count / 2, shape + squares / 2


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

    def evidence(self, squares: np.ndarray) -> Callable[[float], float]:
        """Return the log-likelihood of the shape's log, with the weights integrated out."""
        counts = self.side.counts
        distinct, repeats = np.unique_counts(counts / 2)

        def log_likelihood(log_shape: float) -> float:
            shape = np.exp(log_shape)
            shapes, rates = weight_posterior(shape, counts, squares)
            rows = repeats @ gammaln(shape + distinct) - shapes @ np.log(rates)
            return rows + len(rates) * (shape * log_shape - gammaln(shape))

        return log_likelihood

    def update(self, squares: np.ndarray) -> State:
        """Return the most probable shape with the weights integrated out, and their means."""
        density = partial(_log_posterior, self.evidence(squares))
        shape = np.exp(minimize_scalar(lambda x: -density(x), bounds=(np.log(LEAST_SHAPE), 8)).x)
        weight = np.divide(*weight_posterior(shape, self.side.counts, squares))
        return {self.shape: np.array(shape), self.weight: weight}

    def draw_shape(self, state: State, evidence: Callable[[float], float], rng: Any) -> State:
        density, now = partial(_log_posterior, evidence), float(np.log(state[self.shape]))
        return {self.shape: np.array(np.exp(slice_step(density, now, 2.0, rng)))}

    def draw_weights(self, state: State, squares: np.ndarray, rng: Any) -> State:
        shapes, rates = weight_posterior(state[self.shape], self.side.counts, squares)
        return {self.weight: rng.gamma(shapes, 1 / rates)}


def _log_posterior(evidence: Callable[[float], float], log_shape: float) -> float:
    return evidence(log_shape) - log_shape if np.exp(log_shape) > LEAST_SHAPE else -np.inf


@dataclass(frozen=True, eq=False)
class Noise:
    """The precision of each working target, in rating units.

    Methods take each rating's `Working.squares`.
    """

    expected: PrecisionPrior
    by_row: tuple[RowNoise, ...] = ()

    def dims(self) -> Dims:
        return {noise.weight: (noise.side.name,) for noise in self.by_row}

    def declare(self, model: Symbols) -> Any:
        """Add the noise to the PyMC model, and return each rating's sd."""
        sigma = pm.Deterministic("sigma", self.expected.declare(model) ** -0.5)
        for noise in self.by_row:
            shape = pm.Pareto(noise.shape, 1, LEAST_SHAPE)
            pm.Gamma(noise.weight, shape, shape, dims=noise.side.name)
        return sigma * noise_weight(model, model["user_index"], model["item_index"]) ** -0.5

    def start(self) -> State:
        state = {"noise_precision": np.array(self.expected.sd**-2)}
        for noise in self.by_row:
            state |= {noise.shape: np.array(10.0), noise.weight: np.ones(noise.side.size)}
        return state

    def weights(self, state: State, side: Side) -> np.ndarray:
        """Return what each row of a side multiplies the precision by."""
        return state.get(RowNoise(side).weight, np.ones(side.size))

    def row_squares(self, state: State, squares: Any, side: Side) -> np.ndarray:
        """Return each row's sum of squares, weighted by the rows that face it."""
        return side.weighted_sums(squares, self.weights(state, side.facing))

    def update(self, state: State, squares: Any) -> State:
        """Return the most probable noise, choosing each side's weights in turn."""
        new: State = {}
        total = squares.sum(dtype=float)
        for noise in self.by_row:
            sums = self.row_squares(state | new, squares, noise.side)
            new |= noise.update(state["noise_precision"] * sums)
            total = new[noise.weight] @ sums
        return new | {"noise_precision": np.array(self.expected.mode(len(squares), total))}
