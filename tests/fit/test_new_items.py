"""Items that join a fit with their first ratings."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.fit.helpers import all_pairs, by_hand, random_fit
from tests.lists import helpers as lists

TRAIN = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1)
FIRST = [(user, 900, 1 + user % 5) for user in range(8)]
OTHERS = all_pairs(range(20, 40), TRAIN.items)


def rows_of(fit, side, ids):
    return fit.idata["posterior"][f"{side}_factors"].sel({side: ids}).to_numpy()[0]


def regression(users):
    """Return the precision and the mean of a row, for the noise and the prior of `by_hand`."""
    precision = np.eye(3) + 4 * users[:8].T @ users[:8]
    return precision, np.linalg.solve(precision, 4 * users[:8].T @ [x[2] for x in FIRST])


@pytest.mark.filterwarnings("ignore:The model's priors keep")  # random raters explain little
def test_a_point_fits_new_item_is_the_ridge_regression_on_its_raters():
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(1, 40, 3)), rng.normal(size=(1, 25, 3))
    wider = by_hand(TRAIN, {"user_factors": users, "item_factors": items}).fold_in(
        FIRST, new_items=True
    )
    np.testing.assert_allclose(rows_of(wider, "item", 900)[0], regression(users[0])[1])


@pytest.mark.filterwarnings("ignore:The model's priors keep")  # random raters explain little
def test_a_posteriors_new_item_is_drawn_from_that_regression():
    rng = np.random.default_rng(0)
    users, items = (np.tile(rng.normal(size=(n, 3)), (2000, 1, 1)) for n in (40, 25))
    wider = by_hand(TRAIN, {"user_factors": users, "item_factors": items}).fold_in(
        FIRST, new_items=True
    )
    precision, mean = regression(users[0])
    scores = (rows_of(wider, "item", 900) - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(scores.mean(0), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(3), atol=0.1)


def test_every_kind_of_fit_learns_the_item_and_leaves_other_pairs_alone(fit):
    liked, hated = (
        fit.fold_in([(user, "new", stars) for user in range(20)], new_items=True)
        for stars in (5, 1)
    )
    high, low = (x.predict([(30, "new")]).iloc[0] for x in (liked, hated))
    assert high["known_item"]
    assert high["mean"] > low["mean"] + 2
    np.testing.assert_allclose(liked.predict(OTHERS)["mean"], fit.predict(OTHERS)["mean"])
    assert len(liked.ratings) == len(TRAIN) + 20


def test_a_posterior_is_saved_with_its_new_item(tmp_path):
    wider = random_fit("hierarchical").fold_in([(x, "new", 5) for x in range(20)], new_items=True)
    wider.save(tmp_path / "model.nc")
    assert bmf.load(tmp_path / "model.nc").recommend(30).equals(wider.recommend(30))


def test_new_users_may_come_with_it_even_if_they_rated_nothing_else(fit):
    wider = fit.fold_in(
        [("ann", 3, 5), ("ann", 900, 5), ("bo", 900, 5), ("bo", 901, 5)], new_items=True
    )
    found = wider.predict(all_pairs(["ann", "bo"], [900, 901]))
    assert found[["known_user", "known_item"]].all(axis=None)
    assert found["mean"].between(1, 5).all()


def test_later_ratings_add_to_the_first_also_after_loading(tmp_path):
    fit = bmf.PMF(rank=2).fit(TRAIN)
    fit.fold_in(FIRST[:2], new_items=True).save(tmp_path / "model.nc")
    first = bmf.load(tmp_path / "model.nc")
    later, at_once = first.fold_in(FIRST[2:], new_items=True), fit.fold_in(FIRST, new_items=True)
    before, after, expected = (
        x.effects("item", 900)["mean"].item() for x in (first, later, at_once)
    )
    assert after == pytest.approx(expected, abs=0.03)
    assert abs(before - expected) > 0.2


@pytest.mark.parametrize("name", ["point", "timed", "pairs"])
def test_a_recommender_lists_the_item(name):
    ratings = pd.DataFrame({"user": range(40), "item": 900, "rating": 5})
    wider = lists.fitted(name).fold_in(ratings.iloc[:, : 3 - (name == "pairs")], new_items=True)
    assert wider.recommend(77, candidates=[900])["item"].tolist() == [900]
    assert wider.recommend(7, candidates=[900]).empty


@pytest.mark.parametrize("more", [None, [(30, 3, 4)]], ids=["no ratings", "another item's"])
def test_it_learns_from_ratings_that_an_earlier_call_only_stored(more):
    fit = bmf.PMF(rank=2).fit(TRAIN)
    stored = fit.fold_in(FIRST[:2], new_items=True).fold_in(FIRST[2:])
    later, at_once = stored.fold_in(more, new_items=True), fit.fold_in(FIRST, new_items=True)
    before, after, expected = (
        x.effects("item", 900)["mean"].item() for x in (stored, later, at_once)
    )
    assert after == pytest.approx(expected, abs=0.05)
    assert abs(before - expected) > 0.2


def test_with_no_new_item_and_no_ratings_nothing_changes(fit):
    assert fit.fold_in(new_items=True).predict(OTHERS).equals(fit.predict(OTHERS))


def test_an_item_that_the_priors_hold_back_is_named():
    # The raters' factors are so small that a row from its N(0, 1) prior cannot reach a rating of 5.
    values = {"user_factors": np.full((1, 40, 3), 0.01), "item_factors": np.ones((1, 25, 3))}
    with pytest.warns(bmf.FitWarning, match="900 averages 5, and is predicted at .*Update"):
        by_hand(TRAIN, values).fold_in([(user, 900, 5) for user in range(40)], new_items=True)


@pytest.mark.filterwarnings("error::bayesmf.FitWarning", "error::bayesmf.DataWarning")
def test_an_ordinary_item_gives_no_warning():
    frame = TRAIN.to_frame()
    new = frame["item"] == frame["item"].mode()[0]
    wider = bmf.PMF(rank=2).fit(frame[~new]).fold_in(frame[new], new_items=True)
    assert len(wider.ratings) == len(TRAIN)


def test_a_batch_that_shares_no_id_with_the_model_is_questioned():
    fit, strangers = bmf.PMF(rank=2).fit(TRAIN), [(f"u{k}", f"i{k}", 3) for k in range(10)]
    with pytest.warns(bmf.DataWarning, match="share no user and no item"):
        fit.fold_in(strangers, new_items=True)
    with pytest.warns(bmf.DataWarning, match="share no user and no item"):
        fit.update(strangers)
