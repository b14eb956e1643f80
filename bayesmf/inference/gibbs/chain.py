"""One Gibbs chain, and the draws that it keeps.

Where the priors' parameters are tuned, one chain draws them through most of the warm-up. They are
then held at the average of their last draws (empirical Bayes), and all the chains fork from there.
"""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from bayesmf.fit.factors import Populations
from bayesmf.inference import labelling
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sweeps import Move
from bayesmf.inference.plan import Plan
from bayesmf.inference.start import dispersed
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

AVERAGED = 10
"""The most draws that a held parameter is the average of. Over more, the factors would turn."""

_RECOVERY = 20
"""The sweeps that a chain needs to forget that its rows were scattered."""


@dataclass
class Chain:
    """Where a chain stands after so many ``sweeps``, and what it has kept beside its draws.

    ``averages`` holds what the draws so far add to each parameter's held value.
    """

    position: Position
    rng: np.random.Generator
    sweeps: int = 0
    stats: list[dict[str, float]] = field(default_factory=list)
    populations: list[Populations] = field(default_factory=list)
    averages: State = field(default_factory=dict)

    def advance(self, spec: Spec, moves: list[Move], plan: Plan, store: State) -> None:
        due, settled = sweeps.due(moves, self.sweeps), sweeps.is_settled(self.sweeps, plan.tune)
        self.position = sweeps.sweep(spec, due, self.position, self.rng, settled=settled).plain()
        self.sweeps += 1
        if plan.tuning:
            count = min(AVERAGED, 1 + plan.tuning // 10)
            for name in spec.hyperparameters if 0 <= plan.tuning - self.sweeps < count else ():
                value = self.position.values[name]
                value = np.log(value) if _is_scale(spec, name) else value
                self.averages[name] = self.averages.get(name, 0) + value / count
        if self.sweeps > plan.tune and (self.sweeps - plan.tune) % plan.thin == 0:
            self.keep(spec, store)

    def forked(self, spec: Spec, plan: Plan) -> list["Chain"]:
        """Return the plan's chains, which start from this one's tuned values."""
        whole = self.position.whole()
        held = {x: np.exp(y) if _is_scale(spec, x) else y for x, y in self.averages.items()}
        values, chains = whole.values | held, []
        scatter = plan.chains > 1 and plan.tune - self.sweeps >= _RECOVERY
        for rng in map(np.random.default_rng, self.rng.integers(2**63, size=plan.chains)):
            own = dispersed(spec, values, rng) if scatter else values
            start = Position(own, shifts=whole.shifts, stats=whole.stats).plain()
            chains.append(Chain(start, rng, self.sweeps))
        return chains

    def keep(self, spec: Spec, store: State) -> None:
        whole = self.position.whole()
        values, shifts = whole.values, whole.shifts
        for name, array in store.items():
            array[len(self.stats)] = values[name]
        self.populations.append(labelling.populations(spec, values, shifts))
        self.stats.append(self.position.stats)

    def halve(self, store: State) -> None:
        """Forget every other draw."""
        self.stats, self.populations = self.stats[1::2], self.populations[1::2]
        for array, draw in product(store.values(), range(len(self.stats))):
            array[draw] = array[2 * draw + 1]


def _is_scale(spec: Spec, name: str) -> bool:
    """Return whether each entry is a positive size, which is averaged in logs."""
    return name.endswith(("_precision", "_shape")) and "other_factor" not in spec.dims.get(name, ())
