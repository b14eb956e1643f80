"""A joint draw of the few coefficients that move all of a side's rows at once.

They explain much the same, such as that popular items are liked. Each alone could hardly move.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs.effects import gaussian
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior


class Trend(NamedTuple):
    """A step ``x`` adds ``design @ x`` to a column of rows.

    Its log prior is ``linear . x - x' gram x / 2``, with a leading axis for those columns.
    """

    design: np.ndarray
    gram: np.ndarray
    linear: np.ndarray


def trends_of(prior: Prior, state: State) -> list[Trend]:
    """Return the trend of each of the spread's regressors, then those of the prior means."""
    spread, found = prior.spread, []
    for name, regressor in spread.regressors.items():
        own = np.diagonal(spread.regressor_precision(state))[:, None]
        value = np.reshape(state[spread.key(name)], (-1, 1))
        found.append(Trend(regressor[:, None], own[..., None], -own * value))
    for shift in prior.shifts:
        directions, design = shift.design.leading
        weights = shift.spread.conditional(state)
        unit, weighted = np.diagonal(weights.precision[0]), directions.T * weights.scale
        gram, linear = weighted @ directions, -(weighted @ shift.weights(state) * unit).T
        found.append(Trend(design, unit[:, None, None] * gram, linear))
    return found


def draw_steps(
    trends: list[Trend], left: np.ndarray, scale: np.ndarray, unit: np.ndarray, rng: Any
) -> list[np.ndarray]:
    """Draw each trend's step, for residuals ``left[i, d]`` of precision ``scale[i] unit[d]``."""
    design = np.hstack([trend.design for trend in trends])
    weighted = design.T * scale
    gram = unit[:, None, None] * (weighted @ design)
    linear = (weighted @ left * unit).T + np.hstack([trend.linear for trend in trends])
    ends = np.cumsum([trend.design.shape[1] for trend in trends])
    for trend, end in zip(trends, ends, strict=True):
        own = slice(end - trend.design.shape[1], end)
        gram[:, own, own] += trend.gram
    return np.split(gaussian(gram, linear, rng).T, ends[:-1])


def take_steps(prior: Prior, steps: list[np.ndarray], at: Position) -> None:
    """Move a prior's variables by the steps of `trends_of`."""
    names, state = list(map(prior.spread.key, prior.spread.regressors)), at.values
    for name, step in zip(names, steps, strict=False):
        state[name] = np.asarray(state[name] + prior.block.unrows(step[0]))
    for shift, step in zip(prior.shifts, steps[len(names) :], strict=True):
        directions, design = shift.design.leading
        at.set_weights(prior, shift, shift.weights(state) + directions @ step, design @ step)


def draw_trends(prior: Prior, at: Position, rng: Any, settled: bool) -> None:
    """Draw a prior's trends given its rows, whose columns are independent."""
    rows = prior.spread.conditional(at.values, at.shift(prior))
    given = prior.rows(at.values) - rows.mean, rows.scale, np.diagonal(rows.precision[0])
    take_steps(prior, draw_steps(trends_of(prior, at.values), *given, rng), at)
