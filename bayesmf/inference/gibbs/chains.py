"""Run Gibbs chains side by side, and keep their draws within the memory there is."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.populations import Populations
from bayesmf.inference import labelling
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sweeps import Move
from bayesmf.inference.start import dispersed, resumed, start
from bayesmf.model.part import State
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster, memory, options
from bayesmf.runtime.progress import deferred_interrupt, fitting, progress_bar
from bayesmf.runtime.threads import in_parallel

LONGEST = 4
"""How many times its planned length a run may become. It is a power of two."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `FactorModel.sample`."""

    draws: int
    tune: int
    chains: int
    thin: int
    progress: bool | None
    client: Any = None

    def __post_init__(self) -> None:
        options.whole("draws", self.draws)
        options.whole("tune", self.tune, 0)
        options.whole("chains", self.chains)
        options.whole("thin", self.thin, 1, self.draws)
        cluster.check(self.client)

    @property
    def kept(self) -> int:
        return self.draws // self.thin

    @property
    def sweeps(self) -> int:
        return self.tune + self.kept * self.thin

    def check_memory(self, spec: Spec) -> None:
        """Refuse a run whose draws cannot fit, and name the ``thin`` with which they would."""
        layout, entries = spec.layout, spec.entries
        a_draw = 4 * (entries + layout.user.size + layout.item.size) + 96 * layout.rank**2
        working = self.chains * (40 * entries + 12 * len(layout.ratings)) + 24 * len(layout.ratings)
        if self.client is not None:  # the chains work elsewhere, and their draws are joined here
            a_chain = working / self.chains + a_draw * self.kept
            if a_chain > (allowed := cluster.worker_memory(self.client)):
                raise DataError(
                    f"A chain of {self.kept:,} draws would need {a_chain / 1e9:,.1f} GB of memory, "
                    f"and a worker is allowed {allowed / 1e9:,.1f} GB. Raise thin=, lower the rank "
                    "or use larger workers."
                )
            a_draw, working = 2 * a_draw, 0
        # The margin keeps the advice good when free memory has dropped a little by the next try.
        room = int((0.9 * memory.free_memory() - working) // (a_draw * self.chains))
        cure = "Use a lower rank or fewer chains."
        if room >= 1:
            cure = f"Pass thin={-(-self.draws // room)} to keep fewer of them."
        size = working + a_draw * self.chains * self.kept
        memory.room_for(size, f"Keeping {self.chains} x {self.kept:,} draws", cure)


class Draws(NamedTuple):
    """What a sampler returns."""

    predictor: FactorPredictor
    stats: xr.Dataset
    finished: bool


@dataclass
class _Chain:
    """Where a chain stands after so many ``sweeps``, and what it has kept beside its draws."""

    position: Position
    rng: np.random.Generator
    sweeps: int = 0
    stats: list[dict[str, float]] = field(default_factory=list)
    populations: list[Populations] = field(default_factory=list)

    def advance(self, spec: Spec, moves: list[Move], plan: Plan, store: State) -> None:
        due, settled = sweeps.due(moves, self.sweeps), sweeps.is_settled(self.sweeps, plan.tune)
        self.position = sweeps.sweep(spec, due, self.position, self.rng, settled=settled)
        self.sweeps += 1
        if self.sweeps > plan.tune and (self.sweeps - plan.tune) % plan.thin == 0:
            self.keep(spec, store)

    def keep(self, spec: Spec, store: State) -> None:
        values, shifts = self.position.values, self.position.shifts
        for name, array in store.items():
            array[len(self.stats)] = values[name]
        self.populations.append(labelling.populations(spec, values, shifts))
        self.stats.append(self.position.stats)

    def halve(self, store: State) -> None:
        """Forget every other draw."""
        self.stats, self.populations = self.stats[1::2], self.populations[1::2]
        for array, draw in product(store.values(), range(len(self.stats))):
            array[draw] = array[2 * draw + 1]


def run_gibbs(
    spec: Spec,
    plan: Plan,
    rng: np.random.Generator,
    label: str,
    needs_more: Callable[[Draws, int], bool] = lambda *_: False,
    last: xr.Dataset | None = None,
) -> Draws:
    """Sample until done or interrupted.

    ``needs_more`` is given the draws, and how many times as long the run may still become. While it
    says yes, ``draws`` and ``thin`` are doubled, so the run keeps as many draws as it planned to.
    Chains go on from the ``last`` draws of an earlier fit, if those are given.
    """
    plan.check_memory(spec)
    chains = _started(spec, plan.chains, rng, last)
    store = _store(chains[0].position.values, plan.chains, plan.kept)
    parts = [{name: array[k] for name, array in store.items()} for k in range(plan.chains)]
    run, room = _locally if plan.client is None else _on_cluster, LONGEST
    while True:
        was_stopped = run(spec, plan, chains, parts, label)
        with deferred_interrupt() as stop:
            is_whole = all(chain.sweeps == plan.sweeps for chain in chains)
            draws = _draws(spec, chains, store, parts, finished=is_whole)
            if was_stopped or room == 1 or not needs_more(draws, room) or stop.is_set():
                return draws
            for chain, part in zip(chains, parts, strict=True):
                chain.halve(part)
        plan, room = replace(plan, draws=2 * plan.kept * plan.thin, thin=2 * plan.thin), room // 2


def _started(
    spec: Spec, count: int, rng: np.random.Generator, last: xr.Dataset | None
) -> list[_Chain]:
    if last is not None:
        return [
            _Chain(Position(resumed(spec, last, k, x)), x) for k, x in enumerate(rng.spawn(count))
        ]
    rough = start(spec, rng)
    return [_Chain(Position(dispersed(spec, rough, own)), own) for own in rng.spawn(count)]


def _store(like: State, *leading: int) -> State:
    return {name: np.empty((*leading, *np.shape(x)), np.float32) for name, x in like.items()}


def _draws(
    spec: Spec, chains: list[_Chain], store: State, parts: list[State], *, finished: bool
) -> Draws:
    """Label what has been kept. After Ctrl-C, that is the draws which all warm chains have made."""
    if not any(chain.stats for chain in chains):  # where a warm-up stands is better than nothing
        for chain, part in zip(chains, parts, strict=True):
            chain.keep(spec, part)
    used = [k for k, chain in enumerate(chains) if chain.stats]
    made = min(len(chains[k].stats) for k in used)
    stats = {
        name: (("chain", "draw"), [[row[name] for row in chains[k].stats[:made]] for k in used])
        for name in sweeps.STATS
    }
    values = {name: _first_draws(array, used, made) for name, array in store.items()}
    return Draws(
        labelling.predictor(spec, values, [chains[k].populations[:made] for k in used]),
        xr.Dataset(stats, {"chain": np.arange(len(used)), "draw": np.arange(made)}),
        finished,
    )


def _run(
    spec: Spec,
    plan: Plan,
    chains: list[_Chain],
    parts: list[State],
    stop: Any,
    after_sweep: Callable[[], object] = lambda: None,
) -> None:
    """Run chains in step, until they are done or ``stop`` is set."""
    moves = sweeps.moves(spec)
    while chains[0].sweeps < plan.sweeps:
        in_parallel(lambda k: chains[k].advance(spec, moves, plan, parts[k]), range(len(chains)))
        after_sweep()
        if stop.is_set():
            break


def _locally(spec: Spec, plan: Plan, chains: list[_Chain], parts: list[State], label: str) -> bool:
    """Run the chains on threads, and return whether Ctrl-C was pressed."""
    left = plan.sweeps - chains[0].sweeps
    with progress_bar(label, left, plan.progress) as bar, deferred_interrupt() as stop:
        _run(spec, plan, chains, parts, stop, bar.update)
    return stop.is_set()


def _on_cluster(
    spec: Spec, plan: Plan, chains: list[_Chain], parts: list[State], label: str
) -> bool:
    """Like `_locally`, with each chain as a task. Ctrl-C tells them to stop."""
    from distributed import Event

    stop, had = Event(client=plan.client), len(chains[0].stats)
    shared = spec, replace(plan, client=None), chains
    futures = cluster.start(plan.client, partial(_run_one, stop.name), shared, range(plan.chains))
    try:
        with progress_bar(label, plan.chains, plan.progress) as bar:
            results = cluster.gather(futures, bar.update)
    except KeyboardInterrupt:
        stop.set()
        results = cluster.gather(futures)
    except Exception:
        stop.set()
        raise
    for k, (chain, new) in enumerate(results):
        chains[k] = chain
        for name, array in parts[k].items():
            array[had : len(chain.stats)] = new.pop(name)
    return stop.is_set()


def _run_one(
    stop: str, shared: tuple[Spec, Plan, list[_Chain]], number: int
) -> tuple[_Chain, State]:
    """Return a chain at the end of its run, and its new draws."""
    from distributed import Event

    spec, plan, chains = shared
    chain = deepcopy(chains[number])
    store, had = _store(chain.position.values, plan.kept), len(chain.stats)
    with fitting:
        _run(spec, plan, [chain], [store], Event(stop))
    return chain, {name: array[had : len(chain.stats)] for name, array in store.items()}


def _first_draws(array: np.ndarray, chains: list[int], kept: int) -> np.ndarray:
    """Return ``array[chains, :kept]`` as a contiguous array, in the memory that it already has."""
    if array.shape[:2] == (len(chains), kept):
        return array
    flat = array.reshape(-1, *array.shape[2:])
    for at, (chain, draw) in enumerate(product(chains, range(kept))):
        flat[at] = array[chain, draw]
    return flat[: len(chains) * kept].reshape(len(chains), kept, *array.shape[2:])
