"""A draw of a side's priors in their non-centred form (Yu and Meng, 2011).

Where the ratings say little of each entry of a row, the entries follow their prior, and a prior
that is drawn given them can hardly move. This move carries the rows along with their prior. Each
column of rows is a sum of parts::

    mean + slope * activity + design @ weights + deviation

To add to the mean or the slope, or to multiply the weights or the deviations together with their
sd, changes every score linearly. So the steps are the coefficients of one regression.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from bayesmf.inference.gibbs.effects import gaussian, rescaling
from bayesmf.inference.gibbs.position import Position, drop_scores
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State
from bayesmf.model.priors.base import MEAN_WEIGHT, Spread
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.spec import Spec
from bayesmf.runtime.threads import blocks, in_parallel

_SCANS = 2
"""Passes over the steps, which cost little once the ratings have been summed."""


class Summand(NamedTuple):
    """A part of a prior's rows: a ``regressor``'s, a ``shift``'s, or else the deviations."""

    prior: Prior
    regressor: str | None = None
    shift: Shift | None = None

    @property
    def spread(self) -> Spread:
        return (self.shift or self.prior).spread

    @property
    def name(self) -> str:
        """The variable of the prior that its steps change."""
        return self.spread.key(self.regressor or "precision")

    def of_rows(self, at: Position) -> np.ndarray:
        """Return what a step of one adds to each entry."""
        prior, rows = self.prior, self.prior.rows(at.values)
        if self.regressor:
            return np.broadcast_to(prior.spread.regressors[self.regressor][:, None], rows.shape)
        if self.shift is None:
            return rows - prior.spread.conditional(at.values, at.shift(prior)).mean
        return at.own_shift(prior, self.shift)


def summands(spec: Spec, side: Side) -> list[Summand]:
    """Return the parts that the move changes. Under the logistic link there are none."""
    found, priors = [], spec.priors_of(side) if spec.layout.link.is_linear else []
    for prior in (x for x in priors if x.spread.is_scalable):
        found += [Summand(prior), *(Summand(prior, name) for name in prior.spread.regressors)]
        found += [Summand(prior, shift=x) for x in prior.shifts if x.spread.is_scalable]
    return found


def draw_scales(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    parts = summands(spec, side)
    gram, linear = at.total(spec, spec.layout.user, _regression, side.name)
    # Columns that share a precision share a step.
    sizes = [at.values[x.name].size for x in parts]
    shared = block_diag(
        *(np.eye(n).repeat(x.prior.block.width // n, 0) for x, n in zip(parts, sizes, strict=True))
    )
    gram, linear = shared.T @ gram @ shared, linear @ shared
    state, steps = dict(at.values), np.zeros(len(linear))
    for part, own in _SCANS * list(zip(parts, _places(sizes), strict=True)):
        draw = _draw_additions if part.regressor else _draw_factors
        new = draw(part, state, gram[own, own], linear[own] - gram[own] @ steps, steps[own], rng)
        state[part.name] = new.reshape(state[part.name].shape)
    steps = shared @ steps
    at.each(spec, side, _move_rows, side.name, steps)
    for part, own in zip(parts, _places([x.prior.block.width for x in parts]), strict=True):
        at.values[part.name] = state[part.name]
        if part.shift:
            block = part.spread.block
            at.each(spec, block.axis, _multiply, block.name, block.unrows(1 + steps[own]))
            at.shift_again(spec, part.prior)
    at.each(spec, spec.layout.user, drop_scores)


def _regression(spec: Spec, at: Position, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix and the linear term of the steps."""
    side = spec.layout.side(name)
    parts, places = summands(spec, side), spec.score.blocks(name)
    design = spec.score.design(
        name, at.values, np.empty((side.facing.size, spec.score.width(name)))
    )
    own = np.hstack([x.of_rows(at) for x in parts], dtype=np.float32)
    facing = np.column_stack([design[:, places[x.prior.block.name]] for x in parts])
    facing, roots = facing.astype(np.float32), np.sqrt(at.weights_of(spec))
    errors = roots * (at.working.target - at.scores_of(spec))

    def sums(run: slice) -> np.ndarray:
        total = np.zeros((own.shape[1] + 1, own.shape[1]))
        for start in range(run.start, run.stop, 1024):  # so that each block stays in the cache
            some = slice(start, start + 1024)
            x = own.take(side.index[some], 0) * roots[some, None]
            x *= facing.take(side.facing.index[some], 0)
            total[:-1] += x.T @ x
            total[-1] += errors[some] @ x
        return total

    total = np.sum(in_parallel(sums, blocks(len(errors), 1024 * (16 + len(errors) // 65_536))), 0)
    return total[:-1], total[-1]


def _draw_additions(
    part: Summand, state: State, gram: np.ndarray, linear: np.ndarray, steps: np.ndarray, rng: Any
) -> np.ndarray:
    """Return a new mean or slope, and add how far it moved to ``steps``."""
    old, prior = state[part.name].ravel(), part.spread.regressor_precision(state)
    steps += (step := gaussian(gram + prior, linear - prior @ old, rng))
    return old + step


def _draw_factors(
    part: Summand, state: State, gram: np.ndarray, linear: np.ndarray, steps: np.ndarray, rng: Any
) -> np.ndarray:
    """Return new precisions. One plus each of ``steps`` is multiplied as its sd is."""
    spread, precision = part.spread, state[part.name].flatten()
    tied = np.reshape([state[spread.key(x)] for x in spread.regressors], (-1, len(precision)))
    shape, rates = spread.block.expected.given(len(tied), MEAN_WEIGHT * np.sum(tied**2, axis=0))
    for d, size in enumerate(1 + steps):
        curvature = gram[d, d] * size**2
        c = rescaling((shape, rates[d]), precision[d], curvature, linear[d] * size + curvature, rng)
        linear -= gram[d] * size * (c - 1)
        steps[d], precision[d] = size * c - 1, precision[d] / c**2
    return precision


def _move_rows(spec: Spec, at: Position, name: str, steps: np.ndarray) -> None:
    parts = summands(spec, spec.layout.side(name))
    places = _places([x.prior.block.width for x in parts])
    changes = [x.of_rows(at) * steps[own] for x, own in zip(parts, places, strict=True)]
    for block, change in zip((x.prior.block for x in parts), changes, strict=True):
        at.values[block.name] = at.values[block.name] + block.unrows(change)


def _multiply(spec: Spec, at: Position, name: str, factor: np.ndarray) -> None:
    at.values[name] = at.values[name] * factor


def _places(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]
