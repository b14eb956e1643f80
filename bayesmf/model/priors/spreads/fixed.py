"""The paper's prior, whose strength the user sets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from bayesmf.model.layout import Data, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import Prior

NEGLIGIBLE = 1e-9
"""Stands in for a penalty of zero, so that the prior stays a distribution."""


@dataclass(frozen=True, eq=False)
class FixedPrior(Prior):
    """A zero-mean Gaussian that charges ``penalty * count ** count_power / 2`` for a squared entry.

    Its precision is a multiple of the noise's, so the most probable factors are those of the
    penalised sum of squares whatever the noise is.
    """

    penalty: float

    @property
    def _ratio(self) -> float:
        # The penalty is stated for ratings that run from 0 to 1, and the noise in rating units.
        low, high = self.block.side.ratings.scale
        return max(self.penalty, NEGLIGIBLE) * (high - low) ** 2

    @cached_property
    def _row_ratios(self) -> np.ndarray:
        return self._ratio * np.maximum(self.block.side.counts, 1.0) ** self.count_power

    def data(self) -> Data:
        return {self.key("precision_ratio"): ((self.block.side.name,), self._row_ratios)}

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        sigma = (model["noise_precision"] * model[self.key("precision_ratio")]) ** -0.5
        sigma = sigma if self.block.rank is None else sigma[:, None]
        return pm.Normal(self.block.name, shift, sigma, dims=self.block.dims)

    def population(self, state: State) -> Population:
        precision = self._ratio * state["noise_precision"] * np.eye(self.block.width)
        return Population.gaussian(np.zeros(self.block.width), precision, self.count_power)

    def noise_evidence(self, state: State, rows: np.ndarray) -> tuple[float, float]:
        return rows.size, float(self._row_ratios @ np.square(rows).sum(1))
