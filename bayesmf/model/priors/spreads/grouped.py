"""A learned Gaussian whose rows fall into groups, each with a variance of its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from bayesmf.model.blocks import Axis
from bayesmf.model.part import Data, Dims, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import RowPrior, Spread, Sums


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
