"""A prior mean that depends on what a user rated, or on who rated an item."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from bayesmf.model.backend import graph
from bayesmf.model.blocks import Side
from bayesmf.model.part import Data, Symbols
from bayesmf.model.priors.means.base import Design, PriorMean


@dataclass(frozen=True)
class History(PriorMean):
    """``count ** -power`` times the sum of weights over a row's rated and withheld pairs."""

    kind = "history"
    power: float

    def design(self, side: Side) -> Design:
        scale = np.maximum(side.history_counts, 1.0) ** -self.power
        return _PairDesign(side, side.facing, side.history, side.facing.history, scale)


class _PairDesign(Design):
    """The entries are the pairs, wherever they lie, and ``values`` has one for each whole row."""

    @cached_property
    def matrix(self) -> csr_array:
        return Design(self.side, self.axis, self.rows, self.columns, self.values[self.rows]).matrix

    def data(self) -> Data:
        return {
            f"history_{self.side.name}_index": (("pair",), self.rows),
            f"history_{self.side.other}_index": (("pair",), self.columns),
            f"{self.side.name}_history_scale": ((self.side.name,), self.values),
        }

    def declare(self, model: Symbols, weights: Any) -> Any:
        rows, columns, scale = (model[name] for name in self.data())
        return scale[:, None] * graph.pair_sum(weights, rows, columns, scale.shape[0])

    def times(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        return self.values[:, None] ** power * self.side.history_sums(weights)

    def transposed_times(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return self.side.facing.history_sums(self.values[:, None] ** power * rows)

    @cached_property
    def by_column(self) -> tuple[Any, ...]:
        return *self.side.facing.history_groups[:2], None, self.values.astype(np.float32)
