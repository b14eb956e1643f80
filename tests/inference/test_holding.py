"""The priors' parameters are tuned in the warm-up and then held, and a fit says so."""

import shutil
from pathlib import Path
from unittest.mock import patch

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.inference.gibbs.chains import Chain

TRAIN = bmf.datasets.simulate(users=60, items=30, ratings=700, rank=2)
RUN = {"tune": 100, "draws": 20}
SIZES = ["user_sd", "item_sd", "interaction_sd", "sigma"]
FILMS = pd.DataFrame({"year": np.arange(30) % 9})


def constants(fit):
    posterior = fit.idata["posterior"].data_vars
    return {name for name, x in posterior.items() if np.all(x == x[0, 0].data)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "train", "some"),
    [
        (
            bmf.HierarchicalPMF(rank=2, likelihood="normal"),
            TRAIN,
            {"item_bias_power", "user_noise_shape"},
        ),
        (bmf.AdaptivePMF(rank=2, prior="full"), TRAIN, {"user_factors_precision"}),
        (bmf.AdaptivePMF(rank=2, prior="mixture"), TRAIN, {"item_factors_share"}),
        (bmf.PMF(rank=2), TRAIN.with_features(items=FILMS), {"item_bias_features_precision"}),
    ],
)
def test_every_model_that_learns_priors_holds_them_and_nothing_else(model, train, some):
    tuned, sampled = (model.sample(train, **RUN, hyperparameters=x) for x in (None, "sampled"))
    of_priors = "precision", "mean", "slope", "power", "shape", "share"
    names = {name for name in sampled.idata["posterior"].data_vars if name.endswith(of_priors)}
    assert some <= constants(tuned) == names - {"noise_precision"}
    assert not constants(sampled)
    for text in (repr(tuned.diagnose()), tuned.diagnose().message):
        assert "120 sweeps" in text
        assert text.count("held (empirical Bayes)") == 1
    assert "held" not in repr(sampled) + sampled.diagnose().message


@pytest.mark.slow
def test_a_held_value_is_the_average_of_its_last_draws():
    model = bmf.HierarchicalPMF(rank=2, likelihood="normal")
    held = model.sample(TRAIN, tune=150, draws=1).idata["posterior"].isel(chain=0, draw=0)
    last = model.sample(TRAIN, tune=110, draws=10, chains=1, hyperparameters="sampled")
    last = last.idata["posterior"].isel(chain=0)
    np.testing.assert_allclose(held["user_bias_power"], last["user_bias_power"].mean(), atol=1e-6)
    variances = (1 / last["item_factors_precision"]).mean("draw")
    np.testing.assert_allclose(held["item_factors_precision"], 1 / variances, rtol=1e-5)


def test_a_run_with_nothing_to_tune_or_no_warm_up_does_not_claim_to_hold():
    for fit in (
        bmf.PMF(rank=2).sample(TRAIN, **RUN),
        bmf.AdaptivePMF().sample(TRAIN, tune=0, draws=9),
    ):
        assert not constants(fit)
        assert "held" not in repr(fit) + fit.diagnose().message


@pytest.mark.parametrize("options", [{"tune": 0}, {"sampler": "nuts"}])
def test_tuning_needs_a_gibbs_warm_up(options):
    with pytest.raises(bmf.DataError, match="tuned in a warm-up"):
        bmf.AdaptivePMF().sample(TRAIN, hyperparameters="tuned", **options)


def test_the_summary_the_tree_and_the_diagnosis_name_the_same_quantities():
    fit = bmf.HierarchicalPMF(rank=2, likelihood="ordinal").sample(TRAIN, **RUN)
    rows = ["mean_rating", *SIZES, "cutpoints[2.5]", "cutpoints[3.5]"]
    assert fit.summary().index.tolist() == az.summary(fit.to_arviz(size=9)).index.tolist() == rows
    table = fit.diagnose().table
    assert table.index[2:].tolist() == [*rows, "log density"]
    np.testing.assert_allclose(table["ess_bulk"][rows], fit.summary()["ess_bulk"], rtol=1e-3)


