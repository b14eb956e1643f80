"""The Gibbs updates of an effect's coefficients, which are independent given the rest."""

import math
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.kernels.groups import add_by_group, regression_sums
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import slice_step
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec

FEW_GROUPS = 64


def draw_effect(
    spec: Spec, prior: Prior, held: bool, at: Position, rng: Any, settled: bool
) -> None:
    """Draw the coefficients and, unless it is ``held``, their precision."""
    name, expected = prior.block.name, prior.block.expected
    old, precision = at.values[name], float(at.values[f"{name}_precision"])
    if spec.layout.link.is_linear:
        bend, slope = _evidence(spec, name, at)
        slope += bend * old
        total = bend + precision
        new = (slope + np.sqrt(total) * rng.standard_normal(len(old), np.float32)) / total
        if not held:
            new *= rescaling(expected.given(), precision, bend @ new**2, slope @ new, rng)
    else:
        new = old + _metropolis_step(spec, name, precision, at, rng)
    if not held:
        at.values[f"{name}_precision"] = np.array(expected.draw(len(new), new @ new, rng))
    at.add_to_effect(spec, name, new - old)


def rescaling(
    gamma: tuple[float, float], precision: float, bend: float, slope: float, rng: Any
) -> float:
    """Return a factor ``c`` for some coefficients and their sd together (Yu and Meng, 2011).

    Their log-likelihood is ``slope c - bend c^2 / 2``, and ``gamma`` is the shape and rate of the
    precision given all else. When the ratings say little about each coefficient, they and their sd
    would otherwise hold each other in place.
    """
    shape, rate = gamma[0], float(gamma[1] * precision)

    def log_density(log_factor: float) -> float:
        c = math.exp(log_factor)
        return slope * c - bend * c**2 / 2 - 2 * shape * log_factor - rate / c**2

    return math.exp(slice_step(log_density, 0.0, 1.0, rng))


def draw_with_biases(
    spec: Spec, name: str, side: Side, bias: Prior, at: Position, rng: Any, settled: bool
) -> None:
    """Draw an effect of few groups with a side's biases integrated out, and then those.

    A covariate that is nearly constant for each item could otherwise move only as they gave way.
    """
    (index, value), state, groups = spec.effects[name], at.values, len(at.values[name])
    weights, errors = at.weights_of(spec), (at.working.target, at.scores_of(spec))
    prior = bias.spread.conditional(state, at.shift(bias), rng)
    own, precision = prior.diagonal()[:, 0], state[f"{name}_precision"]
    row_bend, row_slope = regression_sums(side.index, None, weights, *errors, side.size)
    row_bend += own
    row_slope -= own * (state[bias.block.name] - prior.mean[:, 0])
    cells = side.index.astype(np.intp) * groups + index
    cross = np.bincount(cells, weights * value, side.size * groups).reshape(-1, groups)
    bend, slope = _evidence(spec, name, at)
    explained = cross.T / row_bend
    gram = np.diag(bend + precision) - explained @ cross
    linear = slope - precision * state[name] - explained @ row_slope
    step = gaussian(gram, linear, rng)
    row_step = rng.normal((row_slope - cross @ step) / row_bend, row_bend**-0.5)
    state[bias.block.name] = state[bias.block.name] + row_step
    add_by_group(at.scores_of(spec), side.index, None, row_step)
    at.add_to_effect(spec, name, step)


def gaussian(gram: np.ndarray, linear: np.ndarray, rng: Any, overshoot: float = 0.0) -> np.ndarray:
    """Draw from the density ``exp(linear . x - x' gram x / 2)``, or from a stack of them.

    With an ``overshoot``, it is an over-relaxed step from zero.
    """
    noise = np.linalg.cholesky(gram) @ rng.standard_normal((*linear.shape, 1))
    aim = (1 + overshoot) * linear[..., None] + math.sqrt(1 - overshoot**2) * noise
    return np.linalg.solve(gram, aim)[..., 0]


def _evidence(spec: Spec, name: str, at: Position) -> tuple[np.ndarray, np.ndarray]:
    """Return the curvature and the slope of the log-likelihood in each coefficient."""
    errors = at.working.target, at.scores_of(spec)
    return regression_sums(*spec.effects[name], at.weights_of(spec), *errors, len(at.values[name]))


def _metropolis_step(spec: Spec, name: str, precision: float, at: Position, rng: Any) -> np.ndarray:
    (index, value), old, link = spec.effects[name], at.values[name], spec.layout.link

    def cost(step: np.ndarray) -> np.ndarray:
        error = at.working.target - link.unit(at.scores_of(spec) + step[index] * value)
        misfit = np.bincount(index, at.weights_of(spec) * error**2, len(old))
        return (misfit + precision * (old + step) ** 2) / 2

    bend = _evidence(spec, name, at)[0] * (spec.layout.unit / link.span) ** 2 + precision
    step = 2.4 * rng.standard_normal(len(old)) / np.sqrt(bend)  # the best length in one dimension
    step[cost(step) - cost(0 * step) > rng.exponential(size=len(old))] = 0
    return step
