"""The Gibbs sweep on sharded ratings, whose users' rows stay on the workers.

A sweep is one Dask task, which leads a `Team` of the shards' states. Most moves need only
`ShardedState`, since they draw from sums. The items' rows and the history weights have a second
form here.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np

from bayesmf.data import ShardedRatings
from bayesmf.distributed.executor import RemoteShards, RemoteSide
from bayesmf.distributed.team import Leader, Team
from bayesmf.inference.gibbs import Move, draws, sides
from bayesmf.inference.gibbs.state import SINGLE, ChainState
from bayesmf.kernels import groups, rows
from bayesmf.kernels.simd import aligned, frozen
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.means import MeanFunction
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Prior
from bayesmf.model.shards import ByUser, joined
from bayesmf.runtime.threads import blocks

RESTART = 25
"""After so many sweeps the shards start afresh from their rows, so no more are ever made again."""

MESSAGE = 1 << 22
"""The most numbers of the items' sums that a shard sends at a time."""

BLOCK = 256
"""The items whose history weights are drawn from one sum over the shards. Work and traffic grow
with it, and the number of rounds falls."""

_GROUPS = "values", "mean_terms"


def shards_of(model: Model) -> RemoteShards[Model]:
    """Return a shard for each thread, with its part of `Design.flat`, which it cannot work out."""
    flats = {}
    for side in model.sides:
        for mean in model.priors_of(side)[0].means:
            weights, shifts = mean.design.flat
            flats[mean.name] = side.other.marked(weights), side.marked(shifts)
    parts = cast(ShardedRatings, model.ratings).parts.reached().by_thread()
    return cast(RemoteSide, model.user).on(parts).map(_with_flats, model.detached(), flats)


def _with_flats(side: Side, detached: Model, flats: dict[str, Any]) -> Model:
    model = detached.on(side)
    for mean in (x for prior in model.priors for x in prior.means if x.name in flats):
        vars(mean.design)["flat"] = flats[mean.name]
    return model


class _Seed(NamedTuple):
    value: int


