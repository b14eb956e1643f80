"""What holds for every model, however it is fitted."""

import dataclasses
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesmf as bmf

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
    "sampled-ordinal": bmf.HierarchicalPMF(rank=3, likelihood="ordinal"),
}


def named(ratings):
    frame = ratings.to_frame()
    return frame.assign(user="u" + frame["user"].astype(str), item=frame["item"] * 10 + 7)


TRAIN, TEST = map(
    named, bmf.datasets.simulate(users=80, items=50, ratings=2500, rank=2, seed=1).split()
)


def run(name, train, seed=0):
    if name.startswith("sampled"):
        return MODELS[name].sample(train, seed=seed, draws=30, tune=30, progress=False)
    if hasattr(MODELS[name], "text"):
        train = train if isinstance(train, bmf.Ratings) else bmf.Ratings.from_frame(train)
        plots = pd.Series([f"a{k % 2} b{k % 7}" for k in range(len(train.items))], train.items)
        return MODELS[name].fit(train.with_features(items=plots), seed=seed, max_iter=3)
    return MODELS[name].fit(train, seed=seed, progress=False)


@cache
def fitted(name):
    return run(name, TRAIN)


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


def test_predictions_come_back_in_order_and_on_the_scale(name):
    predicted = fitted(name).predict(TEST[::-1])
    interval = {"sd", "lower", "upper"} if name.startswith("sampled") else set()
    assert set(predicted) == {"user", "item", "mean", "known_user", "known_item"} | interval
    pd.testing.assert_frame_equal(predicted[["user", "item"]], TEST[["user", "item"]][::-1])
    assert predicted["mean"].between(1, 5).all()
    np.testing.assert_allclose(
        predicted["mean"][::-1], fitted(name).predict(TEST)["mean"], rtol=1e-6
    )


def test_the_score_is_that_of_the_predictions_and_beats_the_mean(name):
    score, error = fitted(name).score(TEST), fitted(name).predict(TEST)["mean"] - TEST["rating"]
    assert score["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    assert score["mae"] == pytest.approx(error.abs().mean())
    assert score["n"] == len(TEST)
    if name != "global-mean":
        assert score["rmse"] < 0.97 * fitted("global-mean").score(TEST)["rmse"]


def test_unknown_ids_are_flagged_and_finite(name):
    user, item = TRAIN.iloc[0, :2]
    predicted = fitted(name).predict([(user, item), ("new", item), (user, -1), ("new", -1)])
    assert predicted["known_user"].tolist() == [True, False, True, False]
    assert predicted["known_item"].tolist() == [True, True, False, False]
    assert predicted["mean"].between(1, 5).all()


def test_a_seed_repeats_the_fit_and_leaves_numpy_alone(name, monkeypatch):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first = fitted(name)
    monkeypatch.setenv("BAYESMF_THREADS", "3")
    again = run(name, TRAIN)
    pd.testing.assert_frame_equal(again.predict(TEST), first.predict(TEST), check_exact=True)
    pd.testing.assert_frame_equal(again.history, first.history, check_exact=True)
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_a_saved_fit_opens_whole(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(loaded.predict(TEST), fit.predict(TEST))
    pd.testing.assert_frame_equal(loaded.recommend(None, n=3), fit.recommend(None, n=3))
    pd.testing.assert_frame_equal(loaded.history, fit.history)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    assert (loaded.status, repr(loaded)) == (fit.status, repr(fit))
    assert xr.load_dataset(tmp_path / "model.nc").attrs["format_version"] == 3
    # It can be fitted again.
    assert loaded.model == MODELS[name]
    pd.testing.assert_frame_equal(loaded.ratings.to_frame(), TRAIN)


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in MODELS
        if not x.startswith(("sampled", "max-margin")) and hasattr(MODELS[x], "rank")
    ],
)
def test_folding_a_point_fits_own_ratings_in_changes_nothing(name):
    np.testing.assert_allclose(
        fitted(name).fold_in(TRAIN).to_dense(), fitted(name).to_dense(), atol=0.03
    )


def test_a_fit_can_be_sent_to_another_process(name):
    sent = pickle.loads(pickle.dumps(fitted(name)))
    pd.testing.assert_frame_equal(sent.predict(TEST), fitted(name).predict(TEST))


def test_reports_are_labelled_and_short(name):
    fit = fitted(name)
    assert {"chain", "draw"} <= set(fit.idata["posterior"].dims)
    np.testing.assert_array_equal(fit.idata["observed_data"]["rating"], TRAIN["rating"])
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


@pytest.mark.parametrize(("low", "high"), [(-10, 9.5), (1, 660)])
def test_results_are_in_the_users_own_units(name, low, high):
    def rescaled(frame):
        return frame.assign(rating=low + (frame["rating"] - 1) / 4 * (high - low))

    rmse = run(name, rescaled(TRAIN)).score(rescaled(TEST))["rmse"] * 4 / (high - low)
    # Matrix completion does not centre the ratings, so where their zero lies matters to it.
    slack = 0.2 if name.startswith(("wsnm", "svt", "wnnm")) else 0.03
    assert rmse == pytest.approx(fitted(name).score(TEST)["rmse"], rel=slack)


def test_tiny_ratings_with_a_withheld_user_fit(name):
    train = bmf.Ratings.from_dense([[5, 1, 2], [1, 5, 4], [3, np.nan, 2]]).with_withheld([(9, 1)])
    predicted = run(name, train).predict([(2, 1), (9, 0)])
    assert predicted["mean"].between(1, 5).all()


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
