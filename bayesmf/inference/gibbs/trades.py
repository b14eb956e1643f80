"""Moves that add to one term what they take from another.

No score changes, so only the priors have a say, under any link. Each of two such terms could
hardly move at all while the other stood still.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs.position import Position
from bayesmf.model.spec import Spec

WELL_RATED = 8
"""The ratings pin down the sum of two terms when the finer has this many in a typical group."""


class Trade(NamedTuple):
    """Adds ``a[g]`` to ``coarse[g]``, and takes ``a[parent[k]] * rate[k]`` off ``fine[k]``."""

    coarse: str
    fine: str
    parent: np.ndarray
    rate: np.ndarray


def trades(spec: Spec) -> list[Trade]:
    """Return a trade for each effect and term of which one is constant in the other's groups."""
    if not spec.score.has_levels:
        return []
    sides = [side for side in spec.layout.sides if spec.priors_of(side)[1:]]
    found: list[Trade] = []
    for name, (index, value) in spec.effects.items():
        size, nested = spec.prior_of(name).block.axis.size, []
        for side in sides:
            nested.append(_nested(name, f"{side.name}_bias", side.index, side.size, index, value))
        if np.all(value == 1) and len(index) >= WELL_RATED * size:
            within = [_nested(f"{x.name}_bias", name, index, size, x.index, value) for x in sides]
            overall = Trade("offset", name, np.zeros(size, int), np.ones(size))
            nested.append(next(filter(None, within), overall))
        found += filter(None, nested)
    return found


def of_offset(spec: Spec) -> list[Trade]:
    """Return the offset's trade with each side's biases, which a translation includes."""
    biases = (x.block for side in spec.layout.sides for x in spec.priors_of(side)[1:])
    return [Trade("offset", x.name, np.zeros(x.shape, int), np.ones(x.shape)) for x in biases]


def _nested(
    coarse: str, fine: str, groups: np.ndarray, size: int, parents: np.ndarray, rates: np.ndarray
) -> Trade | None:
    """Return the trade, if all ratings of each of the fine ``groups`` share a parent and a rate."""
    parent, rate = np.zeros(size, int), np.zeros(size)
    parent[groups], rate[groups] = parents, rates
    if np.array_equal(parent[groups], parents) and np.array_equal(rate[groups], rates):
        return Trade(coarse, fine, parent, rate)
    return None


def draw_trade(spec: Spec, trade: Trade, at: Position, rng: Any, settled: bool) -> None:
    (own, slope), (bend, pull) = (_prior(spec, x, at, rng) for x in (trade.coarse, trade.fine))
    own = own + np.bincount(trade.parent, bend * trade.rate**2, len(own))
    slope = slope - np.bincount(trade.parent, pull * trade.rate, len(own))
    amount = rng.normal(slope / own, own**-0.5)
    _add(spec, at, trade.coarse, amount)
    _add(spec, at, trade.fine, -amount[trade.parent] * trade.rate)


def _add(spec: Spec, at: Position, name: str, step: np.ndarray) -> None:
    if name in spec.effects:
        at.add_to_effect(spec, name, step, traded=True)
    else:
        at.values[name] = (at.values[name] + step).reshape(at.values[name].shape)


def _prior(spec: Spec, name: str, at: Position, rng: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the curvature and the slope of the log prior in each entry of a variable."""
    if name == "offset":
        mean, precision = np.full(1, spec.offset[0]), np.full(1, spec.offset[1] ** -2)
    else:
        prior = spec.prior_of(name)
        rows = prior.spread.conditional(at.values, at.shift(prior), rng)
        mean, precision = rows.mean[:, 0], rows.diagonal()[:, 0]
    return precision, precision * (mean - at.values[name])
