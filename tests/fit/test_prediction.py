import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from bayesmf.fit import estimates, factors
from bayesmf.model.likelihoods.predictive import cdf_and_density
from tests.fit.helpers import all_pairs, by_hand, random_fit


def test_ids_of_another_type_are_the_same_ids():
    fit = bmf.baselines.Biases().fit([(1, 10, 5), (2, 10, 1), (1, 11, 4)])
    answers = fit.predict([(1, 10), ("1", "10"), (1.0, 10)])
    assert answers["mean"].nunique() == 1
    assert answers["mean"][0] > 10 / 3
    assert answers[["known_user", "known_item"]].all(axis=None)


def test_a_request_with_no_known_id_warns():
    with pytest.warns(bmf.DataWarning, match="No user and no item"):
        random_fit("point").predict([("a", "b")])


def test_predictions_are_averaged_and_factors_are_not():
    values = {"user_factors": [[[1]], [[-1]]], "item_factors": [[[2]], [[-2]]]}
    fit = by_hand([("a", "x", 3)], values)
    assert fit.predict([("a", "x")])["mean"].item() == 2
    assert fit.to_dense().item() == 2


def test_answers_come_in_the_order_asked(fit):
    pairs = all_pairs(range(5), range(5))
    shuffled = pairs.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(fit.predict(shuffled).sort_index(), fit.predict(pairs))
    assert fit.predict([]).empty


def test_an_interval_holds_its_share_of_the_mixture():
    expected = np.array([2.6, 3.0, 3.5])
    fit = by_hand(
        [("a", "x", 3)],
        {"user_factors": expected[:, None, None], "item_factors": np.ones((3, 1, 1))},
    )
    row = fit.predict([("a", "x")], ci_prob=0.8).iloc[0]
    below = [stats.norm.cdf(row[end], expected, 0.5).mean() for end in ("lower", "upper")]
    assert below == pytest.approx([0.1, 0.9], abs=1e-4)
    assert row["sd"] == pytest.approx(np.sqrt(expected.var() + 0.25))
    quiet = fit.predict([("a", "x")], include_noise=False)
    assert quiet["sd"].item() == pytest.approx(expected.std())


def test_the_fast_mixture_is_scipys_far_into_the_tail():
    rng = np.random.default_rng(0)
    values = np.linspace(-12, 8, 5000, dtype=np.float32)
    means, sds = (rng.uniform(x, 1, (30, 5000)).astype(np.float32) for x in (0, 0.8))
    exact = stats.norm(means.astype(float), sds.astype(float))
    cdf, density = cdf_and_density(values, means, sds)
    np.testing.assert_allclose(cdf, exact.cdf(values).mean(0), rtol=3e-5, atol=1e-37)
    np.testing.assert_allclose(density, exact.pdf(values).mean(0), rtol=3e-5, atol=1e-37)


@pytest.mark.parametrize("ci_prob", [0.5, 0.89, 0.999])
def test_many_intervals_are_those_of_the_draws_mixture(monkeypatch, ci_prob):
    rng, train = np.random.default_rng(0), all_pairs(range(150), range(90)).assign(rating=3)
    shapes = {"user_factors": (150, 4), "item_factors": (90, 4), "user_bias": (150,)}
    drawn = {x: rng.normal(0, 0.4, (40, *shape)) for x, shape in shapes.items()}
    drawn |= {"item_bias": rng.normal(0, 0.4, (40, 90)), "offset": rng.normal(3, 0.1, 40)}
    drawn |= {"user_noise_weight": rng.gamma(5, 0.2, (40, 150)), "noise_precision": np.full(40, 4)}
    single = {name: x.astype(np.float32) for name, x in drawn.items()}
    fit = by_hand(bmf.Ratings.from_frame(train, scale=(-20, 20)), single)
    asked = train.sample(11_000, random_state=0)
    users, items = asked["user"].to_numpy(), asked["item"].to_numpy()
    # Two bands that are cut into groups, and a last one that is too short for that.
    monkeypatch.setattr(estimates, "_BAND_ENTRIES", 40 * 5000)
    monkeypatch.setattr(estimates, "_PIECE_ENTRIES", 40 * 700)
    assert factors.are_long(Pairs(users, items)[np.argsort(users)[:5000]])
    found = fit.predict(asked, ci_prob=ci_prob)

    means = (drawn["user_factors"] @ drawn["item_factors"].mT)[:, users, items]
    means += drawn["user_bias"][:, users] + drawn["item_bias"][:, items] + drawn["offset"][:, None]
    exact = stats.norm(means, (4 * drawn["user_noise_weight"][:, users]) ** -0.5)
    np.testing.assert_allclose(found["mean"], means.mean(0), atol=1e-5)
    np.testing.assert_allclose(found["sd"] ** 2, means.var(0) + exact.var().mean(0), rtol=1e-5)
    for beyond in (exact.cdf(found["lower"]), exact.sf(found["upper"])):
        np.testing.assert_allclose(beyond.mean(0), (1 - ci_prob) / 2, rtol=1e-3)


