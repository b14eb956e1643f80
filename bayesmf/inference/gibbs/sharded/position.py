"""A chain's position, with the users' part of it on the workers.

Each step is a Dask task that makes a shard's next state from its last, and carries all else that it
needs, seeds included. So Dask can repeat the steps of a shard that is lost with its worker.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from bayesmf.data import ShardedRatings
from bayesmf.data.distributed.parts import Part
from bayesmf.inference.gibbs.position import Position
from bayesmf.model.blocks import Axis
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster, threads

RESTART = 25
"""After so many sweeps the shards start afresh from their rows, and Dask forgets their steps."""


class Held(NamedTuple):
    """The model on one shard. Dask cannot weigh that, so its ratings are beside it as ballast."""

    spec: Spec
    part: Part


def shard_specs(spec: Spec) -> list[Any]:
    """Return a future of each shard's `Held`. Chains share them."""
    ratings = cast(ShardedRatings, spec.layout.ratings)
    factors = (spec.priors_of(side)[0] for side in spec.layout.sides)
    flat = {x.spread.block.name: x.design.flat for prior in factors for x in prior.shifts}
    whole = cluster.send(ratings.parts[0].client, (spec, flat))
    return [
        site.submit(partial(_held, run), whole)
        for site, run in zip(cluster.sites(ratings.parts), ratings.runs, strict=True)
    ]


def _held(run: slice, part: Part, whole: tuple[Spec, dict[str, Any]]) -> Held:
    """A shard cannot work out `Design.flat` from its own ratings, so it takes its part of that."""
    spec, flat = whole[0].on_shard(part, run), whole[1]
    for _, design, spread in (x for prior in spec.priors for x in prior.shifts):
        if found := flat.get(spread.block.name):
            vars(design)["flat"] = found[0][design.side.facing.run], found[1][design.side.run]
    return Held(spec, part)


class _Seed(NamedTuple):
    value: int


