"""The draws that follow from each rating's error: latent ratings, the noise and the likelihood."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Side
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.noise import RowNoise
from bayesmf.model.spec import Spec

OVERSHOOT = 0.9
"""Rows with few ratings soak up the noise, which would then move slowly."""


def draw_working(spec: Spec, at: Position, rng: Any) -> None:
    """Draw the latent ratings. This is a task for `Position.each`."""
    layout, ratings = spec.layout, spec.layout.ratings.values
    location, sd = (None, None) if spec.likelihood.is_gaussian else _location_and_sd(spec, at)
    target, weight, variance = spec.likelihood.working(at.values, ratings, location, sd, rng)
    unit = layout.unit_ratings if target is ratings else layout.link.to_unit(target)
    at.working = Working(
        unit.astype(np.float32, copy=False), weight, variance / layout.link.span**2
    )


def draw_noise(spec: Spec, held: bool, at: Position, rng: Any, settled: bool) -> None:
    """Draw each side's weights and then the overall precision, and measure the fit."""
    users, count, expected = spec.layout.user, len(spec.layout.ratings), spec.noise.expected
    at.each(spec, users, _keep_squares)
    tied = np.zeros(2)
    for block in (x.block for prior in spec.priors for x in prior.spreads if x.is_tied):
        tied += at.total(spec, block.axis, _tied, block.name)
    sums = np.array([_draw_weights(spec, at, noise, held, rng) for noise in spec.noise.by_row])
    squares = sums[-1, 0] if len(sums) else at.total(spec, users, _sum_of_squares)
    given = at.values["noise_precision"], count + tied[0], squares + tied[1]
    precision = np.array(expected.reflect(*given, rng, OVERSHOOT * settled))
    at.values["noise_precision"] = precision
    twice = count * np.log(precision / (2 * np.pi)) - precision * squares
    twice += sum(log_weights for _, log_weights in sums)
    at.each(spec, users, _drop_squares)
    errors, log_density = at.total(spec, users, _misfit)
    at.stats["data_log_density"] = float(twice / 2 if spec.likelihood.is_gaussian else log_density)
    at.stats["train_rmse"] = float(spec.layout.link.span * np.sqrt(errors / count))


def draw_likelihood(spec: Spec, at: Position, rng: Any, settled: bool) -> None:
    evidence = at.summed(spec, spec.layout.user, _likelihood_evidence)
    count = len(spec.layout.ratings)
    at.values |= spec.likelihood.draw(at.values, evidence, count, rng, settled)


def _draw_weights(spec: Spec, at: Position, noise: RowNoise, held: bool, rng: Any) -> np.ndarray:
    """Draw any free shape with the weights integrated out, then those. Return `_weight_sums`."""
    at.sum_rows(spec, side := noise.side, _row_squares)
    if not held:
        evidence = at.summed(spec, side, _shape_evidence, side.name)
        at.values |= noise.draw_shape(at.values, evidence, rng)
    at.each(spec, side, _draw_row_weights, side.name, rng)
    return at.total(spec, side, _weight_sums, side.name)


def _location_and_sd(spec: Spec, at: Position) -> tuple[np.ndarray, Any]:
    return spec.layout.link(at.scores_of(spec)), spec.noise_sd(at.values)


def _likelihood_evidence(spec: Spec, at: Position) -> Callable[[Any], Any]:
    return spec.likelihood.evidence(spec.layout.ratings.values, *_location_and_sd(spec, at))


def _keep_squares(spec: Spec, at: Position) -> None:
    at.squares = at.working.squares(spec.layout.link.unit(at.scores_of(spec)))
    at.squares *= spec.layout.link.span**2


def _drop_squares(spec: Spec, at: Position) -> None:
    del at.squares


def _sum_of_squares(spec: Spec, at: Position) -> float:
    return at.squares.sum(dtype=float)


def _tied(spec: Spec, at: Position, name: str) -> np.ndarray:
    prior = spec.prior_of(name)
    return np.array(prior.spread.noise_evidence(at.deviations(prior)))


def _row_squares(spec: Spec, at: Position, side: Side) -> np.ndarray:
    return spec.noise.row_squares(at.values, at.squares, side)


def _shape_evidence(spec: Spec, at: Position, side: str) -> Callable[[float], float]:
    return RowNoise(spec.layout.side(side)).evidence(at.values["noise_precision"] * at.row_sums)


def _draw_row_weights(spec: Spec, at: Position, side: str, rng: Any) -> None:
    squares = at.values["noise_precision"] * at.row_sums
    at.values |= RowNoise(spec.layout.side(side)).draw_weights(at.values, squares, rng)


def _weight_sums(spec: Spec, at: Position, side: str) -> np.ndarray:
    """Return the weighted sum of squares, and the sum of each rating's log weight."""
    weights = spec.noise.weights(at.values, rows := spec.layout.side(side))
    return np.array([weights @ at.row_sums, rows.counts @ np.log(weights)])


def _misfit(spec: Spec, at: Position) -> np.ndarray:
    """Return the squared errors on a scale of 0 to 1, and any log density that is not Gaussian."""
    link, likelihood, log_density = spec.layout.link, spec.likelihood, 0.0
    if not likelihood.is_gaussian:
        predictive = likelihood.predictive(at.values, *_location_and_sd(spec, at))
        log_density = predictive.log_likelihood(spec.layout.ratings.values, None).sum(dtype=float)
    if likelihood.is_bounded:
        fitted = link.to_unit(likelihood.unwarped(link(at.scores_of(spec)))).clip(0, 1)
    else:
        fitted = link.unit(at.scores_of(spec))
    error = spec.layout.unit_ratings - fitted
    return np.array([np.square(error, out=error).sum(), log_density])
