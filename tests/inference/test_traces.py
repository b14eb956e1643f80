"""A fit from the user's own ``pm.sample`` run, by any sampler."""

import warnings
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
import pytest

import bayesmf as bmf

pytestmark = pytest.mark.slow

TRAIN, TEST = bmf.datasets.simulate(users=60, items=40, ratings=1500, rank=2, seed=0).split()
MODEL = bmf.AdaptivePMF(rank=2)
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0, "cores": 1}
WEEKEND = np.random.default_rng(0).integers(2, size=len(TRAIN))
LIFTED = replace(TRAIN, values=TRAIN.values + 0.5 * WEEKEND, scale=(1, 6))


def sampled(model, draws=100, **options):
    with model:
        return pm.sample(draws, tune=100, chains=2, step=bmf.Gibbs(), **QUIET, **options)


@pytest.fixture(scope="module")
def trace():
    return sampled(MODEL.build(TRAIN))


@pytest.fixture(scope="module")
def extended():
    return sampled(MODEL.build(LIFTED, extra_score=lambda: pm.Normal("lift", 0, 0.5) * WEEKEND))


@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
def test_it_does_all_that_a_sampled_fit_does(trace, tmp_path):
    MODEL.from_trace(TRAIN, trace).save(tmp_path / "model.nc")
    fit, ours = bmf.load(tmp_path / "model.nc"), MODEL.sample(TRAIN, draws=200)
    draws = trace["posterior"].sel(user=3, item=4).to_dataset()
    score = (
        (draws.user_factors * draws.item_factors).sum("factor") + draws.user_bias + draws.item_bias
    )
    assert fit.predict([(3, 4)])["mean"].item() == pytest.approx(
        1 + 4 * (score + draws.offset).mean().item()
    )
    assert fit.score(TEST).to_dict() == pytest.approx(ours.score(TEST).to_dict(), rel=0.02)
    assert len(fit.fold_in([(999, 0, 5)]).recommend(999)) == 10
    assert "log_prior" in fit.to_arviz(log_prior=True)
    assert np.isfinite(fit.diagnose().table).all(axis=None)


def test_an_added_term_is_used_where_it_is_known(extended, tmp_path):
    MODEL.from_trace(LIFTED, extended).save(tmp_path / "model.nc")
    with warnings.catch_warnings(action="error", category=bmf.DataWarning):
        fit = bmf.load(tmp_path / "model.nc")
        lift = fit.summary().loc["lift", "mean"]
        days = fit.predict({"user": [0, 0], "item": [1, 1], "extra_score": [0, lift]})["mean"]
        found = fit.to_arviz(size=None)["log_likelihood"]["rating"]
    assert days[1] - days[0] == pytest.approx(0.5, abs=0.1)
    with MODEL.build(LIFTED, extra_score=lambda: pm.Normal("lift", 0, 0.5) * WEEKEND):
        exact = pm.compute_log_likelihood(
            extended,
            extend_inferencedata=False,
            progressbar=False,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )
    np.testing.assert_allclose(found, exact["rating"], atol=1e-3)


@pytest.mark.parametrize("kept", [True, False], ids=["kept in the trace", "left out of it"])
def test_an_added_term_is_never_dropped_in_silence(extended, kept):
    trace = extended.copy()
    if not kept:
        trace["posterior"] = trace["posterior"].to_dataset().drop_vars(["extra_score", "lift"])
    fit = MODEL.from_trace(LIFTED, trace)
    for ask in (lambda: fit.predict(TEST), lambda: fit.score(TEST), fit.recommend, fit.to_dense):
        with pytest.warns(bmf.DataWarning, match="leaves out the model's term extra_score"):
            ask()
    with pytest.raises(bmf.DataError, match="extra_score"):
        fit.fold_in([(999, 0, 5)])


def test_a_variable_fixed_by_do_is_taken_from_the_traces_data():
    fit = MODEL.from_trace(TRAIN, sampled(pm.do(MODEL.build(TRAIN), {"noise_precision": 4.0}), 20))
    assert fit.summary().loc["sigma", ["mean", "sd"]].tolist() == [0.5, 0]


def test_a_trace_of_something_else_is_refused(trace):
    partial = trace.copy()
    partial["posterior"] = trace["posterior"].to_dataset().drop_vars("user_bias")
    for model, train, given, message in [
        (MODEL, TRAIN, partial, "lacks user_bias"),
        (MODEL, TEST, trace, "other ratings"),
        (MODEL, TRAIN, trace["posterior"].to_dataset(), "what pm.sample returned"),
        (replace(MODEL, link="logistic"), TRAIN, trace, "another rank, link"),
        (replace(MODEL, likelihood="student"), TRAIN, trace, "another rank, link"),
        (bmf.PMF(rank=2), TRAIN, trace, "another rank, link"),
    ]:
        with pytest.raises(bmf.DataError, match=message):
            model.from_trace(train, given)


@pytest.mark.parametrize(
    ("name", "dist", "message"),
    [
        ("count", lambda mu: pm.Gamma.dist(20, 20 / mu), "does not observe the rating"),
        ("rating", pm.Poisson.dist, "does not observe the rating"),
        ("rating", lambda mu: pm.Gamma.dist(20, 20 / mu), "had another likelihood"),
    ],
    ids=["renamed", "discrete", "another link"],
)
def test_a_trace_under_a_swapped_likelihood_is_refused(name, dist, message):
    model = bmf.PMF(rank=2)
    with model.build(TRAIN) as built, pytensor.config.change_flags(mode="FAST_COMPILE"):
        old = built.named_vars.pop("rating")
        built.observed_RVs.remove(old)
        del built.rvs_to_values[old], built.named_vars_to_dims["rating"]
        mean = pm.math.exp(1 + built["offset"] + np.zeros(len(TRAIN)))
        built.register_rv(dist(mean), name, observed=TRAIN.values, dims="obs")
        step = pm.Metropolis(blocked=True)
        trace = pm.sample(5, tune=0, chains=1, step=step, initvals={"offset": 0.2}, **QUIET)
    with pytest.raises(bmf.DataError, match=message):
        model.from_trace(TRAIN, trace)
