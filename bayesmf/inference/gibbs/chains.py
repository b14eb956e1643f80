"""Run Gibbs chains side by side, and keep their draws within the memory there is."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.populations import Populations
from bayesmf.inference import labelling
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.start import dispersed, start
from bayesmf.model.part import State
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster, memory, options
from bayesmf.runtime.progress import deferred_interrupt, fitting, progress_bar
from bayesmf.runtime.threads import in_parallel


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


class _Chain:
    """A state, its own random stream, and what has been kept of it."""

    def __init__(self, spec: Spec, rough: State, rng: np.random.Generator) -> None:
        self.spec, self.moves, self.rng = spec, sweeps.moves(spec), rng
        self.position = Position(dispersed(spec, rough, rng))
        self.stats: list[dict[str, float]] = []
        self.populations: list[Populations] = []

    def advance(self, done: int, tune: int) -> None:
        due, settled = sweeps.due(self.moves, done), sweeps.is_settled(done, tune)
        self.position = sweeps.sweep(self.spec, due, self.position, self.rng, settled=settled)

    def keep(self, store: State) -> None:
        for name, array in store.items():
            array[len(self.stats)] = self.position.values[name]
        self.populations.append(
            labelling.populations(self.spec, self.position.values, self.position.shifts)
        )
        self.stats.append(self.position.stats)


class _Kept(NamedTuple):
    """Chains that each ``made`` so many draws. Arrays start with a chain axis and a draw axis."""

    draws: State
    populations: list[list[Populations]]
    stats: list[list[dict[str, float]]]
    made: int


def run_gibbs(spec: Spec, plan: Plan, rng: np.random.Generator, label: str) -> Draws:
    """Sample until done or interrupted."""
    plan.check_memory(spec)
    if plan.client is not None:
        kept = _on_cluster(spec, plan, rng, label)
    else:
        with progress_bar(label, plan.sweeps, plan.progress) as bar, deferred_interrupt() as stop:
            kept = _run(spec, plan, rng, range(plan.chains), stop, bar.update)
    stats = {
        name: (("chain", "draw"), [[row[name] for row in chain] for chain in kept.stats])
        for name in sweeps.STATS
    }
    chains, draws = len(kept.stats), len(kept.stats[0])
    return Draws(
        labelling.predictor(spec, kept.draws, kept.populations),
        xr.Dataset(stats, {"chain": np.arange(chains), "draw": np.arange(draws)}),
        finished=kept.made == plan.kept and chains == plan.chains,
    )


def _run(
    spec: Spec,
    plan: Plan,
    rng: np.random.Generator,
    numbers: Sequence[int],
    stop: Any,
    after_sweep: Callable[[], object] = lambda: None,
) -> _Kept:
    """Run the chains with these numbers in step, until they are done or ``stop`` is set."""
    rough, streams = start(spec, rng), rng.spawn(plan.chains)
    chains = [_Chain(spec, rough, streams[k]) for k in numbers]
    store = {
        name: np.empty((len(chains), plan.kept, *np.shape(value)), np.float32)
        for name, value in rough.items()
    }
    parts = [{name: array[k] for name, array in store.items()} for k in range(len(chains))]

    def advance(k: int) -> None:
        chains[k].advance(done, plan.tune)
        if done >= plan.tune and (done + 1 - plan.tune) % plan.thin == 0:
            chains[k].keep(parts[k])

    for done in range(plan.sweeps):  # noqa: B007  (`advance` reads it)
        in_parallel(advance, range(len(chains)))
        after_sweep()
        if stop.is_set():
            break
    if not (made := len(chains[0].stats)):  # where a warm-up stands is better than nothing
        for chain, part in zip(chains, parts, strict=True):
            chain.keep(part)
    return _Kept(
        {name: _first_draws(array, max(made, 1)) for name, array in store.items()},
        [chain.populations for chain in chains],
        [chain.stats for chain in chains],
        made,
    )


def _on_cluster(spec: Spec, plan: Plan, rng: np.random.Generator, label: str) -> _Kept:
    """Run each chain as a task. Ctrl-C tells them to stop, and keeps those that had warmed up."""
    from distributed import Event

    stop = Event(client=plan.client)
    shared = spec, replace(plan, client=None), rng
    futures = cluster.start(plan.client, partial(_run_one, stop.name), shared, range(plan.chains))
    try:
        with progress_bar(label, plan.chains, plan.progress) as bar:
            chains = cluster.gather(futures, bar.update)
    except KeyboardInterrupt:
        stop.set()
        chains = cluster.gather(futures)
    except Exception:
        stop.set()
        raise
    chains = [chain for chain in chains if chain.made] or chains
    made = min(chain.made for chain in chains)
    first = slice(max(made, 1))
    return _Kept(
        # Each chain's array is let go as soon as it has been copied.
        {
            name: np.concatenate([chain.draws.pop(name)[:, first] for chain in chains])
            for name in list(chains[0].draws)
        },
        [chain.populations[0][first] for chain in chains],
        [chain.stats[0][first] for chain in chains],
        made,
    )


def _run_one(stop: str, shared: tuple[Spec, Plan, np.random.Generator], number: int) -> _Kept:
    from distributed import Event

    spec, plan, rng = shared
    with fitting:
        return _run(spec, plan, deepcopy(rng), [number], Event(stop))


def _first_draws(array: np.ndarray, kept: int) -> np.ndarray:
    """Return ``array[:, :kept]`` as one contiguous array, in the memory that it already has."""
    chains, planned, *shape = array.shape
    flat = array.reshape(chains * planned, *shape)
    if kept < planned:
        for chain, draw in np.ndindex(chains, kept):
            flat[chain * kept + draw] = flat[chain * planned + draw]
    return flat[: chains * kept].reshape(chains, kept, *shape)
