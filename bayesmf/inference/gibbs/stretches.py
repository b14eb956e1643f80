"""Moves of a spread's variances that take the rows along.

Rows with few ratings follow their prior. Given them a variance is pinned, and given it so are they.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.effects import rescaling
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Side
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.priors.spreads.base import Spread
from bayesmf.model.slice_sampling import slice_step
from bayesmf.model.spec import Spec
from bayesmf.ops.groups import add_by_group, regression_sums, weighted_sums
from bayesmf.ops.kernels import sampled_dot


def stretch(
    spread: Spread, state: State, log_likelihood: Callable[[np.ndarray], float], rng: Any
) -> np.ndarray:
    """Slice-sample each of `Spread.stretches`, in place. Return the precisions' multipliers."""
    features, counts = spread.stretches, spread.block.axis.counts
    # Turning about the rows that have the ratings makes a power nearly independent of the level.
    directions, amounts = np.eye(len(features)), np.zeros(len(features))
    directions[1:, 0] = -features[1:] @ counts / counts.sum()
    width = min(2.0, 40 / np.sqrt(len(counts) * spread.block.width))

    def log_density(at: np.ndarray) -> float:
        return log_likelihood(np.exp(at @ features)) + spread.stretched(state, at)[1]

    for direction in directions:
        along = slice_step(lambda x: log_density(amounts + x * direction), 0.0, width, rng)  # noqa: B023
        amounts += along * direction
    state |= spread.stretched(state, amounts)[0]
    return np.exp(amounts @ features)


def draw_stretch(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    """Stretch the factors' prior, and scale each row's distance from its mean to suit.

    That distance times ``sqrt(2 prior precision + ratings' precision)`` is held fixed. So a row
    moves with its prior as far as its ratings let it: a partial non-centring.
    """
    prior, state = spec.priors_of(side)[0], at.values
    around, precision, ratio = _rows(spec, side, at)
    squares = np.einsum("id,id,id->i", around, around, precision)
    added, bend, slope = _along(spec, side, at, around)

    def factor(multiplier: np.ndarray) -> np.ndarray:
        return np.sqrt((2 + ratio) / (2 * multiplier + ratio))

    def log_likelihood(multiplier: np.ndarray) -> float:
        c = factor(multiplier)
        standardised = multiplier * c**2
        of_prior = prior.block.width * np.log(standardised).sum() - squares @ standardised
        return of_prior / 2 + slope @ (c - 1) - bend @ (c - 1) ** 2 / 2

    growth = factor(stretch(prior.spread, state, log_likelihood, rng)) - 1
    state[prior.block.name] = state[prior.block.name] + growth[:, None] * around
    add_by_group(at.scores_of(spec), side.index, added, growth)


def draw_weights_stretch(
    spec: Spec, side: Side, shift: Shift, at: Position, rng: Any, settled: bool
) -> None:
    """Scale a prior mean's weights with their sds. Rows follow as far as their ratings let them."""
    prior, state = spec.priors_of(side)[0], at.values
    around, precision, ratio = _rows(spec, side, at)
    pinned, loose = shift.design.split(shift.weights(state))
    moved, follows = shift.design.times(loose), 1 / (1 + ratio)
    added, bend, slope = _along(spec, side, at, moved)
    weighted = (1 - follows)[:, None] * precision * moved  # what the rows do not follow
    bend = bend @ follows**2 + np.einsum("i,id,id->", 1 - follows, weighted, moved)
    slope = slope @ follows + np.vdot(weighted, around)
    name = shift.spread.key("precision")
    shape, rate = shift.spread.block.expected.given(len(pinned), np.sum(pinned**2, axis=0))
    gamma = shape * len(rate), rate @ state[name]
    growth = rescaling(gamma, 1.0, bend, slope + bend, rng) - 1
    at.set_weights(prior, shift, shift.weights(state) + growth * loose, growth * moved)
    state[name] = state[name] / (1 + growth) ** 2
    state[prior.block.name] = state[prior.block.name] + growth * follows[:, None] * moved
    add_by_group(at.scores_of(spec), side.index, added, growth * follows)


def draw_balance(priors: list[Prior], at: Position, rng: Any, settled: bool) -> None:
    """Multiply each column of users' factors, and all of its prior, by what items' is divided by.

    No score changes, and no Gaussian term, so only the priors of the precisions have a say.
    """
    state, log_ratio = at.values, 0.0
    by_column = all(len(spread.stretches) for prior in priors for spread in prior.spreads)
    count = priors[0].block.width if by_column else 1  # features' columns share their precisions
    step = rng.normal(0, 0.3 * (count / priors[0].block.width) ** 0.5, count)
    for prior, c in zip(priors, np.exp([step, -step]), strict=True):
        for spread in prior.spreads:
            shape, rate = spread.block.expected.given()
            change = rate * state[spread.key("precision")] * (1 - c**-2) - 2 * shape * np.log(c)
            log_ratio += change.reshape(-1, count).sum(0)
    step[log_ratio < -rng.exponential(size=len(step))] = 0
    for prior, c in zip(priors, np.exp([step, -step]), strict=True):
        at.shifts[prior.block.name] = at.shift(prior) * c
        for spread in prior.spreads:
            for name in (spread.block.name, *map(spread.key, spread.regressors)):
                state[name] = state[name] * c
            state[spread.key("precision")] = state[spread.key("precision")] / c**2


def _rows(spec: Spec, side: Side, at: Position) -> tuple[np.ndarray, ...]:
    """Return the factors less their means, their precisions, and the ratings' in those units."""
    prior, facing = spec.priors_of(side)[0], side.facing
    rows = prior.spread.conditional(at.values, at.shift(prior))
    unit = np.diagonal(rows.precision[0])
    reach = at.values[f"{facing.name}_factors"] ** 2 @ (1 / unit) / len(unit)
    evidence = weighted_sums(at.weights_of(spec), reach, side.index, facing.index, side.size)
    return prior.rows(at.values) - rows.mean, rows.scale[:, None] * unit, evidence / rows.scale


def _along(spec: Spec, side: Side, at: Position, step: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return what a step of the factors adds to each score, and each row's curvature and slope."""
    matrices = (x.astype(np.float32) for x in (step, at.values[f"{side.other}_factors"]))
    added = sampled_dot(*matrices, side.index, side.facing.index)
    errors = at.working.target, at.scores_of(spec)
    return added, *regression_sums(side.index, added, at.weights_of(spec), *errors, side.size)
