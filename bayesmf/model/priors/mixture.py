"""A learned mixture of Gaussians over whole rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import softmax

from bayesmf.model.parts import Data, Dims, State, Symbols
from bayesmf.model.priors.base import MEAN_WEIGHT, Population, Spread, Sums
from bayesmf.model.priors.independent import Moments

CONCENTRATION = 2.0
"""The Dirichlet prior on the components' shares. Above 1, no share's mode is zero."""


def _mixture_logp(value: Any, share: Any, mean: Any, precision: Any, shift: Any) -> Any:
    value = value - shift
    share, mean, precision = share.ravel(), *(x[(0,) * (x.ndim - 2)] for x in (mean, precision))
    # The square is expanded, so that no rows x components x rank array is made.
    distance = (
        value**2 @ precision.T - 2 * value @ (precision * mean).T + (precision * mean**2).sum(1)
    )
    heights = pt.log(share) + pt.log(precision / (2 * np.pi)).sum(1) / 2
    return pt.logsumexp(heights - distance / 2, axis=-1)


def _mixture(share: Any, mean: Any, precision: Any, shift: Any, size: Any) -> Any:
    component = pm.Categorical.dist(share, size=size)
    return pm.Normal.dist(mean[component] + shift, precision[component] ** -0.5)


def _sums(membership: np.ndarray, rows: np.ndarray) -> Sums:
    return membership.sum(0), membership.T @ rows, membership.T @ rows**2


def _moments(counts: np.ndarray, *sums: np.ndarray) -> tuple[np.ndarray, Moments]:
    return counts, Moments.of(counts[:, None], *sums)


@dataclass(frozen=True, eq=False)
class MixtureSpread(Spread):
    """Each row comes from one of several Normal-Gamma components with diagonal covariances."""

    concentration: np.ndarray

    @property
    def components(self) -> int:
        return len(self.concentration)

    def with_data(self, data: Symbols) -> Self:
        return replace(super().with_data(data), concentration=data["concentration"])

    def data(self) -> Data:
        return super().data() | {"concentration": (("component",), self.concentration)}

    def dims(self) -> Dims:
        each = dict.fromkeys(map(self.key, ("mean", "precision")), ("component", "factor"))
        return each | {self.key("share"): ("component",)}

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        dims = ("component", "factor")
        concentration = pt.specify_shape(model["concentration"], self.components)
        share = pm.Dirichlet(self.key("share"), concentration, dims="component")
        precision = self.block.expected.declare(model, dims)
        mean = pm.Normal(self.key("mean"), 0, (MEAN_WEIGHT * precision) ** -0.5, dims=dims)
        return pm.CustomDist(
            self.block.name,
            share,
            mean,
            precision,
            shift + pt.zeros_like(mean[0]),
            dist=_mixture,
            logp=_mixture_logp,
            signature="(c),(c,n),(c,n),(n)->(n)",
            class_name="GaussianMixture",
            dims=self.block.dims,
        )

    def population(self, state: State) -> Population:
        precision = state[self.key("precision")][:, :, None] * np.eye(self.block.width)
        return Population(state[self.key("share")], state[self.key("mean")], precision)

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        # Equal components would stay equal.
        mean = rng.normal(0, self.block.expected.sd / 4, (self.components, self.block.width))
        share = np.full(self.components, 1 / self.components)
        return self._state(
            share, mean, np.tile(self.block.start_precision(tapered), (self.components, 1))
        )

    def update(self, state: State, rows: np.ndarray, variances: np.ndarray) -> State:
        unseen = variances @ state[self.key("precision")].T / 2
        membership = softmax(self.population(state).log_joint(rows) - unseen, axis=1)
        counts, moments = _moments(*_sums(membership, rows))
        squares, share = moments.squares + membership.T @ variances, counts + self.concentration - 1
        precision = self.block.expected.mode(counts[:, None] + 1, squares)
        return self._state(share / share.sum(), moments.mean, precision)

    def sums(self, state: State, rows: np.ndarray, rng: np.random.Generator) -> Sums:
        return _sums(np.eye(self.components)[self.population(state).assign(rows, rng)], rows)

    def draw(self, state: State, sums: Sums, rng: np.random.Generator) -> State:
        counts, moments = _moments(*sums)
        precision = self.block.expected.draw(counts[:, None], moments.squares, rng)
        mean = rng.normal(moments.mean, (moments.weight * precision) ** -0.5)
        return self._state(rng.dirichlet(counts + self.concentration), mean, precision)

    def _state(self, share: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> State:
        return {self.key("share"): share, self.key("mean"): mean, self.key("precision"): precision}
