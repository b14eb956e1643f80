"""Ratings that every draw is sure of are easy to leave out."""

import arviz as az
import numpy as np
import pytest

import bayesmf as bmf


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_they_raise_no_alarm():
    rng = np.random.default_rng(0)
    users = rng.normal(size=(40, 1))
    table = (users + rng.normal(size=25) + rng.normal(0, 0.1, (40, 25))).clip(-4, 0)
    ratings = bmf.Ratings.from_dense(table, scale=(-4, 0))
    fit = bmf.PMF(rank=1, likelihood="censored").sample(ratings, draws=45, tune=100, thin=1)
    found, tree = bmf.compare({"x": fit}).loc["x"], fit.to_arviz(size=None)
    sure = (tree["log_likelihood"]["rating"] > -0.05).all(("chain", "draw")) & (table.ravel() == 0)
    tree["log_likelihood"] = tree["log_likelihood"].to_dataset().sel(obs=~sure)
    others = az.loo(tree, pointwise=True)
    assert sure.sum() > 100
    assert int(found["diag_elpd"].split()[0]) < 1.5 * (others.pareto_k > others.good_k).sum()
    assert found["elpd"] == pytest.approx(others.elpd, abs=5)
