"""What holds for every model, however it is fitted."""

import dataclasses
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import bayesmf as bmf
from bayesmf.model.likelihoods.base import families

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")]

MODELS = {
    "pmf": bmf.PMF(rank=3),
    "pmf-paper": bmf.PMF(rank=3, link="logistic", biases=False, count_power=0),
    "constrained": bmf.ConstrainedPMF(rank=3),
    "adaptive": bmf.AdaptivePMF(rank=3),
    "adaptive-joint": bmf.AdaptivePMF(rank=3, prior="spherical", adapt="joint"),
    "adaptive-full": bmf.AdaptivePMF(rank=3, prior="full"),
    "adaptive-mixture": bmf.AdaptivePMF(rank=3, prior="mixture"),
    "hierarchical": bmf.HierarchicalPMF(rank=3),
    "wsnm-half": bmf.WSNM(rank=3),
    "wsnm-two-thirds": bmf.WSNM(rank=3, p=2 / 3),
    "global-mean": bmf.baselines.GlobalMean(),
    "item-mean": bmf.baselines.ItemMean(),
    "biases": bmf.baselines.Biases(),
    "svd": bmf.baselines.SVD(rank=3),
    "svt": bmf.baselines.SVT(rank=3),
    "wnnm": bmf.baselines.WNNM(rank=3),
    "rbm": bmf.baselines.RBM(),
    "max-margin": bmf.baselines.MaxMargin(rank=3),
    "convmf": bmf.baselines.ConvMF(rank=3),
    "mfmsr": bmf.baselines.MFMSR(rank=3),
    "sampled-pmf": bmf.PMF(rank=3, link="logistic"),
    "sampled-constrained": bmf.ConstrainedPMF(rank=3),
    "sampled-full": bmf.AdaptivePMF(rank=3, prior="full"),
    "sampled-mixture": bmf.AdaptivePMF(rank=3, prior="mixture", biases=False),
    "sampled-hierarchical": bmf.HierarchicalPMF(rank=3),
}


def gamma(score, shape):
    return pm.Gamma.dist(shape, shape / pm.math.exp(score))


GAMMA = bmf.Likelihood(gamma, shape=pm.HalfNormal.dist(20))
LIKELIHOODS = {
    "student": bmf.PMF(rank=3, likelihood="student"),
    "censored": bmf.ConstrainedPMF(rank=3, likelihood="censored"),
    "ordinal": bmf.AdaptivePMF(rank=3, likelihood="ordinal"),
    "lognormal": bmf.PMF(rank=3, likelihood="lognormal"),
    "poisson": bmf.HierarchicalPMF(rank=3, likelihood="poisson"),
    "negative_binomial": bmf.ConstrainedPMF(rank=3, likelihood="negative_binomial"),
    "bernoulli": bmf.AdaptivePMF(rank=3, likelihood="bernoulli"),
    "own": bmf.PMF(rank=3, likelihood=GAMMA),
}
MODELS |= LIKELIHOODS | {f"sampled-{name}": x for name, x in LIKELIHOODS.items()}


def named(ratings):
    frame = ratings.to_frame()
    return frame.assign(user="u" + frame["user"].astype(str), item=frame["item"] * 10 + 7)


TRAIN, TEST = map(
    named, bmf.datasets.simulate(users=80, items=50, ratings=2500, rank=2, seed=1).split()
)


def in_units(name, frame):
    """Return stars as a model's likelihood can give them: as they are, counts, or 0 and 1."""
    stars = frame["rating"]
    if name.endswith(("poisson", "negative_binomial")):
        return frame.assign(rating=2 ** (stars - 1))
    return frame.assign(rating=1.0 * (stars > 3)) if name.endswith("bernoulli") else frame


def run(name, train, seed=0):
    if name.startswith("sampled"):
        return MODELS[name].sample(train, seed=seed, draws=20, tune=30, progress=False)
    if hasattr(MODELS[name], "text"):
        train = train if isinstance(train, bmf.Ratings) else bmf.Ratings.from_frame(train)
        plots = pd.Series([f"a{k % 2} b{k % 7}" for k in range(len(train.items))], train.items)
        return MODELS[name].fit(train.with_features(items=plots), seed=seed, max_iter=3)
    return MODELS[name].fit(train, seed=seed, progress=False)


@cache
def fitted(name):
    return run(name, in_units(name, TRAIN))


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture
def train(name):
    return in_units(name, TRAIN)


@pytest.fixture
def test(name):
    return in_units(name, TEST)


def is_on_the_scale(name, predicted, train):
    if name.endswith(("poisson", "negative_binomial", "own")):  # which have no largest value
        return predicted["mean"].between(0, np.inf, inclusive="neither").all()
    return predicted["mean"].between(train["rating"].min(), train["rating"].max()).all()


def test_every_likelihood_is_here():
    built_in = {x for x, y in families().items() if y.__module__.startswith("bayesmf.")}
    assert built_in == {"normal", *LIKELIHOODS} - {"own"}


def test_predictions_come_back_in_order_and_on_the_scale(name, train, test):
    predicted = fitted(name).predict(test[::-1])
    interval = {"sd", "lower", "upper"} if name.startswith("sampled") else set()
    assert set(predicted) == {"user", "item", "mean", "known_user", "known_item"} | interval
    pd.testing.assert_frame_equal(predicted[["user", "item"]], test[["user", "item"]][::-1])
    assert is_on_the_scale(name, predicted, train)
    np.testing.assert_allclose(
        predicted["mean"][::-1], fitted(name).predict(test)["mean"], rtol=1e-6
    )


