"""A prior whose mean depends on what a user rated, or on who rated an item."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesmf.model.layout import Block, Data, Dims, Side, State, Symbols
from bayesmf.model.priors.population import Population
from bayesmf.model.priors.spreads.base import Prior, RowPrior
from bayesmf.ops import graph
from bayesmf.ops.groups import draw_regression
from bayesmf.ops.subspace import leading_directions

COUPLED_DIRECTIONS = 8
"""With this many, L-BFGS needs a third of the iterations on MovieLens. More do not help."""


@dataclass(frozen=True, eq=False)
class HistoryPrior(Prior):
    """Shifts the mean of ``base`` by ``count ** -power`` times a sum of history weights.

    The sum runs over all that the row was paired with, withheld pairs included. ``weights`` is
    the prior on those weights, whose block lies on the other side. Both priors must have one
    component and a diagonal precision.
    """

    base: Prior
    weights: Prior
    power: float

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.maximum(self.block.side.history_counts, 1.0)[:, None] ** -self.power

    def data(self) -> Data:
        sides = (self.block.side, self.weights.block.side)
        return {
            **{f"history_{side.name}_index": (("pair",), side.history) for side in sides},
            f"{sides[0].name}_history_scale": ((sides[0].name,), self._scale[:, 0]),
            **self.base.data(),
            **self.weights.data(),
        }

    def dims(self) -> Dims:
        return self.base.dims() | self.weights.dims()

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        side = self.block.side
        weights = self.block.rows(self.weights.declare(model))
        scale = model[f"{side.name}_history_scale"]
        own, other = (model[f"history_{name}_index"] for name in (side.name, side.other))
        total = scale[:, None] * graph.pair_sum(weights, own, other, scale.shape[0])
        return self.base.declare(model, shift + self.block.unrows(total))

    def blocks(self) -> list[Block]:
        return [self.block, self.weights.block]

    def population(self, state: State) -> Population:
        rows = self.conditional(state)
        mean = rows.mean.mean(0)
        apart = rows.mean - mean
        within = np.mean(1 / rows.tightness) / np.diagonal(rows.precision[0])
        return replace(
            self.base.population(state),
            history_power=self.power,
            average_mean=mean,
            average_covariance=apart.T @ apart / len(apart) + np.diag(within),
        )

    def conditional(self, state: State, rng: np.random.Generator | None = None) -> RowPrior:
        base = self.base.conditional(state)
        return base._replace(mean=base.mean + self._shift(state))

    def curvature(self, state: State, from_ratings: np.ndarray) -> State:
        own = self.base.conditional(state).diagonal()
        from_rows = self._to_weights(self._scale**2 * own)
        return {self.block.name: from_ratings + own} | self.weights.curvature(state, from_rows)

    def divergence(self, state: State, variances: State) -> np.ndarray:
        unsure = self._scale**2 * self._to_rows(variances[self.weights.block.name])
        shift = np.sum(self.base.conditional(state).diagonal() * unsure, axis=0) / 2
        return (
            super().divergence(state, variances) + shift + self.weights.divergence(state, variances)
        )

    def couplings(self, state: State) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        precision = self.base.conditional(state).diagonal() / self._tightness
        return {self.weights.block.name: (self._overlap, precision.mean(0))}

    @cached_property
    def _tightness(self) -> np.ndarray:
        return np.maximum(self.block.side.counts, 1.0)[:, None] ** self.base.count_power

    @cached_property
    def _overlap(self) -> np.ndarray:
        """Popular items are rated together, so moving their weights in step has a large effect."""
        entries = self._scale * np.sqrt(self._tightness)
        diagonal = self._to_weights(entries**2)
        size = np.sqrt(diagonal + diagonal.mean())
        _, singular, right = leading_directions(
            lambda x: entries * self._to_rows(x / size),
            lambda x: self._to_weights(entries * x) / size,
            (len(entries), len(size)),
            COUPLED_DIRECTIONS,
            np.random.default_rng(0),
        )
        return size * right * np.sqrt(np.maximum(singular**2 - 1, 0))

    def carry_gradient(self, gradient: State) -> None:
        rows = self._weight_rows(gradient)
        rows += self._to_weights(self._scale * self.block.rows(gradient[self.block.name]))

    def carry_step(self, step: State) -> None:
        rows = self.block.rows(step[self.block.name])
        rows += self._scale * self._to_rows(self._weight_rows(step))

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        zeros = {self.weights.block.name: np.zeros(self.weights.block.shape)}
        return (
            zeros | self.base.start(rng, tapered=tapered) | self.weights.start(rng, tapered=tapered)
        )

    def update(self, state: State, rows: np.ndarray, variances: State) -> State:
        unsure = self._scale**2 * self._to_rows(variances[self.weights.block.name])
        around_shift = {self.block.name: variances[self.block.name] + unsure}
        base = self.base.update(state, rows - self._shift(state), around_shift)
        return base | self.weights.update(state, self._weight_rows(state), variances)

    def draw(
        self, state: State, rows: np.ndarray, rng: np.random.Generator, overshoot: float
    ) -> State:
        base, prior = self.base.conditional(state), self.weights.conditional(state)
        unit = np.diagonal(base.precision[0])
        groups = self.weights.block.side.history_groups
        matrices = (
            rows - base.mean - self._shift(state),
            self._weight_rows(state),
            prior.diagonal() / unit,
        )
        noise = rng.standard_normal(prior.mean.shape, np.float32) / np.sqrt(unit)
        single = (
            x.astype(np.float32) for x in (self._scale[:, 0], base.tightness, *matrices, noise)
        )
        weights, residuals = draw_regression(groups.starts, groups.columns, *single, overshoot)
        weights, unshifted = weights.astype(float), base.mean + residuals
        name, stored = self.weights.block.name, self.block.unrows(weights)
        return (
            {name: stored, f"_{name}": stored, f"_{name}_shift": rows - unshifted}
            | self.base.draw(state, unshifted, rng, overshoot)
            | self.weights.draw(state, weights, rng, overshoot)
        )

    def noise_evidence(self, state: State, rows: np.ndarray) -> tuple[float, float]:
        base = self.base.noise_evidence(state, rows - self._shift(state))
        weights = self.weights.noise_evidence(state, self._weight_rows(state))
        return base[0] + weights[0], base[1] + weights[1]

    def _weight_rows(self, state: State) -> np.ndarray:
        return self.block.rows(state[self.weights.block.name])

    def _shift(self, state: State) -> np.ndarray:
        name = self.weights.block.name
        if state.get(f"_{name}") is state[name]:  # `draw` left the shift for these very weights
            return state[f"_{name}_shift"]
        return self._scale * self._to_rows(self._weight_rows(state))

    def _to_rows(self, matrix: np.ndarray) -> np.ndarray:
        return self.block.side.history_sums(self.weights.block.side, matrix)

    def _to_weights(self, matrix: np.ndarray) -> np.ndarray:
        return self.weights.block.side.history_sums(self.block.side, matrix)


def weights_block(block: Block, other_side: Side) -> Block:
    """Return the block of history weights that shift ``block``."""
    return replace(block, name=f"{block.name}_history", side=other_side)
