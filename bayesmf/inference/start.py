"""A rough fit to start from. Zero factors are a saddle point that no gradient step leaves."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import ids
from bayesmf.kernels import leading_directions
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.shards import ByUser, Shards

NEGLIGIBLE = 0.01
"""Factors are as good as off if they add less than this share of the ratings' sd."""


# Pseudo-ratings that steady the estimates for rows with few real ones.
_SHRINKAGE = 5.0


def start(model: Model, rng: np.random.Generator, *, tapered: bool = False) -> State:
    """Return shrunken means for the biases, and a truncated SVD of what is left for the factors."""
    state, residuals = model.start(rng, tapered=tapered), model.shards.map(_rough_scores)
    if model.score.has_intercepts:
        state["offset"] = np.array(model.likelihood.centre)
        for side in model.sides[::-1]:
            sums = side.sums_over(residuals, np.ones(side.other.size))
            state[f"{side.name}_bias"] = bias = sums / (side.counts + _SHRINKAGE)
            residuals = residuals.map(_less, side.name, side.marked(bias))
    return state | leading_factors(model, residuals, model.score.rank, rng)


def _rough_scores(shard: Model) -> tuple[Side, np.ndarray]:
    scores = shard.likelihood.rough_scores(shard.ratings.values).astype(np.float32)
    return shard.user, scores if shard.score.has_intercepts else scores + shard.likelihood.centre


def _less(held: tuple[Side, np.ndarray], name: str, bias: np.ndarray) -> tuple[Side, np.ndarray]:
    return held[0], held[1] - bias.astype(np.float32)[held[0].named(name).index]


def resumed(model: Model, last: xr.Dataset, chain: int, rng: np.random.Generator) -> State:
    """Return where a chain of an earlier fit stood. What it did not have starts at zero."""
    state = {name: np.array(x) for name, x in model.start(rng).items()}
    last = last.isel(chain=chain % last.sizes["chain"])
    for name in state.keys() & last.data_vars.keys() - model.effects.keys():  # those are renumbered
        dims, old = model.dims.get(name, ()), last[name]
        if old.dims != dims:
            continue
        at = [
            _places(last, dim, model, size)
            for dim, size in zip(dims, state[name].shape, strict=True)
        ]
        known = np.ix_(*(x >= 0 for x in at))
        state[name][known] = old.to_numpy()[np.ix_(*(x[x >= 0] for x in at))]
    return state


def _places(last: xr.Dataset, dim: str, model: Model, size: int) -> np.ndarray:
    """Return where each member of a dimension was in an earlier fit, or -1."""
    old, new = last.indexes[dim], pd.Index(model.coords.get(dim, np.arange(size)))
    if dim in SIDES:
        return ids.locate(old, new)
    return np.arange(size) if old.equals(new) else np.full(size, -1)


def dispersed(model: Model, state: State, rng: np.random.Generator) -> State:
    """Return a start for one chain: scattered widely enough for R-hat to mean something."""
    state = dict(state)
    for prior in model.priors:
        block = prior.block
        state[block.name] = state[block.name] + rng.normal(0, block.hyperprior.sd / 2, block.shape)
    if model.likelihood.noise:
        state["noise_precision"] = np.array(state["noise_precision"] * rng.lognormal(0, 0.2))
    return state


def leading_factors(
    model: Model, residuals: Shards[Any], count: int, rng: np.random.Generator
) -> State:
    """Return so many factors of both sides, from a truncated SVD of the ratings' residuals."""
    # Dividing by the counts keeps the busiest users and items from taking over the SVD.
    user_scale, item_scale = ((side.counts[:, None] + _SHRINKAGE) ** -0.5 for side in model.sides)
    left, singular, right = leading_directions(
        lambda x: user_scale * model.user.sums_over(residuals, (item_scale * x).astype(np.float32)),
        lambda x: item_scale * model.item.sums_over(residuals, (user_scale * x).astype(np.float32)),
        (model.user.size, model.item.size),
        count,
        rng,
    )
    state = {
        block.name: rng.normal(0, 0.05 * block.hyperprior.sd, (block.axis.size, count))
        for block in (model.priors_of(side)[0].block for side in model.sides)
    }
    if len(singular):
        users, items = user_scale * left * singular**0.5, item_scale * right * singular**0.5
        size = np.sqrt(np.sum(singular**2) / product_sums(model, users, items)[1])  # least squares
        balance = (np.mean(items**2) / np.mean(users**2)) ** 0.25
        users, items = size * balance * users, size / balance * items
        users /= residuals.total(_overshoots, ByUser(users), items)[:, None]
        state["user_factors"][:, : len(singular)] += users
        state["item_factors"][:, : len(singular)] += items
    return state


def _overshoots(held: tuple[Side, np.ndarray], users: np.ndarray, items: np.ndarray) -> ByUser:
    """Return by how many times, if at all, each user's products reach past their residuals.

    One size serves all directions, so one that rests on a few ratings comes out far too large.
    Under a log link, no fit recovers from that.
    """
    side, peaks = held[0], np.full((2, len(users)), np.finfo(np.float32).tiny, float)
    for peak, values in zip(peaks, (side.products(users, items), held[1]), strict=True):
        np.maximum.at(peak, side.index, np.abs(values, dtype=float))
    return ByUser(np.maximum(peaks[0] / peaks[1], 1))


def product_sums(model: Model, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the sum over all ratings of their rows' dot product, and of its square."""
    return model.user.shards.total(_product_sums, ByUser(users), items)


def _product_sums(side: Side, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    products = side.products(users, items)
    return np.array([products.sum(), products @ products])


def revived(model: Model, state: State, rng: np.random.Generator) -> State:
    """Start afresh the factors that an earlier fit switched off, on what the others leave over.

    A factor at zero has no gradient, and a learned prior has closed in around it. So however many
    ratings arrive, no step would bring it back.
    """
    if not any(prior.variables for prior in model.priors if prior.block.column_dims):
        state = _on_principal_axes(model, state)
    sizes = state["user_factors"].std(0) * state["item_factors"].std(0)
    if not len(off := np.flatnonzero(sizes < NEGLIGIBLE * model.likelihood.score_sd)):
        return state
    residuals = model.shards.map(_working_residuals, model.by_user(state))
    fresh, state = model.start(rng, tapered=True), {name: x.copy() for name, x in state.items()}
    for name, rows in leading_factors(model, residuals, len(off), rng).items():
        fresh[name][:, off] = rows
    for name, values in state.items():
        for axis, dim in enumerate(model.dims.get(name, ())):
            if dim in ("factor", "other_factor"):
                values.swapaxes(0, axis)[off] = fresh[name].swapaxes(0, axis)[off]
    return state


def _on_principal_axes(model: Model, state: State) -> State:
    """Fixed priors let the factors rotate, so that a direction that is off shows in no column."""
    rows = np.vstack([state["user_factors"], state["item_factors"]])
    axes = np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1]
    return state | {x.name: state[x.name] @ axes for x in model.blocks if x.column_dims}


def _working_residuals(shard: Model, state: State) -> tuple[Side, np.ndarray]:
    _, gradient, curvature = shard.expansion(state)
    return shard.user, (gradient / np.mean(curvature)).astype(np.float32)
