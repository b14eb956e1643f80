"""A whole new prior: a Gaussian of fixed width around a learned centre, of that width too."""

from dataclasses import dataclass

import numpy as np
import pymc as pm

import bayesmf as bmf
from bayesmf.model.priors.base import NewRowPrior, Prior


@dataclass(frozen=True, eq=False)
class Centred(Prior):
    kind = "centred"

    def dims(self):
        return {self.key("centre"): self.block.column_dims}

    def declare(self, model, mean_term=0.0):
        sd = model[self.key("spread")]
        centre = pm.Normal(self.key("centre"), 0, sd, dims=self.block.column_dims)
        return pm.Normal(self.block.name, mean_term + centre, sd, dims=self.block.dims)

    def new_row(self, state):
        precision = np.eye(self.block.width) / self.block.hyperprior.sd**2
        return NewRowPrior.gaussian(state[self.key("centre")], precision)

    def start(self, rng, *, tapered=False):
        return {self.key("centre"): np.zeros(self.block.width)}

    def statistics(self, state, rows, variances, rng):
        return (rows.sum(0),)

    def update(self, state, sums, rng):
        weight = self.block.axis.size + 1
        mean, sd = sums[0] / weight, self.block.hyperprior.sd / np.sqrt(weight)
        return {self.key("centre"): mean if rng is None else rng.normal(mean, sd)}


@dataclass(frozen=True, kw_only=True)
class CentredPMF(bmf.AdaptivePMF):
    def _prior(self, block):
        return Centred(block)
