"""Gaussian noise around the link of the score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pymc as pm

from bayesmf.data.levels import rating_levels
from bayesmf.model.layout import Data, Dims, Layout, Side, State, Symbols
from bayesmf.model.links import LOGISTIC
from bayesmf.model.noise import RowNoise
from bayesmf.ops.groups import weighted_sums

SHAPE = 2.0
"""The Gamma shape of the noise precision."""

JITTER = 0.15
"""The blur on a rating, in steps between levels."""


def _blurred_logp(value: Any, mean: Any, sigma: Any, jitter: Any) -> Any:
    """The Gaussian's log density, averaged over a blur of the value."""
    return pm.logp(pm.Normal.dist(mean, sigma), value) - (jitter / sigma) ** 2 / 2


def _normal(mean: Any, sigma: Any, jitter: Any, size: Any) -> Any:
    return pm.Normal.dist(mean, sigma, size=size)


@dataclass(frozen=True, eq=False)
class NormalLikelihood:
    """``rating ~ Normal(low + span * link(score), sigma)``, in the user's rating units."""

    layout: Layout
    row_noise: tuple[RowNoise, ...] = ()

    has_map_fit: ClassVar[bool] = True

    @property
    def _guess(self) -> float:
        # Models of real ratings leave about two thirds of their variance unexplained.
        return 0.8 * self.layout.rating_sd

    @cached_property
    def _jitter(self) -> float:
        """The sd of the blur that keeps a row's own noise level from falling to zero.

        A user who always gives five stars can be fitted exactly, for an unbounded density.
        """
        if not self.row_noise:
            return 0.0
        levels = rating_levels(self.layout.ratings)
        return JITTER * (0.1 * self.layout.rating_sd if levels is None else np.diff(levels).min())

    def data(self) -> Data:
        return {"noise_spread": ((), self._guess)} | (
            {"jitter": ((), self._jitter)} if self._jitter else {}
        )

    def dims(self) -> Dims:
        return {noise.weight: (noise.side.name,) for noise in self.row_noise}

    def coords(self) -> dict[str, np.ndarray]:
        return {}

    def declare_noise(self, model: Symbols) -> None:
        """Add the overall noise level, before the priors that are tied to it."""
        precision = pm.Gamma("noise_precision", SHAPE, SHAPE * model["noise_spread"] ** 2)
        pm.Deterministic("sigma", precision**-0.5)

    def declare(self, model: Symbols, score: Any) -> None:
        """Add the observed ratings."""
        mean, sigma = self._mean(model, score), self._sigma(model)
        observed = {"observed": model["rating_data"], "dims": "obs"}
        if self._jitter:
            blurred = {"dist": _normal, "logp": _blurred_logp, "class_name": "BlurredNormal"}
            pm.CustomDist("rating", mean, sigma, model["jitter"], **blurred, **observed)
        else:
            pm.Normal("rating", mean, sigma, **observed)

    def _mean(self, model: Symbols, score: Any) -> Any:
        value = pm.math.sigmoid(score) if self.layout.link is LOGISTIC else score
        return model["scale_low"] + model["scale_span"] * value

    def _sigma(self, model: Symbols) -> Any:
        precision = model["noise_precision"]
        for noise in self.row_noise:
            precision = precision * noise.declare(model)
        return precision**-0.5

    def start(self) -> State:
        state = {"noise_precision": np.array(self._guess**-2)}
        for noise in self.row_noise:
            state |= noise.start()
        return state

    def derived(self, state: State) -> State:
        """Return the values of the deterministic variables."""
        return {"sigma": state["noise_precision"] ** -0.5}

    def weights(self, state: State, side: Side) -> np.ndarray:
        """Return what each row of a side multiplies the precision by."""
        return state.get(RowNoise(side).weight, np.ones(side.size))

    def precision(self, state: State) -> np.ndarray:
        """Return the noise precision of each rating, or one for all."""
        precision = state["noise_precision"]
        for noise in self.row_noise:
            precision = precision * state[noise.weight][noise.side.index]
        return precision

    def update(self, state: State, squares: np.ndarray) -> State:
        """Return the most probable noise, given each rating's expected squared error."""
        new, total = self._reweigh(state, squares, RowNoise.update)
        return new | self.mode(len(squares), total)

    def mode(self, count: int, squares: float) -> State:
        """Return the most probable overall precision, given a sum of so many squared errors."""
        shape, rate = self._gamma(count, squares)
        return {"noise_precision": np.array((shape - 1) / rate)}

    def target(
        self, state: State, scores: Callable[[], np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Return the Gaussian observations that rows are drawn from, on a scale of 0 to 1."""
        return self._unit_ratings

    def draw(
        self,
        state: State,
        scores: np.ndarray,
        tied: np.ndarray,
        rng: np.random.Generator,
        settled: bool,
    ) -> tuple[State, dict[str, float]]:
        """Draw the noise, and return it with statistics of the fit.

        ``tied`` is the count and the sum of squares that priors tied to the noise add.
        """
        squares = state["_target"] - self.layout.link.apply(scores)
        squares *= self.layout.span
        squares *= squares
        new, total = self._reweigh(state, squares, lambda noise, sums: noise.draw(state, sums, rng))
        shape, rate = self._gamma(len(squares) + tied[0], total + tied[1])
        precision = np.array(rng.gamma(shape, 1 / rate))
        log_weights = sum(noise.side.counts @ np.log(new[noise.weight]) for noise in self.row_noise)
        twice = len(squares) * np.log(precision / (2 * np.pi)) + log_weights - precision * total
        stats = {"data_log_density": twice / 2, "train_rmse": float(np.sqrt(squares.mean()))}
        new["noise_precision"] = precision
        for noise in self.row_noise:
            new |= _trade_scale(noise, new, *self._gamma(*tied), rng)
        return new, stats

    @cached_property
    def _unit_ratings(self) -> np.ndarray:
        return ((self.layout.ratings.values - self.layout.low) / self.layout.span).astype(
            np.float32
        )

    def _reweigh(
        self, state: State, squares: np.ndarray, choose: Callable[[RowNoise, np.ndarray], State]
    ) -> tuple[State, float]:
        """Choose each side's weights in turn. Return them, and the weighted sum of squares."""
        new: State = {}
        if self._jitter:
            squares = squares + squares.dtype.type(self._jitter**2)
        total = squares.sum(dtype=float)
        for noise in self.row_noise:
            side, facing = noise.side, self.layout.facing(noise.side)
            sums = weighted_sums(
                squares, self.weights(state | new, facing), side.index, facing.index, side.size
            )
            new |= choose(noise, state["noise_precision"] * sums)
            total = new[noise.weight] @ sums
        return new, float(total)

    def _gamma(self, count: float, squares: float) -> tuple[float, float]:
        return SHAPE + count / 2, SHAPE * self._guess**2 + squares / 2


def _trade_scale(
    noise: RowNoise, state: State, shape: float, rate: float, rng: np.random.Generator
) -> State:
    """Multiply a side's weights by what the overall precision is divided by.

    The ratings cannot tell, and neither could move far alone. The weights' prior proposes the
    factor, and the precision's, a Gamma with this ``shape`` and ``rate``, accepts or refuses it.
    """
    weights, precision = state[noise.weight], state["noise_precision"]
    factor = rng.gamma(len(weights) * state[noise.shape], 1 / (state[noise.shape] * weights.sum()))
    if -shape * np.log(factor) - rate * precision * (1 / factor - 1) < -rng.exponential():
        return {}
    return {noise.weight: weights * factor, "noise_precision": np.array(precision / factor)}
