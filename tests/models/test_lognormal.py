"""The lognormal likelihood agrees with SciPy, and answers in the ratings' own units."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import integrate, stats

import bayesmf as bmf
from bayesmf.evaluation import inside
from bayesmf.model.likelihoods.lognormal import LogNormal
from bayesmf.model.likelihoods.predictive import Ends
from tests.models.planted import LOG_NOISE, amounts

MODELS = (bmf.PMF, bmf.AdaptivePMF, bmf.HierarchicalPMF)
TRAIN, TEST = amounts().split()

OWN = LogNormal(low=0.0, high=60.0, shift=0.5, intercept=1.0, slope=4.0, tail=30, tail_mean=41)
LOCATION, SD = np.array([[-3.0, 5.0, 16.0], [0.0, 8.0, 22.0]]), np.array([[3.0], [6.0]])
EXACT = stats.lognorm(SD / 4, -0.5, np.exp((LOCATION - 1) / 4))
FOUND = OWN.around({}, LOCATION, SD)


def test_its_densities_and_probabilities_are_scipys():
    values = np.array([0.0, 3.0, 60.0])
    np.testing.assert_allclose(FOUND.log_likelihood(values, None), EXACT.logpdf(values))
    np.testing.assert_allclose(FOUND.cdf(values), EXACT.cdf(values).mean(0))
    censored = np.c_[EXACT.logcdf(0)[:, 0], EXACT.logpdf(3)[:, 1], EXACT.logsf(60)[:, 2]]
    np.testing.assert_allclose(FOUND.log_likelihood(values, Ends(0, 60)), censored)
    chances = np.diff(EXACT.cdf(np.array([-np.inf, 1.5, 31.5, np.inf])[:, None, None]), axis=0)
    np.testing.assert_allclose(FOUND.level_probabilities(values), chances.mean(1).T)
    own = np.diagonal(chances, axis1=0, axis2=2)
    np.testing.assert_allclose(FOUND.log_likelihood(values, values), np.log(own))
    for tail in (0.001, 0.055, 0.9):
        np.testing.assert_allclose(EXACT.cdf(FOUND.quantile(tail)).mean(0), tail, rtol=0.01)


def test_its_sd_and_simulations_are_those_of_the_clipped_rating():
    first, second = (
        integrate.quad_vec(lambda x, k=k: k * x ** (k - 1) * EXACT.sf(x), 0, 60)[0] for k in (1, 2)
    )
    sd = np.sqrt(second.mean(0) - first.mean(0) ** 2)
    np.testing.assert_allclose(FOUND.sd(), sd)
    many = OWN.around({}, LOCATION.repeat(50_000, 0), SD.repeat(50_000, 0))
    simulated = many.sample(np.random.default_rng(0))
    np.testing.assert_allclose(simulated.mean(0), first.mean(0), rtol=0.03)
    np.testing.assert_allclose(simulated.std(0), sd, rtol=0.03)


def test_its_mean_takes_the_far_tail_from_the_training_ratings():
    below = integrate.quad_vec(lambda x: x * EXACT.pdf(x), 0, 30)[0]
    np.testing.assert_allclose(FOUND.expected, below + 41 * EXACT.sf(30))
    top = np.sort(TRAIN.values)[-math.ceil(0.005 * (len(TRAIN) - 2)) :]
    assert LogNormal.of(TRAIN).tail_mean == pytest.approx(top.mean())


@cache
def fitted(model, method, likelihood="lognormal"):
    model = model(rank=2, likelihood=likelihood)
    return model.fit(TRAIN, tol=1e-3) if method == "fit" else model.sample(TRAIN, draws=40, tune=60)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning", "ignore:.*outside the model's scale")
@pytest.mark.parametrize("method", ["fit", "sample"])
@pytest.mark.parametrize("model", MODELS)
def test_amounts_are_predicted_in_their_own_units(model, method):
    fit = fitted(model, method)
    assert fit.score(TEST)["rmse"] < bmf.baselines.Biases().fit(TRAIN).score(TEST)["rmse"]
    assert fit.predict(TEST)["mean"].mean() == pytest.approx(TEST.values.mean(), rel=0.15)
    assert fit.summary().loc["mean_rating", "mean"] == pytest.approx(TRAIN.values.mean(), rel=0.15)
    if method == "sample":
        assert fit.score(TEST)["elpd"] > fitted(model, method, "normal").score(TEST)["elpd"]
    own = TRAIN.to_frame().query("user == 5")
    twin = np.log(fit.fold_in(own.assign(user=999)).to_dense())
    assert np.abs(twin.sel(user=999) - twin.sel(user=5)).max() < (0.03 if method == "fit" else 0.3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*outside the model's scale")
@pytest.mark.parametrize("model", MODELS)
def test_its_intervals_are_those_of_a_normal_model_of_the_logs(model):
    """They are calibrated if the priors are learned. Fixed ones are too tight for these ratings."""
    shift = np.quantile(TRAIN.values, 0.1)
    train, test = (
        replace(x, values=np.log(x.values + shift), scale=tuple(np.log(np.add(x.scale, shift))))
        for x in (TRAIN, TEST)
    )
    normal = model(rank=2).sample(train, draws=40, tune=60)
    found = inside(fitted(model, "sample")._record, TEST, [0.89]).mean()
    assert found == pytest.approx(inside(normal._record, test, [0.89]).mean(), abs=0.015)
    if not issubclass(model, bmf.PMF):
        assert found == pytest.approx(0.89, abs=0.03)


@pytest.mark.slow
def test_the_summary_gives_the_noise_of_the_logs():
    # The shift narrows the logs, by its share of a typical rating plus the shift.
    shift = np.quantile(TRAIN.values, 0.1)
    narrowed = LOG_NOISE * np.sqrt(np.mean((TRAIN.values / (TRAIN.values + shift)) ** 2))
    found = fitted(bmf.AdaptivePMF, "sample").summary().loc["sigma_of_log", "mean"]
    assert found == pytest.approx(narrowed, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "sample"])
def test_the_history_has_the_error_of_the_median_in_rating_units(method):
    fit = fitted(bmf.AdaptivePMF, method)
    predictor = fit._record.predictor
    own, location = predictor.likelihood, predictor.scores(fit._record.training_pairs)[-1]
    median = np.exp((own.link(location) - own.intercept) / own.slope) - own.shift
    rmse = np.sqrt(np.mean((median.clip(*TRAIN.scale) - TRAIN.values) ** 2))
    assert fit.history["train_rmse"].iloc[-1] == pytest.approx(rmse, rel=1e-3)


@pytest.mark.slow
def test_a_change_of_units_changes_nothing_else():
    minutes = replace(TRAIN, values=60 * TRAIN.values, scale=tuple(60 * x for x in TRAIN.scale))
    fit = bmf.AdaptivePMF(rank=2, likelihood="lognormal").fit(minutes, tol=1e-3)
    hours = fitted(bmf.AdaptivePMF, "fit").predict(TEST)["mean"]
    np.testing.assert_allclose(fit.predict(TEST)["mean"], 60 * hours, rtol=0.01)


def test_what_has_no_logs_is_refused():
    with pytest.raises(bmf.DataError, match="ratings of 0 or more"):
        bmf.PMF(likelihood="lognormal").fit([(0, 0, -1), (0, 1, 2), (1, 0, 3)])
    with pytest.raises(bmf.DataError, match="Leave out link"):
        bmf.PMF(likelihood="lognormal", link="logistic")
