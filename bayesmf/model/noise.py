"""How noisy each rating is: one level for all, times any weights of its user and its item."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from bayesmf.model.backend import groups, pm
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.part import Dims, State, Symbols
from bayesmf.model.precision import PrecisionPrior
from bayesmf.model.slice_sampling import slice_step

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

    def update(self, squares: np.ndarray) -> State:
        """Return the most probable shape with the weights integrated out, and their means."""
        density = self._log_density(squares)
        shape = np.exp(minimize_scalar(lambda x: -density(x), bounds=(np.log(LEAST_SHAPE), 8)).x)
        weight = np.divide(*weight_posterior(shape, self.side.counts, squares))
        return {self.shape: np.array(shape), self.weight: weight}

    def draw(self, state: State, squares: np.ndarray, rng: np.random.Generator) -> State:
        """Draw the shape with the weights integrated out, and then the weights."""
        now = float(np.log(state[self.shape]))
        shape = np.exp(slice_step(self._log_density(squares), now, 2.0, rng))
        shapes, rates = weight_posterior(shape, self.side.counts, squares)
        return {self.shape: np.array(shape), self.weight: rng.gamma(shapes, 1 / rates)}

    def trade_scale(self, state: State, shape: float, rate: float, rng: Any) -> State:
        """Multiply the weights by what the overall precision is divided by.

        The ratings cannot tell, and neither could move far alone. The weights' prior proposes the
        factor, and the precision's, a Gamma with this ``shape`` and ``rate``, accepts or refuses.
        """
        weights, precision, own = state[self.weight], state["noise_precision"], state[self.shape]
        factor = rng.gamma(len(weights) * own, 1 / (own * weights.sum()))
        if -shape * np.log(factor) - rate * precision * (1 / factor - 1) < -rng.exponential():
            return {}
        return {self.weight: weights * factor, "noise_precision": np.array(precision / factor)}

    def _log_density(self, squares: np.ndarray) -> Callable[[float], float]:
        distinct, repeats = np.unique_counts(self.side.counts / 2)

        def density(log_shape: float) -> float:
            shape = np.exp(log_shape)
            shapes, rates = weight_posterior(shape, self.side.counts, squares)
            rows = repeats @ gammaln(shape + distinct) - shapes @ np.log(rates)
            prior = -log_shape if shape > LEAST_SHAPE else -np.inf
            return rows + len(rates) * (shape * log_shape - gammaln(shape)) + prior

        return density


@dataclass(frozen=True, eq=False)
class Noise:
    """The precision of each working target, in rating units.

    Methods take each rating's `Working.squares`, and ``tied``: the count and the sum of squares
    that priors tied to the noise add.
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

    def update(self, state: State, squares: np.ndarray) -> State:
        """Return the most probable noise."""
        new, total = self._reweigh(state, squares, RowNoise.update)
        return new | {"noise_precision": np.array(self.expected.mode(len(squares), total))}

    def draw(
        self, state: State, squares: np.ndarray, tied: np.ndarray, rng: np.random.Generator
    ) -> tuple[State, float]:
        """Return a draw, and the log density of the working targets under it."""
        new, total = self._reweigh(state, squares, lambda noise, sums: noise.draw(state, sums, rng))
        precision = np.array(self.expected.draw(len(squares) + tied[0], total + tied[1], rng))
        log_weights = sum(noise.side.counts @ np.log(new[noise.weight]) for noise in self.by_row)
        twice = len(squares) * np.log(precision / (2 * np.pi)) + log_weights - precision * total
        new["noise_precision"] = precision
        for noise in self.by_row:
            new |= noise.trade_scale(new, *self.expected.given(*tied), rng)
        return new, twice / 2

    def _reweigh(
        self, state: State, squares: np.ndarray, choose: Callable[[RowNoise, np.ndarray], State]
    ) -> tuple[State, float]:
        """Choose each side's weights in turn. Return them, and the weighted sum of squares."""
        new: State = {}
        total = squares.sum(dtype=float)
        for noise in self.by_row:
            side, facing = noise.side, self.weights(state | new, noise.side.facing)
            sums = groups.weighted_sums(squares, facing, side.index, side.facing.index, side.size)
            new |= choose(noise, state["noise_precision"] * sums)
            total = new[noise.weight] @ sums
        return new, float(total)
