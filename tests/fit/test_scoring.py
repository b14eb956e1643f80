from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from tests.fit.helpers import by_hand, random_fit

TRAIN, TEST = bmf.datasets.simulate(users=40, items=25, ratings=400, seed=1).split()


def always_three():
    """A posterior on whole stars that expects 3, with noise of sd 0.5."""
    zeros = np.zeros((2, 2, 1))
    values = {"user_factors": zeros, "item_factors": zeros, "offset": [3.0, 3.0]}
    return by_hand([("a", "x", 1), ("b", "y", 2)], values)


def test_a_value_between_levels_becomes_a_level():
    fit, test = always_three(), [("a", "y", 3.5), ("b", "x", 3)]
    expected = np.log(np.diff(norm(3, 0.5).cdf([2.5, 3.25, 3.75]))).sum()
    assert fit.score(test)["elpd"] == pytest.approx(expected)
    assert bmf.compare({"a": fit, "b": fit}, test)["elpd"]["a"] == pytest.approx(expected)


def test_an_ordinal_fit_refuses_a_value_between_levels():
    with pytest.raises(bmf.DataError, match="is ordinal"):
        random_fit("ordinal", TRAIN).score(TEST.to_frame().assign(rating=3.5))


@pytest.mark.parametrize("form", [list, bmf.Ratings.from_frame])
def test_a_rating_outside_the_scale_counts(form):
    fit, test = always_three(), form([("a", "y", 7), ("b", "x", 3)])
    message = "1 of the 2 ratings, such as 7, are outside the model's scale, 1 to 5"
    with pytest.warns(bmf.DataWarning, match=message):
        scores = fit.score(test)
    with pytest.warns(bmf.DataWarning, match=message):
        row = bmf.compare({"a": fit, "b": fit}, test).loc["a"]
    with pytest.warns(bmf.DataWarning, match=message):
        fit.score_ranking(test)
    elpd = norm.logsf(3) + np.log(norm.cdf(1) - norm.cdf(-1))
    for result in (scores, row):
        assert result[["n", "rmse", "mae", "elpd"]].tolist() == pytest.approx([2, 8**0.5, 2, elpd])
    with pytest.raises(bmf.DataError, match=r"model's scale, 1 to 5.*refit with scale="):
        fit.fold_in(test)


def test_an_ordinal_fit_scores_a_rating_outside_the_scale_as_its_end():
    fit, test = random_fit("ordinal", TRAIN), TEST.to_frame()
    with pytest.warns(bmf.DataWarning, match="outside"):
        beyond = fit.score(test.assign(rating=6))
    end = fit.score(test.assign(rating=5))
    assert (beyond["elpd"], beyond["mae"]) == pytest.approx((end["elpd"], end["mae"] + 1))


@pytest.mark.parametrize(("method", "how"), [("score", {}), ("score_ranking", {"among": "test"})])
def test_scoring_on_training_ratings_warns(method, how, recwarn):
    score = partial(getattr(random_fit("point", TRAIN), method), **how)
    score(TEST)
    assert not recwarn
    with pytest.warns(bmf.DataWarning, match=f"trained on {len(TRAIN)} of the {len(TRAIN)} "):
        score(TRAIN)


def test_a_posterior_keeps_its_precision_far_from_zero():
    rng, far = np.random.default_rng(0), 1e8
    values = {
        f"{side}_factors": rng.normal(0.5, 0.1, (10, len(known), 2)).astype(np.float32)
        for side, known in (("user", TRAIN.users), ("item", TRAIN.items))
    }
    values["noise_precision"] = np.full(10, 4, np.float32)
    moved = replace(TRAIN, values=TRAIN.values + far, scale=(1 + far, 5 + far))
    usual, distant = (by_hand(x, values, low=x.scale[0], span=4.0) for x in (TRAIN, moved))
    columns = ["mean", "lower", "upper"]
    expected = usual.predict(TEST)[columns]
    np.testing.assert_allclose(distant.predict(TEST)[columns] - far, expected, atol=1e-4)
    np.testing.assert_allclose(distant.to_dense() - far, usual.to_dense(), atol=1e-4)
    assert usual._record.predictor.predictive(Pairs.of(TRAIN)).expected.dtype == np.float32
