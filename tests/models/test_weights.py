"""A weight divides a rating's noise variance or, with no noise, multiplies its log-likelihood."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesmf as bmf
from bayesmf.cli import main
from tests.models.planted import ratings

RNG = np.random.default_rng(1)
SHORT = {"draws": 40, "tune": 40, "chains": 1}
TRUTH = ratings(lambda score, noise: score).to_frame()
ERRORS = RNG.choice([0.2, 1.5], len(TRUTH))
TABLE = TRUTH.assign(rating=RNG.normal(TRUTH["rating"], ERRORS), weight=ERRORS**-2)
TRAIN, TEST = bmf.Ratings.from_frame(TABLE, weight="weight").split(0.5)
PLAIN = replace(TRAIN, weights=None)


def error(fit, pairs=TEST):
    found = fit.predict(pairs).merge(TRUTH)
    return np.sqrt(np.mean((found["mean"] - found["rating"]) ** 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [bmf.AdaptivePMF(rank=4), bmf.HierarchicalPMF(rank=4), bmf.WSNM(rank=4), bmf.baselines.SVT()],
    ids=type,
)
def test_known_errors_make_a_fit_better_whatever_their_unit(model):
    fit = model.fit(TRAIN)
    assert error(fit) < 0.8 * error(model.fit(PLAIN))
    assert error(model.fit(replace(TRAIN, weights=1e4 * TRAIN.weights))) == pytest.approx(
        error(fit), rel=0.02
    )


def test_biases_solve_the_weighted_ridge_regression():
    design = np.hstack([np.eye(120)[TRAIN.user_index], np.eye(80)[TRAIN.item_index]])
    weights = TRAIN.weights / np.median(TRAIN.weights)
    mean = np.average(TRAIN.values, weights=weights)
    gram = design.T * weights @ design + 3 * np.eye(200)
    exact = mean + design @ np.linalg.solve(gram, design.T * weights @ (TRAIN.values - mean))
    np.testing.assert_allclose(
        bmf.baselines.Biases().fit(TRAIN).predict(TRAIN)["mean"], exact, atol=2e-3
    )


@pytest.mark.parametrize("kind", ["normal", "poisson"])
def test_the_pymc_model_has_the_weighted_density(kind):
    train = replace(TRAIN, values=np.abs(TRAIN.values).round(), scale=(0, 99))
    model = bmf.AdaptivePMF(rank=1, likelihood=kind).build(train)
    point = model.initial_point()
    found = model.compile_logp([model["rating"], *model.potentials], mode="FAST_COMPILE")(point)
    if kind == "poisson":
        exact = train.weights * stats.poisson.logpmf(train.values, np.exp(point["offset"]))
    else:
        precision = (
            np.exp(point["noise_precision_log__"]) * train.weights / np.median(train.weights)
        )
        exact = stats.norm.logpdf(train.values, 99 * point["offset"], precision**-0.5)
    assert found == pytest.approx(exact.sum())


@pytest.mark.slow
def test_a_point_fit_of_counts_follows_the_ratings_that_count_most():
    counts = RNG.poisson(np.where(ERRORS < 1, 8, 1) * np.exp(TRUTH["rating"] / 4))
    train = bmf.Ratings.from_frame(TABLE.assign(rating=counts), weight="weight")
    for method, options in ("fit", {}), ("sample", SHORT):
        fit = getattr(bmf.PMF(rank=1, likelihood="poisson"), method)(train, **options)
        mean = np.average(fit.predict(train)["mean"], weights=train.weights)
        assert mean == pytest.approx(np.average(counts, weights=train.weights), rel=0.02)


@pytest.fixture(scope="module")
def posterior():
    return bmf.HierarchicalPMF(rank=4).sample(TRAIN, **SHORT)


def test_intervals_follow_each_pairs_weight(posterior, tmp_path):
    assert error(posterior) < 0.25
    posterior.save(tmp_path / "model.nc")
    np.testing.assert_array_equal(bmf.load(tmp_path / "model.nc").ratings.weights, TRAIN.weights)
    for fit in posterior, bmf.load(tmp_path / "model.nc").resume(4), posterior.compact():
        sds = fit.predict(TEST).groupby("weight")["sd"].median()
        np.testing.assert_allclose(sds, np.hypot([1.5, 0.2], error(posterior)), rtol=0.2)
        assert fit.score(TEST.to_frame())["coverage"] == pytest.approx(0.89, abs=0.035)
    with pytest.raises(bmf.DataError, match="the weight -1 is not"):
        posterior.predict(TEST.to_frame().assign(weight=-1))


def test_a_fold_in_and_an_update_weigh_their_ratings(posterior):
    new = pd.DataFrame({"user": 999, "item": range(20), "rating": np.resize([2.0, -2.0], 20)})
    pairs = new[["user", "item"]]
    for sign, weights in (1, [25, 0.01]), (-1, [0.01, 25]):
        later = posterior.fold_in(new.assign(weight=np.resize(weights, 20)))
        assert sign * later.predict(pairs)["mean"].mean() > 0.7
    np.testing.assert_array_equal(later.update(tune=2, draws=2).ratings.weights[-2:], [0.01, 25])
    with pytest.warns(bmf.DataWarning, match="no column 'weight'"):
        posterior.fold_in(new)
    with pytest.raises(bmf.DataError, match="the fit's have none"):
        bmf.AdaptivePMF(rank=2).sample(PLAIN, draws=2, tune=2).fold_in(TEST)


def test_weights_are_read_checked_and_summed(tmp_path):
    rows = pd.DataFrame({"user": 1, "item": [1, 1, 2], "rating": [1.0, 5, 2], "n": [1, 3, 2]})
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    read = bmf.read_ratings(path, weight="n", duplicates="mean")
    assert read.to_frame()[["rating", "weight"]].values.tolist() == [[4, 4], [2, 2]]
    dense = bmf.Ratings.from_dense([[1, np.nan], [2, 3]], weight=[[4, np.nan], [5, 6]])
    assert dense.weights.tolist() == [4, 5, 6]
    for bad in 0, np.nan, "many":
        with pytest.raises(bmf.DataError, match="row 2, column 'n': the weight"):
            bmf.Ratings.from_frame(rows.assign(n=[1, 1, bad])[1:], weight="n")
    with pytest.raises(bmf.DataError, match="cannot weigh"):
        bmf.baselines.RBM().fit(TRAIN)
    with pytest.warns(bmf.DataWarning, match="'weight' is not used"):
        bmf.baselines.Biases().fit(TABLE)
    context = bmf.Ratings.from_frame(TABLE, context=["weight"])
    assert (context.weights, list(context.context)) == (None, ["weight"])


def test_the_command_line_takes_a_column_of_weights(tmp_path):
    TABLE.to_csv(path := str(tmp_path / "table.csv"), index=False)
    model = str(tmp_path / "model.nc")
    assert (
        main(["fit", path, "--model", "biases", "--weight-column", "weight", "--out", model]) == 0
    )
    np.testing.assert_allclose(bmf.load(model).ratings.weights, TABLE["weight"])
    assert main(["update", model, path, "--out", model]) == 0
    np.testing.assert_allclose(bmf.load(model).ratings.weights, TABLE["weight"])
