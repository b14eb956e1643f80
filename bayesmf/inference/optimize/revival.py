"""Give the factors that an earlier fit switched off another chance, in a warm start.

A factor at zero has no gradient, and a learned prior has closed in around it. So however many
ratings arrive, no step would bring it back.
"""

import numpy as np

from bayesmf.inference.optimize import passes
from bayesmf.inference.start import leading_factors
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

OFF = 0.01
"""A factor is off if it adds less than this share of the ratings' sd."""


def revived(spec: Spec, state: State, rng: np.random.Generator) -> State:
    """Start those factors and their priors as a first fit would, on what the others leave over."""
    if all(prior.spread.is_tied for prior in spec.priors if prior.block.column_dims):
        state = _on_principal_axes(spec, state)
    sizes = state["user_factors"].std(0) * state["item_factors"].std(0)
    if not len(off := np.flatnonzero(sizes < OFF * spec.layout.score_sd)):
        return state
    residual = passes.gradients(spec, state) / passes.weights(spec, state).mean()
    fresh, state = spec.start(rng, tapered=True), {name: x.copy() for name, x in state.items()}
    for name, rows in leading_factors(spec.layout, np.float32(residual), len(off), rng).items():
        fresh[name][:, off] = rows
    for name, values in state.items():
        for axis, dim in enumerate(spec.dims.get(name, ())):
            if dim in ("factor", "other_factor"):
                values.swapaxes(0, axis)[off] = fresh[name].swapaxes(0, axis)[off]
    return state


def _on_principal_axes(spec: Spec, state: State) -> State:
    """Fixed priors let the factors rotate, so that a direction that is off shows in no column."""
    rows = np.vstack([state["user_factors"], state["item_factors"]])
    axes = np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1]
    return state | {x.name: state[x.name] @ axes for x in spec.blocks if x.column_dims}
