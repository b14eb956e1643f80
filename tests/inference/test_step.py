from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import bayesmf as bmf

TRAIN = bmf.datasets.simulate(users=60, items=40, ratings=1500, rank=2, seed=0)
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}


def drawn_by(step, model):
    return {model.values_to_rvs[value].name for value in step.vars}


def test_nuts_learns_an_added_term_beside_gibbs():
    weekend = np.random.default_rng(0).integers(2, size=len(TRAIN))
    train = replace(TRAIN, values=TRAIN.values + 0.5 * weekend, scale=(1, 6))
    model = bmf.AdaptivePMF(rank=2).build(
        train, extra_score=lambda: pm.Normal("lift", 0, 0.5) * weekend
    )
    with model:
        step = bmf.Gibbs()
        trace = pm.sample(200, tune=200, chains=2, cores=1, step=step, var_names=["lift"], **QUIET)
    assert drawn_by(step, model) == {rv.name for rv in model.free_RVs} - {"lift"}
    assert 5 * trace["posterior"]["lift"].mean().item() == pytest.approx(0.5, abs=0.08)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_chains_are_the_same_in_one_process_and_in_several():
    with bmf.AdaptivePMF(rank=2).build(TRAIN):
        here, forked, spawned = (
            pm.sample(10, tune=30, chains=2, step=bmf.Gibbs(), **QUIET, **where)["posterior"]
            for where in (
                {"cores": 1},
                {"cores": 2, "mp_ctx": "fork"},
                {"cores": 2, "mp_ctx": "spawn"},
            )
        )
    for other in (forked, spawned):
        np.testing.assert_array_equal(here["user_factors"], other["user_factors"])
    ours = bmf.AdaptivePMF(rank=2).sample(TRAIN).idata["posterior"]["sigma"]
    assert here["sigma"].mean().item() == pytest.approx(ours.mean().item(), rel=0.03)


def test_variables_that_an_addition_depends_on_are_left_to_nuts():
    with bmf.AdaptivePMF(rank=2).build(TRAIN) as model:
        pm.Normal("critics", model["item_bias"], 0.1, observed=np.zeros(40))
        pm.Potential("quiet", -model["sigma"])
        left = {rv.name for rv in model.free_RVs} - drawn_by(bmf.Gibbs(), model)
    assert left == {"item_bias", "item_factors", "noise_precision"}


def test_only_the_variables_asked_for_are_drawn():
    with bmf.PMF(rank=2).build(TRAIN) as model:
        step = bmf.Gibbs([model["user_factors"], model["user_bias"]])
    assert drawn_by(step, model) == {"user_factors", "user_bias"}


def test_changed_data_and_foreign_models_are_refused():
    with bmf.PMF(rank=2).build(TRAIN):
        pm.set_data({"rating_data": TRAIN.values[::-1]})
        with pytest.raises(bmf.DataError, match="set_data"):
            bmf.Gibbs()
    with pm.Model():
        pm.Normal("x")
        with pytest.raises(bmf.DataError, match="build"):
            bmf.Gibbs()
