"""The Gibbs sweep on sharded ratings, whose users' rows stay on the workers.

Each step makes a shard's next state from its last. Most moves need only `ShardedState`, since they
draw from sums. The items' rows and the history weights have a second form here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple, Self, cast

import numpy as np

from bayesmf.distributed import cluster
from bayesmf.distributed.executor import RemoteShards, usual
from bayesmf.inference.gibbs import Move, draws, sides
from bayesmf.inference.gibbs.state import SINGLE, ChainState
from bayesmf.kernels import groups, rows
from bayesmf.kernels.products import pair_sum
from bayesmf.kernels.simd import frozen
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.means import MeanFunction
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Prior
from bayesmf.model.shards import ByUser
from bayesmf.runtime.threads import blocks

RESTART = 25
"""After so many sweeps the shards start afresh from their rows, and Dask forgets their steps."""

MESSAGE = 1 << 22
"""The most numbers of the items' sums that a shard sends at a time."""

BLOCK = 1024
"""The items whose history weights are drawn from one sum over the shards. Traffic grows with it,
and the number of rounds falls."""

_GROUPS = "values", "mean_terms"


def shards_of(model: Model) -> RemoteShards[Model]:
    """Return the model's shards, with their parts of `Design.flat`, which none could work out."""
    flats = {}
    for side in model.sides:
        for mean in model.priors_of(side)[0].means:
            weights, shifts = mean.design.flat
            flats[mean.name] = side.other.marked(weights), side.marked(shifts)
    return cast(RemoteShards[Model], model.shards.map(_with_flats, flats))


def _with_flats(model: Model, flats: dict[str, Any]) -> Model:
    for mean in (x for prior in model.priors for x in prior.means if x.name in flats):
        vars(mean.design)["flat"] = flats[mean.name]
    return model


class _Seed(NamedTuple):
    value: int


