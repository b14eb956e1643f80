"""A rough fit to start from. Zero factors are a saddle point that no gradient step leaves."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import ids
from bayesmf.kernels.shards import ByPair, ByUser, Shard
from bayesmf.kernels.subspace import leading_directions
from bayesmf.model.blocks import SIDES
from bayesmf.model.layout import Layout
from bayesmf.model.likelihoods.base import Likelihood
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

# Pseudo-ratings that steady the estimates for rows with few real ones.
_SHRINKAGE = 5.0


def start(spec: Spec, rng: np.random.Generator, *, tapered: bool = False) -> State:
    """Return shrunken means for the biases, and a truncated SVD of what is left for the factors."""
    layout = spec.layout
    state = spec.start(rng, tapered=tapered)
    shards = layout.shards
    residual = shards.fill(
        _centred,
        np.float32,
        likelihood=spec.likelihood,
        mean=layout.ratings._mean,
        unit=layout.unit,
        centre=0.0 if spec.score.has_levels else layout.centre,
    )
    if spec.score.has_levels:
        users, items = layout.sides
        item_bias = shards.to_items(residual, np.ones(users.size)) / (items.counts + _SHRINKAGE)
        residual = shards.fill(_less, np.float32, values=ByPair(residual), side=1, bias=item_bias)
        user_bias = shards.to_users(residual, np.ones(items.size)) / (users.counts + _SHRINKAGE)
        residual = shards.fill(
            _less, np.float32, values=ByPair(residual), side=0, bias=ByUser(user_bias)
        )
        state |= {"offset": np.array(layout.centre), "item_bias": item_bias, "user_bias": user_bias}
    return state | leading_factors(layout, residual, layout.rank, rng)


def resumed(spec: Spec, last: xr.Dataset, chain: int, rng: np.random.Generator) -> State:
    """Return where a chain of an earlier fit stood. What it did not have starts at zero."""
    state = {name: np.array(x) for name, x in spec.start(rng).items()}
    last = last.isel(chain=chain % last.sizes["chain"])
    for name in state.keys() & last.data_vars.keys() - spec.effects.keys():  # those are renumbered
        dims, old = spec.dims.get(name, ()), last[name]
        if old.dims != dims:
            continue
        at = [
            _places(last, dim, spec, size)
            for dim, size in zip(dims, state[name].shape, strict=True)
        ]
        known = np.ix_(*(x >= 0 for x in at))
        state[name][known] = old.to_numpy()[np.ix_(*(x[x >= 0] for x in at))]
    return state


def _places(last: xr.Dataset, dim: str, spec: Spec, size: int) -> np.ndarray:
    """Return where each member of a dimension was in an earlier fit, or -1."""
    old, new = last.indexes[dim], pd.Index(spec.coords.get(dim, np.arange(size)))
    if dim in SIDES:
        return ids.locate(old, new)
    return np.arange(size) if old.equals(new) else np.full(size, -1)


def _centred(
    shard: Shard, likelihood: Likelihood, mean: float, unit: float, centre: float
) -> np.ndarray:
    return ((likelihood.warped(shard.values) - mean) / unit).astype(np.float32) + centre


def _less(shard: Shard, values: np.ndarray, side: int, bias: np.ndarray) -> np.ndarray:
    return values - bias.astype(np.float32)[shard.rows(side)]


def dispersed(spec: Spec, state: State, rng: np.random.Generator) -> State:
    """Return a start for one chain: scattered widely enough for R-hat to mean something."""
    state = dict(state)
    for prior in spec.priors:
        block = prior.block
        state[block.name] = state[block.name] + rng.normal(0, block.expected.sd / 2, block.shape)
    return state | {"noise_precision": np.array(state["noise_precision"] * rng.lognormal(0, 0.2))}


def leading_factors(layout: Layout, residual: Any, count: int, rng: np.random.Generator) -> State:
    """Return so many factors of both sides, from a truncated SVD of the ratings' residuals."""
    shards = layout.shards
    # Dividing by the counts keeps the busiest users and items from taking over the SVD.
    user_scale, item_scale = ((side.counts[:, None] + _SHRINKAGE) ** -0.5 for side in layout.sides)
    left, singular, right = leading_directions(
        lambda x: user_scale * shards.to_users(residual, (item_scale * x).astype(np.float32)),
        lambda x: item_scale * shards.to_items(residual, (user_scale * x).astype(np.float32)),
        shards.shape,
        count,
        rng,
    )
    state = {
        block.name: rng.normal(0, 0.05 * block.expected.sd, (block.axis.size, count))
        for block in map(layout.factors, layout.sides)
    }
    if len(singular):
        users, items = user_scale * left * singular**0.5, item_scale * right * singular**0.5
        size = np.sqrt(
            np.sum(singular**2) / shards.product_sums(users, items)[1]
        )  # by least squares
        balance = (np.mean(items**2) / np.mean(users**2)) ** 0.25
        state["user_factors"][:, : len(singular)] += size * balance * users
        state["item_factors"][:, : len(singular)] += size / balance * items
    return state
