"""Ctrl-C under PyMC's own NUTS, which runs one chain after another."""

import sys

import pymc as pm
import pytest

import bayesmf as bmf

pytestmark = pytest.mark.slow

TRAIN = bmf.datasets.simulate(users=8, items=6, ratings=40)


@pytest.fixture
def run(monkeypatch, ctrl_c):
    monkeypatch.setitem(sys.modules, "nutpie", None)

    def run(call, chains):
        monkeypatch.setattr(pm.NUTS, "astep", ctrl_c(pm.NUTS.astep, call=call))
        plan = {"draws": 20, "tune": 10, "thin": 1, "chains": chains}
        return bmf.PMF(rank=1).sample(TRAIN, sampler="nuts", progress=False, **plan)

    return run


@pytest.mark.parametrize(("call", "kept"), [(15, 5), (33, 20)], ids=["drawing", "second warm-up"])
def test_it_stops_and_keeps_the_draws_made(run, call, kept):
    with pytest.warns(bmf.FitWarning, match=f"interrupted with only 1 x {kept} draws"):
        assert run(call, chains=3).status == "interrupted"


@pytest.mark.parametrize("chains", [1, 2])
def test_the_first_warm_up_leaves_nothing_to_keep(run, chains):
    with pytest.raises(bmf.FitError, match="interrupted in its warm-up"):
        run(3, chains)
