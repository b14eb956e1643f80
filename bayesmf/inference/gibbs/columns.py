"""A draw of each factor's prior, with that column of the rows and the biases integrated out.

The ratings say little of any one entry of a weak factor. So the entries follow their prior, and a
prior that is drawn given them can hardly move.
"""

import math
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.effects import rescaling
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sides import SINGLE
from bayesmf.inference.gibbs.trends import ColumnTrends
from bayesmf.model.blocks import Side
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.priors.spreads.base import MEAN_WEIGHT, Spread
from bayesmf.model.slice_sampling import slice_step
from bayesmf.model.spec import Spec
from bayesmf.ops import collapsed
from bayesmf.ops.collapsed import Biases, Column
from bayesmf.ops.groups import regression_sums
from bayesmf.ops.normals import standard_normals

OVERSHOOT = 0.8


def has_own_precisions(spread: Spread) -> bool:
    """Return whether a spread learns one precision for each of its independent columns."""
    return bool(len(spread.stretches) and spread.dims()[spread.key("precision")])


def draw_columns(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    (prior, *bias), state, order = spec.priors_of(side), at.values, side.groups.positions
    rows = prior.spread.conditional(state, at.shift(prior))
    around, facing = map(
        _by_column, (prior.rows(state) - rows.mean, state[f"{side.other}_factors"])
    )
    variances = 1 / np.outer(*(x.astype(SINGLE) for x in prior.spread.precisions(state)))
    trends, biases = ColumnTrends(spec, side, state), _biases(spec, side, at)
    means = [_Weights(x, state) for x in prior.shifts if has_own_precisions(x.spread)]
    weights, errors = at.weights_of(spec)[order], (at.working.target - at.scores_of(spec))[order]
    by_rating = weights, errors, np.zeros_like(weights)
    column = Column(*np.empty((5, side.size), SINGLE))
    last = tuple(np.zeros((2, side.size), SINGLE))  # the steps of a column and of the biases
    steps, bias_steps = np.empty_like(around), np.zeros(side.size)
    noise, growth = standard_normals(rng, around.shape), np.ones(len(around))
    for d, (x, old) in enumerate(zip(around, variances, strict=True)):
        collapsed.column_sums(side.groups, by_rating, last, facing[d], x, biases, column)
        growth[d] = factor = _draw_variance(prior.spread, state, d, column, old, rng)
        new = old * factor
        moved, lift = trends.draw(d, column, new, factor, rng)
        for mean in means:
            step = trends.steps[d, trends.places[mean.shift.mean.kind]]
            moved += mean.rescale(d, step, (column, new, moved, lift), rng)
        last = collapsed.entry_steps(
            column, biases, x, (old, new), moved, lift, noise[d], OVERSHOOT
        )
        steps[d] = last[0]
        bias_steps += last[1]
    state[prior.block.name] = state[prior.block.name] + steps.T
    state[prior.spread.key("precision")] = state[prior.spread.key("precision")] / growth
    state |= {x.block.name: state[x.block.name] + bias_steps for x in bias}
    trends.take(at)
    for mean in means:
        mean.take(prior, at)
    at.scores = None


def _biases(spec: Spec, side: Side, at: Position) -> Biases:
    prior, freedom, apart = np.ones(side.size), np.zeros(side.size), np.zeros(side.size)
    for bias in spec.priors_of(side)[1:]:
        rows = bias.spread.conditional(at.values, at.shift(bias))
        prior, apart = rows.diagonal()[:, 0], at.values[bias.block.name] - rows.mean[:, 0]
        errors = at.working.target, at.scores_of(spec)
        bend, _ = regression_sums(side.index, None, at.weights_of(spec), *errors, side.size)
        freedom = 1 / (prior + bend)
    return Biases(*np.array([prior, freedom, apart], SINGLE))


def _draw_variance(
    spread: Spread, state: State, d: int, column: Column, variance: np.ndarray, rng: Any
) -> float:
    """Return what a column's variances are multiplied by."""
    squares = sum(state[spread.key(name)][d] ** 2 for name in spread.regressors)
    shape, rate = spread.block.expected.given(len(spread.regressors), MEAN_WEIGHT * squares)
    rate = float(rate * state[spread.key("precision")][d])

    def log_density(log_factor: float) -> float:
        evidence = collapsed.log_evidence(column.bend, column.slope, variance, math.exp(log_factor))
        return evidence - shape * log_factor - rate * math.exp(-log_factor)

    return math.exp(slice_step(log_density, 0.0, 1.5, rng))


class _Weights:
    """The weights of a prior mean, as `Design.split` divides them, and their precisions."""

    def __init__(self, shift: Shift, state: State) -> None:
        self.shift, self.precision = shift, state[shift.spread.key("precision")].copy()
        pinned, self.loose = shift.design.split(shift.weights(state))
        self.pinned, self.design = pinned.T.copy(), _by_column(shift.design.leading[1])
        self.of_loose = _by_column(shift.design.times(self.loose))
        self.moved, self.growth = np.zeros_like(self.of_loose), np.ones((2, len(self.precision)))

    def rescale(self, d: int, step: np.ndarray, evidence: tuple[Any, ...], rng: Any) -> np.ndarray:
        """Rescale a column's loose weights with their sd, and then all. Return the means' step."""
        pinned, expected = self.pinned[d] + step, self.shift.spread.block.expected
        of_loose, of_pinned = self.of_loose[d], pinned.astype(SINGLE) @ self.design
        sums = collapsed.regress_pair(of_loose, of_pinned, *evidence)
        loose_bend, cross, pinned_bend, loose_slope, pinned_slope = sums
        gamma = expected.given(len(pinned), pinned @ pinned)
        first = rescaling(gamma, self.precision[d], loose_bend, loose_slope + loose_bend, rng)
        # The same along first * of_loose + of_pinned, after the step of (first - 1) * of_loose.
        bend = first**2 * loose_bend + 2 * first * cross + pinned_bend
        slope = first * loose_slope + pinned_slope - (first - 1) * (first * loose_bend + cross)
        both = rescaling(expected.given(), self.precision[d] / first**2, bend, slope + bend, rng)
        self.precision[d] /= (first * both) ** 2
        self.growth[:, d] = first, both
        self.moved[d] = (first * both - 1) * of_loose + (both - 1) * of_pinned
        return self.moved[d]

    def take(self, prior: Prior, at: Position) -> None:
        weights = self.shift.weights(at.values) + (self.growth[0] - 1) * self.loose
        at.set_weights(prior, self.shift, weights * self.growth[1], self.moved.T)
        at.values[self.shift.spread.key("precision")] = self.precision


def _by_column(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.T, SINGLE)
