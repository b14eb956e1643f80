"""The draws of a prior's own variables, given its rows."""

from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.spec import Spec

OVERSHOOT = 0.9


def draw_weights(prior: Prior, own: Shift, at: Position, rng: Any, settled: bool) -> None:
    rows = prior.spread.conditional(at.values, at.shift(prior), rng)
    given = at.values, rows, prior.rows(at.values)
    at.set_weights(prior, own, *prior.draw_weights(own, *given, rng, OVERSHOOT * settled))


def draw_spread(spec: Spec, prior: Prior, at: Position, rng: Any, settled: bool) -> None:
    sums = at.total(spec, prior.block.axis, _sums, prior.block.name, rng)
    at.values |= prior.spread.draw(at.values, sums, rng)


def _sums(spec: Spec, at: Position, name: str, rng: Any) -> tuple[np.ndarray, ...]:
    prior = spec.prior_of(name)
    return prior.spread.sums(at.values, at.deviations(prior), rng)
