import re
import warnings
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
import pytest

import bayesmf as bmf
from bayesmf.inference import gibbs, traces
from bayesmf.runtime import memory

pytestmark = pytest.mark.slow

TRAIN, TEST = bmf.datasets.simulate(seed=0).split()
SMALL = bmf.datasets.simulate(users=12, items=8, ratings=60, rank=1, seed=0)


@pytest.fixture(scope="module")
def fit():
    return bmf.HierarchicalPMF(rank=4).sample(TRAIN)


def test_the_default_run_mixes_beats_map_and_is_calibrated(fit):
    score = fit.score(TEST)
    assert fit.diagnose().ok, fit.diagnose()
    assert score["rmse"] < bmf.AdaptivePMF(rank=4).fit(TRAIN).score(TEST)["rmse"]
    assert score["coverage"] == pytest.approx(0.89, abs=0.03)
    predicted = fit.predict(TEST)
    inside = (predicted["lower"] <= TEST.values) & (TEST.values <= predicted["upper"])
    assert inside.mean() == pytest.approx(score["coverage"], abs=1e-3)


def test_draws_are_single_precision_with_no_warm_up(fit):
    factors = fit.idata["posterior"]["user_factors"]
    assert (factors.dtype, factors.dims) == (np.float32, ("chain", "draw", "user", "factor"))
    assert (factors.shape[:2], len(fit.history)) == ((2, 250), 500)
    assert not any("warmup" in group for group in fit.idata.children)


def test_thinning_keeps_every_nth_draw():
    def offsets(thin):
        return (
            bmf.PMF(rank=2).sample(SMALL, draws=12, tune=2, thin=thin).idata["posterior"]["offset"]
        )

    np.testing.assert_array_equal(offsets(4), offsets(1)[:, 3::4])


def test_a_short_run_is_diagnosed_with_a_cure():
    diagnosis = bmf.HierarchicalPMF(rank=4).sample(TRAIN, draws=12, tune=0).diagnose()
    assert not diagnosis.ok
    assert "Raise tune" in repr(diagnosis)


APART = np.random.default_rng(0).normal(size=(2, 250)) + np.array([[0], [0.9]])


def test_chains_that_differ_in_log_density_alone_fail(fit):
    stats = fit.idata["sample_stats"].to_dataset()
    stats["data_log_density"] = ("chain", "draw"), APART
    diagnosis = bmf.Fit(replace(fit._record, groups={"sample_stats": stats})).diagnose()
    assert not diagnosis.ok
    assert "disagree on the log density." in diagnosis.message


def test_every_sampled_scalar_is_diagnosed_and_one_is_enough_to_fail():
    fit = bmf.AdaptivePMF(rank=4).sample(TRAIN, draws=750, thin=3, hyperparameters="sampled")
    predictor = fit._record.predictor
    scalars = {name for name, x in predictor.posterior.items() if x.ndim == 2}
    assert scalars - set(fit.diagnose().table.index) == {"noise_precision"}
    posterior = predictor.posterior.assign(user_bias_precision=(("chain", "draw"), APART))
    record = replace(fit._record, predictor=predictor.with_posterior(posterior))
    diagnosis = bmf.Fit(record).diagnose()
    assert not diagnosis.ok
    assert "on user_bias_precision. " in diagnosis.message
    assert "The predictions themselves have mixed." in diagnosis.message


def outcome(fit):
    """All that a run gives, without the checksum of the options that it was asked with."""
    tree = fit.idata.copy()
    del tree["sampler_state"].attrs["run"]
    return tree


@pytest.mark.parametrize(
    ("refusals", "draws", "thin"), [(0, 250, 1), (1, 360, 2), (2, 500, 2), (9, 1000, 4)]
)
def test_a_default_run_grows_until_it_has_mixed_or_has_made_1000_sweeps(
    monkeypatch, refusals, draws, thin
):
    verdicts = iter(range(refusals, -1, -1))
    monkeypatch.setattr("bayesmf.inference.driver.needs_more", lambda *_: next(verdicts))
    model = bmf.PMF(rank=2)
    default, given = model.sample(SMALL), model.sample(SMALL, draws=draws, thin=thin)
    assert outcome(default).identical(outcome(given))


