"""Where a chain stands."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesmf.model.likelihoods.base import Working
from bayesmf.model.part import State
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec


@dataclass
class Position:
    """A draw of every variable, in ``values``, and what follows from them.

    A move that changes the values keeps ``shifts`` and ``scores`` true, or drops them.

    Attributes
    ----------
    extra
        What the user's own term adds to each score.
    shifts
        The sum of each block's prior means.
    scores
        The score of each rating.
    working
        The latent ratings of this sweep, with targets on a scale of 0 to 1.
    stats
        Measures of the last sweep.
    """

    values: State
    extra: Any = 0
    shifts: State = field(default_factory=dict)
    scores: np.ndarray | None = None
    working: Working = field(init=False)
    stats: dict[str, float] = field(default_factory=dict)

    def shift(self, prior: Prior) -> Any:
        if prior.block.name not in self.shifts:
            self.shifts[prior.block.name] = prior.shift(self.values)
        return self.shifts[prior.block.name]

    def scores_of(self, spec: Spec) -> np.ndarray:
        if self.scores is None:
            scores = spec.scores(self.values, np.float32)
            self.scores = scores + self.extra if np.ndim(self.extra) else scores
        return self.scores
