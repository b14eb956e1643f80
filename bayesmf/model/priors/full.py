"""A learned Gaussian with a full covariance: the prior of Bayesian PMF."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesmf.model.parts import Data, Dims, State, Symbols, pm, pt
from bayesmf.model.priors.base import NewRowPrior, Prior, Sums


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