@dataclass(kw_only=True)
class ShardedState(ChainState):
    """``values`` and ``mean_terms`` lack whatever has a row for each user: the ``team`` has it.

    The tasks of `each` wait in a ``queue`` for the next `total`. Each takes along the arrays that
    have changed since they were ``sent``. A generator among a task's arguments becomes a stream of
    its own on each shard. The team moves on, so an earlier copy of the state cannot be used.
    """

    models: Any
    team: Any
    age: int = 0
    queue: tuple[bytes, ...] = ()
    sent: dict[str, State] = field(default_factory=lambda: {x: {} for x in _GROUPS})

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
        means = (mean for prior in model.priors for mean in prior.means)
        constants = [model, *model.sides, *model.prior_of.values(), *means]
        team = Team(models.map(_first_state, *theirs), constants)
        return cls(model, values, 0, mean_terms, accepted=whole.accepted, models=models, team=team)

    def whole(self) -> ChainState:
        values, mean_terms = joined(self.total(self.model.user, _rows))
        ordered = {name: (self.values | values)[name] for name in self.model.start()}
        return ChainState(
            self.model, ordered, 0, self.mean_terms | mean_terms, accepted=self.accepted
        )

    def plain(self) -> Self:
        if self.age + 1 < RESTART:
            return replace(super().plain(), age=self.age + 1)
        return self.of(self.models.rebalanced(), self.whole().plain())

    def lead(self, task: Callable[..., None], *arguments: Any) -> None:
        alone = replace(self, models=None, team=None)
        after, streams = self.team.run(partial(_lead, alone, task, arguments))
        vars(self).update(vars(after), models=self.models, team=self.team)
        for rng, stream in zip(_generators(arguments), streams, strict=True):
            rng.bit_generator.state = stream

    def each(self, axis: Axis, task: Callable[..., None], *arguments: Any) -> None:
        if axis is self.model.user:
            self.queue += (self._step(task, *arguments),)
        else:
            super().each(axis, task, *arguments)

    def total(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Any:
        if axis is not self.model.user:
            return super().total(axis, task, *arguments)
        steps, self.queue = [*self.queue, self._step(task, *arguments)], ()
        return self.team.ask(steps)

    def summed(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
        if axis is not self.model.user:
            return super().summed(axis, task, *arguments)
        self.each(axis, _hold, task, *arguments)
        return partial(self.total, axis, _evaluate)

    def in_turn(self, name: str, task: Callable[..., Any], *arguments: Any) -> None:
        """Like `each`, one shard after another. Each returns the items' mean term ``name``."""
        for k in range(self.total(self.model.user, _one)):
            self.mean_terms[name] = self.team.ask([self._step(task, *arguments)], k)

    def _step(self, task: Callable[..., Any], *arguments: Any) -> bytes:
        old, self.sent = self.sent, {x: dict(getattr(self, x)) for x in _GROUPS}
        changed = {
            group: {name: x for name, x in arrays.items() if old[group].get(name) is not x}
            for group, arrays in self.sent.items()
        }
        return pickle.dumps(partial(_on_shard, changed, task, _seeded(arguments)), 5)


@dataclass
class _Shard(ChainState):
    """It keeps the ``function`` of `summed`, and each block's last curvatures with their grams."""

    function: Any = None
    grams: dict[str, tuple[np.ndarray, dict[int, np.ndarray]]] = field(default_factory=dict)


def _lead(at: ShardedState, task: Any, arguments: tuple[Any, ...], leader: Leader) -> Any:
    at.team = leader
    task(at, *arguments)
    return at, [rng.bit_generator.state for rng in _generators(arguments)]


def _generators(arguments: tuple[Any, ...]) -> list[np.random.Generator]:
    return [x for x in arguments if isinstance(x, np.random.Generator)]


def _of_users(model: Model, arrays: State) -> dict[str, Any]:
    return {name: x for name, x in model.by_user(arrays).items() if isinstance(x, ByUser)}


def _seeded(arguments: tuple[Any, ...]) -> list[Any]:
    return [
        _Seed(int(x.integers(2**63))) if isinstance(x, np.random.Generator) else x
        for x in arguments
    ]


def _first_state(model: Model, values: State, mean_terms: State) -> ChainState:
    return _Shard(model, values, 0, mean_terms)


def _rows(at: ChainState) -> list[tuple[dict[str, Any], ...]]:
    return [(_of_users(at.model, at.values), _of_users(at.model, at.mean_terms))]


def _on_shard(changed: dict[str, State], task: Any, arguments: list[Any], at: _Shard) -> Any:
    at.values |= changed["values"]
    at.mean_terms |= changed["mean_terms"]
    first = int(at.model.user.run.start)
    own = (np.random.default_rng([x.value, first]) if type(x) is _Seed else x for x in arguments)
    return task(at, *own)


def _hold(at: _Shard, task: Callable[..., Any], *arguments: Any) -> None:
    at.function = task(at, *arguments)


def _evaluate(at: _Shard, x: Any) -> Any:
    return at.function(x)


def _one(_: ChainState) -> int:
    return 1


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
    new, priors = sides.whole_rows(at, side), sides.row_priors(at, side, rng)
    noise = rows.standard_normals(rng, new.shape)
    for run in blocks(side.size, MESSAGE // rows.packed_size(new.shape[1])):
        own = rows.RowPriors(priors.precision, *(x[run] for x in priors[1:]))
        sums = at.total(at.model.user, _item_sums, run)
        rows.draw_summed_rows(sums, own, new[run], noise[run], sides.RELAXATION * exact)
    sides.set_rows(at, side, new)


def _draw_users(at: ChainState, rng: Any, exact: bool) -> None:
    sides.draw_side("user", at, rng, exact)


def _item_sums(at: ChainState, run: slice) -> np.ndarray:
    side, width = at.model.item, at.model.score.width("item")
    sums = np.empty((run.stop - run.start, rows.packed_size(width)), SINGLE)
    rows.sum_rows(run.start, width, side.groups, sides.targets_of(at, side), sums)
    return sums


def _draw_weights(
    prior: Prior, mean: MeanFunction, at: ShardedState, rng: Any, exact: bool
) -> None:
    """Make the same scan as `draws.draw_weights`, for a history under independent columns.

    Within a block of items, it needs only the Gram matrix and the gradients.
    """
    if prior.block.axis.name != "user":
        at.in_turn(prior.block.name, _draw_users_weights, prior.block.name, rng, exact)
        return
    weights, unit, steps = mean.weights(at.values), prior.precisions(at.values)[1], []
    ratio = np.outer(*mean.prior.precisions(at.values)) / unit
    noise = rows.standard_normals(rng, weights.shape) / unit**0.5
    at.sum_rows(at.model.user, _residuals, prior.block.name)
    for run in blocks(len(weights), BLOCK):
        arrays = *at.total(at.model.user, _block_sums, run), weights[run], ratio[run], noise[run]
        single = (np.asarray(x, SINGLE, order="C") for x in arrays)
        steps.append(groups.regression_steps(*single, draws.RELAXATION * exact))
        at.each(at.model.user, _after_block, run, steps[-1])
    at.values[mean.name] = prior.block.unrows(weights + np.concatenate(steps))
    at.each(at.model.user, _move_means, prior.block.name)


def _draw_users_weights(at: ChainState, name: str, rng: Any, exact: bool) -> np.ndarray:
    prior = at.model.prior_of[name]
    draws.draw_weights(prior, prior.means[0], at, rng, exact)
    return at.mean_terms[name]


class _Residuals(NamedTuple):
    """``left`` is as in `groups.draw_regression`: ``weight * residuals``, and then the curvature.

    The blocks' ``grams`` last from sweep to sweep while the prior is held.
    """

    first: np.ndarray
    weight: np.ndarray
    curvature: np.ndarray
    left: np.ndarray
    grams: dict[int, np.ndarray]


def _residuals(at: _Shard, name: str) -> _Residuals:
    prior = at.model.prior_of[name]
    own, share = at.row_prior(prior), prior.means[0].design.values
    first = np.subtract(prior.rows(at.values), own.mean, dtype=SINGLE)
    weight, curvature = ((own.scale * share**k).astype(SINGLE) for k in (1, 2))
    if name not in at.grams or not np.array_equal(at.grams[name][0], curvature):
        at.grams = at.grams | {name: (curvature, {})}
    left = np.column_stack([weight[:, None] * first, curvature])
    left = left if prior.block.width == 1 else aligned(left)
    return _Residuals(first, weight[:, None], curvature, left, at.grams[name][1])


def _block_sums(at: ChainState, run: slice) -> tuple[np.ndarray, np.ndarray]:
    (first, _, curvature, left, grams), size = at.row_sums, run.stop - run.start
    starts, users, _ = at.model.item.history_groups
    starts, sums = starts[run.start : run.stop + 1], np.empty((size, left.shape[1]), SINGLE)
    if run.start not in grams:
        items = np.arange(size, dtype=np.int32).repeat(np.diff(starts))
        by_user = groups.group(frozen(users[starts[0] : starts[-1]]), frozen(items), len(left))
        grams[run.start] = groups.packed_gram(by_user, curvature, size)
    for ends, out in zip(pairwise(starts.tolist()), sums, strict=True):
        groups.sum_members(left, users, None, *ends, out)
    return grams[run.start], sums[:, : first.shape[1]].copy()


def _after_block(at: ChainState, run: slice, steps: np.ndarray) -> None:
    (starts, users, _), left = at.model.item.history_groups, at.row_sums.left
    ends = pairwise(starts[run.start : run.stop + 1].tolist())
    for (start, end), change in zip(ends, aligned(np.pad(-steps, [(0, 0), (0, 1)])), strict=True):
        groups.move_members(left, steps.shape[1], users, None, start, end, change)


def _move_means(at: ChainState, name: str) -> None:
    (first, weight, _, left, _), at.row_sums = at.row_sums, None
    at.mean_terms[name] = at.mean_terms[name] + (first - left[:, : first.shape[1]] / weight)
