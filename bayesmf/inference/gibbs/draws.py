"""The draws of all but the sides' rows: mean functions, priors, effects and the likelihood.

A function that takes ``(at, rng, exact)`` last is a move, and one that takes ``at`` first is a task
for the `ChainState`.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.state import SINGLE, ChainState, forget
from bayesmf.kernels.groups import add_by_group, draw_regression, regression_sums
from bayesmf.kernels.rows import standard_normals
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import (
    Expansion,
    Regression,
    RowSystem,
    gaussian,
    metropolis,
    slice_step,
)
from bayesmf.model.likelihoods.base import LogLikelihood
from bayesmf.model.likelihoods.noise import Noise, side_weights
from bayesmf.model.means import MeanFunction
from bayesmf.model.priors.base import Prior

RELAXATION = 0.9
"""Rows with few ratings soak up the noise and their means, which would then move slowly."""


def draw_weights(prior: Prior, mean: MeanFunction, at: ChainState, rng: Any, exact: bool) -> None:
    """Draw a mean function's weights, one after another."""
    rows, weights = at.row_prior(prior, rng), mean.weights(at.values)
    residuals = (prior.rows(at.values) - rows.mean).astype(SINGLE)
    of_row, of_column = mean.prior.precisions(at.values)
    noise = standard_normals(rng, weights.shape)
    single = partial(np.asarray, dtype=SINGLE, order="C")

    def regress(scale: Any, unit: Any, residuals: Any, own: slice) -> tuple[Any, Any]:
        ratio = np.outer(single(of_row), single(of_column[own] / unit))
        arrays = scale, residuals, weights[:, own], ratio, noise[:, own] * single(unit**-0.5)
        new, moved = draw_regression(
            *mean.design.by_column, *map(single, arrays), RELAXATION * exact
        )
        return new.astype(float), moved

    if np.count_nonzero(rows.precision) == prior.block.width:
        new, moved = regress(rows.scale, np.diagonal(rows.precision[0]), residuals, slice(None))
    else:  # each column is a regression given the others, with a precision for each row
        new, moved, diagonal = weights.copy(), np.zeros_like(residuals), rows.diagonal()
        for own in (slice(d, d + 1) for d in range(prior.block.width)):
            given = rows.times(residuals - moved)[:, own] / diagonal[:, own]
            new[:, own], moved[:, own] = regress(diagonal[:, own.start], 1.0, given, own)
    at.mean_terms[prior.block.name] = at.mean_term(prior) + moved
    at.values[mean.name] = prior.block.unrows(new)


def draw_prior(prior: Prior, at: ChainState, rng: Any, exact: bool) -> None:
    sums = at.total(prior.block.axis, _statistics, prior.block.name, rng)
    at.values |= prior.update(at.values, sums, rng)


def _statistics(at: ChainState, name: str, rng: Any) -> tuple[np.ndarray, ...]:
    prior = at.model.prior_of[name]
    return prior.statistics(at.values, at.deviations(prior), np.zeros((1, prior.block.width)), rng)


def draw_effect(prior: Prior, is_held: bool, at: ChainState, rng: Any, exact: bool) -> None:
    """Draw an effect's coefficients and, unless it ``is_held``, their precision."""
    name, hyperprior = prior.block.name, prior.block.hyperprior
    old, precision = at.values[name], float(at.values[prior.key("precision")])
    if at.model.likelihood.is_conjugate:
        curvature, gradient = group_sums(at, *at.model.effects[name], len(old))
        gradient += curvature * old
        total = curvature + precision
        new = (gradient + np.sqrt(total) * rng.standard_normal(len(old), SINGLE)) / total
        if not is_held:
            new *= rescaling(hyperprior.given(), precision, curvature @ new**2, gradient @ new, rng)
    else:
        new = metropolis(old[:, None], partial(_effect_at, at, prior, rng), rng, exact)[0][:, 0]
    if not is_held:
        at.values[prior.key("precision")] = np.array(hyperprior.update(len(new), new @ new, rng))
    at.add_to_effect(name, new - old)


def _effect_at(at: ChainState, prior: Prior, rng: Any, rows: np.ndarray) -> Regression:
    model, (index, value) = at.model, at.model.effects[prior.block.name]
    scores = at.scores + (rows - prior.rows(at.values))[index, 0] * value
    each = model.likelihood.expansion(at.values, at.working, scores, model.noise_weight(at.values))
    sums = (np.bincount(index, x * value**k, len(rows))[:, None] for k, x in enumerate(each))
    ratings = RowSystem.of_ratings(np.ones((len(rows), 1, 1)), rows, Expansion(*sums))
    return Regression(RowSystem(prior.new_row(at.values).precision), ratings, rows, rng)


def group_sums(at: ChainState, index: np.ndarray, value: Any, size: int) -> tuple[Any, Any]:
    """Return a conjugate log-likelihood's curvature and gradient in each group's coefficient."""
    return regression_sums(index, value, at.weights, at.working.target, at.scores, size)


def rescaling(
    gamma: tuple[float, float], precision: float, curvature: float, gradient: float, rng: Any
) -> float:
    """Return a factor ``c`` for some coefficients and their sd together (Yu and Meng, 2011).

    Their log-likelihood is ``gradient c - curvature c^2 / 2``, and ``gamma`` is the shape and rate
    of the precision given all else. When the ratings say little about each coefficient, they and
    their sd would otherwise hold each other in place.
    """
    shape, rate = gamma[0], float(gamma[1] * precision)

    def log_density(log_factor: float) -> float:
        c = math.exp(log_factor)
        return gradient * c - curvature * c**2 / 2 - 2 * shape * log_factor - rate / c**2

    return math.exp(slice_step(log_density, 0.0, 1.0, rng))