def test_a_default_run_that_is_given_thin_makes_600_sweeps():
    assert len(bmf.PMF(rank=2).sample(SMALL, thin=6, chains=1).history) == 100


def test_ctrl_c_while_a_default_run_is_judged_keeps_it_as_it_is(monkeypatch, ctrl_c):
    monkeypatch.setattr("bayesmf.inference.driver.needs_more", ctrl_c(lambda *_: True, call=1))
    model = bmf.PMF(rank=2)
    stopped, given = outcome(model.sample(SMALL)), outcome(model.sample(SMALL, draws=250))
    given["sampler_state"].attrs["growth"] = 4  # the stopped run may still grow when resumed
    assert stopped.identical(given)


def test_one_chain_is_diagnosed_by_its_halves():
    diagnosis = bmf.AdaptivePMF(rank=4).sample(TRAIN, chains=1, draws=601).diagnose()
    assert diagnosis.ok, diagnosis
    assert np.isfinite(diagnosis.table).all(axis=None)


def test_the_ordinal_likelihood_learns_that_half_stars_are_rare():
    frame, rng = TRAIN.to_frame(), np.random.default_rng(0)
    frame["rating"] -= 0.5 * (rng.random(len(frame)) < 0.15)
    train, test = bmf.Ratings.from_frame(frame).split()
    normal, ordinal = (
        bmf.HierarchicalPMF(rank=4, likelihood=kind).sample(train, draws=100, tune=100)
        for kind in ("normal", "ordinal")
    )
    table = ordinal.predict_proba(test)
    assert table.columns.tolist() == list(np.arange(1, 11) / 2)
    np.testing.assert_allclose(table.sum(axis=1), 1)
    np.testing.assert_allclose(table @ table.columns, ordinal.predict(test)["mean"], rtol=1e-5)
    assert table.iloc[:, ::2].sum(axis=1).mean() == pytest.approx(0.15, abs=0.03)
    assert ordinal.score(test)["elpd"] > normal.score(test)["elpd"] + 0.1 * len(test)


def test_the_ordinal_likelihood_refuses_continuous_ratings():
    ratings = bmf.Ratings.from_dense(np.random.default_rng(0).normal(size=(9, 9)))
    with pytest.raises(bmf.DataError, match="likelihood='normal'"):
        bmf.HierarchicalPMF(likelihood="ordinal").sample(ratings)


def test_a_run_too_large_for_memory_names_a_thin_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2_000_000)
    model = bmf.PMF(rank=4)
    with pytest.raises(bmf.DataError, match=r"thin=\d+") as error:
        model.sample(TRAIN, draws=200, tune=0)
    thin = int(re.search(r"thin=(\d+)", str(error.value))[1])
    assert model.sample(TRAIN, draws=200, tune=0, thin=thin).idata.nbytes < 2_000_000


@pytest.mark.parametrize(("call", "kept"), [(30, 5), (4, 1)], ids=["drawing", "warming up"])
def test_ctrl_c_keeps_the_draws_made_or_else_where_the_warm_up_stood(
    monkeypatch, ctrl_c, call, kept
):
    sweep, made = gibbs.sweep, []

    def noted(*given, **options):
        made.append((at := sweep(*given, **options)).values["user_factors"])
        return at

    monkeypatch.setattr(gibbs, "sweep", ctrl_c(noted, call=call))
    with pytest.warns(bmf.FitWarning, match="interrupted"):
        fit = bmf.PMF(rank=2).sample(SMALL, draws=20, tune=10)
    assert (fit.status, len(made)) == ("interrupted", call)
    by_chain = np.array([made[chain::2][-kept:] for chain in range(2)], np.float32)
    np.testing.assert_array_equal(fit.idata["posterior"]["user_factors"], by_chain, strict=True)
    assert fit.predict(SMALL).notna().all(axis=None)


