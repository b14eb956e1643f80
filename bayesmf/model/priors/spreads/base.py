"""What the engines need from a prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bayesmf.model.layout import Block, Data, Dims, State, Symbols
from bayesmf.model.priors.population import Population, activity


class RowPrior(NamedTuple):
    """Row ``i`` is Gaussian, with ``mean[i]`` and ``tightness[i] * precision[component[i]]``."""

    mean: np.ndarray
    precision: np.ndarray
    component: np.ndarray
    tightness: np.ndarray

    def diagonal(self) -> np.ndarray:
        """Return the diagonal of each row's precision."""
        diagonals = np.diagonal(self.precision, axis1=1, axis2=2)
        return self.tightness[:, None] * diagonals[self.component]

    def pull(self) -> np.ndarray:
        """Return each row's precision times its mean."""
        pull = self.mean @ self.precision[0]
        for k, precision in enumerate(self.precision[1:], 1):
            pull[self.component == k] = self.mean[self.component == k] @ precision
        return pull * self.tightness[:, None]


@dataclass(frozen=True, eq=False)
class Prior(ABC):
    """The prior on one block: its declaration, its point update and its Gibbs draw.

    Methods take ``rows`` as a matrix, less any shift of the mean that another prior adds, and
    return new values for the variables that they own without changing ``state``.
    """

    block: Block
    count_power: float = field(default=0.0, kw_only=True)
    """The `Population.count_power`, if it is fixed."""

    @abstractmethod
    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        """Add the block and the prior's own variables to the PyMC model, and return the block."""

    @abstractmethod
    def data(self) -> Data:
        """Return the ``pm.Data`` that `declare` reads."""

    @abstractmethod
    def population(self, state: State) -> Population:
        """Return the distribution of a row given the prior's own variables."""

    def dims(self) -> Dims:
        """Return the dims of the prior's own variables."""
        return {}

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        """Return starting values for the prior's own variables. See `Block.start_precision`."""
        return {}

    def update(self, state: State, rows: np.ndarray, variances: State) -> State:
        """Return the mode of the prior's own variables.

        ``variances`` holds the posterior variance of each entry of each of `blocks`, as
        matrices. They are zero for a joint mode.
        """
        return {}

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator, overshoot: float
    ) -> State:
        """Draw the prior's own variables from their conditional distribution.

        Gaussian ones may be over-relaxed by ``overshoot``, as in `ops.rows.draw_rows`.
        """
        return {}

    def noise_evidence(self, state: State, rows: np.ndarray) -> tuple[float, float]:
        """Return the count and sum of squares that this prior adds to the noise's conditional."""
        return 0.0, 0.0

    @property
    def counts(self) -> np.ndarray:
        """The number of ratings that each row's prior goes by."""
        return self.block.side.counts

    def key(self, parameter: str) -> str:
        """Return the model's name for one of this prior's variables."""
        return f"{self.block.name}_{parameter}"

    def blocks(self) -> list[Block]:
        """Return the blocks that gradient steps move."""
        return [self.block]

    def conditional(self, state: State, rng: np.random.Generator | None = None) -> RowPrior:
        """Return each row's Gaussian prior. ``rng`` draws the components of a mixture."""
        population = self.population(state)
        component = population.assign(self.block.rows(state[self.block.name]), rng)
        mean, counts = population.mean[component], self.counts
        if population.slope is not None:
            mean += np.outer(activity(counts), population.slope)
        return RowPrior(mean, population.precision, component, population.tightness(counts))

    def curvature(self, state: State, from_ratings: np.ndarray) -> State:
        """Return the diagonal curvature of each of `blocks`, given the likelihood's share."""
        return {self.block.name: from_ratings + self.conditional(state).diagonal()}

    def divergence(self, state: State, variances: State) -> np.ndarray:
        """Return each column's cost in nats: its posterior's KL divergence from this prior."""
        prior, variance = self.conditional(state), variances[self.block.name]
        precision = prior.diagonal()
        squares = (self.block.rows(state[self.block.name]) - prior.mean) ** 2 + variance
        return np.sum(precision * squares - 1 - np.log(precision * variance), axis=0) / 2

    def couplings(self, state: State) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return ``(B, c)`` for each block whose rows are strongly coupled.

        The curvature of column ``t`` is then about its diagonal plus ``c[t] * B @ B.T``. This
        only speeds the optimiser up.
        """
        return {}

    def carry_gradient(self, gradient: State) -> None:
        """Add, in place, the rows' gradient to that of any block that shifts their mean."""
        return

    def carry_step(self, step: State) -> None:
        """Move, in place, the rows along with any block that shifts their mean."""
        return
