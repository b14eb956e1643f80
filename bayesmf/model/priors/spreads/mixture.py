"""A learned mixture of Gaussians over whole rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import softmax

from bayesmf.model.layout import Data, Dims, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import Prior
from bayesmf.model.priors.spreads.diagonal import MEAN_WEIGHT, SHAPE, Moments

CONCENTRATION = 2.0
"""The Dirichlet prior on the components' shares. Above 1, no share's mode is zero."""


def _mixture_logp(value: Any, share: Any, mean: Any, precision: Any) -> Any:
    # The square is expanded, so that no rows x components x rank array is made.
    distance = (
        value**2 @ precision.T - 2 * value @ (precision * mean).T + (precision * mean**2).sum(1)
    )
    heights = pt.log(share) + pt.log(precision / (2 * np.pi)).sum(1) / 2
    return pt.logsumexp(heights - distance / 2, axis=-1)


def _mixture(share: Any, mean: Any, precision: Any, size: Any) -> Any:
    component = pm.Categorical.dist(share, size=size)
    return pm.Normal.dist(mean[component], precision[component] ** -0.5)


@dataclass(frozen=True, eq=False)
class MixturePrior(Prior):
    """Each row comes from one of several Normal-Gamma components with diagonal covariances."""

    components: int

    def data(self) -> Data:
        return {
            self.key("spread"): ((), self.block.spread),
            "concentration": (("component",), np.full(self.components, CONCENTRATION)),
        }

    def dims(self) -> Dims:
        each = dict.fromkeys(map(self.key, ("mean", "precision")), ("component", "factor"))
        return each | {self.key("share"): ("component",)}

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        dims = ("component", "factor")
        concentration = pt.specify_shape(model["concentration"], self.components)
        share = pm.Dirichlet(self.key("share"), concentration, dims="component")
        rate = SHAPE * model[self.key("spread")] ** 2
        precision = pm.Gamma(self.key("precision"), SHAPE, rate, dims=dims)
        mean = pm.Normal(self.key("mean"), 0, (MEAN_WEIGHT * precision) ** -0.5, dims=dims)
        return pm.CustomDist(
            self.block.name,
            share,
            mean,
            precision,
            dist=_mixture,
            logp=_mixture_logp,
            signature="(c),(c,n),(c,n)->(n)",
            class_name="GaussianMixture",
            dims=self.block.dims,
        )

    def population(self, state: State) -> Population:
        precision = state[self.key("precision")][:, :, None] * np.eye(self.block.width)
        return Population(state[self.key("share")], state[self.key("mean")], precision)

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        # Equal components would stay equal.
        mean = rng.normal(0, self.block.spread / 4, (self.components, self.block.width))
        share = np.full(self.components, 1 / self.components)
        return self._state(
            share, mean, np.tile(self.block.start_precision(tapered), (self.components, 1))
        )

    def update(self, state: State, rows: np.ndarray, variances: State) -> State:
        variance = variances[self.block.name]
        unseen = variance @ state[self.key("precision")].T / 2
        membership = softmax(self.population(state).log_joint(rows) - unseen, axis=1)
        counts, moments = self._moments(membership, rows)
        rate = SHAPE * self.block.spread**2 + (moments.squares + membership.T @ variance) / 2
        share = counts + CONCENTRATION - 1
        precision = (SHAPE - 1 + (counts[:, None] + 1) / 2) / rate
        return self._state(share / share.sum(), moments.mean, precision)

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator, overshoot: float
    ) -> State:
        membership = np.eye(self.components)[self.population(state).assign(rows, rng)]
        counts, moments = self._moments(membership, rows)
        rate = SHAPE * self.block.spread**2 + moments.squares / 2
        precision = rng.gamma(SHAPE + counts[:, None] / 2, 1 / rate)
        mean = rng.normal(moments.mean, (moments.weight * precision) ** -0.5)
        return self._state(rng.dirichlet(counts + CONCENTRATION), mean, precision)

    def _moments(self, membership: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Moments]:
        counts = membership.sum(0)
        return counts, Moments.of(counts[:, None], membership.T @ rows, membership.T @ rows**2)

    def _state(self, share: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> State:
        return {self.key("share"): share, self.key("mean"): mean, self.key("precision"): precision}
