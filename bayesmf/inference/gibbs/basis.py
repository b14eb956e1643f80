"""A draw of the basis in which the factors are written.

Users' factors times any invertible ``A``, and items' times its inverse transpose, give the same
scores. Only the priors prefer one basis, and rows that are drawn given each other change it slowly.
The weights of the priors' means change with the rows, and the priors' own parameters stay.
"""

from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.ops.simd import kernel

PASSES = 4
OVERSHOOT = 0.8


def draw_basis(spec: Spec, priors: list[Prior], at: Position, rng: Any, settled: bool) -> None:
    each = [(side, spread) for side, prior in enumerate(priors) for spread in prior.spreads]
    sums = [at.total(spec, x.block.axis, _sums, x.block.name) for _, x in each]
    precisions = [x.precisions(at.values)[0] for _, x in each]
    sides, rows = np.transpose([(side, x.block.axis.size) for side, x in each]).copy()
    rank = spec.layout.rank
    noise, thresholds = (
        rng.standard_normal((PASSES, rank, rank)),
        rng.exponential(size=(PASSES, rank)),
    )
    bases = _scan(sides, rows, np.array(sums, float), np.array(precisions), noise, thresholds)
    for side, spread in each:
        at.each(spec, spread.block.axis, _turn, spread.block.name, bases[side])
    for prior in priors:
        at.shift_again(spec, prior)


def _sums(spec: Spec, at: Position, name: str) -> np.ndarray:
    """Return ``S`` and ``C``: in a basis ``A``, the columns cost ``diag(A' S A / 2 - A' C)``."""
    prior, state = spec.prior_of(name), at.values
    rows, spread = at.deviations(prior).astype(np.float32), prior.spread
    weighted = rows.T * spread.precisions(state)[1].astype(np.float32)
    with_means = np.zeros((len(weighted), len(weighted)))
    for term, regressor in spread.regressors.items():
        with_means += np.outer(weighted @ regressor.astype(np.float32), state[spread.key(term)])
    return np.array([weighted @ rows, with_means])


def _turn(spec: Spec, at: Position, name: str, basis: np.ndarray) -> None:
    at.values[name] = at.values[name] @ basis


@kernel
def _scan(
    sides: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    precisions: np.ndarray,
    noise: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Change one pair of columns after another. Return both sides' products of all the changes.

    Users' column ``d`` gains ``t`` times their ``e``, and items' ``e`` loses ``t`` times their
    ``d``. That shear keeps volumes, and the log prior is quadratic in ``t``. Where ``d`` is ``e``,
    the users' column is multiplied and the items' divided, by a Metropolis step.
    """
    rank = sums.shape[2]
    bases, steps = np.zeros((2, rank, rank)), np.zeros(2)
    for d in range(rank):
        bases[0, d, d] = bases[1, d, d] = 1
    for turn, d, e in np.ndindex(noise.shape):
        if d == e:
            steps[0] = np.expm1(noise[turn, d, d] * np.sqrt(3 / rows.sum()))
            steps[1] = 1 / (1 + steps[0]) - 1
        curvature = gradient = cost = 0.0
        for k, side in enumerate(sides):
            to, source = (e, d) if side else (d, e)
            own = precisions[k, to] * sums[k, 0, source, source]
            pull = precisions[k, to] * (sums[k, 1, source, to] - sums[k, 0, source, to])
            curvature, gradient = curvature + own, gradient + (-pull if side else pull)
            if d == e:
                step = steps[side]
                cost += own * step**2 / 2 - pull * step - rows[k] * np.log1p(step)
        if d != e:
            fresh = np.sqrt((1 - OVERSHOOT**2) / curvature) * noise[turn, d, e]
            steps[0] = (1 + OVERSHOOT) * gradient / curvature + fresh
            steps[1] = -steps[0]
        elif cost > thresholds[turn, d]:
            continue
        for k, side in enumerate(sides):
            to, source = (e, d) if side else (d, e)
            for r in range(rank):
                sums[k, 0, to, r] += steps[side] * sums[k, 0, source, r]
                sums[k, 1, to, r] += steps[side] * sums[k, 1, source, r]
            for r in range(rank):
                sums[k, 0, r, to] += steps[side] * sums[k, 0, r, source]
        for r in range(rank):
            bases[0, r, d] += steps[0] * bases[0, r, e]
            bases[1, r, e] += steps[1] * bases[1, r, d]
    return bases
