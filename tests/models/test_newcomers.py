"""Priors that follow a row's history must not be extrapolated to rows that have little of one."""

from functools import cache

import numpy as np
import pytest

import bayesmf as bmf

FRAME = bmf.datasets.simulate(seed=2).to_frame().sample(frac=1, random_state=0)


def without(side):
    new = FRAME[side] % 4 == 0
    return FRAME[~new], FRAME[new]


@cache
def posterior(side):
    return bmf.HierarchicalPMF(rank=6, likelihood="normal").sample(
        without(side)[0], chains=1, tune=40, draws=40
    )


@pytest.mark.parametrize("side", ["user", "item"])
def test_an_unknown_id_is_predicted_as_the_average_known_one(side):
    fit, other = posterior(side), "item" if side == "user" else "user"
    average = fit.to_dense().mean(side)
    found = fit.predict({side: [-1] * len(average), other: average[other].to_numpy()})["mean"]
    assert np.abs(found - average.to_numpy()).mean() < 0.05


def test_unknown_users_are_predicted_about_as_well_as_by_biases():
    train, test = without("user")
    found, plain = posterior("user").score(test), bmf.baselines.Biases().fit(train).score(test)
    assert found["rmse"] < 1.1 * plain["rmse"]
    assert found["coverage"] > 0.8


def test_a_first_rating_helps():
    fit, test = posterior("user"), without("user")[1]
    first = test.groupby("user").cumcount() == 0
    errors = [x.score(test[~first])["rmse"] for x in (fit, fit.fold_in(test[first]))]
    assert errors[1] < 0.95 * errors[0]


def test_users_known_only_by_their_pairs_beat_unknown_ones():
    train, test = without("user")
    told = bmf.Ratings.from_frame(train).with_withheld(test)
    fit = bmf.HierarchicalPMF(rank=6).sample(told, chains=1, tune=40, draws=40)
    assert fit.score(test)["rmse"] < posterior("user").score(test)["rmse"]


def test_an_unknown_row_has_the_prior_averaged_over_the_training_rows():
    fit = posterior("user")
    draw, kept = (fit.idata[x].isel(chain=0, draw=7) for x in ("posterior", "population"))
    data = fit.idata["constant_data"]
    rated = np.zeros((data.sizes["user"], data.sizes["item"]))
    rated[data["user_index"], data["item_index"]] = 1
    pairs = rated.sum(1, keepdims=True)
    a = np.log(pairs) - np.log(pairs).mean()
    mean, slope, weights, precision, power = (
        draw[f"user_factors_{x}"].to_numpy()
        for x in ("mean", "slope", "history", "precision", "power")
    )
    means = mean + slope * a + rated @ weights / np.sqrt(pairs)
    covariance = np.cov(means.T, bias=True) + np.diag(np.mean(np.exp(-power * a)) / precision)
    np.testing.assert_allclose(kept["user_factors_average_mean"], means.mean(0), atol=1e-5)
    np.testing.assert_allclose(kept["user_factors_average_covariance"], covariance, atol=1e-5)
    assert kept.attrs["user_factors_few_pairs"] == np.quantile(pairs, 0.25)


def test_validation_scores_unknown_ids_as_the_fit_does():
    train, test = without("user")
    fit = bmf.ConstrainedPMF(rank=6).fit(train, validation=test)
    assert fit.history["validation_rmse"].min() == pytest.approx(fit.score(test)["rmse"])