def test_results_do_not_depend_on_threads_when_the_ratings_are_shared_out(monkeypatch):
    ratings = bmf.datasets.simulate(users=4000, items=300, ratings=260_000)
    monkeypatch.setattr(gibbs, "due", lambda moves, _: moves)

    def run(threads):
        monkeypatch.setenv("BAYESMF_THREADS", threads)
        model = bmf.HierarchicalPMF(rank=3)
        with pytest.warns(bmf.FitWarning):
            fits = model.fit(ratings, max_iter=7), model.sample(ratings, draws=2, tune=1)
        return [fit.idata["posterior"].to_dataset() for fit in fits]

    assert all(a.identical(b) for a, b in zip(run("1"), run("5"), strict=True))


@pytest.mark.parametrize("likelihood", ["normal", "ordinal"])
def test_pymcs_predictive_functions_take_a_loaded_posterior(likelihood, tmp_path):
    train = bmf.Ratings.from_frame(SMALL.to_frame().sample(frac=1, random_state=0))
    model = bmf.HierarchicalPMF(rank=2, likelihood=likelihood)
    model.sample(train, draws=400).save(tmp_path / "model.nc")
    fit = bmf.load(tmp_path / "model.nc")
    interpreted = pytensor.config.change_flags(mode="FAST_COMPILE")
    with model.build(train), interpreted, warnings.catch_warnings():
        warnings.filterwarnings("error", message="The following trace variables")
        simulated = pm.sample_posterior_predictive(fit.idata, random_seed=0, progressbar=False)
        pm.set_data({"user_index": [0, 3], "item_index": [2, 1], "rating_data": [1.0, 1.0]})
        chosen = pm.sample_posterior_predictive(fit.idata, random_seed=0, progressbar=False)
    pairs = list(zip(train.users[[0, 3]], train.items[[2, 1]], strict=True))
    for tree, asked in ((simulated, train), (chosen, pairs)):
        mean = tree["posterior_predictive"]["rating"].mean(("chain", "draw")).clip(1, 5)
        np.testing.assert_allclose(mean, fit.predict(asked)["mean"], atol=0.2)


def test_the_prior_predictive_is_in_rating_units():
    prior = bmf.AdaptivePMF(rank=3).sample_prior(SMALL, draws=200)
    ratings = prior["prior_predictive"]["rating"]
    assert prior["prior"]["user_factors"].dims == ("chain", "draw", "user", "factor")
    assert ratings.median() == pytest.approx(SMALL.values.mean(), abs=0.3)
    assert 1 < ratings.std() / SMALL.values.std() < 3


def test_nuts_runs_without_nutpie_too(monkeypatch):
    monkeypatch.setattr(traces, "find_spec", lambda name: None)
    model = bmf.PMF(rank=1, lambda_user=0.5, lambda_item=0.5)
    slow = model.sample(SMALL, sampler="nuts", draws=400, tune=200, thin=2, progress=False)
    assert slow.idata["posterior"].sizes["draw"] == 200
    assert "log density" in slow.diagnose().table.index
    np.testing.assert_allclose(
        slow.predict(SMALL)["mean"], model.sample(SMALL).predict(SMALL)["mean"], atol=0.15
    )


@pytest.mark.parametrize(("one_in", "slack"), [(2, 1.15), (3, 1.05), (10, 1.0)])
def test_users_who_always_give_five_stars_do_not_break_the_noise_model(one_in, slack):
    """They count for most, so many of them do cost accuracy."""
    frame = TRAIN.to_frame()
    frame.loc[frame["user"] % one_in == 0, "rating"] = 5
    train, test = bmf.Ratings.from_frame(frame).split()
    model, plain = bmf.HierarchicalPMF(rank=4), bmf.AdaptivePMF(rank=4).fit(train).score(test)
    posterior = model.sample(train, draws=100)
    assert posterior.score(test)["rmse"] < slack * plain["rmse"]
    assert model.fit(train).score(test)["rmse"] < slack * plain["rmse"]
    assert 0.5 < posterior.predict([("new", train.items[0])])["sd"].item() < 2