def test_the_noise_is_the_root_mean_square_of_each_ratings_sd():
    fit = bmf.HierarchicalPMF(rank=2, likelihood="normal").sample(TRAIN, **RUN)
    x = fit.idata["posterior"]
    weights = x["user_noise_weight"].data[..., TRAIN.user_index]
    weights = weights * x["item_noise_weight"].data[..., TRAIN.item_index]
    expected = x["sigma"] * np.sqrt(np.mean(1 / weights, axis=-1))
    np.testing.assert_allclose(fit.to_arviz(size=9)["posterior"]["sigma"], expected, rtol=1e-5)


def test_the_sizes_of_yes_or_no_answers_are_in_their_units_and_not_the_latent_ones():
    frame = TRAIN.to_frame()
    train = bmf.Ratings.from_frame(frame.assign(rating=1.0 * (frame["rating"] > 3)))
    model = bmf.AdaptivePMF(rank=2, likelihood="ordinal", priors=bmf.Priors(noise_sd=5))
    fit = model.sample(train, **RUN)
    x = {name: y[0, -1].data for name, y in fit.idata["posterior"].data_vars.items()}
    users, items = train.user_index, train.item_index
    score = np.vecdot(x["user_factors"][users], x["item_factors"][items])
    score += x["offset"] + x["user_bias"][users] + x["item_bias"][items]
    chances = norm.cdf(score, 0.5, x["sigma"])
    sizes = fit.to_arviz(size=9)["posterior"].to_dataset()[SIZES[:3]].to_dataarray()[:, 0, -1]
    assert score.std() > 2 * chances.std()
    assert np.linalg.norm(sizes) == pytest.approx(chances.std(), rel=0.15)


@pytest.mark.slow
def test_a_default_run_that_release_aef822e_left_goes_on_by_the_same_call(tmp_path, monkeypatch):
    monkeypatch.setattr("bayesmf.inference.driver.needs_more", lambda _: False)
    path = shutil.copy(Path(__file__).parents[1] / "saved/checkpoints/format-2.nc", tmp_path)
    old = bmf.load(path)
    train = bmf.Ratings.from_dense([[5, 4, 1, 2], [4, 5, 2, 1], [1, 2, 5, 4], [3, 3, 4, 5]])
    found = bmf.AdaptivePMF(rank=2).sample(train, checkpoint=path)
    before, after = (x.idata["posterior"]["user_factors"] for x in (old, found))
    np.testing.assert_array_equal(after[:, :6], before)
    np.testing.assert_array_equal(old.resume().idata["posterior"]["user_factors"], after)
    assert (found.status, after.sizes["draw"], constants(found)) == ("completed", 200, set())


def test_power_scaling_says_that_held_parameters_cannot_respond():
    fit = bmf.AdaptivePMF(rank=2).sample(TRAIN, **RUN)
    with pytest.warns(bmf.FitWarning, match="hyperparameters='sampled'"):
        fit.to_arviz(size=9, log_prior=True)


@pytest.mark.parametrize("given", [None, "sampled"])
def test_an_update_of_an_interrupted_run_is_the_run_that_was_asked_for(given, ctrl_c):
    pressed = patch.object(Chain, "advance", ctrl_c(Chain.advance, call=3))
    with pressed, pytest.warns(bmf.FitWarning, match="interrupted"):
        stopped = bmf.AdaptivePMF(rank=2).sample(TRAIN, **RUN, hyperparameters=given)
    assert "held" not in repr(stopped) + stopped.diagnose().message
    fit = stopped.update([(0, 1, 5)])
    assert fit.idata["posterior"]["offset"].shape == (2, 20)
    assert bool(constants(fit)) == (given is None)


def test_a_high_rank_loses_its_idle_factors_and_says_so(tmp_path):
    train, path = bmf.datasets.simulate(users=80, items=70, ratings=1500), tmp_path / "run.nc"
    model = bmf.AdaptivePMF(rank=62)
    fit = model.sample(train, checkpoint=path)
    assert fit.model.rank == fit.idata["posterior"].sizes["factor"] == 30
    assert "It kept 30 of 62 factors" in repr(fit)
    assert model.sample(train, checkpoint=path).to_dense().equals(fit.to_dense())
    assert model.sample(train, draws=4, tune=5).model.rank == 62


def test_factors_that_the_ratings_use_are_kept():
    rng = np.random.default_rng(0)
    table = rng.normal(rng.normal(size=(150, 40)) @ rng.normal(size=(40, 100)), 0.5)
    assert bmf.AdaptivePMF(rank=62).sample(bmf.Ratings.from_dense(table), tune=20).model.rank >= 46
