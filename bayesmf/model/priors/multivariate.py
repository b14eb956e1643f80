"""Learned priors on whole rows: a Gaussian with a full covariance, or a mixture of Gaussians."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from bayesmf.model.parts import Data, Dims, State, Symbols, pm, pt
from bayesmf.model.priors.base import NewRowPrior, Prior, Sums
from bayesmf.model.priors.independent import normal_gamma


def _normal_logp(value: Any, mean: Any, precision: Any) -> Any:
    # One matrix product for all rows. `pm.MvNormal` makes one a row and is slow to compile.
    root = pt.linalg.cholesky(precision)
    distance = pt.square(pt.dot(value - mean, root)).sum(-1)
    return pt.log(pt.diagonal(root)).sum() - (distance + value.shape[-1] * np.log(2 * np.pi)) / 2


def _normal(mean: Any, precision: Any, size: Any) -> Any:
    return pm.MvNormal.dist(mean, tau=precision, size=size)


def _declare_normal(name: str, mean: Any, precision: Any, dims: tuple[str, ...]) -> Any:
    return pm.CustomDist(
        name,
        mean,
        precision,
        dist=_normal,
        logp=lambda value, mean, tau: _normal_logp(value, mean, pt.squeeze(tau)),
        signature="(n),(n,n)->(n)",
        class_name="PrecisionNormal",
        dims=dims,
    )


@dataclass(frozen=True, eq=False)
class Full(Prior):
    """Normal-Wishart on the mean and the precision matrix of a row of factors."""

    kind = "full"

    @property
    def _degrees(self) -> int:
        """PyMC needs a whole number. Two beyond the rank is the least for a covariance's mean."""
        return self.block.width + max(round(2 * self.block.hyperprior.strength), 1)

    def data(self) -> Data:
        return {self.key("spread"): ((), self.block.hyperprior.sd)}

    def dims(self) -> Dims:
        return {self.key("mean"): ("factor",), self.key("precision"): ("factor", "other_factor")}

    @property
    def regressors(self) -> State:
        return {"mean": np.ones(self.block.axis.size)}

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        rank = self.block.width
        root = np.eye(rank) / np.sqrt(self._degrees) / model[self.key("spread")]
        precision = pm.Wishart(
            self.key("precision"), self._degrees, scale_chol=root, dims=("factor", "other_factor")
        )
        mean = _declare_normal(
            self.key("mean"), np.zeros(rank), self.mean_weight * precision, ("factor",)
        )
        return _declare_normal(self.block.name, mean + mean_term, precision, self.block.dims)

    def new_row(self, state: State) -> NewRowPrior:
        return NewRowPrior.gaussian(state[self.key("mean")], state[self.key("precision")])

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        return self._state(np.zeros(self.block.width), np.diag(self.block.start_precision(tapered)))

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        return rows.sum(0), rows.T @ rows + np.diag(variances.sum(0))

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        count, rank = self.block.axis.size, self.block.width
        weight, degrees = count + self.mean_weight, self._degrees + count
        mean, assumed = sums[0] / weight, self._degrees * self.block.hyperprior.sd**2 * np.eye(rank)
        scale = np.linalg.inv(assumed + sums[1] - weight * np.outer(mean, mean))
        if rng is None:
            return self._state(mean, (degrees - rank) * scale)
        # Bartlett's decomposition of a Wishart draw.
        triangle = np.tril(rng.standard_normal((rank, rank)), -1)
        np.fill_diagonal(triangle, rng.chisquare(degrees - np.arange(rank)) ** 0.5)
        root = np.linalg.cholesky(scale) @ triangle
        error = np.linalg.solve(root.T, rng.standard_normal(rank))
        return self._state(mean + error / np.sqrt(weight), root @ root.T)

    def _state(self, mean: np.ndarray, precision: np.ndarray) -> State:
        return {self.key("mean"): mean, self.key("precision"): precision}


def _mixture_logp(value: Any, share: Any, mean: Any, precision: Any, mean_term: Any) -> Any:
    value = value - mean_term
    share, mean, precision = share.ravel(), *(x[(0,) * (x.ndim - 2)] for x in (mean, precision))
    # The square is expanded, so that no rows x components x rank array is made.
    distance = (
        value**2 @ precision.T - 2 * value @ (precision * mean).T + (precision * mean**2).sum(1)
    )
    heights = pt.log(share) + pt.log(precision / (2 * np.pi)).sum(1) / 2
    return pt.logsumexp(heights - distance / 2, axis=-1)


def _mixture(share: Any, mean: Any, precision: Any, mean_term: Any, size: Any) -> Any:
    component = pm.Categorical.dist(share, size=size)
    return pm.Normal.dist(mean[component] + mean_term, precision[component] ** -0.5)


@dataclass(frozen=True, eq=False)
class Mixture(Prior):
    """Each row comes from one of several Normal-Gamma components with diagonal covariances."""

    kind = "mixture"
    components: int = 3
    concentration: Any = 2.0
    """Of the Dirichlet prior on the components' shares. Above 1, no share's mode is zero."""

    def with_data(self, data: Symbols) -> Self:
        return replace(self, concentration=data.get("concentration", self.concentration))

    def data(self) -> Data:
        each = np.full(self.components, self.concentration)
        return super().data() | {"concentration": (("component",), each)}

    def dims(self) -> Dims:
        each = dict.fromkeys(map(self.key, ("mean", "precision")), ("component", "factor"))
        return each | {self.key("share"): ("component",)}

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        dims = ("component", "factor")
        concentration = pt.specify_shape(model["concentration"], self.components)
        share = pm.Dirichlet(self.key("share"), concentration, dims="component")
        precision = self.block.hyperprior.declare(model, dims)
        mean = pm.Normal(self.key("mean"), 0, (self.mean_weight * precision) ** -0.5, dims=dims)
        return pm.CustomDist(
            self.block.name,
            share,
            mean,
            precision,
            mean_term + pt.zeros_like(mean[0]),
            dist=_mixture,
            logp=_mixture_logp,
            signature="(c),(c,n),(c,n),(n)->(n)",
            class_name="GaussianMixture",
            dims=self.block.dims,
        )

    def new_row(self, state: State) -> NewRowPrior:
        precision = state[self.key("precision")][:, :, None] * np.eye(self.block.width)
        return NewRowPrior(state[self.key("share")], state[self.key("mean")], precision)

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        # Equal components would stay equal.
        mean = rng.normal(0, self.block.hyperprior.sd / 4, (self.components, self.block.width))
        share = np.full(self.components, 1 / self.components)
        return self._state(
            share, mean, np.tile(self.block.start_precision(tapered), (self.components, 1))
        )

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        if rng is None:
            unseen = variances @ state[self.key("precision")].T / 2
            membership = softmax(self.new_row(state).log_joint(rows) - unseen, axis=1)
        else:
            membership = np.eye(self.components)[self.new_row(state).assign(rows, rng)]
        return membership.sum(0), membership.T @ rows, membership.T @ (rows**2 + variances)

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        mean, precision = normal_gamma(self, sums[0][:, None], sums[1], sums[2], rng)
        counts = sums[0] + self.concentration
        share = (counts - 1) / np.sum(counts - 1) if rng is None else rng.dirichlet(counts)
        return self._state(share, mean, precision)

    def _state(self, share: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> State:
        return {self.key("share"): share, self.key("mean"): mean, self.key("precision"): precision}