@pytest.mark.parametrize("kind", ["posterior", "logistic posterior", "hierarchical", "ordinal"])
def test_a_long_request_gets_the_answers_of_a_short_one_for_unknown_ids_too(kind):
    fit = random_fit(kind)
    pairs = all_pairs([*fit.users[:9], -7], [*fit.items, -7])
    long = fit.predict(pd.concat([pairs] * 20, ignore_index=True))
    pd.testing.assert_frame_equal(long[: len(pairs)], fit.predict(pairs), rtol=1e-10)


def test_results_are_in_the_users_units():
    stars = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1)
    frame = stars.to_frame().assign(rating=lambda f: -10 + (f["rating"] - 1) * 19.5 / 4)
    narrow = random_fit("posterior", stars)
    drawn = {
        name: x.to_numpy().reshape(20, *x.shape[2:])
        for name, x in narrow.idata["posterior"].items()
    }
    drawn["noise_precision"] = drawn["noise_precision"] / (19.5 / 4) ** 2
    wide = by_hand(bmf.Ratings.from_frame(frame), drawn, low=-10, span=19.5)
    columns = ["mean", "lower", "upper"]
    expected = -10 + (narrow.predict(stars)[columns] - 1) * 19.5 / 4
    np.testing.assert_allclose(wide.predict(frame)[columns], expected, atol=1e-6)
    with pytest.warns(bmf.DataWarning, match="trained on"):
        assert wide.score(frame)["rmse"] == pytest.approx(narrow.score(stars)["rmse"] * 19.5 / 4)
    assert wide.scale == (-10, 9.5)


@pytest.mark.parametrize("kind", ["posterior", "logistic posterior", "hierarchical", "ordinal"])
def test_an_unknown_user_is_finite_flagged_counted_and_less_certain(kind):
    fit = random_fit(kind)
    known, unknown = (row for _, row in fit.predict([(0, 0), ("new", 0)]).iterrows())
    assert np.isfinite(unknown[["mean", "sd", "lower", "upper"]].to_numpy(float)).all()
    assert (known["known_user"], unknown["known_user"]) == (True, False)
    assert unknown["upper"] - unknown["lower"] > known["upper"] - known["lower"]
    assert fit.score([(0, 0, 3), ("new", 0, 4)])[["n", "n_cold"]].tolist() == [2, 1]


def test_scores_match_the_predictions(fit):
    test = all_pairs(range(8), range(8)).assign(rating=np.arange(64) % 5 + 1.0)
    error = fit.predict(test)["mean"] - test["rating"]
    with pytest.warns(bmf.DataWarning, match="trained on 17 of the 64"):
        score = fit.score(test)
    assert score["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    assert score["mae"] == pytest.approx(error.abs().mean())
    probabilities = fit.predict_proba(test).to_numpy()
    np.testing.assert_allclose(probabilities.sum(1), 1)
    if "elpd" in score:
        chosen = probabilities[np.arange(64), test["rating"].astype(int) - 1]
        assert score["elpd"] == pytest.approx(np.log(chosen).sum(), rel=1e-4)


@pytest.mark.parametrize(("shift", "ok"), [(0.0, True), (0.5, False)])
def test_diagnostics_ignore_a_rotation_and_notice_a_shift(shift, ok):
    train = bmf.datasets.simulate(users=20, items=15, ratings=150)
    rng, sign = np.random.default_rng(0), np.repeat([1, -1], 200)[:, None, None]
    values = {
        f"{side}_factors": sign
        * rng.normal(rng.normal(size=(len(ids), 2)), 0.1, (400, len(ids), 2))
        for side, ids in (("user", train.users), ("item", train.items))
    }
    values |= {"offset": np.repeat([3, 3 + shift], 200), "noise_precision": rng.gamma(50, 0.1, 400)}
    assert by_hand(train, values, chains=2).diagnose().ok is ok


def test_reprs_describe_the_fit_and_hold_no_markup():
    fit = random_fit("posterior")
    assert "20 draws" in repr(fit)
    object.__setattr__(fit._record, "model", "<script>$x$")
    assert "300 ratings" in fit._repr_html_()
    assert "<script>" not in fit._repr_html_()
    assert "$x$" not in fit._repr_html_()
