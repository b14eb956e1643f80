"""A learned Gaussian with independent columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from bayesmf.model.part import Dims, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import MEAN_WEIGHT, Spread, Sums


class Moments(NamedTuple):
    """The conjugate posterior of a mean, and the squared deviations left around it."""

    weight: Any
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, count: Any, sums: np.ndarray, squares: np.ndarray) -> "Moments":
        weight = count + MEAN_WEIGHT
        return cls(weight, sums / weight, squares - sums**2 / weight)


@dataclass(frozen=True, eq=False)
class DiagonalSpread(Spread):
    """Normal-Gamma: a mean and a precision for each column.

    With ``spherical`` the columns share one precision. Without ``has_mean`` the mean is zero.
    """

    spherical: bool = False
    has_mean: bool = True

    is_scalable = True

    def dims(self) -> Dims:
        columns = self.block.column_dims
        return {self.key("mean"): columns, self.key("precision"): () if self.spherical else columns}

    @property
    def regressors(self) -> State:
        return {"mean": np.ones(self.block.axis.size)} if self.has_mean else {}

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        columns = self.block.column_dims or None
        sigma = self.block.expected.declare(model, self.dims()[self.key("precision")]) ** -0.5
        if self.has_mean:
            shift += pm.Normal(self.key("mean"), 0, sigma / np.sqrt(MEAN_WEIGHT), dims=columns)
        return pm.Normal(self.block.name, shift, sigma, dims=self.block.dims)

    def population(self, state: State) -> Population:
        ones = np.ones(self.block.width)
        mean = state[self.key("mean")] if self.has_mean else 0.0
        return Population.gaussian(mean * ones, np.diag(state[self.key("precision")] * ones))

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        precision = (
            np.array([self.block.expected.sd**-2])
            if self.spherical
            else self.block.start_precision(tapered)
        )
        return self._state(np.zeros(self.block.width), precision)

    def update(self, state: State, rows: np.ndarray, variances: np.ndarray) -> State:
        moments = Moments.of(len(rows), *self.sums(state, rows))
        squares = moments.squares + variances.sum(0)
        precision = self.block.expected.mode(*self._pooled(len(rows) + self.has_mean, squares))
        return self._state(moments.mean, precision)

    def sums(self, state: State, rows: np.ndarray, rng: np.random.Generator | None = None) -> Sums:
        sums = rows.sum(0) if self.has_mean else np.zeros(self.block.width)
        return sums, np.einsum("ij,ij->j", rows, rows)

    def draw(self, state: State, sums: Sums, rng: np.random.Generator) -> State:
        moments = Moments.of(count := self.block.axis.size, *sums)
        precision = self.block.expected.draw(*self._pooled(count, moments.squares), rng)
        return self._state(
            rng.normal(moments.mean, (moments.weight * precision) ** -0.5), precision
        )

    def _pooled(self, count: int, squares: np.ndarray) -> tuple[float, np.ndarray]:
        if self.spherical:
            count, squares = count * self.block.width, squares.sum(keepdims=True)
        return count, squares

    def _state(self, mean: np.ndarray, precision: np.ndarray) -> State:
        precision = precision[..., 0] if self.spherical else self.block.unrows(precision)
        state = {self.key("precision"): precision}
        return state | {self.key("mean"): self.block.unrows(mean)} if self.has_mean else state
