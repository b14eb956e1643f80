"""Moves that multiply many of a prior's precisions at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesmf.inference.gibbs.columns import has_own_precisions
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior
from bayesmf.model.priors.spreads.base import Spread
from bayesmf.model.slice_sampling import slice_step


def stretch(
    spread: Spread, state: State, log_likelihood: Callable[[np.ndarray], float], rng: Any
) -> np.ndarray:
    """Slice-sample each of `Spread.stretches`, in place. Return the precisions' multipliers."""
    features, counts = spread.stretches, spread.block.axis.counts
    # Turning about the rows that have the ratings makes a power nearly independent of the level.
    directions, amounts = np.eye(len(features)), np.zeros(len(features))
    directions[1:, 0] = -features[1:] @ counts / counts.sum()
    width, log_prior = min(2.0, 40 / np.sqrt(len(counts))), spread.stretch_prior(state)

    def log_density(at: np.ndarray) -> float:
        return log_likelihood(np.exp(at @ features)) + log_prior(at)

    for direction in directions:
        along = slice_step(lambda x: log_density(amounts + x * direction), 0.0, width, rng)  # noqa: B023
        amounts += along * direction
    state |= spread.stretched(state, amounts)
    return np.exp(amounts @ features)


def draw_balance(priors: list[Prior], at: Position, rng: Any, settled: bool) -> None:
    """Multiply each column of users' factors, and all of its prior, by what items' is divided by.

    No score changes, and no Gaussian term, so only the priors of the precisions have a say.
    """
    state, log_ratio = at.values, 0.0
    by_column = all(has_own_precisions(spread) for prior in priors for spread in prior.spreads)
    count = priors[0].block.width if by_column else 1
    step = rng.normal(0, 0.3 * (count / priors[0].block.width) ** 0.5, count)
    for prior, c in zip(priors, np.exp([step, -step]), strict=True):
        for spread in prior.spreads:
            shape, rate = spread.block.expected.given()
            change = rate * state[spread.key("precision")] * (1 - c**-2) - 2 * shape * np.log(c)
            log_ratio += change.reshape(-1, count).sum(0)
    step[log_ratio < -rng.exponential(size=len(step))] = 0
    for prior, c in zip(priors, np.exp([step, -step]), strict=True):
        at.shifts.pop(prior.block.name, None)
        for spread in prior.spreads:
            for name in (spread.block.name, *map(spread.key, spread.regressors)):
                state[name] = state[name] * c
            name = spread.key("precision")
            state[name] = (state[name] / c**2).reshape(state[name].shape)
