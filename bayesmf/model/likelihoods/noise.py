"""How noisy each rating is: one precision for all, times any weights of its user and its item."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammainc, gammaincinv, gammaln, ndtr, ndtri

from bayesmf.model.blocks import SIDES, Hyperprior, Side
from bayesmf.model.conditionals import update_pareto
from bayesmf.model.parts import Dims, Part, State, Symbols, pm

_LARGEST_SHAPE = np.exp(8)


def noise_weight(values: Symbols, users: Any, items: Any) -> Any:
    """Return what multiplies the overall precision for each pair."""
    weight = 1.0
    for side, index in zip(SIDES, (users, items), strict=True):
        if (name := Noise.weight(side)) in values:
            weight = weight * values[name][index]
    return weight


def side_weights(state: State, side: Side) -> np.ndarray:
    """Return what each row of a side multiplies the precision by."""
    return state.get(Noise.weight(side.name), np.ones(side.size))


@dataclass(frozen=True)
class Noise(Part):
    """A precision in rating units. Each row of ``sides`` has a ``weight ~ Gamma(shape, shape)``.

    A row's ``squares`` are the sum of its squared errors, each weighted by all of its precision but
    that row's own weight.
    """

    kind = "noise"
    hyperprior: Hyperprior = Hyperprior("noise")  # noqa: RUF009
    sides: tuple[str, ...] = ()
    least_shape: float = 3.0
    """A shape is Pareto above this. Lower ones give a new row wild ratings, and fit none better."""

    @staticmethod
    def weight(side: str) -> str:
        return f"{side}_noise_weight"

    @staticmethod
    def shape(side: str) -> str:
        return f"{side}_noise_shape"

    @staticmethod
    def precision(state: State) -> np.ndarray:
        """Return the overall precision, with an axis for the ratings."""
        return state["noise_precision"][..., None]

    def dims(self) -> Dims:
        return {self.weight(side): (side,) for side in self.sides}

    def declare(self, model: Symbols) -> None:
        pm.Deterministic("sigma", self.hyperprior.declare(model) ** -0.5)
        for side in self.sides:
            shape = pm.Pareto(self.shape(side), 1, self.least_shape)
            pm.Gamma(self.weight(side), shape, shape, dims=side)

    def start(self, user: Side) -> State:
        state = {"noise_precision": np.array(self.hyperprior.sd**-2)}
        for side in self.sides:
            state[self.shape(side)] = np.array(max(10.0, 1.2 * self.least_shape))
            state[self.weight(side)] = np.ones(user.named(side).size)
        return state

    def update_precision(
        self, state: State, count: Any, squares: Any, rng: Any = None, relaxation: float = 0.0
    ) -> State:
        """Return the mode or a draw, which is over-relaxed on the scale of normal quantiles."""
        if rng is None:
            return {"noise_precision": np.array(self.hyperprior.update(count, squares, None))}
        shape, rate = self.hyperprior.given(count, squares)
        score = ndtri(gammainc(shape, rate * state["noise_precision"])).clip(-6, 6)
        score = (1 - relaxation**2) ** 0.5 * rng.standard_normal() - relaxation * score
        return {"noise_precision": np.array(gammaincinv(shape, ndtr(score)) / rate)}

    def update_weights(self, state: State, side: str, counts: Any, squares: Any, rng: Any) -> Any:
        """Return a draw of some rows' weights or, without ``rng``, their means."""
        shape = state[self.shape(side)][..., None]
        shapes, rates = shape + counts / 2, shape + squares / 2
        return shapes / rates if rng is None else rng.gamma(shapes, 1 / rates)

    @staticmethod
    def shape_likelihood(counts: np.ndarray, squares: np.ndarray) -> Callable[[float], float]:
        """Return the log-likelihood of a side's shape, with its weights integrated out."""
        distinct, repeats = np.unique_counts(counts / 2)

        def log_likelihood(shape: float) -> float:
            rows = repeats @ gammaln(shape + distinct)
            rows -= (shape + counts / 2) @ np.log(shape + squares / 2)
            return rows + len(counts) * (shape * np.log(shape) - gammaln(shape))

        return log_likelihood

    def update_shape(self, state: State, side: str, log_likelihood: Any, rng: Any) -> State:
        name, bounds = self.shape(side), (self.least_shape, _LARGEST_SHAPE)
        return {name: update_pareto(log_likelihood, state[name], bounds, 2.0, rng)}

    def new_weights(self, state: State, side: str, probabilities: np.ndarray) -> np.ndarray:
        """Return these quantiles of a new row's weight, one for each draw."""
        return gammaincinv(shape := state[self.shape(side)], probabilities) / shape
