"""The paper's prior, whose strength the user sets."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pymc as pm

from bayesmf.model.blocks import Block, Side
from bayesmf.model.part import Data, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import Spread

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