@dataclass(kw_only=True)
class ShardedPosition(Position):
    """``values`` and ``shifts`` lack whatever has a row for each user: that is in ``states``.

    A generator among a task's arguments becomes a stream of its own on each shard.
    """

    spec: Spec
    sites: list[cluster.Site]
    states: list[Any]
    age: int = 0
    sent: dict[tuple[str, str], tuple[np.ndarray, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec, held: list[Any], whole: Position) -> Self:
        """Send each shard its users' part of a position."""
        shifts = {x.block.name: whole.shift(x) for x in spec.priors if x.shifts}
        groups = {"values": whole.values, "shifts": shifts}
        sites, states = cluster.sites(held), []
        for site, run in zip(sites, spec.layout.shards.users, strict=True):
            state = {
                group: {name: x[run] for name, x in _of_users(spec, arrays).items()}
                for group, arrays in groups.items()
            }
            states.append(site.submit(partial(_beside, state)))
        values, shifts = (
            {name: x for name, x in arrays.items() if not _is_of(spec, name, "user")}
            for arrays in groups.values()
        )
        return cls(values, shifts=shifts, stats=whole.stats, spec=spec, sites=sites, states=states)

    def whole(self) -> Position:
        parts = cluster.gather(self.map(_rows))
        values, shifts = (
            {name: np.concatenate([part[name] for part in group]) for name in group[0]}
            for group in zip(*parts, strict=True)
        )
        joined = self.values | values
        ordered = {name: joined[name] for name in self.spec.start(np.random.default_rng(0))}
        return Position(ordered, shifts=self.shifts | shifts, stats=self.stats)

    def plain(self) -> Self:
        if self.age + 1 < RESTART:
            return replace(super().plain(), age=self.age + 1)
        return self.of(self.spec, [site.future for site in self.sites], self.whole().plain())

    def each(self, spec: Spec, axis: Axis, task: Callable[..., None], *arguments: Any) -> None:
        if axis is not spec.layout.user:
            return super().each(spec, axis, task, *arguments)
        self.states = self.map(partial(_next_state, task), *arguments)
        return None

    def total(self, spec: Spec, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Any:
        if axis is not spec.layout.user:
            return super().total(spec, axis, task, *arguments)
        return cluster.add_up(self.map(task, *arguments)).result()

    def summed(
        self, spec: Spec, axis: Axis, task: Callable[..., Any], *arguments: Any
    ) -> Callable[[Any], Any]:
        if axis is not spec.layout.user:
            return super().summed(spec, axis, task, *arguments)
        functions = self.map(task, *arguments)

        def total(x: Any) -> Any:
            return cluster.add_up(self.apply(partial(_call, x), functions)).result()

        return total

    def map(self, task: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return a future of the task's result on each shard. No state changes."""
        return [self._start(k, task, arguments) for k in range(len(self.sites))]

    def apply(self, task: partial[Any], results: list[Any], *futures: Any) -> list[Any]:
        """Start ``task(held, result, *futures)`` on each shard, for its result of a `map`."""
        return [x.submit(task, y, *futures) for x, y in zip(self.sites, results, strict=True)]

    def in_turn(self, task: Callable[..., Any], carried: Any, *arguments: Any) -> Any:
        """Like `each`, one shard after another. A task returns the next one's last argument."""
        carried, self.states = cluster.send(self.states[0].client, carried), list(self.states)
        for k, site in enumerate(self.sites):
            both = self._start(k, partial(_state_and_result, task), arguments, carried)
            self.states[k], carried = (site.submit(partial(_pick, x), both) for x in range(2))
        return carried.result()

    def _start(
        self, k: int, task: Callable[..., Any], arguments: tuple[Any, ...], *futures: Any
    ) -> Any:
        small: State = {}
        large: dict[str, Any] = {"values": {}, "shifts": {}}
        for group, sent in large.items():
            for name, value in getattr(self, group).items():
                if np.ndim(value) and _is_of(self.spec, name, "item"):
                    sent[name] = self._sent((group, name), value)
                elif group == "values":
                    small[name] = value
        own = [
            _Seed(int(x.integers(2**63))) if isinstance(x, np.random.Generator) else x
            for x in arguments
        ]
        bound = partial(_on_shard, task, own, small)
        return self.sites[k].submit(bound, self.states[k], large, *futures)

    def _sent(self, key: tuple[str, str], value: np.ndarray) -> Any:
        """Return a future of an array, which goes to each worker once."""
        if self.sent.get(key, (None,))[0] is not value:
            self.sent[key] = value, cluster.send(self.states[0].client, value)
        return self.sent[key][1]


def _is_of(spec: Spec, name: str, side: str) -> bool:
    return spec.dims.get(name, ())[:1] == (side,)


def _of_users(spec: Spec, arrays: State) -> State:
    return {name: x for name, x in arrays.items() if _is_of(spec, name, "user") and np.ndim(x)}


def _beside[T](value: T, _: Held) -> T:
    return value


def _pick(at: int, _: Held, results: tuple[Any, ...]) -> Any:
    return results[at]


def _call(x: Any, _: Held, function: Callable[[Any], Any]) -> Any:
    with threads.alone():
        return function(x)


def _on_shard(
    task: Callable[..., Any],
    arguments: list[Any],
    small: State,
    held: Held,
    state: dict[str, Any],
    large: dict[str, State],
    *results: Any,
) -> Any:
    values, shifts = (
        {name: cluster.usual(x) for name, x in arrays.items()}
        for arrays in (small | large["values"] | state["values"], large["shifts"] | state["shifts"])
    )
    at = Position(values, shifts=shifts).following()
    vars(at).update({name: x for name, x in state.items() if name not in _PER_TASK})
    given = [np.random.default_rng(x.value) if isinstance(x, _Seed) else x for x in arguments]
    with threads.alone():
        return task(held.spec, at, *given, *results)


_PER_TASK = "values", "shifts", "stats", "weights"


def _rows(spec: Spec, at: Position) -> tuple[State, State]:
    return _of_users(spec, at.values), _of_users(spec, at.shifts)


def _state_and_result(
    task: Callable[..., Any], spec: Spec, at: Position, *arguments: Any
) -> tuple[dict[str, Any], Any]:
    result, (values, shifts) = task(spec, at, *arguments), _rows(spec, at)
    return vars(at) | {"values": values, "shifts": shifts}, result


def _next_state(task: Callable[..., None], *arguments: Any) -> dict[str, Any]:
    return _state_and_result(task, *arguments)[0]
