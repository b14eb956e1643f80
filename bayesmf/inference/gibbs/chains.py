"""Run Gibbs chains side by side, keep their draws, and save them so that they go on exactly.

Where the priors' parameters are tuned, one chain draws them through most of the warm-up. They are
then held at the average of their last draws (empirical Bayes), and all the chains fork from there.

Draws are kept in single precision, and a chain's running sums have their own rounding. So what is
saved is each `ChainState` bit for bit, with its random stream.
"""

import io
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.distributed import cluster
from bayesmf.distributed.gibbs import ShardedState, for_shards, shards_of
from bayesmf.errors import DataError
from bayesmf.fit.factors import FactorPredictor, NewRows, new_rows_of
from bayesmf.fit.record import STATE, Record
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.draws import misfit
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import dispersed, resumed, start
from bayesmf.model.blocks import SIDES
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.runtime.progress import deferred_interrupt, fitting, progress_bar
from bayesmf.runtime.threads import in_parallel

AVERAGED = 10
"""The most draws that a held parameter is the average of. Over more, the factors would turn."""

_RECOVERY = 20
"""The sweeps that a chain needs to forget that its rows were scattered."""


STATS = ("data_log_density", "train_rmse", "row_acceptance_rate")


@dataclass
class Chain:
    """Where a chain stands after so many ``sweeps``, and what it has kept beside its draws.

    ``averages`` holds what the draws so far add to each parameter's held value.
    """

    at: ChainState
    rng: np.random.Generator
    sweeps: int = 0
    stats: list[tuple[float, ...]] = field(default_factory=list)
    new_rows: list[NewRows] = field(default_factory=list)
    averages: State = field(default_factory=dict)

    def advance(self, moves: list[gibbs.Move], plan: Plan, store: State) -> None:
        model, exact = self.at.model, gibbs.is_exact(self.sweeps, plan.tune)
        if plan.tuning:  # the fork scatters the rows again
            exact &= (
                not plan.tuning
                <= self.sweeps
                < min(plan.tuning, plan.tune - _RECOVERY) + gibbs.BOLD
            )
        self.at = gibbs.sweep(gibbs.due(moves, self.sweeps), self.at, self.rng, exact=exact).plain()
        self.sweeps += 1
        if plan.tuning:
            count = min(AVERAGED, 1 + plan.tuning // 10)
            for name in model.hyperparameters if 0 <= plan.tuning - self.sweeps < count else ():
                value = self.at.values[name]
                value = 1 / value if _is_precision(model, name) else value
                self.averages[name] = self.averages.get(name, 0) + value / count
        if self.sweeps > plan.tune and (self.sweeps - plan.tune) % plan.thin == 0:
            self.keep(store)

    def forked(self, plan: Plan) -> list["Chain"]:
        """Return the plan's chains, which start from this one's tuned values."""
        whole, model = self.at.whole(), self.at.model
        held = {x: 1 / y if _is_precision(model, x) else y for x, y in self.averages.items()}
        values, chains = whole.values | held, []
        scatter = plan.chains > 1 and plan.tune - self.sweeps >= _RECOVERY
        for rng in map(np.random.default_rng, self.rng.integers(2**63, size=plan.chains)):
            own = dispersed(model, values, rng) if scatter else values
            chains.append(
                Chain(ChainState(model, own, 0, whole.mean_terms).plain(), rng, self.sweeps)
            )
        return chains

    def keep(self, store: State) -> None:
        whole, model = self.at.whole(), self.at.model
        for name, array in store.items():
            array[len(self.stats)] = whole.values[name]
        self.new_rows.append(new_rows_of(model, whole.values, whole.mean_terms))
        density, squares = self.at.total(model.user, misfit)
        self.stats.append((density, np.sqrt(squares / len(model.ratings)), self.at.accepted))


def _is_precision(model: Model, name: str) -> bool:
    """Return whether each entry is one over a variance.

    It is the variances that are averaged. Any other mean is lower, and makes intervals too narrow.
    """
    is_matrix = "other_factor" in model.dims.get(name, ())
    return name.endswith(("_precision", "_shape")) and not is_matrix


def group_of(model: Model, plan: Plan, chains: list[Chain]) -> xr.Dataset | None:
    """Return the group, or None if chains on a cluster were stopped out of step."""
    if len({chain.sweeps for chain in chains}) > 1:
        return None
    arrays: dict[str, Any] = {}
    for k, at in enumerate(chain.at.whole() for chain in chains):
        arrays |= {f"{k}/values/{name}": x for name, x in at.values.items()}
        arrays |= {f"{k}/shifts/{name}": x for name, x in at.mean_terms.items()}
        arrays |= {f"{k}/averages/{name}": x for name, x in chains[k].averages.items()}
        arrays |= {f"{k}/sums/{name}": x for name, x in at.sums.items() if "weight" not in name}
    np.savez(archive := io.BytesIO(), **arrays)
    facts = plan.facts() | {f"{side.name}s": side.size for side in model.sides}
    streams = json.dumps([chain.rng.bit_generator.state for chain in chains])
    return xr.Dataset(
        {"positions": ("byte", np.frombuffer(archive.getvalue(), np.uint8))},
        attrs=facts | {"sweeps": chains[0].sweeps, "streams": streams},
    )


def chains_in(record: Record, model: Model) -> list[Chain]:
    """Undo `group_of`."""
    group, predictor = record.groups[STATE], record.factor_model
    assert predictor is not None
    with np.load(io.BytesIO(group["positions"].to_numpy().tobytes())) as archive:
        arrays = dict(archive)

    def under(prefix: str) -> State:
        return {x.removeprefix(prefix): arrays[x] for x in arrays if x.startswith(prefix)}

    shapes = {name: np.shape(x) for name, x in model.start().items()}
    if shapes != {name: x.shape for name, x in under("0/values/").items()}:
        raise DataError("This run is of another version of its model. Update the fit instead.")
    stats, made, chains = record.groups["sample_stats"], _made(record), []
    for k, stream in enumerate(json.loads(group.attrs["streams"])):
        rng = np.random.default_rng()
        rng.bit_generator.state = stream
        at = ChainState(model, under(f"{k}/values/"), 0, under(f"{k}/shifts/"), under(f"{k}/sums/"))
        rows = list(zip(*(stats[name][k, :made].to_numpy() for name in STATS), strict=True))
        first = k * stats.sizes["draw"]
        new_rows = [_under(predictor.new_rows, first + draw) for draw in range(made)]
        kept = rows, new_rows, under(f"{k}/averages/")
        chains.append(Chain(at, rng, int(group.attrs["sweeps"]), *kept))
    return chains


def copy_draws(record: Record, store: State) -> None:
    """Put the draws that a run has kept at the start of each chain's arrays."""
    assert record.factor_model is not None
    facts, made = record.groups[STATE].attrs, _made(record)
    sampled = {side: slice(facts[f"{side}s"]) for side in SIDES} | {"draw": slice(made)}
    posterior = record.factor_model.posterior.isel(sampled)
    for name, array in store.items():
        array[:, :made] = posterior[name].to_numpy()


def _made(record: Record) -> int:
    """Return how many draws a chain has kept. A fit from the warm-up has one that is not."""
    facts = record.groups[STATE].attrs
    return int(max(facts["sweeps"] - facts["tune"], 0) // facts["thin"])


def _under(new_rows: NewRows, draw: int) -> NewRows:
    """Return one draw of new rows' priors whose arrays are stacked."""
    return {
        name: replace(
            each,
            **{x.name: y[draw] for x in fields(each) if np.ndim(y := getattr(each, x.name))},
        )
        for name, each in new_rows.items()
    }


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

    def grow(self) -> None:
        """Go over to a longer plan, and forget the draws that it thins out."""
        plan = self.plan.grown()
        step = plan.thin // self.plan.thin
        kept, self.plan = slice(step - 1, None, step), plan
        for chain in self.chains:
            chain.stats, chain.new_rows = chain.stats[kept], chain.new_rows[kept]
        for name, old in self.store.items():
            self.store[name] = np.empty((plan.chains, plan.kept, *old.shape[2:]), np.float32)
            self.store[name][:, : len(chain.stats)] = old[:, kept]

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

    The run grows while it has `Plan.growth` left, and ``needs_more`` says yes to its draws.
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
        del draws  # or their arrays would outlive the store's
        run.grow()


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
