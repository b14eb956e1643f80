"""Compiled code is shared only between models whose densities are the same."""

from dataclasses import dataclass

import pymc as pm
import pytest

import bayesmf as bmf
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.parts import KINDS

pytestmark = pytest.mark.slow

TRAIN = bmf.datasets.simulate(users=30, items=20, ratings=300)


def simulate(location, sd, size):
    return pm.Normal.dist(location, sd, size=size)


def define_shifted(by, **how):
    @dataclass(frozen=True, eq=False, kw_only=True)
    class Shifted(Normal):
        kind = "shifted"
        augment, around = Normal.augment, Normal.around

        def observe(self, model, location, sd, **observed):
            def logp(value, location, sd):
                return pm.logp(pm.Normal.dist(location + by, sd), value)

            pm.CustomDist("rating", location, sd, logp=logp, **how, **observed)


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize("how", [{"dist": simulate}, {}], ids=["one dist", "no dist"])
def test_each_logp_is_compiled_for_itself(how):
    means = []
    for by in (0.25, 0.75):
        define_shifted(by, **how)
        try:
            fit = bmf.PMF(rank=1, likelihood="shifted").fit(TRAIN)
            means.append(fit.predict(TRAIN)["mean"].mean())
        finally:
            del KINDS["shifted"]
    assert means[0] - means[1] == pytest.approx(0.5, abs=0.05)
