"""What the engines and a fit need from a prior mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from bayesmf.model.backend import graph, groups
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.part import Data, Part, Symbols
from bayesmf.ops.subspace import leading_directions

DIRECTIONS = 48
"""The most `Design.leading` directions."""


@dataclass(frozen=True, eq=False)
class Design:
    """A sparse matrix, with a row for each member of a side and a column for each of ``axis``.

    Products take a ``power`` of its entries: their squares carry variances and curvatures.
    """

    side: Side
    axis: Axis
    rows: np.ndarray
    columns: np.ndarray
    values: Any

    @cached_property
    def matrix(self) -> csr_array:
        return csr_array((self.values, (self.rows, self.columns)), (self.side.size, self.axis.size))

    def data(self) -> Data:
        name = f"{self.side.name}_{self.axis.name}"
        fields = "rows", "columns", "values"
        return {f"{name}_{x}": ((f"{name}_entry",), getattr(self, x)) for x in fields}

    def declare(self, model: Symbols, weights: Any) -> Any:
        rows, columns, values = (model[name] for name in self.data())
        return graph.sparse_dot(values, weights, rows, columns, model.dim_lengths[self.side.name])  # type: ignore[attr-defined]

    def times(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        return self.matrix**power @ weights

    def transposed_times(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return (self.matrix**power).T @ rows

    @cached_property
    def leading(self) -> tuple[np.ndarray, np.ndarray]:
        """Orthonormal weights that move the rows the most, and the design times them."""
        shape, rng = (self.side.size, self.axis.size), np.random.default_rng(0)
        # Each costs as much as a dense column, so a very sparse design is given few.
        count = min(DIRECTIONS, 8 + 2 * len(self.rows) // self.side.size)
        right = leading_directions(self.times, self.transposed_times, shape, count, rng)[2]
        right = np.linalg.qr(right).Q
        return right, self.times(np.ascontiguousarray(right))

    def split(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights' `leading` coordinates, which rows pin down, and the loose rest."""
        pinned = self.leading[0].T @ weights
        return pinned, weights - self.leading[0] @ pinned

    @cached_property
    def by_column(self) -> tuple[Any, ...]:
        """The first arguments of `ops.groups.draw_regression`."""
        starts, members, positions = groups.group(self.columns, self.rows, self.axis.size)
        values = self.values[positions].astype(np.float32)
        return starts, members, values, np.ones(self.side.size, np.float32)


@dataclass(frozen=True)
class PriorMean(Part, ABC):
    """Shifts a row's prior by ``design @ weights``. A block ``B`` has the weights ``B_<kind>``."""

    @abstractmethod
    def design(self, side: Side) -> Design:
        """Return the design of the training rows, or of rows that are being folded in."""
