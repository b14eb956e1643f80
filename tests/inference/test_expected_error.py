"""What a point fit expects of its own error, beside refits and new ratings."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.baselines import RBM, Biases, GlobalMean, ItemMean, MaxMargin, Popular
from bayesmf.data.pairs import Pairs
from bayesmf.fit.record import ErrorProfile
from bayesmf.inference import driver
from bayesmf.inference.baseline import FittedBiases
from bayesmf.inference.expected_error import _profile
from bayesmf.inference.holdout import Residuals

TRAIN, TEST = bmf.datasets.simulate(seed=0).split()
SMALL = bmf.datasets.simulate(users=40, items=30, ratings=500)


def refitted(model, rows):
    """The error on each of these ratings, of a fit to all the others."""
    frame = SMALL.to_frame()
    fits = (model.fit(bmf.Ratings.from_frame(frame.drop(k), scale=SMALL.scale)) for k in rows)
    means = [fit.predict(frame.loc[[k]])["mean"].item() for k, fit in zip(rows, fits, strict=True)]
    return means - SMALL.values[rows]


def expected_rmse(fit):
    return fit.summary().loc["expected_rmse", "mean"]


def sds(fit, frame):
    return fit._record.error_sds(Pairs.locate(fit.ratings, bmf.Ratings.from_frame(frame)))


def test_leaving_out_of_biases_is_close_to_refitting():
    rows = np.arange(0, 500, 10)
    np.testing.assert_allclose(
        FittedBiases.of(SMALL).left_out(rows), refitted(Biases(), rows), atol=0.08
    )


def test_the_means_expect_their_exact_leave_one_out_error():
    ratings = SMALL.to_frame()["rating"]
    for model, groups in ((GlobalMean(), np.zeros(500)), (ItemMean(), SMALL.item_index)):
        own = ratings.groupby(groups)
        others = ((own.transform("sum") - ratings) / (own.transform("size") - 1)).fillna(
            (ratings.sum() - ratings) / 499
        )
        exact = np.sqrt(np.mean((others - ratings) ** 2))
        assert expected_rmse(model.fit(SMALL)) == pytest.approx(exact, rel=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
def test_leaving_out_of_factors_moves_predictions_as_refitting_does(monkeypatch):
    samples = []

    def note(record, left_out, *_):
        samples.append(left_out.sample(record.factor_model))
        return record

    monkeypatch.setattr(driver, "_checked_point", note)
    model, rows = bmf.PMF(rank=2, lambda_user=0.3, lambda_item=0.3), np.arange(0, 500, 10)
    model.fit(SMALL)
    fitted = samples[0].fitted[rows]
    guessed, exact = samples[0].errors[rows] - fitted, refitted(model, rows) - fitted
    assert np.corrcoef(guessed, exact)[0, 1] > 0.9
    assert guessed @ exact / (guessed @ guessed) == pytest.approx(1, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [Biases(), bmf.PMF(), bmf.ConstrainedPMF(), bmf.AdaptivePMF(), bmf.HierarchicalPMF()],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("users", [300, 4000], ids=["dense", "sparse"])
@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning", "ignore::bayesmf.DataWarning")
def test_it_is_right_on_average(model, users):
    train, test = bmf.datasets.simulate(users=users, items=users // 2, ratings=14_000).split(0.3)
    fit = model.fit(train)
    assert expected_rmse(fit) == pytest.approx(fit.score(test)["rmse"], rel=0.06)


@pytest.mark.slow
def test_a_fit_that_all_but_interpolates_does_not_expect_to():
    with pytest.warns(bmf.FitWarning, match="worse than"):
        fit = bmf.PMF(lambda_user=0.002, lambda_item=0.002).fit(TRAIN, tol=0.1)
    assert fit.history["train_rmse"].iloc[-1] < 0.2
    assert expected_rmse(fit) == pytest.approx(fit.score(TEST)["rmse"], rel=0.1)


def test_a_planted_profile_is_recovered():
    rng, planted = np.random.default_rng(0), ErrorProfile(0.6, 1.5, 3.0, 0.8, 10.0)
    users, items = (2 ** rng.uniform(0, 9, (2, 200_000))).astype(int) - 1
    variance = 0.6 + 1.5 * 3 / (3 + users) + 0.8 * 10 / (10 + items)
    errors = rng.normal(0, np.sqrt(variance))
    residuals = Residuals(errors, errors**2, users, items)
    found = _profile(residuals).at(users, items) * residuals.rmse**2
    np.testing.assert_allclose(found, variance, rtol=0.03)
    np.testing.assert_allclose(planted.at(users, items), variance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [Biases(), bmf.AdaptivePMF(rank=5), bmf.WSNM(rank=8), RBM(hidden=10), MaxMargin(rank=5)],
    ids=lambda model: type(model).__name__,
)
def test_a_newcomer_gets_the_larger_error_that_it_has(model):
    fit = model.fit(TRAIN.to_frame())
    for side in ("user", "item"):
        new = TEST.to_frame().assign(**{side: -1 - np.arange(len(TEST))})
        errors = fit.predict(new)["mean"] - new["rating"]
        assert np.mean(sds(fit, new) ** 2) == pytest.approx(np.mean(errors**2), rel=0.2)
        assert np.all(sds(fit, new) > sds(fit, TEST.to_frame()))


def test_a_baseline_for_lists_expects_more_error_on_a_new_item():
    fit, new = Popular().fit(TRAIN), TEST.to_frame().assign(item=-1 - np.arange(len(TEST)))
    errors = fit.predict(new)["mean"] - new["rating"]
    assert np.mean(sds(fit, new) ** 2) == pytest.approx(np.mean(errors**2), rel=0.1)
    assert np.all(sds(fit, new) > sds(fit, TEST.to_frame()))


def test_compare_scores_each_rating_with_its_own_error():
    frame = TRAIN.to_frame()
    fit = Biases().fit(frame.assign(rating=frame["rating"] + np.sin(frame.index) / 9))
    test = TEST.to_frame().assign(user=lambda x: x["user"].where(x.index % 10 > 0, -1 - x.index))
    floor, *terms = fit.idata.attrs["error_profile"]
    variance = floor + sum(
        excess * half / (half + test[side].map(frame[side].value_counts()).fillna(0))
        for side, excess, half in zip(("user", "item"), terms[::2], terms[1::2], strict=True)
    )
    predicted, row = fit.predict(test), bmf.compare({"only": fit}, test).loc["only"]
    sd = fit.idata.attrs["error_sd"] * np.sqrt(variance)
    density = norm.logpdf(test["rating"], predicted["mean"], sd)
    assert row["elpd"] == pytest.approx(density.sum(), rel=2e-3)
    assert row["n_cold"] == np.sum(~(predicted["known_user"] & predicted["known_item"])) > 0


@pytest.mark.slow
def test_among_newcomers_the_more_accurate_fit_ranks_first():
    frame = bmf.datasets.simulate(ratings=30_000).to_frame()
    later = (frame["user"] % 3 == 0) | (frame.index % 20 == 0)
    models = {"factors": bmf.AdaptivePMF(rank=5), "items": ItemMean(), "mean": GlobalMean()}
    table = bmf.compare({name: x.fit(frame[~later]) for name, x in models.items()}, frame[later])
    assert table.index.tolist() == ["factors", "items", "mean"]
    assert table["rmse"].is_monotonic_increasing


def test_a_folded_in_user_is_no_longer_a_newcomer():
    fit = bmf.AdaptivePMF(rank=5).fit(TRAIN)
    wider = fit.fold_in([(-1, item, 4) for item in TRAIN.items[:40]])
    asked = pd.DataFrame({"user": [-1, -2], "item": TRAIN.items[50], "rating": [1, 5]})
    (known, unknown), before = sds(wider, asked), sds(fit, asked)
    assert known < 0.9 * unknown
    np.testing.assert_allclose(before, unknown)


def test_a_fold_in_leaves_the_error_of_other_users_alone(tmp_path):
    fit = bmf.AdaptivePMF(rank=5).fit(TRAIN)
    wider = fit.fold_in([(-1, item, 4) for item in TRAIN.items[:40]]).fold_in([(-2, 3, 1)])
    wider.save(tmp_path / "model.nc")
    for same in (wider, bmf.load(tmp_path / "model.nc")):
        np.testing.assert_array_equal(sds(same, TEST.to_frame()), sds(fit, TEST.to_frame()))


def test_the_profile_is_saved_and_a_damaged_one_is_refused(tmp_path):
    fit, path = Biases().fit(TRAIN), tmp_path / "model.nc"
    fit.save(path)
    np.testing.assert_array_equal(sds(bmf.load(path), TEST.to_frame()), sds(fit, TEST.to_frame()))
    for damaged in ([1, 1, 0, 1, 1], [1, -1, 1, 1, 1], [1, np.nan, 1, 1, 1], [1, 1]):
        tree = xr.load_datatree(path)
        tree.attrs["error_profile"] = np.array(damaged, float)
        tree.to_netcdf(tmp_path / "damaged.nc")
        with pytest.raises(bmf.DataError):
            bmf.load(tmp_path / "damaged.nc")
