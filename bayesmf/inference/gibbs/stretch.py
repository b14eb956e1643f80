"""A move that stretches an ordinal likelihood's scale about one of its outer cut points.

Those two are fixed. If few ratings lie beyond the far one, the inner cut points, the noise and the
offset can all spread out together, though each holds the others in place. So this move multiplies
the noise's sd, and the others' distances from the near cut point, by one factor ``c``. Each latent
rating keeps its place within its level (Liu and Sabatti, 2000). Its error ``e`` over the sd then
changes linearly in ``1 / c``::

    e / sd  ->  (e + (1 - 1 / c) * pull) / sd        pull = score - span * ramp, less its mean

The ramp is 1 beyond the far cut point, and falls to 0 across the level that takes up the slack.
"""

import math
from typing import Any, cast

import numpy as np
from scipy.optimize import minimize_scalar

from bayesmf.inference.gibbs.draws import tied_sums
from bayesmf.inference.gibbs.state import ChainState, forget
from bayesmf.model.likelihoods.ordinal import Ordinal, widths
from bayesmf.model.model import Model

_LEAST = 0.01
"""The smallest factor that is searched."""


def can_stretch(model: Model) -> bool:
    has_inner_cuts = isinstance(model.likelihood, Ordinal) and bool(model.likelihood.start())
    return has_inner_cuts and model.likelihood.is_conjugate and model.score.has_intercepts


def draw_stretch(at: ChainState, rng: Any, exact: bool) -> None:
    """Propose the reflection of ``log c`` in its mode, which crosses it faster than a draw."""
    ordinal = cast(Ordinal, at.model.likelihood)
    cuts, prior = ordinal.link.to_unit(ordinal.cuts(at.values)), at.model.offset
    order = 1 if ordinal.centre < cuts[[0, -1]].mean() else -1
    cuts = cuts[::order].tolist()  # from the near one to the far one
    total, pulls, errors, squares, products, slack = at.total(at.model.user, _sums, cuts)
    mean = pulls / total
    squares, products = squares - mean * pulls, products - mean * errors
    shape, rate = ordinal.noise.hyperprior.given(*tied_sums(at))
    rate, offset = float(rate * at.values["noise_precision"]), float(at.values["offset"])
    # The last level's width is multiplied by 1 - (c - 1) * squeeze.
    squeeze = (cuts[-2] - cuts[0]) / (cuts[-1] - cuts[-2])
    power = (len(cuts) - 2) * ordinal.concentration + 1 - slack - 2 * shape  # with the Jacobians

    def misfit(log: float) -> float:
        c = math.exp(log)
        if (c - 1) * squeeze >= 1:
            return math.inf
        found = (1 - 1 / c) * (products + (1 - 1 / c) * squares / 2) + rate / c**2 - power * log
        found -= (slack + ordinal.concentration - 1) * math.log1p((1 - c) * squeeze)
        return found + ((offset + (c - 1) * mean - prior.mean) / prior.sd) ** 2 / 2

    bounds = math.log(_LEAST), math.log1p(1 / squeeze)
    log = (1 + exact) * minimize_scalar(misfit, bounds=bounds, options={"xatol": 1e-8}).x
    if misfit(log) - misfit(0.0) < rng.exponential():
        c = math.exp(log)
        at.values["noise_precision"] = np.array(at.values["noise_precision"] / c**2)
        at.values["offset"] = np.array(offset + (c - 1) * mean)
        moved = cuts[0] + c * np.subtract(cuts[:-1], cuts[0])
        at.values |= widths(np.r_[moved, cuts[-1]][::order])
        at.each(at.model.user, _shift_scores, (c - 1) * mean)


def _sums(at: ChainState, cuts: list[float]) -> np.ndarray:
    """Return the weighted sums of the regression, and the number of ratings on the ramp."""
    ramp = np.clip((at.working.target - cuts[-2]) / (cuts[-1] - cuts[-2]), 0, 1)
    pull = at.scores - cuts[0] - (cuts[-1] - cuts[0]) * ramp
    errors, weighted = at.working.target - at.scores, at.weights * pull
    slack = np.count_nonzero((ramp > 0) & (ramp < 1))
    each = at.weights, weighted, at.weights * errors, weighted * pull, weighted * errors
    return np.array([*(x.sum() for x in each), slack], float)


def _shift_scores(at: ChainState, step: float) -> None:
    at.sums["scores"] = at.scores + np.float32(step)
    forget(at, "weights")
