"""Joint draws of the few coefficients that move all of a side's rows at once.

They explain much the same, such as that popular items are liked. Each alone could hardly move.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs.effects import gaussian
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Side
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.ops.collapsed import Column, weigh_trends
from bayesmf.runtime.threads import blocks

OVERSHOOT = 0.8


class Trend(NamedTuple):
    """A step ``x`` adds ``design @ x`` to a column of rows.

    Its log prior is ``linear . x - x' gram x / 2``, with a leading axis for those columns.
    """

    design: np.ndarray
    gram: np.ndarray
    linear: np.ndarray


def trends_of(prior: Prior, state: State) -> dict[str, Trend]:
    """Return the trend of each of the spread's regressors, then of each kind of prior mean."""
    spread, found = prior.spread, {}
    for name, regressor in spread.regressors.items():
        own = np.diagonal(spread.regressor_precision(state))[:, None]
        value = np.reshape(state[spread.key(name)], (-1, 1))
        found[name] = Trend(regressor[:, None], own[..., None], -own * value)
    for shift in prior.shifts:
        directions, design = shift.design.leading
        unit, scale = shift.spread.precisions(state)
        weighted = directions.T * scale
        gram, linear = weighted @ directions, -(weighted @ shift.weights(state) * unit).T
        found[shift.mean.kind] = Trend(design, unit[:, None, None] * gram, linear)
    return found


def offset_trend(spec: Spec, side: Side, state: State) -> Trend:
    held = np.full((1, 1), spec.offset[1] ** -2)
    return Trend(np.ones((side.size, 1)), held[None], held * (spec.offset[0] - state["offset"]))


def draw_steps(
    trends: dict[str, Trend], left: np.ndarray, scale: np.ndarray, unit: np.ndarray, rng: Any
) -> State:
    """Draw each trend's step, for residuals ``left[i, d]`` of precision ``scale[i] unit[d]``."""
    (design, gram, linear), places = _joined(trends)
    weighted = design.T * scale
    gram += unit[:, None, None] * (weighted @ design)
    steps = gaussian(gram, linear + (weighted @ left * unit).T, rng).T
    return {name: steps[place] for name, place in places.items()}


def take_steps(prior: Prior, steps: State, at: Position) -> None:
    """Move a prior's variables by any steps of its `trends_of`."""
    for name in steps.keys() & prior.spread.regressors.keys():
        key = prior.spread.key(name)
        at.values[key] = np.asarray(at.values[key] + prior.block.unrows(steps[name][0]))
    for shift in prior.shifts:
        (directions, design), step = shift.design.leading, steps[shift.mean.kind]
        at.set_weights(prior, shift, shift.weights(at.values) + directions @ step, design @ step)


def draw_trends(prior: Prior, at: Position, rng: Any, settled: bool) -> None:
    """Draw a prior's trends given its rows, whose columns are independent."""
    rows = prior.spread.conditional(at.values, at.shift(prior))
    given = prior.rows(at.values) - rows.mean, rows.scale, np.diagonal(rows.precision[0])
    take_steps(prior, draw_steps(trends_of(prior, at.values), *given, rng), at)


class ColumnTrends:
    """Draws the trends of one column of factors after another, with its entries integrated out.

    A step also adds to the rows' levels, since the facing column does not average zero. If the bias
    has the same trends, they take that back, and the step can be far longer.
    """

    def __init__(self, spec: Spec, side: Side, state: State) -> None:
        self.prior, *biases = spec.priors_of(side)
        own = theirs = trends_of(self.prior, state)
        self.bias, self.centres = None, np.zeros(self.prior.block.width)
        for bias in biases:
            offered = trends_of(bias, state) | {"mean": offset_trend(spec, side, state)}
            means = [[shift.mean for shift in x.shifts] for x in (bias, self.prior)]
            if own.keys() <= offered.keys() and means[0] == means[1]:
                self.bias, theirs = bias, {name: offered[name] for name in own}
                self.centres = side.facing.counts @ state[f"{side.other}_factors"] / len(side.index)
        (self.own, self.places), self.theirs = _joined(own), _joined(theirs)[0]
        self.design = np.ascontiguousarray(self.own.design.T, np.float32)
        self.steps, self.bias_steps = np.zeros_like(self.own.linear), np.zeros(len(self.design))
        self._work = np.empty((len(self.design) + 1, side.size), np.float32)

    def draw(
        self, d: int, column: Column, variance: np.ndarray, growth: float, rng: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how far the means of a column move, and how far those of the biases do.

        ``growth`` is what the column's ``variance`` has just been multiplied by.
        """
        gram, linear, centre = self.own.gram[d], self.own.linear[d], self.centres[d]
        for terms in (gram, linear):
            terms[: len(self.prior.spread.regressors)] /= growth
        weigh_trends(self.design, column, variance, centre, self._work)
        # Trends can be collinear, and a long sum in single precision would outweigh their prior.
        parts = [self._work[:, x] for x in blocks(len(variance), 8192)]
        sums = np.sum([part @ part.T for part in parts], axis=0, dtype=float)
        gram = gram + sums[:-1, :-1] + centre**2 * self.theirs.gram[0]
        pull = self.theirs.linear[0] - self.theirs.gram[0] @ self.bias_steps
        self.steps[d] = gaussian(gram, linear + sums[-1, :-1] - centre * pull, rng, OVERSHOOT)
        self.bias_steps -= centre * self.steps[d]
        moved = self.steps[d].astype(np.float32) @ self.design
        return moved, moved * np.float32(-centre)

    def take(self, at: Position) -> None:
        """Move the variables by all the steps."""
        take_steps(self.prior, {name: self.steps.T[x] for name, x in self.places.items()}, at)
        if self.bias is not None:
            steps = {name: self.bias_steps[x, None] for name, x in self.places.items()}
            offset, name = steps.pop("mean", np.zeros(1)).item(), self.bias.block.name
            at.values["offset"] = np.array(at.values["offset"] + offset)
            at.values[name] = at.values[name] - offset
            take_steps(self.bias, steps, at)


def _joined(trends: dict[str, Trend]) -> tuple[Trend, dict[str, slice]]:
    """Return several trends as one, and where each lies in it."""
    designs, grams, linears = zip(*trends.values(), strict=True)
    ends, linear = np.cumsum([x.shape[1] for x in designs]), np.hstack(linears)
    places, gram = list(map(slice, [0, *ends], ends)), np.zeros((*linear.shape, ends[-1]))
    for place, own in zip(places, grams, strict=True):
        gram[:, place, place] = own
    return Trend(np.hstack(designs), gram, linear), dict(zip(trends, places, strict=True))
