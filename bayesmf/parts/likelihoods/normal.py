"""Gaussian noise around the link of the score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from bayesmf.links import LOGISTIC
from bayesmf.parts.layout import Data, Dims, Layout, State, Symbols
from bayesmf.parts.likelihoods.noise import RowNoise

SHAPE = 2.0
"""The Gamma shape of the noise precision."""


@dataclass(frozen=True, eq=False)
class NormalLikelihood:
    """``rating ~ Normal(low + span * link(score), sigma)``, in the user's rating units."""

    layout: Layout
    row_noise: tuple[RowNoise, ...] = ()

    @property
    def _guess(self) -> float:
        # Models of real ratings leave about two thirds of their variance unexplained.
        return 0.8 * self.layout.rating_sd

    def data(self) -> Data:
        return {"noise_spread": ((), self._guess)}

    def dims(self) -> Dims:
        return {noise.weight: (noise.side.name,) for noise in self.row_noise}

    def declare_noise(self, model: Symbols) -> None:
        """Add the overall noise level, before the priors that are tied to it."""
        precision = pm.Gamma("noise_precision", SHAPE, SHAPE * model["noise_spread"] ** 2)
        pm.Deterministic("sigma", precision**-0.5)

    def declare(self, model: Symbols, score: Any) -> None:
        """Add the observed ratings."""
        value = pm.math.sigmoid(score) if self.layout.link is LOGISTIC else score
        mean = model["scale_low"] + model["scale_span"] * value
        pm.Normal("rating", mean, self._sigma(model), observed=model["rating_data"], dims="obs")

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

    def precision(self, state: State, without: RowNoise | None = None) -> np.ndarray:
        """Return the noise precision of each rating, or one for all."""
        precision = state["noise_precision"]
        for noise in self.row_noise:
            if noise is not without:
                precision = precision * state[noise.weight][noise.side.index]
        return precision

    def update(self, state: State, squares: np.ndarray) -> State:
        """Return the most probable noise, given each rating's expected squared error."""
        new: State = {}
        for noise in self.row_noise:
            new |= noise.update(squares * self.precision(state | new, without=noise))
        shape, rate = self._gamma(state | new, squares)
        return new | {"noise_precision": np.array((shape - 1) / rate)}

    def _gamma(self, state: State, squares: np.ndarray) -> tuple[float, float]:
        total = np.sum(squares * self.precision(state)) / state["noise_precision"]
        return SHAPE + len(squares) / 2, SHAPE * self._guess**2 + total / 2
