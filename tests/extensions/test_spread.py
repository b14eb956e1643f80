"""A prior that no other file knows of can be fitted, sampled, saved and folded in."""

from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytest
from bayesmf.model.priors.prior import Prior

import bayesmf as bmf
from bayesmf.model.priors.base import NewRowPrior, Spread

TRAIN, TEST = bmf.datasets.simulate(users=150, items=80, ratings=6000, rank=2).split()


class CentredSpread(Spread):
    """A Gaussian of fixed width around a learned centre, whose own prior has that width too."""

    def data(self):
        return {self.key("sd"): ((), self.block.expected.sd)}

    def dims(self):
        return {self.key("centre"): self.block.column_dims}

    def declare(self, model, shift=0.0):
        sd = model[self.key("sd")]
        centre = pm.Normal(self.key("centre"), 0, sd, dims=self.block.column_dims)
        return pm.Normal(self.block.name, shift + centre, sd, dims=self.block.dims)

    def population(self, state):
        precision = np.eye(self.block.width) / self.block.expected.sd**2
        return NewRowPrior.gaussian(state[self.key("centre")], precision)

    def start(self, rng, *, tapered=False):
        return {self.key("centre"): np.zeros(self.block.width)}

    def update(self, state, rows, variances):
        return {self.key("centre"): rows.sum(0) / (len(rows) + 1)}

    def sums(self, state, rows, rng):
        return (rows.sum(0),)

    def draw(self, state, sums, rng):
        weight = self.block.axis.size + 1
        sd = self.block.expected.sd / np.sqrt(weight)
        return {self.key("centre"): rng.normal(sums[0] / weight, sd)}


@dataclass(frozen=True, kw_only=True)
class CentredPMF(bmf.AdaptivePMF):
    def _model(self, train):
        spec = super()._model(train)
        priors = [Prior(CentredSpread(x.block)) if x.block.column_dims else x for x in spec.priors]
        return replace(spec, priors=tuple(priors))


@pytest.mark.parametrize("method", ["fit", "sample"])
def test_it_needs_no_change_elsewhere(method, tmp_path):
    getattr(CentredPMF(rank=2), method)(TRAIN).save(tmp_path / "model.nc")
    fit, usual = bmf.load(tmp_path / "model.nc"), bmf.AdaptivePMF(rank=2).fit(TRAIN)
    assert fit.idata["posterior"]["user_factors_centre"].dims == ("chain", "draw", "factor")
    assert fit.score(TEST)["rmse"] == pytest.approx(usual.score(TEST)["rmse"], abs=0.01)
    opposites = fit.fold_in([("fan", 0, 5), ("critic", 0, 1)]).predict([("fan", 0), ("critic", 0)])
    assert opposites["mean"][0] > opposites["mean"][1] + 0.5
