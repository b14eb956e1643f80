"""Run Gibbs chains side by side, and keep their draws within the memory there is."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.distributed import cluster
from bayesmf.distributed.gibbs import ShardedState, for_shards, shards_of
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.chain import STATS, Chain, chains_in, copy_draws, group_of
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import dispersed, resumed, start
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.runtime.progress import deferred_interrupt, fitting, progress_bar
from bayesmf.runtime.threads import in_parallel

type Watcher = Callable[[Callable[[], Draws]], None]
"""Called between sweeps, with a function for the draws so far. They hold until the next sweep."""

_WORTH_THREADS = 20_000
"""With fewer ratings a sweep is mostly Python, and chains on threads only hold each other up."""


class _Run:
    """Chains that move in step, and the arrays that their draws are kept in.

    While the priors' parameters are being tuned, there is one chain.
    """

    def __init__(self, model: Model, plan: Plan, chains: list[Chain]) -> None:
        self.model, self.plan = model, plan
        self.store = {
            name: np.empty((plan.chains, plan.kept, *np.shape(x)), np.float32)
            for name, x in chains[0].at.values.items()
        }
        self._shards = shards_of(model) if model.is_sharded else None
        self._take(chains)

    def _take(self, chains: list[Chain]) -> None:
        self.chains = chains
        if self._shards:
            for chain in chains:
                chain.at = ShardedState.of(self._shards, chain.at)

    @property
    def sweeps(self) -> int:
        return self.chains[0].sweeps

    @property
    def end(self) -> int:
        """The number of sweeps at which these chains fork, or have finished."""
        tuning = self.plan.tuning or 0
        return tuning if self.sweeps < tuning else self.plan.sweeps

    def part(self, chain: int) -> State:
        return {name: array[chain] for name, array in self.store.items()}

    def advance(self, stop: Any, after_sweep: Callable[[], object] = lambda: None) -> None:
        """Sweep until the `end`, or until ``stop`` is set."""
        held = self.model.hyperparameters if self.plan.holds(self.sweeps) else ()
        moves, end = gibbs.moves(self.model, held), self.end
        moves = for_shards(moves) if self._shards else moves
        parts = list(map(self.part, range(len(self.chains))))
        while self.sweeps < end:
            in_parallel(
                lambda k: self.chains[k].advance(moves, self.plan, parts[k]),
                range(len(self.chains)),
                worthwhile=len(self.model.ratings) >= _WORTH_THREADS,
            )
            after_sweep()
            if stop.is_set():
                break

    def fork_if_tuned(self) -> None:
        if self.chains[0].averages and self.sweeps == self.plan.tuning:
            self._take(self.chains[0].forked(self.plan))

    def double(self) -> None:
        for k, chain in enumerate(self.chains):
            chain.halve(self.part(k))
        self.plan = self.plan.doubled()

    def _priors(self) -> str:
        """Return what has become of the priors' parameters."""
        if self.plan.tuning is None:
            return "sampled"
        if self.sweeps < self.plan.tuning or self.chains[0].averages:
            return "tuning"
        return "tuned" if self.model.hyperparameters else "none"

    def draws(self, *, goes_on: bool = False) -> Draws:
        """Label what has been kept. After Ctrl-C, that is the draws that all warm chains made."""
        chains = self.chains
        if not any(chain.stats for chain in chains):  # where a warm-up stands beats nothing
            chains = [replace(chain, stats=[], new_rows=[]) for chain in chains]
            for k, chain in enumerate(chains):
                chain.keep(self.part(k))
        used = [k for k, chain in enumerate(chains) if chain.stats]
        made = min(len(chains[k].stats) for k in used)
        stats = {
            name: (("chain", "draw"), [[row[n] for row in chains[k].stats[:made]] for k in used])
            for n, name in enumerate(STATS)
        }
        values = {
            name: array[: len(used), :made] if goes_on else _first_draws(array, used, made)
            for name, array in self.store.items()
        }
        facts = {"sweeps": min(chains[k].sweeps for k in used), "hyperparameters": self._priors()}
        return Draws(
            FactorPredictor.from_draws(
                self.model, values, [chains[k].new_rows[:made] for k in used]
            ),
            xr.Dataset(stats, {"chain": np.arange(len(used)), "draw": np.arange(made)}, facts),
            not goes_on and all(chain.sweeps == self.plan.sweeps for chain in chains),
            group_of(self.model, self.plan, chains),
        )


