"""One Gibbs chain, and the draws that it keeps."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from bayesmf.fit.predictors.populations import Populations
from bayesmf.inference import labelling
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sweeps import Move
from bayesmf.inference.plan import Plan
from bayesmf.model.part import State
from bayesmf.model.spec import Spec


@dataclass
class Chain:
    """Where a chain stands after so many ``sweeps``, and what it has kept beside its draws."""

    position: Position
    rng: np.random.Generator
    sweeps: int = 0
    stats: list[dict[str, float]] = field(default_factory=list)
    populations: list[Populations] = field(default_factory=list)

    def advance(self, spec: Spec, moves: list[Move], plan: Plan, store: State) -> None:
        due, settled = sweeps.due(moves, self.sweeps), sweeps.is_settled(self.sweeps, plan.tune)
        self.position = sweeps.sweep(spec, due, self.position, self.rng, settled=settled).plain()
        self.sweeps += 1
        if self.sweeps > plan.tune and (self.sweeps - plan.tune) % plan.thin == 0:
            self.keep(spec, store)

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
