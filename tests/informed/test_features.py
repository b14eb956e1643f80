"""Features enter the priors, and give ids without ratings their predictions."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import bayesmf as bmf
from bayesmf.fit.newcomers import Audience, Ridge
from bayesmf.model.blocks import Side
from bayesmf.model.means import encoding_of
from tests.informed.planted import BY_FEATURES, FILMS, PEOPLE, SHORT, new_films

pytestmark = pytest.mark.slow

TRAIN, NEW = new_films(BY_FEATURES)
OLD_FILMS, NEW_FILMS = FILMS.loc[TRAIN.items], FILMS.loc[NEW.items]
BEST = np.sqrt(0.4**2 + 2 * 0.2**2)
"""The error on a new film when all that its features say is known."""


@cache
def posterior():
    train = TRAIN.with_features(users=PEOPLE, items=OLD_FILMS)
    return bmf.HierarchicalPMF(rank=3).sample(train, **SHORT)


def test_the_summary_recovers_each_features_share():
    people = pd.DataFrame({"hand": ["left", "right"] * 75}, PEOPLE.index)
    train = BY_FEATURES.with_features(users=people, items=FILMS)
    fit = bmf.AdaptivePMF(rank=3).sample(train, **SHORT)
    found = fit.summary()["mean"]
    for name, sd in {"year": 0.5, "plot": 0.3, "genre": 0.4, "cast": 0}.items():
        assert found[f"item_{name}_sd"] == pytest.approx(sd, abs=0.07)
    assert found["user_hand_sd"] < 0.07
    assert "item_genre_sd" in fit.to_arviz(size=50).posterior


def test_new_films_are_predicted_with_honest_intervals():
    scores = posterior().fold_in(item_features=NEW_FILMS).score(NEW)
    assert scores["rmse"] < 1.1 * BEST < 0.7 * posterior().score(NEW)["rmse"]
    assert scores["coverage"] == pytest.approx(0.89, abs=0.03)
    assert scores["n_cold"] == 0


@pytest.mark.parametrize("kind", [bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF])
def test_every_model_predicts_and_recommends_ids_that_are_only_in_the_table(kind):
    train = TRAIN.with_features(items=FILMS)
    model = kind(rank=3, priors=bmf.Priors(noise_sd=0.4, interaction_sd=0.45))
    fit = model.fit(train) if kind is bmf.PMF else model.sample(train, **SHORT)
    assert fit.status in ("converged", "completed")
    assert fit.score(NEW)["rmse"] < 1.1 * BEST
    assert len(fit.recommend(0, n=5, candidates=NEW.items)) == 5


@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
@pytest.mark.parametrize("columns", [[], ["year"]])
def test_an_unrated_id_keeps_the_features_that_fold_in_is_not_given(columns):
    fit = bmf.PMF(rank=3).fit(TRAIN.with_features(items=FILMS))
    some, whole = (fit.fold_in(item_features=x) for x in (NEW_FILMS[columns], NEW_FILMS))
    pd.testing.assert_frame_equal(some.predict(NEW), whole.predict(NEW))
    pd.testing.assert_frame_equal(some.ratings.item_features, whole.ratings.item_features)


def test_features_help_a_point_fit_on_rarely_rated_items():
    sparse, test = BY_FEATURES.split(0.85)
    model = bmf.PMF(rank=3)
    plain, informed = (
        model.fit(x).score(test) for x in (sparse, sparse.with_features(items=FILMS))
    )
    assert informed["rmse"] < 0.95 * plain["rmse"]


def test_a_new_users_features_tell_their_taste():
    people = pd.DataFrame({"age": [20, 60]}, index=["young", "old"])
    fit = posterior().fold_in(user_features=people)
    horror = OLD_FILMS.index[OLD_FILMS["genre"] == "horror"]
    young, old = (fit.predict([(x, item) for item in horror])["mean"].mean() for x in people.index)
    assert old - young == pytest.approx(4 * 0.49, abs=0.4)
    again = fit.fold_in(withheld=[("old", 1)])
    assert again.predict([("old", item) for item in horror])["mean"].mean() == pytest.approx(
        old, abs=0.2
    )


def test_ids_alone_get_the_average_of_the_items_by_their_ratings():
    fit = bmf.baselines.Biases().fit(TRAIN)
    grown = fit.fold_in(item_features=pd.DataFrame(index=["new"]))
    expected = fit.predict([(0, item) for item in TRAIN.to_frame()["item"]])["mean"].mean()
    assert grown.predict([(0, "new")])["mean"].item() == pytest.approx(expected, abs=1e-4)


def test_a_new_item_is_predicted_for_those_who_would_pick_it():
    rng = np.random.default_rng(0)
    suits = np.outer(rng.choice([-1, 1], 200), np.resize([-1, 1], 80))
    users, items = np.nonzero(rng.random(suits.shape) < np.where(suits > 0, 0.6, 0.15))
    values = 3 + suits[users, items] + rng.normal(0, 0.2, len(users))
    frame = pd.DataFrame({"user": users, "item": items, "rating": values})
    fit = bmf.PMF(rank=3).fit(frame[items < 60])
    new = frame[items >= 60]
    found = fit.fold_in(item_features=pd.DataFrame(index=range(60, 80))).predict(new)["mean"]
    assert new["rating"].mean() > 3.5  # against 3 over all pairs
    assert found.mean() == pytest.approx(new["rating"].mean(), abs=0.1)


def test_the_audiences_shift_against_a_regression_on_every_pair():
    rng, side = np.random.default_rng(0), Side("item", TRAIN)
    examples, shares = np.arange(side.size)[::-2], rng.random(-(-side.size // 2))
    design, errors = rng.normal(size=(side.other.size, 3)), rng.normal(size=(len(examples), 3))
    pairs = [(i, k) for k, j in enumerate(examples) for i in TRAIN.user_index[side.index == j]]
    users, at = np.transpose(pairs)
    weighted = design[users] * np.sqrt(shares / side.counts[examples])[at, None]
    best = np.linalg.lstsq(weighted, (weighted * errors[at]).sum(1))[0]
    found = Audience(side, examples, shares).shift(design, errors)
    np.testing.assert_allclose(found, best * len(pairs) / (len(pairs) + 30), rtol=1e-4)


def test_a_saved_fit_keeps_its_features(tmp_path):
    fit = posterior().fold_in(item_features=NEW_FILMS[:5])
    fit.save(tmp_path / "fit.nc")
    loaded = bmf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.ratings.item_features, fit.ratings.item_features)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    both = (x.fold_in(item_features=NEW_FILMS[5:]).predict(NEW) for x in (fit, loaded))
    pd.testing.assert_frame_equal(*both)


def test_features_survive_splits_and_cross_validation():
    ratings = BY_FEATURES.split(0.8)[0].with_features(items=FILMS)
    assert all(len(part.item_features) == len(FILMS) for part in ratings.split())
    plain, informed = (
        bmf.cross_validate({"pmf": bmf.PMF(rank=3)}, x, folds=2)["rmse"].mean()
        for x in (BY_FEATURES.split(0.8)[0], ratings)
    )
    assert informed < 0.95 * plain


def test_a_recommender_lists_new_films():
    fit = bmf.Recommender(rating_model=bmf.PMF(rank=3)).fit(TRAIN.with_features(items=OLD_FILMS))
    lists = fit.fold_in(item_features=NEW_FILMS).recommend(0, n=10, candidates=NEW.items)
    assert lists["mean"].mean() > 3.5


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FILMS.reset_index(), "set_index"),
        (FILMS.iloc[[1, 1]], "more than one row"),
        (FILMS.assign(year=np.inf), "infinite"),
        (pd.DataFrame({"x": [[0.5], [0.5, 1.0]]}, [1, 2]), "different lengths"),
        ("films.csv", "read_features"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(bmf.DataError, match=message):
        TRAIN.with_features(items=table)


def test_nothing_is_ignored_in_silence():
    with pytest.warns(bmf.DataWarning, match="No id of the items' features"):
        TRAIN.with_features(items=FILMS.rename(index="film {}".format))
    titled = TRAIN.with_features(items=OLD_FILMS.assign(title=OLD_FILMS.index.astype(str)))
    with pytest.warns(bmf.DataWarning, match="'title' are left out"):
        bmf.PMF(rank=3).sample(titled, tune=1, draws=2)
    for table, message in (
        (NEW_FILMS.assign(colour=1), "'colour', so they are ignored"),
        (NEW_FILMS[["year"]], "lack the features 'genre'"),
        (FILMS, "have ratings already"),
        (NEW_FILMS.assign(genre="Drama"), "No value of the item feature 'genre', such as 'Drama'"),
    ):
        with pytest.warns(bmf.DataWarning, match=message):
            posterior().fold_in(item_features=table)
    with pytest.raises(bmf.DataError, match="in training, and is now '1990s'"):
        posterior().fold_in(item_features=NEW_FILMS.assign(year="1990s"))
    with pytest.warns(bmf.DataWarning, match="WSNM learns nothing from features"):
        bmf.WSNM(rank=2, penalty=10).fit(titled)


@pytest.mark.parametrize("trained", [["Ab", "Cd", "Ef"], ["ab", "cd", "ef"]], ids=["tags", "words"])
def test_new_rows_are_read_as_the_training_rows_were(trained, tmp_path):
    cast = [[trained[k % 3], trained[k % 2]] for k in OLD_FILMS.index]
    old = pd.DataFrame({"cast": cast, "code": OLD_FILMS.index.astype(str).str[-1]}, OLD_FILMS.index)
    fit = bmf.PMF(rank=3).fit(TRAIN.with_features(items=old))
    typed, loose = (
        fit.fold_in(item_features=pd.DataFrame({"cast": [cell], "code": [code]}, [999]))
        for cell, code in ((trained[:2], "7"), ("Ab, Cd", 7))
    )
    loose.save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    assert loaded.ratings.item_features.loc[999].tolist() == [trained[:2], "7"]
    assert loaded.predict([(1, 999)]).equals(typed.predict([(1, 999)]))


def test_encodings():
    tags = pd.Series([["a", "b", "a"], ["b", "rare"], None, ["a"]])
    half = 0.5**0.5
    np.testing.assert_allclose(
        encoding_of("x", tags)(tags).toarray(), [[half, half], [0, 1], [0, 0], [1, 0]]
    )
    numbers = pd.Series([1.0, np.nan, 3.0])
    np.testing.assert_allclose(encoding_of("x", numbers)(numbers).toarray().ravel(), [-1, 0, 1])
    design = encoding_of("x", FILMS["plot"])(FILMS["plot"]).toarray()
    covariance = design.T @ design / len(design)
    np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-9)
    assert np.trace(covariance) == pytest.approx(1)


def test_the_ridges_errors_and_gradient_against_refits():
    rng = np.random.default_rng(0)
    design, targets = np.c_[np.ones(30), rng.normal(size=(30, 4))], rng.normal(size=(30, 2))
    weights, group, logs = rng.uniform(0.5, 2, 30), np.array([0, 1, 1, 2, 2]), np.array([0.5, 2.0])
    weights /= weights.mean()

    def refitted(logs):
        errors = []
        for row in range(30):
            weighted = design.T * np.where(np.arange(30) == row, 0, weights)
            gram = weighted @ design + np.diag(np.r_[0, np.exp(logs)][group])
            errors.append(targets[row] - design[row] @ np.linalg.solve(gram, weighted @ targets))
        return 100 * np.mean(weights[:, None] * np.square(errors))

    loss, gradient = Ridge(csr_array(design), group, weights, targets)._loss(logs, targets)
    assert loss == pytest.approx(refitted(logs), rel=1e-4)
    steps = [(refitted(logs + step) - refitted(logs - step)) / 2e-4 for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(gradient, steps, rtol=1e-2)