def draw_with_biases(
    name: str, side: Side, bias: Prior, at: ChainState, rng: Any, exact: bool
) -> None:
    """Draw an effect of few groups with a side's biases integrated out, and then those.

    A covariate that is nearly constant for each item could otherwise move only as they gave way.
    """
    (index, value), state, groups = at.model.effects[name], at.values, len(at.values[name])
    prior, precision = at.row_prior(bias, rng), state[f"{name}_precision"]
    row_curvature, row_gradient = group_sums(at, side.index, None, side.size)
    row_curvature += (own := prior.diagonal()[:, 0])
    row_gradient -= own * (state[bias.block.name] - prior.mean[:, 0])
    cells = side.index.astype(np.intp) * groups + index
    cross = np.bincount(cells, at.weights * value, side.size * groups).reshape(-1, groups)
    curvature, gradient = group_sums(at, index, value, groups)
    explained = cross.T / row_curvature
    gram = np.diag(curvature + precision) - explained @ cross
    step = gaussian(gram, gradient - precision * state[name] - explained @ row_gradient, rng)
    row_step = rng.normal((row_gradient - cross @ step) / row_curvature, row_curvature**-0.5)
    state[bias.block.name] = state[bias.block.name] + row_step
    add_by_group(at.scores, side.index, None, row_step)
    at.add_to_effect(name, step)


def draw_working(at: ChainState, rng: Any) -> None:
    model, likelihood = at.model, at.model.likelihood
    if likelihood.has_latents or not len(at.working.target):
        scores, weight = (at.scores, at.noise_weight) if likelihood.has_latents else (0, 1)
        working = likelihood.working(at.values, model.ratings.values, scores, weight, rng)
        at.working = (
            working._replace(target=working.target.astype(SINGLE, copy=False))
            if likelihood.noise
            else working
        )
        if np.ndim(working.weight):
            forget(at, "weights")


def draw_noise(noise: Noise, free: set[str], at: ChainState, rng: Any, exact: bool) -> None:
    """Draw each side's weights, after any ``free`` shape, and then the overall precision."""
    users = at.model.user
    for side in map(users.named, noise.sides):
        at.sum_rows(side, _row_squares, side.name)
        if noise.shape(side.name) in free:
            log_likelihood = at.summed(side, _shape_likelihood, noise, side.name)
            at.values |= noise.update_shape(at.values, side.name, log_likelihood, rng)
        at.each(side, _draw_noise_weights, noise, side.name, rng)
    squares = (
        at.total(side, _weighted_squares, side.name) if noise.sides else at.total(users, _squares)
    )
    sums = tied_sums(at) + np.array([len(users.ratings), squares])
    at.values |= noise.update_precision(at.values, sums[0], sums[1], rng, RELAXATION * exact)
    at.each(users, forget, "weights", "noise_weight")


def tied_sums(at: ChainState) -> np.ndarray:
    """Return the count and the squares of the deviations whose prior is tied to the noise."""
    tied = (x.block for x in at.model.prior_of.values() if x.is_tied)
    return sum((at.total(x.axis, _tied, x.name) for x in tied), np.zeros(2))


def _each_square(at: ChainState) -> np.ndarray:
    likelihood: Any = at.model.likelihood
    return likelihood.squares(
        at.working._replace(weight=at.working.weight * at.model.weights), at.scores
    )


def _squares(at: ChainState) -> float:
    return _each_square(at).sum(dtype=float)


def _row_squares(at: ChainState, name: str) -> np.ndarray:
    side = at.model.user.named(name)
    return side.sums(_each_square(at), side_weights(at.values, side.other))


def _weighted_squares(at: ChainState, name: str) -> float:
    return at.values[Noise.weight(name)] @ at.row_sums


def _tied(at: ChainState, name: str) -> np.ndarray:
    return at.model.prior_of[name].noise_statistics(at.deviations(at.model.prior_of[name]))


def _shape_likelihood(at: ChainState, noise: Noise, name: str) -> LogLikelihood:
    return noise.shape_likelihood(
        at.model.user.named(name).counts, noise.precision(at.values) * at.row_sums
    )


def _draw_noise_weights(at: ChainState, noise: Noise, name: str, rng: Any) -> None:
    given = at.model.user.named(name).counts, noise.precision(at.values) * at.row_sums
    at.values[noise.weight(name)] = noise.update_weights(at.values, name, *given, rng)


def draw_likelihood(at: ChainState, rng: Any, exact: bool) -> None:
    model, log_likelihood = at.model, at.summed(at.model.user, _log_likelihood)
    at.values |= model.likelihood.update(at.values, log_likelihood, len(model.ratings), rng, exact)


def _log_likelihood(at: ChainState) -> LogLikelihood:
    given = at.model.ratings.values, at.scores, at.noise_weight
    return at.model.likelihood.log_likelihood(at.values, *given)


def misfit(at: ChainState) -> np.ndarray:
    """Return the ratings' log density, and the sum of their squared errors."""
    likelihood, ratings = at.model.likelihood, at.model.ratings.values
    if likelihood.line and not likelihood.has_latents:  # a normal one, from what is at hand
        draw_working(at, None)
        squares, unit = np.square(at.working.target - at.scores), likelihood.line[1] ** 2
        twice = np.sum(np.log(at.weights) - at.weights * squares, dtype=float)
        twice -= len(ratings) * np.log(2 * np.pi * unit)
        return np.array([twice / 2, unit * squares.sum(dtype=float)])
    density = likelihood.log_density(at.values, ratings, at.scores, at.noise_weight)
    return np.array([density, np.square(ratings - likelihood.fitted(at.values, at.scores)).sum()])
