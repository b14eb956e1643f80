"""Gaussian priors whose entries are independent: fixed, or learned by column or by group."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm

from bayesmf.model.blocks import Axis, Block, Side
from bayesmf.model.parts import Data, Dims, State, Symbols
from bayesmf.model.priors.base import MEAN_WEIGHT, Population, RowPrior, Spread, Sums

NEGLIGIBLE = 1e-9
"""Stands in for a penalty of zero, so that the prior stays a distribution."""


@dataclass(frozen=True, eq=False)
class FixedSpread(Spread):
    """A zero-mean Gaussian whose precision is the noise's times ``ratio * count ** count_power``.

    The most probable factors are then those of a penalised sum of squares, whatever the noise is.
    ``ratios`` holds that multiple for each row.
    """

    ratio: float
    count_power: float
    ratios: np.ndarray

    is_tied = True

    @classmethod
    def of(cls, block: Block, penalty: float, span: float, count_power: float = 0.0) -> Self:
        """Return the prior for a penalty that is stated for ratings that run from 0 to 1."""
        ratio = max(penalty, NEGLIGIBLE) * span**2
        ratios = ratio * np.maximum(block.axis.counts, 1.0) ** count_power
        return cls(block, ratio, count_power, ratios)

    def data(self) -> Data:
        return {self.key("precision_ratio"): ((self.block.axis.name,), self.ratios)}

    def with_data(self, data: Symbols) -> Self:
        return replace(self, ratios=data[self.key("precision_ratio")])

    def on_shard(self, side: Side) -> Self:
        return replace(super().on_shard(side), ratios=self.ratios[side.run])

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        sigma = model["sigma"] * model[self.key("precision_ratio")][:, None] ** -0.5
        return pm.Normal(self.block.name, shift, self.block.unrows(sigma), dims=self.block.dims)

    def population(self, state: State) -> Population:
        precision = self.ratio * state["noise_precision"] * np.eye(self.block.width)
        return Population.gaussian(np.zeros(self.block.width), precision, self.count_power)

    def precision_scale(self, population: Population) -> np.ndarray:
        return self.ratios / self.ratio

    def noise_evidence(self, rows: np.ndarray) -> tuple[float, float]:
        return rows.size, float(self.ratios @ np.square(rows).sum(1))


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


@dataclass(frozen=True, eq=False)
class GroupedSpread(Spread):
    """Every entry of row ``k`` is ``Normal(0, 1 / precision[group[k]])``.

    The weights of a useless feature then shrink together, and leave the others free.
    """

    groups: Axis
    group: np.ndarray

    def data(self) -> Data:
        name = self.block.axis.name
        return super().data() | {f"{name}_group": ((name,), self.group)}

    def dims(self) -> Dims:
        return {self.key("precision"): (self.groups.name,)}

    @property
    def axes(self) -> list[Axis]:
        return [self.block.axis, self.groups]

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        precision = self.block.expected.declare(model, (self.groups.name,))
        sigma = precision[model[f"{self.block.axis.name}_group"]][:, None] ** -0.5
        return pm.Normal(self.block.name, shift, self.block.unrows(sigma), dims=self.block.dims)

    def population(self, state: State) -> Population:
        return Population.gaussian(np.zeros(self.block.width), np.eye(self.block.width))

    def precisions(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(self.block.width), state[self.key("precision")][self.group]

    def conditional(self, state: State, shift: Any = 0.0, rng: Any = None) -> RowPrior:
        return super().conditional(state, shift)._replace(scale=self.precisions(state)[1])

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        return {self.key("precision"): np.full(self.groups.size, self.block.expected.sd**-2)}

    def update(self, state: State, rows: np.ndarray, variances: np.ndarray) -> State:
        return {self.key("precision"): self.block.expected.mode(*self._sums(rows**2 + variances))}

    def sums(self, state: State, rows: np.ndarray, rng: np.random.Generator) -> Sums:
        return self._sums(rows**2)

    def draw(self, state: State, sums: Sums, rng: np.random.Generator) -> State:
        return {self.key("precision"): self.block.expected.draw(sums[0], sums[1], rng)}

    def _sums(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.bincount(self.group) * self.block.width, np.bincount(self.group, squares.sum(1))
