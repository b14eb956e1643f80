from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import bayesmf as bmf

pytestmark = pytest.mark.slow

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
    ours = bmf.AdaptivePMF(rank=2).sample(TRAIN, draws=50).idata["posterior"]["sigma"]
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


def test_changed_ratings_and_foreign_models_are_refused():
    with bmf.PMF(rank=2).build(TRAIN) as model:
        step = bmf.Gibbs()
        pm.set_data({"rating_data": TRAIN.values[::-1]})
        for use in (bmf.Gibbs, lambda: step.step(model.initial_point())):
            with pytest.raises(bmf.DataError, match="rating_data was changed with set_data"):
                use()
        with pytest.raises(bmf.DataError, match="nothing to draw"):
            bmf.Gibbs([model["user_factors"]])
    with pm.Model():
        pm.Normal("x")
        with pytest.raises(bmf.DataError, match="build"):
            bmf.Gibbs()


def draws(model, step=None):
    step = step or bmf.Gibbs(model=model)
    return pm.sample(30, tune=30, chains=1, step=step, model=model, **QUIET)["posterior"]


@pytest.mark.parametrize(
    "model",
    [
        bmf.HierarchicalPMF(rank=2, likelihood="ordinal"),
        bmf.AdaptivePMF(rank=2, prior="full", likelihood="student"),
        bmf.AdaptivePMF(rank=2, prior="mixture", likelihood="censored"),
        bmf.ConstrainedPMF(rank=2, link="logistic"),
    ],
    ids=["ordinal", "full", "mixture", "logistic"],
)
def test_a_copy_is_drawn_whole(model):
    copy = model.build(TRAIN).copy()
    assert drawn_by(bmf.Gibbs(model=copy), copy) == {rv.name for rv in copy.free_RVs}


@pytest.mark.parametrize("how", ["before", "after", "do"])
def test_a_hyperpriors_data_is_followed_however_it_changes(how):
    model, data = bmf.AdaptivePMF(rank=2).build(TRAIN), {"noise_spread": 2.0, "noise_strength": 1e5}
    step = bmf.Gibbs(model=model) if how == "after" else None
    if how == "do":
        model = pm.do(model, data)
    else:
        pm.set_data(data, model=model)
    firm = bmf.AdaptivePMF(rank=2, priors=bmf.Priors(noise_sd=2, strength=1e5)).build(TRAIN)
    found = draws(model, step)
    assert found["sigma"].mean().item() == pytest.approx(2, abs=0.02)
    np.testing.assert_allclose(found["offset"], draws(firm)["offset"])


@pytest.mark.parametrize(
    ("change", "to_nuts"),
    [
        (lambda m: pm.do(m, {"noise_precision": 4.0}), set()),
        (lambda m: pm.do(m, {"offset": 0.5, "user_bias_precision": 9.0}), set()),
        (lambda m: pm.observe(m, {"user_bias_precision": 9.0}), set()),
        (lambda m: pm.do(m, {"sigma": 0.5}), {"noise_precision"}),
        (lambda m: pm.do(m, {"user_bias": np.zeros(60)}), {"user_factors", "user_bias_precision"}),
        (lambda m: pm.do(m, {"user_bias": np.zeros(60)}, prune_vars=True), {"user_factors"}),
        (
            lambda m: pm.do(m, {"item_bias_precision": m["user_bias_precision"]}),
            {"user_bias_precision"},
        ),
        (
            lambda m: pm.observe(m, {"rating": TRAIN.values[::-1]}),
            {"noise_precision", "offset", "user_factors", "item_factors", "user_bias", "item_bias"},
        ),
    ],
)
def test_after_an_intervention_nuts_gets_what_gibbs_cannot_draw(change, to_nuts):
    model = change(bmf.AdaptivePMF(rank=2).build(TRAIN))
    assert {rv.name for rv in model.free_RVs} - drawn_by(bmf.Gibbs(model=model), model) == to_nuts


def test_a_value_set_by_do_is_the_one_that_the_other_draws_see():
    usual = bmf.AdaptivePMF(rank=2).build(TRAIN)
    tight = draws(pm.do(usual, {"user_bias_precision": 1e6}))
    assert tight["user_bias"].std().item() == pytest.approx(1e-3, rel=0.1)
    by_sd, by_precision = (
        draws(pm.do(usual, fixed, prune_vars=True))
        for fixed in ({"sigma": 0.25}, {"noise_precision": 16.0})
    )
    np.testing.assert_allclose(by_sd["offset"], by_precision["offset"])
