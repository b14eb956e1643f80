"""A draw of the basis in which the factors are written.

Users' factors times any invertible ``A``, and items' times its inverse transpose, give the same
scores. Only the priors prefer one basis, and rows that are drawn given each other turn slowly.
"""

from typing import Any

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior
from bayesmf.model.priors.spreads.base import Spread
from bayesmf.ops.simd import kernel

PASSES = 8
OVERSHOOT = 0.9


def draw_basis(priors: list[Prior], at: Position, rng: Any, settled: bool) -> None:
    """Change the basis of both sides' factors, and of all that their priors' means are made of."""
    state, rank = at.values, priors[0].block.width
    each = [
        (side, *_scatter(spread, state, at.shift(prior) if spread is prior.spread else 0.0))
        for side, prior in enumerate(priors)
        for spread in prior.spreads
    ]
    noise = rng.standard_normal((PASSES, rank, rank))
    bases = _shear(*map(np.array, zip(*each, strict=True)), noise)
    for prior, basis in zip(priors, bases, strict=True):
        del at.shifts[prior.block.name]  # its rounding errors would grow with every change of basis
        for spread in prior.spreads:
            for name in (spread.block.name, *map(spread.key, spread.regressors)):
                state[name] = state[name] @ basis


def _scatter(spread: Spread, state: State, shift: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return ``S`` and ``p``, such that a spread's log density is ``-sum(p[d] S[d, d]) / 2``."""
    (precision, scale), apart = spread.precisions(state), state[spread.block.name]
    if spread.regressors or np.ndim(shift):
        apart = apart - spread.conditional(state, shift).mean
    apart = apart * np.sqrt(scale)[:, None]
    scatter = apart.T @ apart
    for own in (state[spread.key(name)] for name in spread.regressors):
        scatter += np.outer(own, own) * spread.regressor_precision(state)[0, 0] / precision[0]
    return scatter, precision


@kernel
def _shear(
    sides: np.ndarray, scatters: np.ndarray, precisions: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Add ``t`` times users' column ``e`` to ``d``, and take ``t`` times items' ``d`` from ``e``.

    That keeps volumes, and the log prior is quadratic in ``t``, which is drawn for each pair in
    turn. Return both sides' products of all the shears.
    """
    rank = scatters.shape[1]
    bases = np.zeros((2, rank, rank))
    for d in range(rank):
        bases[0, d, d] = bases[1, d, d] = 1
    for turn, d, e in np.ndindex(noise.shape):
        if d == e:
            continue
        bend = slope = 0.0
        for k, side in enumerate(sides):
            to, source, sign = (e, d, -1) if side else (d, e, 1)
            bend += precisions[k, to] * scatters[k, source, source]
            slope -= precisions[k, to] * scatters[k, d, e] * sign
        t = (1 + OVERSHOOT) * slope / bend + np.sqrt((1 - OVERSHOOT**2) / bend) * noise[turn, d, e]
        for k, side in enumerate(sides):
            to, source, step = (e, d, -t) if side else (d, e, t)
            for r in range(rank):
                scatters[k, to, r] += step * scatters[k, source, r]
            for r in range(rank):
                scatters[k, r, to] += step * scatters[k, r, source]
        for r in range(rank):
            bases[0, r, d] += t * bases[0, r, e]
            bases[1, r, e] -= t * bases[1, r, d]
    return bases
