"""A whole new prior mean: users whose ids leave the same remainder by three are alike."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from bayesmf.model.description import PARTS

import bayesmf as bmf
from bayesmf.model.blocks import Axis
from bayesmf.model.means import Design, PriorMean
from bayesmf.model.priors.independent import DiagonalSpread


@dataclass(frozen=True)
class Clan(PriorMean):
    kind = "clan"
    size: float = 1.5

    def design(self, side):
        clans = side.ids.to_numpy() % 3
        return Design(
            side, Axis("clan", 3), np.arange(side.size), clans, np.full(side.size, self.size)
        )


PARTS.append(Clan)


@dataclass(frozen=True, kw_only=True)
class ClannishPMF(bmf.AdaptivePMF):
    def _model(self, train):
        spec, learned = super()._model(train), partial(DiagonalSpread, has_mean=False)
        users = spec.priors_of(spec.layout.user)
        priors = [x.with_mean(Clan(), learned) if x in users else x for x in spec.priors]
        return replace(spec, priors=tuple(priors))
