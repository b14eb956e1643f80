"""A posterior without its draws."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayesmf as bmf
from tests.fit.helpers import all_pairs, by_hand, random_fit
from tests.lists import helpers as lists

TRAIN, TEST = bmf.datasets.simulate(users=200, items=150, ratings=6000, rank=3).split()
RUN = {"draws": 200, "tune": 40}
SAMPLED = {
    "normal": bmf.HierarchicalPMF(rank=4, likelihood="normal"),
    "logistic": bmf.AdaptivePMF(rank=4, link="logistic"),
    **{x: bmf.HierarchicalPMF(rank=4, likelihood=x) for x in ("ordinal", "student", "censored")},
    "lognormal": bmf.PMF(rank=4, likelihood="lognormal"),
}


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@cache
def both(name):
    # Metropolis steps mix slowly, and the quantiles of few effective draws are no reference.
    whole = SAMPLED[name].sample(TRAIN, **RUN | ({"draws": 1600} if name == "logistic" else {}))
    return whole, whole.compact()


def reloaded(fit, folder):
    fit.save(folder / "small.nc")
    return bmf.load(folder / "small.nc")


def test_gaussian_scores_get_their_exact_intervals():
    """Only the users' biases vary, so a rating is Normal(mean, sd_user^2 + 0.25) in closed form."""
    train = bmf.Ratings.from_dense(np.arange(12).reshape(4, 3) % 5 + 1)
    z = stats.norm.ppf((np.arange(400) + 0.5) / 400)
    means, sds = np.array([2.6, 3.0, 3.2, 3.4]), np.array([0.05, 0.1, 0.2, 0.3])
    values = {f"{x}_factors": np.zeros((400, n, 1)) for x, n in (("user", 4), ("item", 3))}
    values["user_bias"] = means + sds * z[:, None] / z.std()
    small, pairs = by_hand(train, values).compact(), [(user, 1) for user in range(4)]
    for noise, sd in ((True, np.hypot(sds, 0.5)), (False, sds)):
        found = small.predict(pairs, ci_prob=0.95, include_noise=noise)
        exact = np.c_[means, sd, *stats.norm.interval(0.95, means, sd)]
        np.testing.assert_allclose(found[["mean", "sd", "lower", "upper"]], exact, atol=0.004)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_it_scores_as_the_draws_do(name, tmp_path):
    whole, small = both(name)
    exact, found = whole.score(TEST), reloaded(small, tmp_path).score(TEST)
    assert found["rmse"] == pytest.approx(exact["rmse"], abs=0.001)
    assert found["coverage"] == pytest.approx(exact["coverage"], abs=0.01)
    assert found["elpd"] == pytest.approx(exact["elpd"], abs=0.005 * len(TEST))
    assert rms(small.predict_proba(TEST) - whole.predict_proba(TEST)) < 0.01
    pairs = all_pairs(whole.users[:9], whole.items)
    dense = small.to_dense()[:9].to_numpy().ravel()
    np.testing.assert_allclose(dense, small.predict(pairs)["mean"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [True, False])
@pytest.mark.parametrize("name", ["normal", "logistic", "ordinal"])
def test_known_and_unknown_ids_keep_their_intervals(name, noise):
    whole, small = both(name)
    pairs = all_pairs([*whole.users[:30], -1], [*whole.items[:30], -1])
    exact, found = (x.predict(pairs, include_noise=noise) for x in (whole, small))
    for _, rows in exact.groupby(["known_user", "known_item"]):
        for column in ("mean", "sd", "lower", "upper"):
            assert rms((found[column] - rows[column]).dropna() / rows["sd"]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("recommend", {}),
        ("recommend", {"rank_by": "lower"}),
        ("recommend", {"rank_by": "lower", "include_noise": False}),
        ("recommend_users", {}),
        ("similar_items", {}),
        ("similar_users", {}),
    ],
)
def test_lists_are_mostly_the_same(method, options):
    exact, found = (getattr(fit, method)(**options) for fit in both("normal"))
    assert found.columns.equals(exact.columns)
    assert len(found.merge(exact, on=list(exact.columns[[0, 2]]))) > 0.9 * len(exact)


