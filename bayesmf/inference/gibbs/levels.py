"""Draws of the offset and of all of a bias's prior, with the biases integrated out.

Given the other terms, a row's ratings measure ``offset + bias`` with a precision ``h``. Without the
bias, whose own precision is ``t``, they measure ``offset + prior mean`` with ``1 / (1/h + 1/t)``.
"""

from typing import Any

import numpy as np

from bayesmf.inference.gibbs.effects import rescaling
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sides import draw_side, reduced_side
from bayesmf.inference.gibbs.stretches import stretch
from bayesmf.inference.gibbs.trends import Trend, draw_steps, offset_trend, take_steps, trends_of
from bayesmf.model.blocks import Side
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.priors.spreads.base import RowPrior
from bayesmf.model.spec import Spec
from bayesmf.ops.collapsed import log_evidence, without_factors
from bayesmf.ops.groups import add_by_group, regression_sums

OVERSHOOT = 0.5


def draw_levels(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    """Draw the offset, the bias's prior and the facing factors' mean, and then the biases."""
    prior, state = spec.priors_of(side)[1], at.values
    before = state["offset"] + state[prior.block.name]
    errors = at.working.target, at.scores_of(spec)
    bend, slope = regression_sums(side.index, None, at.weights_of(spec), *errors, side.size)
    bend = np.maximum(bend, 1e-12)
    measured = before + slope / bend
    explained = _draw_prior(spec, side, at, bend, measured, shared_factors(spec, side), rng)
    measured, before = measured - explained, before - explained
    level, variance = _level(prior, at)
    own = 1 / (bend + 1 / variance)
    after = rng.normal(measured + (level - measured) * own / variance, np.sqrt(own))
    state[prior.block.name] = after - state["offset"]
    add_by_group(at.scores_of(spec), side.index, None, after - before)


def draw_without_rows(spec: Spec, side: Side, at: Position, rng: Any, settled: bool) -> None:
    """Stretch the factors' prior and draw the bias's, with whole rows integrated out. Draw those.

    The rows' Gram matrices are made tridiagonal once, after which each trial costs little.
    """
    (factors, bias), reduced = spec.priors_of(side), reduced_side(spec, side, at)
    scale = factors.spread.precision_scale(factors.spread.population(at.values))
    level, variance = _level(bias, at)

    def log_likelihood(multiplier: np.ndarray) -> float:
        evidence, bend, slope = without_factors(reduced, scale * multiplier)
        return evidence + log_evidence(bend, slope, variance, 1.0)

    multiplier = stretch(factors.spread, at.values, log_likelihood, rng)
    _, bend, slope = without_factors(reduced, scale * multiplier)
    _draw_prior(spec, side, at, bend, level + slope / bend, [], rng)
    draw_side(spec, side, 0.0, at, rng, settled)


def _level(prior: Prior, at: Position) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior mean and variance of each row's ``offset + bias``."""
    rows = prior.spread.conditional(at.values, at.shift(prior))
    return at.values["offset"] + rows.mean[:, 0], 1 / rows.diagonal()[:, 0]


def _draw_prior(
    spec: Spec,
    side: Side,
    at: Position,
    bend: np.ndarray,
    measured: np.ndarray,
    shared: list[str],
    rng: Any,
) -> Any:
    """Draw the offset and the bias's prior. Return what ``shared`` added to each row's scores."""
    prior = spec.priors_of(side)[1]
    level, variance = _level(prior, at)
    left = measured - level
    slope = bend * left
    variance /= stretch(
        prior.spread, at.values, lambda x: log_evidence(bend, slope, variance / x, 1.0), rng
    )
    precision = 1 / (variance + 1 / bend)
    for shift in prior.shifts:
        left = left - _draw_weights(prior, shift, at, left, precision, rng)
    return _draw_trends(spec, side, at, left, precision, shared, rng)


def _draw_weights(
    prior: Prior, shift: Shift, at: Position, left: np.ndarray, precision: np.ndarray, rng: Any
) -> np.ndarray:
    """Draw a prior mean's weights and their spread. Return how far the means moved."""
    rows = RowPrior(np.zeros((1, 1)), np.ones((1, 1, 1)), np.zeros(len(left), np.intp), precision)
    weights, moved = prior.draw_weights(shift, at.values, rows, left[:, None], rng, OVERSHOOT)
    if len(shift.spread.stretches):
        (pinned, loose), name = shift.design.split(weights), shift.spread.key("precision")
        added = shift.design.times(loose)[:, 0]
        bend, slope = precision @ added**2, precision * added @ (left - moved[:, 0])
        gamma = shift.spread.block.expected.given(len(pinned), np.sum(pinned**2))
        growth = rescaling(gamma, float(at.values[name]), bend, slope + bend, rng) - 1
        weights, moved = weights + growth * loose, moved + growth * added[:, None]
    at.set_weights(prior, shift, weights, moved)
    at.values |= shift.spread.draw(at.values, shift.spread.sums(at.values, weights, rng), rng)
    return moved[:, 0]


def _draw_trends(
    spec: Spec,
    side: Side,
    at: Position,
    left: np.ndarray,
    precision: np.ndarray,
    shared: list[str],
    rng: Any,
) -> Any:
    """Draw the offset and the bias's trends. Return what else that added to each row's scores.

    Adding ``d`` to all the facing factors and to their mean adds ``u_i . d`` to row ``i``'s scores,
    as a bias would. So ``d`` is drawn with them.
    """
    (factors, bias), state = spec.priors_of(side), at.values
    trends = trends_of(bias, state) | {"offset": offset_trend(spec, side, state)}
    if shared:
        gram = spec.priors_of(side.facing)[0].spread.regressor_precision(state)
        trends["shared"] = Trend(factors.rows(state), gram[None], -state[shared[1]][None] @ gram)
    steps = draw_steps(trends, left[:, None], precision, np.ones(1), rng)
    take_steps(bias, steps, at)
    state["offset"] = np.array(state["offset"] + steps["offset"].item())
    state |= {name: state[name] + steps["shared"][:, 0] for name in shared}
    return factors.rows(state) @ steps["shared"][:, 0] if shared else 0.0


def shared_factors(spec: Spec, side: Side) -> list[str]:
    """Return the names of the facing factors and of their mean, if that is learned."""
    spread = spec.priors_of(side.facing)[0].spread
    return [spread.block.name, spread.key("mean")] if "mean" in spread.regressors else []
