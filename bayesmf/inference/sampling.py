"""Run Gibbs chains side by side, and keep their draws within the memory there is."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from bayesmf import options
from bayesmf.inference import gibbs, report
from bayesmf.inference.start import dispersed, start
from bayesmf.parts.layout import State
from bayesmf.parts.spec import Spec
from bayesmf.progress import deferred_interrupt, progress_bar
from bayesmf.results.factors import FactorPredictor
from bayesmf.threads import in_parallel


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `FactorModel.sample`."""

    draws: int
    tune: int
    chains: int
    thin: int
    progress: bool | None

    def __post_init__(self) -> None:
        options.whole("draws", self.draws)
        options.whole("tune", self.tune, 0)
        options.whole("chains", self.chains)
        options.whole("thin", self.thin, 1, self.draws)

    @property
    def kept(self) -> int:
        return self.draws // self.thin

    def check_memory(self, spec: Spec) -> None:
        """Refuse a run whose draws cannot fit, and name the ``thin`` with which they would."""
        layout = spec.layout
        entries = sum(block.side.size * block.width for block in spec.blocks)
        a_draw = 4 * (entries + layout.user.size + layout.item.size) + 64 * layout.rank**2
        working = self.chains * (40 * entries + 12 * len(layout.ratings)) + 24 * len(layout.ratings)
        # The margin keeps the advice good when free memory has dropped a little by the next try.
        room = int((0.9 * options.free_memory() - working) // (a_draw * self.chains))
        cure = "Use a lower rank or fewer chains."
        if room >= 1:
            cure = f"Pass thin={-(-self.draws // room)} to keep fewer of them."
        size = working + a_draw * self.chains * self.kept
        options.room_for(size, f"Keeping {self.chains} x {self.kept:,} draws", cure)


class Draws(NamedTuple):
    """What a sampler returns."""

    predictor: FactorPredictor
    stats: xr.Dataset
    finished: bool


class _Chain:
    """A state, its own random stream, and what has been kept of it."""

    def __init__(self, spec: Spec, rough: State, rng: np.random.Generator) -> None:
        self.spec, self.moves, self.rng = spec, gibbs.moves(spec), rng
        self.state = dispersed(spec, rough, rng)
        self.stats: list[dict[str, float]] = []
        self.populations: list[report.Populations] = []

    def advance(self, settled: bool) -> None:
        self.state = gibbs.sweep(self.spec, self.moves, self.state, self.rng, settled=settled)

    def keep(self, store: State) -> None:
        for name, array in store.items():
            array[len(self.stats)] = self.state[name]
        self.populations.append(report.populations(self.spec, self.state))
        self.stats.append({name: float(self.state[f"_{name}"]) for name in gibbs.STATS})


def run_gibbs(spec: Spec, plan: Plan, rng: np.random.Generator, label: str) -> Draws:
    """Sample until done or interrupted. Chains advance in step, so they end equally long."""
    plan.check_memory(spec)
    rough = start(spec, rng)
    chains = [_Chain(spec, rough, own) for own in rng.spawn(plan.chains)]
    store = {
        name: np.empty((plan.chains, plan.kept, *np.shape(value)), np.float32)
        for name, value in rough.items()
    }
    parts = [{name: array[k] for name, array in store.items()} for k in range(plan.chains)]
    sweeps = plan.tune + plan.kept * plan.thin

    def advance(k: int) -> None:
        chains[k].advance(settled=gibbs.is_settled(done, plan.tune))
        if done >= plan.tune and (done + 1 - plan.tune) % plan.thin == 0:
            chains[k].keep(parts[k])

    with progress_bar(label, sweeps, plan.progress) as bar, deferred_interrupt() as interrupt:
        for done in range(sweeps):  # noqa: B007  (`advance` reads it)
            in_parallel(advance, range(plan.chains))
            bar.update()
            if interrupt.is_set():
                break
    finished = len(chains[0].stats) == plan.kept
    for chain, part in zip(chains, parts, strict=True):
        if not chain.stats:  # stopped in the warm-up: where it stands is better than nothing
            chain.keep(part)
    kept = len(chains[0].stats)
    predictor = report.predictor(
        spec,
        {name: _first_draws(array, kept) for name, array in store.items()},
        [chain.populations for chain in chains],
    )
    stats = {
        name: (("chain", "draw"), [[row[name] for row in chain.stats] for chain in chains])
        for name in gibbs.STATS
    }
    coords = {"chain": np.arange(plan.chains), "draw": np.arange(kept)}
    return Draws(predictor, xr.Dataset(stats, coords), finished)


def _first_draws(array: np.ndarray, kept: int) -> np.ndarray:
    """Return ``array[:, :kept]`` as one contiguous array, in the memory that it already has."""
    chains, planned, *shape = array.shape
    flat = array.reshape(chains * planned, *shape)
    if kept < planned:
        for chain, draw in np.ndindex(chains, kept):
            flat[chain * kept + draw] = flat[chain * planned + draw]
    return flat[: chains * kept].reshape(chains, kept, *shape)
