"""A draw of a side's priors in their non-centred form (Yu and Meng, 2011).

Where the ratings say little of each entry of a row, the entries follow their prior, and a prior
that is drawn given them can hardly move. This move carries the rows along with their prior. Each
column of rows is a sum of parts::

    mean + slope * activity + design @ weights + deviation

To add to the mean or the slope, or to multiply the weights or the deviations together with their
sd, changes every score linearly. So the steps are the coefficients of one regression.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from bayesmf.inference.gibbs.draws import rescaling
from bayesmf.inference.gibbs.state import ChainState, forget
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import gaussian
from bayesmf.model.means import MeanFunction
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Prior
from bayesmf.runtime.threads import blocks, in_parallel

_SCANS = 2
"""Passes over the steps, which cost little once the ratings have been summed."""


class Summand(NamedTuple):
    """A part of a prior's rows: a ``regressor``'s, a ``mean``'s, or else the deviations."""

    prior: Prior
    regressor: str | None = None
    mean: MeanFunction | None = None

    @property
    def owner(self) -> Prior:
        return self.mean.prior if self.mean else self.prior

    @property
    def name(self) -> str:
        """The variable of the prior that its steps change."""
        return self.owner.key(self.regressor or "precision")

    def of_rows(self, at: ChainState) -> np.ndarray:
        """Return what a step of one adds to each entry."""
        prior, rows = self.prior, self.prior.rows(at.values)
        if self.regressor:
            return np.broadcast_to(prior.regressors[self.regressor][:, None], rows.shape)
        if self.mean is None:
            return rows - at.row_prior(prior).mean
        return at.share_of_mean(prior, self.mean)


def summands(model: Model, side: Side) -> list[Summand]:
    """Return the parts that the move changes. There are none unless the likelihood is conjugate."""
    found, priors = [], model.priors_of(side) if model.likelihood.is_conjugate else []
    for prior in (x for x in priors if x.is_scalable):
        found += [Summand(prior), *(Summand(prior, name) for name in prior.regressors)]
        found += [Summand(prior, mean=x) for x in prior.means if x.prior.is_scalable]
    return found


def draw_scales(side: Side, at: ChainState, rng: Any, exact: bool) -> None:
    model = at.model
    parts = summands(model, side)
    gram, linear = at.total(model.user, _regression, side.name)
    # Columns that share a precision share a step.
    sizes = [at.values[x.name].size for x in parts]
    shared = block_diag(
        *(np.eye(n).repeat(x.prior.block.width // n, 0) for x, n in zip(parts, sizes, strict=True))
    )
    gram, linear = shared.T @ gram @ shared, linear @ shared
    state, steps = dict(at.values), np.zeros(len(linear))
    for part, own in _SCANS * list(zip(parts, _places(sizes), strict=True)):
        draw = _draw_additions if part.regressor else _draw_factors
        new = draw(part, state, gram[own, own], linear[own] - gram[own] @ steps, steps[own], rng)
        state[part.name] = new.reshape(state[part.name].shape)
    steps = shared @ steps
    at.each(side, _move_rows, side.name, steps)
    for part, own in zip(parts, _places([x.prior.block.width for x in parts]), strict=True):
        at.values[part.name] = state[part.name]
        if part.mean:
            block = part.owner.block
            at.each(block.axis, _multiply, block.name, block.unrows(1 + steps[own]))
            at.renew_mean_term(part.prior)
    at.each(model.user, forget, "scores")


def _regression(at: ChainState, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix and the linear term of the steps."""
    model, side = at.model, at.model.user.named(name)
    parts, places = summands(model, side), model.score.blocks(name)
    design = model.score.design(
        name, at.values, np.empty((side.other.size, model.score.width(name)))
    )
    own = np.hstack([x.of_rows(at) for x in parts], dtype=np.float32)
    other = np.column_stack([design[:, places[x.prior.block.name]] for x in parts])
    other, roots = other.astype(np.float32), np.sqrt(at.weights)
    errors = roots * (at.working.target - at.scores)

    def sums(run: slice) -> np.ndarray:
        total = np.zeros((own.shape[1] + 1, own.shape[1]))
        for start in range(run.start, run.stop, 1024):  # so that each block stays in the cache
            some = slice(start, start + 1024)
            x = own.take(side.index[some], 0) * roots[some, None]
            x *= other.take(side.other.index[some], 0)
            total[:-1] += x.T @ x
            total[-1] += errors[some] @ x
        return total

    total = np.sum(in_parallel(sums, blocks(len(errors), 1024 * (16 + len(errors) // 65_536))), 0)
    return total[:-1], total[-1]


def _draw_additions(
    part: Summand, state: State, gram: np.ndarray, linear: np.ndarray, steps: np.ndarray, rng: Any
) -> np.ndarray:
    """Return a new mean or slope, and add how far it moved to ``steps``."""
    old, prior = state[part.name].ravel(), part.owner.regressor_precision(state)
    steps += (step := gaussian(gram + prior, linear - prior @ old, rng))
    return old + step


def _draw_factors(
    part: Summand, state: State, gram: np.ndarray, linear: np.ndarray, steps: np.ndarray, rng: Any
) -> np.ndarray:
    """Return new precisions. One plus each of ``steps`` is multiplied as its sd is."""
    prior, precision = part.owner, state[part.name].flatten()
    tied = np.reshape([state[prior.key(x)] for x in prior.regressors], (-1, len(precision)))
    shape, rates = prior.block.hyperprior.given(
        len(tied), prior.mean_weight * np.sum(tied**2, axis=0)
    )
    for d, size in enumerate(1 + steps):
        curvature = gram[d, d] * size**2
        c = rescaling((shape, rates[d]), precision[d], curvature, linear[d] * size + curvature, rng)
        linear -= gram[d] * size * (c - 1)
        steps[d], precision[d] = size * c - 1, precision[d] / c**2
    return precision


def _move_rows(at: ChainState, name: str, steps: np.ndarray) -> None:
    parts = summands(at.model, at.model.user.named(name))
    places = _places([x.prior.block.width for x in parts])
    changes = [x.of_rows(at) * steps[own] for x, own in zip(parts, places, strict=True)]
    for block, change in zip((x.prior.block for x in parts), changes, strict=True):
        at.values[block.name] = at.values[block.name] + block.unrows(change)


def _multiply(at: ChainState, name: str, factor: np.ndarray) -> None:
    at.values[name] = at.values[name] * factor


def _places(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]
