"""The Gibbs update of an effect's coefficients, which are independent given the rest."""

from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec


def draw_effect(spec: Spec, prior: Prior, at: Position, rng: Any, settled: bool) -> None:
    """Draw them exactly under the identity link, and by random-walk Metropolis under another."""
    name, link, scores = prior.block.name, spec.layout.link, at.scores_of(spec)
    (index, value), old = spec.effects[name], at.values[name]
    own = prior.spread.conditional(at.values).diagonal()[:, 0]
    weight = at.working.weight * (link.span / spec.noise_sd(at.values)) ** 2

    def total(each: Any) -> np.ndarray:
        return np.bincount(index, weight * each, len(old))

    def cost(step: np.ndarray) -> np.ndarray:
        error = at.working.target - link.unit(scores + step[index] * value)
        return (total(error**2) + own * (old + step) ** 2) / 2

    precision = total(value**2) * (spec.layout.unit / link.span) ** 2 + own
    step = rng.standard_normal(len(old)) / np.sqrt(precision)
    if link.is_linear:
        step += (total(value * (at.working.target - scores)) - own * old) / precision
    else:
        step *= 2.4  # the best length for a random walk in one dimension
        step[cost(step) - cost(0 * step) > rng.exponential(size=len(old))] = 0
    at.values[name], at.scores = old + step, scores + step[index] * value
