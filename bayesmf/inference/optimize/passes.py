"""What adaptation works out for each rating, where that rating lies."""

from typing import Any, NamedTuple

import numpy as np

from bayesmf.kernels.shards import ByPair, ByUser, Shard, frozen
from bayesmf.model.likelihoods.base import Likelihood, Working
from bayesmf.model.links import Link
from bayesmf.model.noise import noise_weight
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec


def weights(spec: Spec, state: State) -> Any:
    """Return the Gauss-Newton curvature of the loss in each rating's score."""
    point = _point(spec, state)
    if spec.layout.link.is_linear and spec.likelihood.is_gaussian:
        point |= {"users": None, "items": None}  # it is the same at any score
    # Single precision is ample for a curvature, and halves the time of the passes that use it.
    return spec.layout.shards.fill(_weight, np.float32, **point)


def squares(spec: Spec, state: State, variances: State | None) -> Any:
    """Return each rating's `Working.squares`, counting any variance of its score."""
    point = _point(spec, state)
    if variances is not None:
        left, right, effects = _variance(spec, state, variances)
        point |= {"left": ByUser(left), "right": right, "more": _by_pair(effects)}
    return spec.layout.shards.fill(_squares, **point)


def gradients(spec: Spec, state: State) -> Any:
    """Return the gradient of the log-likelihood in each rating's score."""
    return spec.layout.shards.fill(_gradient, **_point(spec, state))


def local_locations(spec: Spec, state: State, variances: State) -> tuple[np.ndarray, Any]:
    """Return the location of each rating that is in this process, and its variance."""
    layout, (left, right, effects) = spec.layout, _variance(spec, state, variances)
    here = Shard(layout.user.index, layout.item.index, layout.local.values, layout.shards.shape)
    halves = (spec.score.packed(side.name, state) for side in layout.sides)
    location = layout.link(here.sampled(*halves) + spec.by_pair(state))
    return location, layout.link.slope(location) ** 2 * (here.sampled(left, right) + effects)


def local_pulls(spec: Spec, state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `gradients` and `weights` for some of the ratings that are in this process."""
    layout, point = spec.layout, _point(spec, state)
    users, items = (frozen(side.index[rows]) for side in layout.sides)
    here = Shard(users, items, frozen(layout.local.values[rows]), layout.shards.shape)
    point = {name: x.rows if isinstance(x, ByUser) else x for name, x in point.items()}
    if isinstance(effects := point["effects"], ByPair):
        point["effects"] = effects.values[rows]
    return _gradient(here, **point), np.broadcast_to(_weight(here, **point), len(rows))


def _variance(spec: Spec, state: State, variances: State) -> tuple[np.ndarray, np.ndarray, Any]:
    own = {x.name: x.unrows(variances[x.name]) for x in spec.blocks} | {"offset": np.zeros(())}
    left, right = (spec.score.packed_variance(x.name, state, own) for x in spec.layout.sides)
    return left, right, sum(own[name][at] * x**2 for name, (at, x) in spec.effects.items())


def _by_pair(values: Any) -> Any:
    return ByPair(values) if np.ndim(values) else values


def _point(spec: Spec, state: State) -> dict[str, Any]:
    users, items = (spec.score.packed(side.name, state) for side in spec.layout.sides)
    names = "noise_precision", *spec.noise.dims(), *spec.likelihood.start()
    own = {x: ByUser(state[x]) if spec.dims.get(x) == ("user",) else state[x] for x in names}
    parts = {"link": spec.layout.link, "likelihood": spec.likelihood}
    return (
        own
        | parts
        | {"users": ByUser(users), "items": items, "effects": _by_pair(spec.by_pair(state))}
    )


class _Fitted(NamedTuple):
    location: Any
    slope: Any
    precision: Any
    working: Working


def _fitted(
    shard: Shard,
    users: Any,
    items: Any,
    effects: Any,
    link: Link,
    likelihood: Likelihood,
    **state: Any,
) -> _Fitted:
    location = None if users is None else link(shard.sampled(users, items) + effects)
    precision = state["noise_precision"] * noise_weight(state, shard.user_index, shard.item_index)
    sd = None if likelihood.is_gaussian else precision**-0.5
    working = likelihood.working(state, shard.values, location, sd)
    return _Fitted(location, link.slope(location), precision * working.weight, working)


def _weight(shard: Shard, **point: Any) -> Any:
    _, slope, precision, _ = _fitted(shard, **point)
    return slope**2 * precision


def _squares(shard: Shard, left: Any = None, right: Any = None, more: Any = 0, **point: Any) -> Any:
    location, slope, _, working = _fitted(shard, **point)
    variance = 0.0 if left is None else slope**2 * (shard.sampled(left, right) + more)
    return working.squares(location, variance)


def _gradient(shard: Shard, **point: Any) -> np.ndarray:
    location, slope, precision, working = _fitted(shard, **point)
    return (working.target - location) * slope * precision
