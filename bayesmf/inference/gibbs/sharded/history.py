"""The draws of history weights, whose regressions span the shards.

Both make the same scan as `priors.draw_weights`: one weight after another, in the same order.
A prior with history is taken to be one Gaussian with independent columns, as in all the models.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs import priors
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sharded.position import Held, ShardedPosition
from bayesmf.kernels import groups
from bayesmf.kernels.products import pair_sum
from bayesmf.kernels.row_draws import standard_normals
from bayesmf.kernels.shards import frozen
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster
from bayesmf.runtime.threads import blocks

BLOCK = 1024
"""The items whose weights are drawn from one sum over the shards. Traffic grows with it, and the
number of rounds falls."""


class _Residuals(NamedTuple):
    """The curvature and the slope that each user gives to the weight of any item they rated."""

    bend: np.ndarray
    slope: np.ndarray


def draw_weights(prior: Prior, own: Shift, at: ShardedPosition, rng: Any, settled: bool) -> None:
    name = prior.block.name
    if prior.block.axis is at.spec.layout.user:
        _draw_items_weights(prior, own, at, rng, priors.OVERSHOOT * settled)
    else:  # each shard draws its users' weights, and hands on the items' means that they moved
        at.shifts[name] = at.in_turn(_draw_users_weights, at.shift(prior), name, rng, settled)


def _draw_users_weights(
    spec: Spec, at: Position, name: str, rng: Any, settled: bool, shift: np.ndarray
) -> np.ndarray:
    prior, at.shifts[name] = spec.prior_of(name), shift
    priors.draw_weights(prior, prior.shifts[0], at, rng, settled)
    return at.shifts[name]


def _draw_items_weights(
    prior: Prior, own: Shift, at: ShardedPosition, rng: Any, overshoot: float
) -> None:
    """Within a block of items, the scan needs only the Gram matrix and the slopes."""
    weights, steps = own.weights(at.values), []
    unit = np.diagonal(prior.spread.population(at.values).precision[0])
    ratio = np.outer(*own.spread.precisions(at.values)[::-1]) / unit
    noise = standard_normals(rng, weights.shape) / unit**0.5
    left = at.map(_residuals, prior.block.name)
    for run in blocks(len(weights), BLOCK):
        scan = partial(_scan, weights[run], ratio[run], noise[run], overshoot)
        steps.append(cluster.add_up(at.apply(partial(_block_sums, run), left), scan))
        if run.stop < len(weights):
            left = at.apply(partial(_after, run), left, steps[-1])
    new = weights + np.concatenate(cluster.gather(steps))
    at.values[own.spread.block.name] = prior.block.unrows(new)
    at.shift_again(at.spec, prior)


def _residuals(spec: Spec, at: Position, name: str) -> _Residuals:
    prior = spec.prior_of(name)
    rows, share = (
        prior.spread.conditional(at.values, at.shift(prior)),
        prior.shifts[0].design.values,
    )
    slope = (rows.scale * share)[:, None] * (prior.rows(at.values) - rows.mean)
    return _Residuals((rows.scale * share**2).astype(np.float32), slope.astype(np.float32))


def _pairs(held: Held, run: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the users and the items of a block's pairs, counting the items from its first."""
    starts, users, _ = held.spec.layout.item.history_groups
    counts = np.diff(starts[run.start : run.stop + 1])
    items = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return frozen(users[starts[run.start] : starts[run.stop]]), frozen(items)


def _block_sums(run: slice, held: Held, left: _Residuals) -> tuple[np.ndarray, np.ndarray]:
    (users, items), size = _pairs(held, run), run.stop - run.start
    gram = groups.packed_gram(groups.group(users, items, len(left.bend)), left.bend, size)
    return gram, pair_sum(left.slope, items, users, size)


def _scan(
    weights: np.ndarray, ratio: np.ndarray, noise: np.ndarray, overshoot: float, sums: Any
) -> np.ndarray:
    arrays = (np.array(x, np.float32, order="C") for x in (*sums, weights, ratio, noise))
    return groups.regression_steps(*arrays, overshoot)


def _after(run: slice, held: Held, left: _Residuals, steps: np.ndarray) -> _Residuals:
    moved = pair_sum(steps, *_pairs(held, run), len(left.bend))
    return _Residuals(left.bend, left.slope - left.bend[:, None] * moved)
