"""A draw of each factor's prior, with that column of the rows integrated out.

The ratings say little of any one entry of a weak factor. So the entries follow their prior, and a
prior that is drawn given them can hardly move.
"""

import math
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.effects import rescaling
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Side
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Shift
from bayesmf.model.priors.spreads.base import MEAN_WEIGHT, Spread
from bayesmf.model.slice_sampling import slice_step
from bayesmf.model.spec import Spec
from bayesmf.ops import collapsed

OVERSHOOT = 0.8


def has_own_precisions(spread: Spread) -> bool:
    """Return whether a spread learns one precision for each of its independent columns."""
    return bool(len(spread.stretches) and spread.dims()[spread.key("precision")])


def draw_columns(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    prior, state, order = spec.priors_of(side)[0], at.values, side.groups.positions
    rows = prior.spread.conditional(state, at.shift(prior))
    around, facing = map(
        _by_column, (prior.rows(state) - rows.mean, state[f"{side.other}_factors"])
    )
    variances = np.outer(1 / np.diagonal(rows.precision[0]), 1 / rows.scale).astype(np.float32)
    own = _Spread(prior.spread, state)
    means = [_Weights(x, state) for x in prior.shifts if has_own_precisions(x.spread)]
    weights, errors = at.weights_of(spec)[order], (at.working.target - at.scores_of(spec))[order]
    by_rating = weights, errors, np.zeros_like(weights)
    steps, noise = np.zeros_like(around), rng.standard_normal(around.shape, np.float32)
    for d, (x, old) in enumerate(zip(around, variances, strict=True)):
        bend, slope = collapsed.column_sums(side.groups, *by_rating, steps[d - 1], facing[d], x)
        new = old * own.draw_variance(d, bend, slope, old, rng)
        inflation = 1 + bend * new
        of_means = bend / inflation
        moved = own.draw(d, of_means, slope / inflation, rng)
        for mean in means:
            moved += mean.draw(d, of_means, (slope - bend * moved) / inflation, rng)
        steps[d] = collapsed.entry_steps(bend, slope, x, (old, new), moved, noise[d], OVERSHOOT)
    state |= own.values() | {prior.block.name: state[prior.block.name] + steps.T}
    for mean in means:
        at.set_weights(prior, mean.shift, mean.weights(), mean.moved.T)
        state[mean.shift.spread.key("precision")] = mean.precision
    at.scores = None


class _Spread:
    """The precision and the regressors' coefficients of each column of the rows."""

    def __init__(self, spread: Spread, state: State) -> None:
        self.spread, self.precision = spread, state[spread.key("precision")].copy()
        self.names, block = list(map(spread.key, spread.regressors)), spread.block
        self.design = np.array([*spread.regressors.values()], np.float32).reshape(
            -1, block.axis.size
        )
        self.coefficients = np.reshape([state[x] for x in self.names], (-1, block.width)).T.copy()

    def draw_variance(
        self, d: int, bend: np.ndarray, slope: np.ndarray, variance: np.ndarray, rng: Any
    ) -> float:
        """Draw a column's precision, and return what its variances are multiplied by."""
        own = self.coefficients[d]
        shape, rate = self.spread.block.expected.given(len(own), MEAN_WEIGHT * own @ own)
        rate = float(rate * self.precision[d])

        def log_density(log_factor: float) -> float:
            evidence = collapsed.log_evidence(bend, slope, variance, math.exp(log_factor))
            return evidence - shape * log_factor - rate * math.exp(-log_factor)

        factor = math.exp(slice_step(log_density, 0.0, 1.5, rng))
        self.precision[d] /= factor
        return factor

    def draw(self, d: int, bend: np.ndarray, slope: np.ndarray, rng: Any) -> np.ndarray:
        precision = MEAN_WEIGHT * self.precision[d]
        return _draw(self.design, bend, slope, self.coefficients[d], precision, rng)

    def values(self) -> State:
        coefficients = dict(zip(self.names, self.coefficients.T, strict=True))
        return coefficients | {self.spread.key("precision"): self.precision}


class _Weights:
    """The weights of a prior mean, as `Design.split` divides them, and their precisions."""

    def __init__(self, shift: Shift, state: State) -> None:
        self.shift, self.precision = shift, state[shift.spread.key("precision")].copy()
        pinned, self.loose = shift.design.split(shift.weights(state))
        self.pinned, self.design = pinned.T.copy(), _by_column(shift.design.leading[1])
        self.of_loose = _by_column(shift.design.times(self.loose))
        self.of_pinned = self.pinned.astype(np.float32) @ self.design
        self.moved, self.growth = np.zeros_like(self.of_loose), np.ones(len(self.precision))

    def draw(self, d: int, bend: np.ndarray, slope: np.ndarray, rng: Any) -> np.ndarray:
        """Draw the pinned weights. Rescale the loose ones with their sd, and then all of them."""
        pinned, moved, expected = self.pinned[d], self.moved[d], self.shift.spread.block.expected

        def rescale(added: np.ndarray, gamma: tuple[float, float]) -> float:
            weighted = bend * added
            own_bend, own_slope = float(weighted @ added), float(slope @ added - weighted @ moved)
            factor = rescaling(gamma, self.precision[d], own_bend, own_slope + own_bend, rng)
            self.precision[d] /= factor**2
            self.growth[d] *= factor
            moved[:] += (factor - 1) * added
            return factor

        moved += _draw(self.design, bend, slope, pinned, self.precision[d], rng)
        rescale(self.of_loose[d], expected.given(len(pinned), pinned @ pinned))
        pinned *= rescale(self.of_loose[d] + self.of_pinned[d] + moved, expected.given())
        return moved

    def weights(self) -> np.ndarray:
        return self.shift.design.leading[0] @ self.pinned.T + self.loose * self.growth


def _draw(
    design: np.ndarray,
    bend: np.ndarray,
    slope: np.ndarray,
    values: np.ndarray,
    precision: float,
    rng: Any,
) -> np.ndarray:
    noise = rng.standard_normal(len(values))
    return collapsed.draw_coefficients(design, bend, slope, values, precision, noise, OVERSHOOT)


def _by_column(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.T, np.float32)