@pytest.mark.slow
def test_time_and_context_count_if_they_are_given(tmp_path):
    def informed(ratings):
        frame = lists.in_time(ratings)
        frame = frame.assign(device=np.where(frame.index % 2, "tv", "web"), price=frame.index % 7)
        return frame.assign(rating=frame["rating"] + 0.5 * (frame["device"] == "tv"))

    train, test = informed(TRAIN), informed(TEST)
    train = bmf.Ratings.from_frame(train, context=["device", "price"])
    whole = bmf.HierarchicalPMF(rank=3, time=True).sample(train, **RUN)
    small = reloaded(whole.compact(), tmp_path)
    assert small.score(test)["rmse"] == pytest.approx(whole.score(test)["rmse"], abs=0.001)
    tables = [fit.predict(test) for fit in (whole, small)]
    with pytest.warns(bmf.DataWarning, match="average training rating"):
        tables += [fit.predict(test[["user", "item"]]) for fit in (whole, small)]
    for exact, found in (tables[:2], tables[2:]):
        assert rms(found[["mean", "sd"]] - exact[["mean", "sd"]]) < 0.03


@pytest.mark.slow
def test_a_recommender_keeps_its_lists(tmp_path):
    whole = lists.fitted("posterior")
    exact, found = (x.recommend() for x in (whole, reloaded(whole.compact(), tmp_path)))
    assert len(found.merge(exact, on=["user", "item"])) > 0.95 * len(exact)


@pytest.mark.slow
def test_a_recommenders_file_holds_no_rating(tmp_path):
    """Only the draws may carry the ratings, so a fit with other ratings compacts to the same."""
    lists.fitted("posterior").save(tmp_path / "whole.nc")
    tree = xr.load_datatree(tmp_path / "whole.nc")
    tree["observed_data"]["rating"].data[:] = 6 - tree["observed_data"]["rating"].data
    tree.to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    found, other = (
        reloaded(bmf.load(tmp_path / x).compact(), tmp_path).idata for x in ("whole.nc", "other.nc")
    )
    assert set(found.children) == {"compact", "constant_data", "choices"}
    xr.testing.assert_equal(found, other)


def test_the_file_holds_pairs_but_no_ratings_or_draws(tmp_path):
    whole = random_fit("hierarchical").fold_in([(99, 3, 5)])
    small = reloaded(whole.compact(), tmp_path)
    assert set(small.idata.children) == {"compact", "constant_data"}
    assert "compact posterior" in repr(small)
    assert small.recommend(n=100).merge(whole.ratings.to_frame()).empty
    pd.testing.assert_frame_equal(small.recommend(), whole.compact().recommend())
    products = (small.factors("user") @ small.factors("item").T).clip(*small.scale)
    np.testing.assert_allclose(products, whole.to_dense(), atol=1e-3)
    assert small.compact() is small


def test_a_failed_diagnosis_is_kept(tmp_path):
    whole = random_fit("posterior")
    verdict = reloaded(whole.compact(), tmp_path).diagnose()
    assert (verdict.ok, whole.diagnose().ok) == (False, False)
    assert whole.diagnose().message in verdict.message


def test_a_rough_result_warns(monkeypatch):
    monkeypatch.setattr(
        "bayesmf.fit.compact.of_the_mean",
        lambda _, index, *__, **___: [np.ones((len(x), 1)) for x in index.values()],
    )
    with pytest.warns(bmf.FitWarning, match="Score both fits"):
        random_fit("posterior").compact()


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.ratings,
        lambda fit: fit.to_arviz(),
        lambda fit: fit.summary(),
        lambda fit: fit.explain(1, 1),
        lambda fit: fit.effects("item"),
        lambda fit: fit.effect_draws("item"),
        lambda fit: fit.fold_in([(1, 1, 5)]),
        lambda fit: fit.update(),
        lambda fit: fit.resume(5),
        lambda fit: fit.without(users=1),
        lambda fit: fit.recommend(rank_by="thompson"),
        lambda fit: bmf.compare({"small": fit}),
        lambda fit: bmf.blend({"small": fit}, TEST),
        lambda fit: bmf.plots.spectrum(fit),
    ],
)
def test_what_needs_the_draws_or_the_ratings_says_so(call):
    with pytest.raises(bmf.DataError, match="compact fit has dropped"):
        call(random_fit("posterior").compact())
