"""Moves of a spread's variances that take the rows along.

Rows with few ratings follow their prior. Given them a variance is pinned, and given it so are they.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Side
from bayesmf.model.part import State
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
    prior, state, facing = spec.priors_of(side)[0], at.values, side.facing
    others, rows = state[f"{facing.name}_factors"], prior.spread.conditional(state, at.shift(prior))
    around, precision, weights = (
        prior.rows(state) - rows.mean,
        rows.precision[0],
        at.weights_of(spec),
    )
    squares = rows.scale * (around**2 @ np.diagonal(precision))
    reach = others**2 @ (1 / np.diagonal(precision)) / prior.block.width
    ratio = weighted_sums(weights, reach, side.index, facing.index, side.size) / rows.scale
    added = sampled_dot(*(x.astype(np.float32) for x in (around, others)), side.index, facing.index)
    errors = at.working.target, at.scores_of(spec)
    bend, slope = regression_sums(side.index, added, weights, *errors, side.size)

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
