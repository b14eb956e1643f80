"""The prior on one block: a spread around a sum of means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from bayesmf.kernels.groups import draw_regression
from bayesmf.kernels.row_draws import standard_normals
from bayesmf.model.blocks import Block, Side
from bayesmf.model.means import Design, PriorMean
from bayesmf.model.parts import Data, Dims, State, Symbols
from bayesmf.model.priors.base import Population, RowPrior, Spread


class Shift(NamedTuple):
    """A prior mean on some ratings, with the spread of its weights: one diagonal Gaussian at 0."""

    mean: PriorMean
    design: Design
    spread: Spread

    def weights(self, state: State) -> np.ndarray:
        return self.spread.block.rows(state[self.spread.block.name])


@dataclass(frozen=True, eq=False)
class Prior:
    """``row ~ spread + sum(design @ weights)``. Methods take that sum as ``shift``."""

    spread: Spread
    shifts: tuple[Shift, ...] = ()

    def with_mean(
        self, mean: PriorMean, spread_of: Callable[[Block], Spread], design: Design | None = None
    ) -> Self:
        """Return this prior with one more mean. ``spread_of`` is given its block of weights.

        It comes first, so that a chain credits features before the far freer weights of history.
        """
        design = design or mean.design(cast(Side, self.block.axis))
        expected = replace(self.block.expected, name=self.spread.key(mean.kind))
        spread = spread_of(replace(self.block, expected=expected, axis=design.axis))
        return replace(self, shifts=(Shift(mean, design, spread), *self.shifts))

    def with_data(self, data: Symbols) -> Self:
        shifts = tuple(x._replace(spread=x.spread.with_data(data)) for x in self.shifts)
        return replace(self, spread=self.spread.with_data(data), shifts=shifts)

    def on_shard(self, side_named: Callable[[str], Side]) -> Self:
        """Return the prior of one shard's rows, given that shard's sides."""
        own, *others = (x.on_shard(side_named(x.block.axis.name)) for x in self.spreads)
        side, means = side_named(self.block.axis.name), [x.mean for x in self.shifts]
        shifts = (Shift(x, x.design(side), y) for x, y in zip(means, others, strict=True))
        return replace(self, spread=own, shifts=tuple(shifts))

    @property
    def block(self) -> Block:
        return self.spread.block

    @property
    def spreads(self) -> list[Spread]:
        return [self.spread, *(shift.spread for shift in self.shifts)]

    def data(self) -> Data:
        parts = [*(shift.design for shift in self.shifts), *self.spreads]
        return {name: x for part in parts for name, x in part.data().items()}  # type: ignore[attr-defined]

    def dims(self) -> Dims:
        each = ({x.block.name: x.block.dims} | x.dims() for x in self.spreads)
        return {name: dims for some in each for name, dims in some.items()}

    def declare(self, model: Symbols) -> None:
        shifts = (
            x.design.declare(model, self.block.rows(x.spread.declare(model))) for x in self.shifts
        )
        self.spread.declare(model, sum(map(self.block.unrows, shifts), 0.0))

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        state: State = {}
        for spread in self.spreads:
            state[spread.block.name] = np.zeros(spread.block.shape)
            state |= spread.start(rng, tapered=tapered)
        return state

    def rows(self, state: State) -> np.ndarray:
        return self.block.rows(state[self.block.name])

    def shift(self, state: State) -> Any:
        return sum(x.design.times(x.weights(state)) for x in self.shifts)

    def variances(self, variances: State) -> np.ndarray:
        """Return the posterior variance of each entry's distance from its mean."""
        shifts = (x.design.times(variances[x.spread.block.name], 2) for x in self.shifts)
        return sum(shifts, variances[self.block.name])

    def population(self, state: State, shift: Any = None) -> Population:
        """Return the spread's population and, if there are means, their average over the rows."""
        population = self.spread.population(state)
        if not self.shifts:
            return population
        rows = self.spread.conditional(state, self.shift(state) if shift is None else shift)
        mean, size = rows.mean.mean(0), len(rows.mean)
        apart, shares = rows.mean - mean, np.bincount(rows.component, 1 / rows.scale) / size
        within = np.tensordot(shares, np.linalg.inv(rows.precision[: len(shares)]), 1)
        covariance = apart.T @ apart / size + within
        return replace(population, average_mean=mean, average_covariance=covariance)

    def update(self, state: State, variances: State) -> State:
        """Return the mode of all the spreads' variables, given each block's variances."""
        deviations = self.rows(state) - self.shift(state)
        new = self.spread.update(state, deviations, self.variances(variances))
        for x in self.shifts:
            new |= x.spread.update(state, x.weights(state), variances[x.spread.block.name])
        return new

    def draw_weights(
        self, own: Shift, state: State, rows: RowPrior, seen: np.ndarray, rng: Any, overshoot: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw one mean's weights given that ``seen ~ rows``. Also return how the means moved."""
        residuals, weights = (seen - rows.mean).astype(np.float32), own.weights(state)
        of_column, of_row = own.spread.precisions(state)
        noise, single = (
            standard_normals(rng, weights.shape),
            partial(np.asarray, dtype=np.float32, order="C"),
        )

        def regress(scale: Any, unit: Any, residuals: Any, at: slice) -> tuple[Any, Any]:
            ratio = np.outer(single(of_row), single(of_column[at] / unit))
            arrays = scale, residuals, weights[:, at], ratio, noise[:, at] * single(unit**-0.5)
            new, left = draw_regression(*own.design.by_column, *map(single, arrays), overshoot)
            return new.astype(float), np.subtract(residuals, left, out=left)

        if _is_diagonal(rows):
            return regress(rows.scale, np.diagonal(rows.precision[0]), residuals, slice(None))
        # Otherwise each column is a regression given the others, with a precision for each row.
        new, before, diagonal = weights.copy(), residuals.copy(), rows.diagonal()
        for at in (slice(d, d + 1) for d in range(self.block.width)):
            given = rows.times(residuals)[:, at] / diagonal[:, at]
            new[:, at], moved = regress(diagonal[:, at.start], 1.0, given, at)
            residuals[:, at] -= moved
        return new, before - residuals


def _is_diagonal(rows: RowPrior) -> bool:
    return np.count_nonzero(rows.precision) == rows.mean.shape[1]