@dataclass(kw_only=True)
class ShardedState(ChainState):
    """``values`` and ``mean_terms`` lack whatever has a row for each user: that is in ``states``.

    A generator among a task's arguments becomes a stream of its own on each shard.
    """

    models: RemoteShards[Model]
    states: RemoteShards[Any]
    age: int = 0
    sent: dict[tuple[str, str], tuple[np.ndarray, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, models: RemoteShards[Model], whole: ChainState) -> Self:
        """Send each shard its users' part of a state."""
        model = whole.model
        mean_terms = {x.block.name: whole.mean_term(x) for x in model.priors if x.means}
        theirs = _of_users(model, whole.values), _of_users(model, mean_terms)
        values, mean_terms = (
            {name: x for name, x in arrays.items() if name not in sent}
            for arrays, sent in zip((whole.values, mean_terms), theirs, strict=True)
        )
        states = models.map(_first_state, *theirs)
        return cls(
            model, values, 0, mean_terms, accepted=whole.accepted, models=models, states=states
        )

    def whole(self) -> ChainState:
        values, mean_terms = self.states.total(_rows)
        ordered = {name: (self.values | values)[name] for name in self.model.start()}
        return ChainState(
            self.model, ordered, 0, self.mean_terms | mean_terms, accepted=self.accepted
        )

    def plain(self) -> Self:
        if self.age + 1 < RESTART:
            return replace(super().plain(), age=self.age + 1)
        return self.of(self.models, self.whole().plain())

    def each(self, axis: Axis, task: Callable[..., None], *arguments: Any) -> None:
        if axis is self.model.user:
            self.states = self.map(_next_state, task, *arguments)
        else:
            super().each(axis, task, *arguments)

    def total(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Any:
        if axis is not self.model.user:
            return super().total(axis, task, *arguments)
        return cluster.add_up(self.map(task, *arguments).each).result()

    def summed(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
        if axis is not self.model.user:
            return super().summed(axis, task, *arguments)
        return partial(self.map(task, *arguments).total, call)

    def map(self, task: Callable[..., Any], *arguments: Any) -> RemoteShards[Any]:
        """Start a task on each shard. No state changes."""
        small, large = self._shared()
        return self.states.map(_on_shard, small, task, *_seeded(arguments), **large)

    def in_turn(self, name: str, task: Callable[..., Any], *arguments: Any) -> None:
        """Like `each`, one shard after another. Each hands on the items' mean term ``name``."""
        (small, large), states, given = self._shared(), self.states, _seeded(arguments)
        futures: list[Any] = []
        for k in range(len(states.runs)):
            futures.append(states.start(k, _on_shard, small, _next_state, task, *given, **large))
            after = RemoteShards[Any](states.runs, futures, states.sites)
            large["mean_terms"] = large["mean_terms"] | {name: after.start(k, _mean_term, name)}
        self.states, self.mean_terms[name] = after, large["mean_terms"][name].result()

    def _shared(self) -> tuple[State, dict[str, Any]]:
        """Return the small values, and futures of the items' arrays, which go to a worker once."""
        small: State = {}
        large: dict[str, Any] = {group: {} for group in _GROUPS}
        for group in _GROUPS:
            for name, value in getattr(self, group).items():
                if self.model.dims.get(name, ())[:1] != ("item",):
                    small[name] = value
                    continue
                if self.sent.get((group, name), (None,))[0] is not value:
                    self.sent[group, name] = value, cluster.send(self.states.client, value)
                large[group][name] = self.sent[group, name][1]
        return small, large


def _of_users(model: Model, arrays: State) -> dict[str, Any]:
    return {name: x for name, x in model.by_user(arrays).items() if isinstance(x, ByUser)}


def _seeded(arguments: tuple[Any, ...]) -> list[Any]:
    return [
        _Seed(int(x.integers(2**63))) if isinstance(x, np.random.Generator) else x
        for x in arguments
    ]


def _first_state(model: Model, values: State, mean_terms: State) -> ChainState:
    return ChainState(model, values, 0, mean_terms)


def _rows(at: ChainState) -> tuple[dict[str, Any], ...]:
    return _of_users(at.model, at.values), _of_users(at.model, at.mean_terms)


def _on_shard(
    last: ChainState, small: State, task: Callable[..., Any], *arguments: Any, **large: State
) -> Any:
    at, first = last.copy(), int(last.model.user.run.start)
    at.values |= small | large["values"]
    at.mean_terms |= large["mean_terms"]
    return task(
        at,
        *(
            np.random.default_rng([x.value, first]) if isinstance(x, _Seed) else x
            for x in arguments
        ),
    )


def _next_state(at: ChainState, task: Callable[..., None], *arguments: Any) -> ChainState:
    task(at, *arguments)
    return at


def _mean_term(at: ChainState, name: str) -> np.ndarray:
    return at.mean_terms[name]


def for_shards(moves: list[Move]) -> list[Move]:
    """Return the moves, each in its second form if it has one."""
    forms: dict[Any, Any] = {sides.draw_side: _draw_side, draws.draw_weights: _draw_weights}
    return [
        x._replace(draw=partial(forms.get(x.draw.func, x.draw.func), *x.draw.args)) for x in moves
    ]


def _draw_side(name: str, at: ShardedState, rng: Any, exact: bool) -> None:
    """Users' rows are drawn on their shards, and items' from the shards' sums."""
    side = at.model.user.named(name)
    at.accepted += 0.5
    if side is at.model.user:
        at.each(side, _draw_users, rng, exact)
        return
    old, priors = sides.whole_rows(at, side), sides.row_priors(at, side, rng)
    noise, drawn = rows.standard_normals(rng, old.shape), []
    for run in blocks(side.size, MESSAGE // rows.packed_size(old.shape[1])):
        own = priors.precision, *(x[run] for x in priors[1:])
        finish = partial(_draw_items, own, old[run], noise[run], sides.RELAXATION * exact)
        drawn.append(cluster.add_up(at.map(_item_sums, run).each, finish))
    sides.set_rows(at, side, np.concatenate(cluster.gather(drawn)))


def _draw_users(at: ChainState, rng: Any, exact: bool) -> None:
    sides.draw_side("user", at, rng, exact)


def _item_sums(at: ChainState, run: slice) -> np.ndarray:
    side, width = at.model.item, at.model.score.width("item")
    sums = np.empty((run.stop - run.start, rows.packed_size(width)), SINGLE)
    rows.sum_rows(run.start, width, side.groups, sides.targets_of(at, side), sums)
    return sums


def _draw_items(
    priors: Any, old: np.ndarray, noise: np.ndarray, relaxation: float, sums: Any
) -> np.ndarray:
    new = old.copy()
    rows.draw_summed_rows(
        usual(sums), rows.RowPriors(*usual(priors)), new, usual(noise), relaxation
    )
    return new


def _draw_weights(
    prior: Prior, mean: MeanFunction, at: ShardedState, rng: Any, exact: bool
) -> None:
    """Make the same scan as `draws.draw_weights`, for a history under independent columns.

    Within a block of items, it needs only the Gram matrix and the gradients.
    """
    if prior.block.axis is not at.model.user:
        at.in_turn(prior.block.name, _draw_users_weights, prior.block.name, rng, exact)
        return
    weights, unit, steps = mean.weights(at.values), prior.precisions(at.values)[1], []
    ratio = np.outer(*mean.prior.precisions(at.values)) / unit
    noise = rows.standard_normals(rng, weights.shape) / unit**0.5
    left = at.map(_Residuals.of, prior.block.name)
    for run in blocks(len(weights), BLOCK):
        scan = partial(_scan, weights[run], ratio[run], noise[run], draws.RELAXATION * exact)
        steps.append(cluster.add_up(left.map(_Residuals.sums, run).each, scan))
        if run.stop < len(weights):
            left = left.map(_Residuals.after, run, steps=steps[-1])
    at.values[mean.name] = prior.block.unrows(weights + np.concatenate(cluster.gather(steps)))
    at.renew_mean_term(prior)


def _draw_users_weights(at: ChainState, name: str, rng: Any, exact: bool) -> None:
    prior = at.model.prior_of[name]
    draws.draw_weights(prior, prior.means[0], at, rng, exact)


class _Residuals(NamedTuple):
    """The curvature and the gradient that each user gives to the weight of any item they rated."""

    item: Side
    curvature: np.ndarray
    gradient: np.ndarray

    @staticmethod
    def of(at: ChainState, name: str) -> "_Residuals":
        prior = at.model.prior_of[name]
        own, share = at.row_prior(prior), prior.means[0].design.values
        gradient = (own.scale * share)[:, None] * (prior.rows(at.values) - own.mean)
        return _Residuals(
            at.model.item, (own.scale * share**2).astype(SINGLE), gradient.astype(SINGLE)
        )

    def pairs(self, run: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the users and the items of a block's pairs, counting the items from its first."""
        starts, users, _ = self.item.history_groups
        counts = np.diff(starts[run.start : run.stop + 1])
        items = np.arange(len(counts), dtype=np.int32).repeat(counts)
        return frozen(users[starts[run.start] : starts[run.stop]]), frozen(items)

    def sums(self, run: slice) -> tuple[np.ndarray, np.ndarray]:
        (users, items), size = self.pairs(run), run.stop - run.start
        gram = groups.packed_gram(
            groups.group(users, items, len(self.curvature)), self.curvature, size
        )
        return gram, pair_sum(self.gradient, items, users, size)

    def after(self, run: slice, steps: np.ndarray) -> "_Residuals":
        moved = pair_sum(steps, *self.pairs(run), len(self.curvature))
        return self._replace(gradient=self.gradient - self.curvature[:, None] * moved)


def _scan(
    weights: np.ndarray, ratio: np.ndarray, noise: np.ndarray, relaxation: float, sums: Any
) -> np.ndarray:
    arrays = (np.array(x, SINGLE, order="C") for x in (*sums, weights, ratio, noise))
    return groups.regression_steps(*arrays, relaxation)
