import numpy as np
import pytest

import bayesmf as bmf
from bayesmf.baselines import Biases, MaxMargin
from bayesmf.baselines.margin import MarginProblem

TRAIN, TEST = bmf.datasets.simulate().split()
LEVELS = np.arange(1.0, 6)


@pytest.fixture(scope="module")
def fit():
    return MaxMargin(rank=8).fit(TRAIN)


def documented_objective(ratings, state, penalty):
    """Follow the docstring, one rating and one threshold at a time."""
    u, v, b, c = (state[f"{x}_{y}"] for y in ("factors", "bias") for x in ("user", "item"))
    d, total = state["user_deviations"], 0.0
    for i, j, rating in zip(ratings.user_index, ratings.item_index, ratings.values, strict=True):
        for k, level in enumerate(LEVELS[:-1]):
            threshold = state["thresholds"][k] - b[i] + d[i, k]
            m = (1 if rating > level else -1) * (c[j] + u[i] @ v[j] - threshold)
            total += 0.5 - m if m <= 0 else (1 - m) ** 2 / 2 if m < 1 else 0
    norms = np.bincount(ratings.user_index) ** 0.5 @ (u**2).sum(1)
    norms += np.bincount(ratings.item_index) ** 0.5 @ (v**2).sum(1)
    return total / ratings.values.std() + penalty / 2 * norms + b @ b + c @ c + 8 * np.sum(d**2)


def test_the_objective_and_its_gradient_are_as_documented():
    ratings = bmf.datasets.simulate(users=8, items=6, ratings=40, rank=2)
    rng = np.random.default_rng(0)
    problem = MarginProblem(MaxMargin(rank=2, penalty=0.7), LEVELS, rng, ratings)
    point = rng.normal(size=len(problem.start))

    def loss(vector):
        return documented_objective(ratings, problem.state(vector), 0.7)

    slopes = [(loss(point + x) - loss(point - x)) / 2e-6 for x in 1e-6 * np.eye(len(point))]
    assert problem(point).loss == pytest.approx(loss(point))
    np.testing.assert_allclose(problem(point).gradient, slopes, atol=1e-5)


def test_it_beats_even_the_rounded_biases_and_knows_its_own_error(fit):
    rounded = Biases().fit(TRAIN).predict(TEST)["mean"].round()
    score = fit.score(TEST)
    assert score["mae"] < 0.9 * np.abs(rounded - TEST.values).mean()
    assert fit.idata.attrs["error_sd"] == pytest.approx(score["rmse"], rel=0.1)


@pytest.mark.slow
def test_it_clearly_beats_the_biases_in_mae_on_movielens(data_folder):
    train, test = (bmf.read_ratings(data_folder / "ml-100k" / f"u1.{x}") for x in ("base", "test"))
    errors = [model.fit(train).score(test)["mae"] for model in (MaxMargin(), Biases())]
    assert errors[0] < 0.92 * errors[1]


def scores_and_thresholds(fit, user):
    point = fit.idata.posterior.to_dataset().isel(chain=0, draw=0).sel(user=user)
    scores = point["item_bias"] + point["item_factors"].dot(point["user_factors"])
    return scores.to_series(), point["user_thresholds"].to_numpy()


def test_a_prediction_counts_the_thresholds_that_the_score_reaches(fit):
    scores, thresholds = scores_and_thresholds(fit, 7)
    predicted = fit.predict([(7, item) for item in scores.index])["mean"]
    assert predicted.tolist() == [1 + sum(score >= thresholds) for score in scores]
    assert predicted.nunique() > 2


def test_an_unknown_user_has_the_shared_thresholds(fit):
    point = fit.idata.posterior.to_dataset().isel(chain=0, draw=0)
    expected = 1 + (point["item_bias"] >= point["thresholds"]).sum("threshold")
    np.testing.assert_array_equal(fit.predict([(-1, x) for x in fit.items])["mean"], expected)


def test_items_of_one_level_are_listed_by_score(fit):
    rated = TRAIN.to_frame().query("user == 7")["item"]
    best = scores_and_thresholds(fit, 7)[0].drop(rated).nlargest(20)
    assert fit.recommend(7, n=20)["item"].tolist() == best.index.tolist()


def test_the_objective_falls_and_the_training_error_is_that_of_the_predictions():
    fit = MaxMargin(rank=3).fit(TRAIN, validation=TEST, max_iter=15, patience=None)
    assert fit.history["objective"].is_monotonic_decreasing
    kept = fit.history.loc[fit.history["validation_rmse"].idxmin()]
    error = fit.predict(TRAIN)["mean"] - TRAIN.values
    assert kept["train_rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))


def test_continuous_ratings_are_predicted_at_their_quantiles():
    frame = TRAIN.to_frame()
    frame["rating"] += np.random.default_rng(0).uniform(-0.5, 0.5, len(frame))
    fit = MaxMargin(rank=5).fit(frame)
    quantiles = np.quantile(frame["rating"], np.linspace(0, 1, 21))
    assert fit.predict(TEST)["mean"].isin(quantiles).all()
    assert fit.score(TEST)["mae"] < 0.9 * Biases().fit(frame).score(TEST)["mae"]


def test_two_levels_make_a_classifier():
    train, test = (x.to_frame().eval("rating = 1 * (rating > 3)") for x in (TRAIN, TEST))
    predicted = MaxMargin(rank=5).fit(train).predict(test)["mean"]
    assert set(predicted) == {0, 1}
    majority = test["rating"].value_counts(normalize=True).max()
    assert (predicted == test["rating"]).mean() > majority + 0.1


@pytest.mark.parametrize("option", [{"rank": 0}, {"penalty": 0}, {"penalty": "auto"}])
def test_bad_options_are_refused(option):
    with pytest.raises(bmf.DataError, match=next(iter(option))):
        MaxMargin(**option)
