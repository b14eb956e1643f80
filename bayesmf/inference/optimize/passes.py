"""What adaptation works out for each rating, where that rating lies."""

from typing import Any

import numpy as np

from bayesmf.model.layout import State
from bayesmf.model.links import IDENTITY, Link
from bayesmf.model.spec import Spec
from bayesmf.ops.shards import ByUser, Shard


def weights(spec: Spec, state: State) -> Any:
    """Return the Gauss-Newton curvature of the loss in each rating's score."""
    point = _point(spec, state)
    if spec.layout.link is IDENTITY:
        point |= {"users": None, "items": None}  # the slope is the same at any score
    # Single precision is ample for a curvature, and halves the time of the passes that use it.
    return spec.layout.shards.fill(_weight, np.float32, **point, **_noise(spec, state))


def squared_errors(spec: Spec, state: State, unsure: tuple[np.ndarray, np.ndarray] | None) -> Any:
    """Return each expected squared error. The products of ``unsure`` are the scores' variances."""
    more = {} if unsure is None else {"left": ByUser(unsure[0]), "right": unsure[1]}
    return spec.layout.shards.fill(_squared_error, **_point(spec, state), **more)


def pulls(spec: Spec, state: State) -> Any:
    """Return the gradient of the log-likelihood in each rating's score."""
    return spec.layout.shards.fill(_pull, **_point(spec, state), **_noise(spec, state))


def _point(spec: Spec, state: State) -> dict[str, Any]:
    layout, (users, items) = spec.layout, spec.pack(state)
    return {"users": ByUser(users), "items": items, "units": (layout.link, layout.low, layout.span)}


def _noise(spec: Spec, state: State) -> dict[str, Any]:
    noise: dict[str, Any] = {"precision": state["noise_precision"]}
    for row_noise in spec.likelihood.row_noise:
        side, weight = row_noise.side.name, state[row_noise.weight]
        noise[f"{side}_weight"] = ByUser(weight) if side == "user" else weight
    return noise


type _Units = tuple[Link, float, float]


def _error_and_slope(shard: Shard, users: Any, items: Any, units: _Units) -> tuple[Any, Any]:
    link, low, span = units
    value = link.apply(shard.sampled(users, items))
    return shard.values - low - span * value, span * link.slope(value)


def _precision(
    shard: Shard, precision: Any, user_weight: Any = None, item_weight: Any = None
) -> Any:
    for side, weight in enumerate((user_weight, item_weight)):
        if weight is not None:
            precision = precision * weight[shard.rows(side)]
    return precision


def _weight(shard: Shard, users: Any, items: Any, units: _Units, **noise: Any) -> Any:
    slope = units[2] if users is None else _error_and_slope(shard, users, items, units)[1]
    return slope**2 * _precision(shard, **noise)


def _squared_error(shard: Shard, left: Any = None, right: Any = None, **point: Any) -> np.ndarray:
    error, slope = _error_and_slope(shard, **point)
    return error**2 if left is None else error**2 + slope**2 * shard.sampled(left, right)


def _pull(shard: Shard, users: Any, items: Any, units: _Units, **noise: Any) -> np.ndarray:
    error, slope = _error_and_slope(shard, users, items, units)
    return error * slope * _precision(shard, **noise)
