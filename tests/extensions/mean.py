"""A whole new mean function: users whose ids leave the same remainder by three are alike."""

from dataclasses import dataclass

import numpy as np

import bayesmf as bmf
from bayesmf.model.blocks import Axis
from bayesmf.model.means import Design, MeanFunction
from bayesmf.model.priors.independent import Diagonal


@dataclass(frozen=True, eq=False)
class Clan(MeanFunction):
    kind = "clan"
    size: float = 1.5

    def design_of(self, side):
        clans = side.ids.to_numpy() % 3
        return Design(
            side, Axis("clan", 3), np.arange(side.size), clans, np.full(side.size, self.size)
        )


@dataclass(frozen=True, kw_only=True)
class ClannishPMF(bmf.AdaptivePMF):
    def _model(self, train):
        return super()._model(train).with_mean("user", Clan(), Diagonal)