def test_the_score_is_that_of_the_predictions_and_beats_the_mean(name, train, test):
    score, error = fitted(name).score(test), fitted(name).predict(test)["mean"] - test["rating"]
    assert score["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    assert score["mae"] == pytest.approx(error.abs().mean())
    assert score["n"] == len(test)
    if name != "global-mean":
        of_the_mean = np.sqrt(np.mean((test["rating"] - train["rating"].mean()) ** 2))
        assert score["rmse"] < 0.97 * of_the_mean


def test_unknown_ids_are_flagged_and_finite(name, train):
    user, item = train.iloc[0, :2]
    predicted = fitted(name).predict([(user, item), ("new", item), (user, -1), ("new", -1)])
    assert predicted["known_user"].tolist() == [True, False, True, False]
    assert predicted["known_item"].tolist() == [True, True, False, False]
    assert is_on_the_scale(name, predicted, train)


def test_a_seed_repeats_the_fit_and_leaves_numpy_alone(name, train, test, monkeypatch):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first = fitted(name)
    monkeypatch.setenv("BAYESMF_THREADS", "3")
    again = run(name, train)
    pd.testing.assert_frame_equal(again.predict(test), first.predict(test), check_exact=True)
    pd.testing.assert_frame_equal(again.history, first.history, check_exact=True)
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_a_saved_fit_opens_whole(name, train, test, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc", likelihood=GAMMA if name.endswith("own") else None)
    pd.testing.assert_frame_equal(loaded.predict(test), fit.predict(test))
    pd.testing.assert_frame_equal(loaded.recommend(None, n=3), fit.recommend(None, n=3))
    pd.testing.assert_frame_equal(loaded.history, fit.history)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    assert (loaded.status, repr(loaded)) == (fit.status, repr(fit))
    assert xr.load_dataset(tmp_path / "model.nc").attrs["format_version"] == 3
    # It can be fitted again.
    assert loaded.model == fit.model
    assert fit.model == MODELS[name] or MODELS[name].likelihood == "auto"
    pd.testing.assert_frame_equal(loaded.ratings.to_frame(), train)


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in MODELS
        if not x.startswith(("sampled", "max-margin")) and hasattr(MODELS[x], "rank")
    ],
)
def test_folding_a_point_fits_own_ratings_in_changes_nothing(name, train):
    again, span = fitted(name).fold_in(train).to_dense(), np.ptp(train["rating"])
    np.testing.assert_allclose(again, fitted(name).to_dense(), atol=0.03 * span / 4)


def test_a_fit_can_be_sent_to_another_process(name, test):
    sent = pickle.loads(pickle.dumps(fitted(name)))
    pd.testing.assert_frame_equal(sent.predict(test), fitted(name).predict(test))


def test_reports_are_labelled_and_short(name, train):
    fit = fitted(name)
    assert {"chain", "draw"} <= set(fit.idata["posterior"].dims)
    np.testing.assert_array_equal(fit.idata["observed_data"]["rating"], train["rating"])
    assert 1 <= len(fit.summary()) <= 15
    assert len(fit.history) >= 1
    assert type(MODELS[name]).__name__ in repr(fit)
    assert isinstance(fit.diagnose().ok, bool)


def test_the_dense_matrix_and_recommendations_agree_with_predict(name):
    fit = fitted(name)
    user, item = TEST.iloc[0, :2]
    expected = fit.predict([(user, item)])["mean"].item()
    assert fit.to_dense().sel(user=user, item=item).item() == pytest.approx(expected, rel=1e-4)
    top = fit.recommend(user, n=3)
    assert not set(top["item"]) & set(TRAIN.loc[TRAIN["user"] == user, "item"])
    np.testing.assert_allclose(top["mean"], fit.predict(top[["user", "item"]])["mean"], rtol=1e-4)


@pytest.mark.parametrize(
    "name", [x for x in MODELS if not x.endswith(("poisson", "binomial", "bernoulli"))]
)
def test_results_are_in_the_users_own_units(name):
    """Counts have no other units, and amounts no other zero."""
    low, high = (132, 660) if name.endswith(("lognormal", "own")) else (-300, 650)

    def rescaled(frame):
        return frame.assign(rating=low + (frame["rating"] - 1) / 4 * (high - low))

    rmse = run(name, rescaled(TRAIN)).score(rescaled(TEST))["rmse"] * 4 / (high - low)
    # Matrix completion does not centre the ratings, so where their zero lies matters to it.
    slack = 0.2 if name.startswith(("wsnm", "svt", "wnnm")) else 0.03
    assert rmse == pytest.approx(fitted(name).score(TEST)["rmse"], rel=slack)


def test_tiny_ratings_with_a_withheld_user_fit(name):
    few = in_units(name, bmf.Ratings.from_dense([[5, 1, 2], [1, 5, 4], [3, np.nan, 2]]).to_frame())
    fit = run(name, bmf.Ratings.from_frame(few).with_withheld([(9, 1)]))
    assert is_on_the_scale(name, fit.predict([(2, 1), (9, 0)]), few)


def test_ratings_that_do_not_vary_are_refused(name):
    with pytest.raises(bmf.DataError, match="must vary"):
        run(name, bmf.Ratings.from_frame(TRAIN.assign(rating=1), scale=(0, 1)))


def test_a_model_is_immutable_and_swallows_no_typo(name):
    model = MODELS[name]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.rank = 1
    with pytest.raises(TypeError):
        type(model)(rnak=2)
    with pytest.raises(TypeError):
        model.fit(TRAIN, sede=1)
