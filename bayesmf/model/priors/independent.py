"""Gaussian priors whose entries are independent: fixed, or learned by column or by group."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesmf.model.blocks import Axis
from bayesmf.model.parts import Data, Dims, State, Symbols, pm
from bayesmf.model.priors.base import NewRowPrior, Prior, RowPrior, Sums


@dataclass(frozen=True, eq=False)
class Fixed(Prior):
    """The paper's prior: a zero-mean Gaussian with the precision ``penalty * count**count_power``.

    If it is ``tied``, that multiplies the noise's precision. The most probable factors are then
    those of a penalised sum of squares, whatever the noise is.
    """

    kind = "fixed"
    penalty: float
    count_power: float = 0.0
    tied: bool = True

    @property
    def is_tied(self) -> bool:
        return self.tied

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.maximum(self.counts, 1.0) ** self.count_power

    def data(self) -> Data:
        scale = (self.block.axis.name,), self._scale
        return {self.key("penalty"): ((), self.penalty), self.key("count_scale"): scale}

    def with_data(self, data: Symbols) -> Self:
        return replace(self, penalty=data.get(self.key("penalty"), self.penalty))

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        sigma = (model[self.key("penalty")] * model[self.key("count_scale")][:, None]) ** -0.5
        sigma = self.block.unrows(model["sigma"] * sigma if self.tied else sigma)
        return pm.Normal(self.block.name, mean_term, sigma, dims=self.block.dims)

    def new_row(self, state: State) -> NewRowPrior:
        precision = self.penalty * (state["noise_precision"] if self.tied else 1)
        width = self.block.width
        return NewRowPrior.gaussian(np.zeros(width), precision * np.eye(width), self.count_power)

    def noise_statistics(self, rows: np.ndarray) -> np.ndarray:
        return np.array([rows.size, self.penalty * self._scale @ np.square(rows).sum(1)])


def normal_gamma(
    prior: Prior, count: Any, sums: Any, squares: Any, rng: Any, *, pooled: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and precision: a draw or, without ``rng``, their joint mode.

    Without ``sums`` the mean is zero. ``pooled`` columns share a precision.
    """
    weight = count + prior.mean_weight
    if sums is not None:
        count, squares = count + (rng is None), squares - sums**2 / weight
    if pooled:
        count, squares = count * len(squares), squares.sum(keepdims=True)
    precision = prior.block.hyperprior.update(count, squares, rng)
    mean = np.zeros(prior.block.width) if sums is None else sums / weight
    return mean if rng is None else rng.normal(mean, (weight * precision) ** -0.5), precision


@dataclass(frozen=True, eq=False)
class Diagonal(Prior):
    """Normal-Gamma: a mean and a precision for each column.

    With ``spherical`` the columns share one precision. Without ``has_mean`` the mean is zero.
    """

    kind = "diagonal"
    is_scalable = True
    spherical: bool = False
    has_mean: bool = False

    def dims(self) -> Dims:
        columns = self.block.column_dims
        return {self.key("mean"): columns, self.key("precision"): () if self.spherical else columns}

    @property
    def regressors(self) -> State:
        return {"mean": np.ones(self.block.axis.size)} if self.has_mean else {}

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        columns = self.block.column_dims or None
        sigma = self.block.hyperprior.declare(model, self.dims()[self.key("precision")]) ** -0.5
        if self.has_mean:
            mean_term += pm.Normal(
                self.key("mean"), 0, sigma / np.sqrt(self.mean_weight), dims=columns
            )
        return pm.Normal(self.block.name, mean_term, sigma, dims=self.block.dims)

    def new_row(self, state: State) -> NewRowPrior:
        ones = np.ones(self.block.width)
        mean = state[self.key("mean")] if self.has_mean else 0.0
        return NewRowPrior.gaussian(mean * ones, np.diag(state[self.key("precision")] * ones))

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        precision = (
            np.array([self.block.hyperprior.sd**-2])
            if self.spherical
            else self.block.start_precision(tapered)
        )
        return self._state(np.zeros(self.block.width), precision)

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        return rows.sum(0), np.einsum("ij,ij->j", rows, rows) + variances.sum(0)

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        given = self.block.axis.size, sums[0] if self.has_mean else None, sums[1]
        return self._state(*normal_gamma(self, *given, rng, pooled=self.spherical))

    def _state(self, mean: np.ndarray, precision: np.ndarray) -> State:
        precision = precision[..., 0] if self.spherical else self.block.unrows(precision)
        state = {self.key("precision"): precision}
        return state | {self.key("mean"): self.block.unrows(mean)} if self.has_mean else state


@dataclass(frozen=True, eq=False)
class Grouped(Prior):
    """Every entry of row ``k`` is ``Normal(0, 1 / precision[group[k]])``.

    The weights of a useless feature then shrink together, and leave the others free.
    """

    kind = "grouped"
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

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        precision = self.block.hyperprior.declare(model, (self.groups.name,))
        sigma = precision[model[f"{self.block.axis.name}_group"]][:, None] ** -0.5
        return pm.Normal(self.block.name, mean_term, self.block.unrows(sigma), dims=self.block.dims)

    def new_row(self, state: State) -> NewRowPrior:
        return NewRowPrior.gaussian(np.zeros(self.block.width), np.eye(self.block.width))

    def precisions(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        return state[self.key("precision")][self.group], np.ones(self.block.width)

    def of_rows(self, state: State, mean_term: Any = 0.0, rng: Any = None) -> RowPrior:
        return super().of_rows(state)._replace(scale=self.precisions(state)[0])

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        return {self.key("precision"): np.full(self.groups.size, self.block.hyperprior.sd**-2)}

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        squares = np.sum(rows**2 + variances, axis=1)
        return np.bincount(self.group) * self.block.width, np.bincount(self.group, squares)

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        return {self.key("precision"): self.block.hyperprior.update(sums[0], sums[1], rng)}