def run_gibbs(
    model: Model,
    plan: Plan,
    rng: np.random.Generator,
    label: str,
    *,
    needs_more: Callable[[Draws], bool] = lambda _: False,
    last: xr.Dataset | None = None,
    earlier: Record | None = None,
    watcher: Watcher = lambda _: None,
) -> Draws:
    """Sample until done or interrupted.

    The run is doubled while it has `Plan.growth` left, and ``needs_more`` says yes to its draws.
    It continues an ``earlier`` run of the same model exactly, if one is given. Otherwise new
    chains start from the ``last`` draws of a fit to similar ratings, or from a rough fit.
    """
    plan.check_memory(model, may_thin=earlier is None)
    if earlier is None:
        run = _Run(model, plan, _started(model, plan, rng, last))
    else:
        run = _Run(model, plan, chains_in(earlier, model))
        copy_draws(earlier, run.store)
    while True:
        local = plan.client is None
        was_stopped = _locally(run, label, watcher) if local else _on_cluster(run, label)
        with deferred_interrupt() as stop:
            draws = run.draws()
            if was_stopped or run.plan.growth == 1:
                return draws
            if not needs_more(draws):
                run.plan = replace(run.plan, growth=1)
                return run.draws()
            if stop.is_set():
                return draws
            run.double()


def _started(
    model: Model, plan: Plan, rng: np.random.Generator, last: xr.Dataset | None
) -> list[Chain]:
    streams = rng.spawn(1 if plan.tuning else plan.chains)
    if last is not None:
        return [
            Chain(ChainState(model, resumed(model, last, k, x)), x) for k, x in enumerate(streams)
        ]
    rough = start(model, rng)
    return [Chain(ChainState(model, dispersed(model, rough, own)), own) for own in streams]


def _locally(run: _Run, label: str, watcher: Watcher) -> bool:
    """Run the chains on threads, and return whether Ctrl-C was pressed."""
    left = run.plan.sweeps - run.sweeps
    with progress_bar(label, left, run.plan.progress) as bar, deferred_interrupt() as stop:

        def after_sweep() -> None:
            bar.update()
            watcher(partial(run.draws, goes_on=True))

        while run.sweeps < run.plan.sweeps and not stop.is_set():
            run.fork_if_tuned()
            run.advance(stop, after_sweep)
    return stop.is_set()


def _on_cluster(run: _Run, label: str) -> bool:
    """Like `_locally`, with each chain as a task."""
    was_stopped, had = False, len(run.chains[0].stats)
    while run.sweeps < run.plan.sweeps and not was_stopped:
        run.fork_if_tuned()
        shared, count = (replace(run.plan, client=None), run.chains), len(run.chains)
        with progress_bar(label, count, run.plan.progress) as bar:
            results, was_stopped = cluster.run_stoppable(
                run.plan.client, _run_one, shared, range(count), bar.update
            )
        for k, (chain, new) in enumerate(results):
            run.chains[k], chain.at.model = chain, run.model
            for name, array in run.part(k).items():
                array[had : len(chain.stats)] = new.pop(name)
    return was_stopped


def _run_one(stop: Any, shared: tuple[Plan, list[Chain]], number: int) -> tuple[Chain, State]:
    """Return a chain at the `_Run.end`, less its model, and its new draws."""
    plan, model = shared[0], shared[1][number].at.model
    chain = deepcopy(shared[1][number], {id(model): model})
    run, had = _Run(model, replace(plan, chains=1), [chain]), len(chain.stats)
    with fitting:
        run.advance(stop)
    chain.at = replace(chain.at, model=model.detached(), working=ChainState.working)
    return chain, {name: array[had : len(chain.stats)] for name, array in run.part(0).items()}


def _first_draws(array: np.ndarray, chains: list[int], kept: int) -> np.ndarray:
    """Return ``array[chains, :kept]`` as a contiguous array, in the memory that it already has."""
    if array.shape[:2] == (len(chains), kept):
        return array
    flat = array.reshape(-1, *array.shape[2:])
    for at, (chain, draw) in enumerate(product(chains, range(kept))):
        flat[at] = array[chain, draw]
    return flat[: len(chains) * kept].reshape(len(chains), kept, *array.shape[2:])
