"""A rough fit to start from. Zero factors are a saddle point that no gradient step leaves."""

import numpy as np

from bayesmf.ops.kernels import sampled_dot
from bayesmf.ops.spectrum import leading_directions
from bayesmf.parts.layout import Layout, State
from bayesmf.parts.spec import Spec

# Pseudo-ratings that steady the estimates for rows with few real ones.
_SHRINKAGE = 5.0


def start(spec: Spec, rng: np.random.Generator) -> State:
    """Return shrunken means for the biases, and a truncated SVD of what is left for the factors."""
    layout = spec.layout
    state = spec.likelihood.start()
    for prior in spec.priors:
        state |= prior.start(rng)
    values = layout.ratings.values
    residual = (values - values.mean()) / (layout.span * layout.slope)
    if spec.has_biases:
        state["offset"] = np.array(layout.centre)
        for side in (layout.item, layout.user):
            bias = state[f"{side.name}_bias"] = side.total(residual) / (side.counts + _SHRINKAGE)
            residual -= bias[side.index]
    else:
        residual += layout.centre
    return state | _factors(layout, residual, rng)


def dispersed(spec: Spec, state: State, rng: np.random.Generator) -> State:
    """Return a start for one chain: scattered widely enough for R-hat to mean something."""
    state = dict(state)
    for prior in spec.priors:
        block = prior.block
        state[block.name] = state[block.name] + rng.normal(0, block.spread / 2, block.shape)
    return state | {"noise_precision": np.array(state["noise_precision"] * rng.lognormal(0, 0.2))}


def _factors(layout: Layout, residual: np.ndarray, rng: np.random.Generator) -> State:
    user, item = layout.sides
    # Dividing by the counts keeps the busiest users and items from taking over the SVD.
    user_scale, item_scale = ((side.counts + _SHRINKAGE) ** -0.5 for side in layout.sides)
    scaled = residual * user_scale[user.index] * item_scale[item.index]
    pairs, shape = (user.index, item.index), (user.size, item.size)
    left, singular, right = leading_directions(scaled, *pairs, shape, layout.rank, rng)
    state = {
        block.name: rng.normal(0, 0.05 * block.spread, (block.side.size, layout.rank))
        for block in map(layout.factors, layout.sides)
    }
    if len(singular):
        users = user_scale[:, None] * left * singular**0.5
        items = item_scale[:, None] * right * singular**0.5
        fitted = sampled_dot(users, items, *pairs)
        size = np.sqrt(abs(fitted @ residual) / (fitted @ fitted))
        balance = (np.mean(items**2) / np.mean(users**2)) ** 0.25
        state["user_factors"][:, : len(singular)] += size * balance * users
        state["item_factors"][:, : len(singular)] += size / balance * items
    return state
