"""What the engines and a fit need from a prior mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, lsqr

from bayesmf.model.backend import graph, groups
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.part import Data, Part, Symbols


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
    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        """A column of small weights that shift every row by about 1, and the design times it."""
        operator = LinearOperator(
            (self.side.size, self.axis.size),
            matvec=lambda weights: self.times(weights[:, None]),
            rmatvec=lambda rows: self.transposed_times(rows[:, None]),
            dtype=float,
        )
        weights = lsqr(operator, np.ones(self.side.size), damp=1.0, iter_lim=30)[0][:, None]
        return weights, self.times(weights)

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
