"""Fits that take up more ratings from where they stand."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.inference.start import resumed
from tests.lists import helpers as lists

pytestmark = pytest.mark.slow

TRAIN, TEST = bmf.datasets.simulate(users=200, items=80, ratings=5000, rank=3).split()
FRAME = TRAIN.to_frame()
LATE = (FRAME["user"] % 50 == 1) | (FRAME["item"] == 7) | (FRAME.index % 40 == 0)
KINDS = bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_point_fit_reaches_a_refits_predictions(kind, tmp_path):
    kind(rank=3).fit(FRAME[~LATE]).save(tmp_path / "model.nc")
    updated, refit = bmf.load(tmp_path / "model.nc").update(FRAME[LATE]), kind(rank=3).fit(FRAME)
    gap = updated.predict(TEST)["mean"] - refit.predict(TEST)["mean"]
    assert (updated.status, len(updated.ratings)) == ("converged", len(TRAIN))
    assert np.sqrt(np.mean(gap**2)) < 0.02
    assert refit.update().history["train_rmse"][0] == pytest.approx(
        refit.history["train_rmse"].iloc[-1], abs=0.002
    )


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize(
    ("model", "steps"),
    [
        *((kind(rank=8), 24 if kind is bmf.AdaptivePMF else 8) for kind in KINDS),
        (bmf.AdaptivePMF(rank=8, prior="full"), 1),
    ],
    ids=lambda x: x if isinstance(x, int) else type(x).__name__,
)
def test_factors_that_few_ratings_switched_off_come_back(model, steps):
    """Two strong tastes show in the first 15% of the ratings, and three weak ones only later."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(300, 5)), rng.normal(size=(200, 5))
    matrix = users * [1, 1, 0.25, 0.25, 0.25] @ items.T + rng.normal(0, 0.8, (300, 200))
    frame = bmf.Ratings.from_dense(matrix).to_frame().sample(frac=1, random_state=0)
    train, test, scale = frame[:24_000], frame[24_000:], (matrix.min(), matrix.max())
    fit = model.fit(bmf.Ratings.from_frame(train[:3600], scale=scale))
    for start in range(3600, 24_000, size := 20_400 // steps):
        fit = fit.update(train[start : start + size])
    refit = model.fit(bmf.Ratings.from_frame(train, scale=scale))
    assert fit.score(test)["rmse"] < 1.003 * refit.score(test)["rmse"]


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize("in_lists", [False, True])
def test_auto_chooses_again_once_the_ratings_have_grown(in_lists, tmp_path):
    def chosen(fit):
        return (fit.model.rating_model if in_lists else fit.model).likelihood

    rng, model = np.random.default_rng(0), bmf.AdaptivePMF(rank=3, likelihood="auto")
    model = bmf.Recommender(rating_model=model) if in_lists else model
    frame = FRAME.assign(rating=FRAME["rating"] + rng.normal(0, 0.3, len(FRAME)))
    frame.loc[500::15, "rating"] += rng.choice([-20, 20], len(frame[500::15]))
    fit = model.fit(bmf.Ratings.from_frame(frame[:500], scale=(-30, 30)))
    fit.update(frame[500:600]).save(tmp_path / "model.nc")
    fit = bmf.load(tmp_path / "model.nc")
    assert chosen(fit) == "normal"
    assert chosen(fit.update(frame[600:])) == chosen(model.fit(frame)) == "student"


@pytest.mark.parametrize("side", ["user", "item"])
def test_the_changed_features_of_a_known_id_are_learned_from(side):
    table = pd.DataFrame({"age": np.arange(60.0) % 9, "town": ["a", "b", "c"] * 20})
    table, model = table.rename_axis(side), bmf.AdaptivePMF(rank=3)
    fit = model.fit(TRAIN.with_features(**{f"{side}s": table}))
    table.loc[5, "age"] = 7.5
    with pytest.warns(bmf.DataWarning, match="Update the fit"):
        folded = fit.fold_in(**{f"{side}_features": table.loc[[5], ["age"]]})
    pd.testing.assert_frame_equal(folded.predict(TEST), fit.predict(TEST))
    found = getattr(folded.update().ratings, f"{side}_features")
    pd.testing.assert_frame_equal(found.sort_index(), table)


def test_a_posterior_keeps_its_size_and_matches_a_refit():
    model = bmf.HierarchicalPMF(rank=3)
    updated = model.sample(FRAME[~LATE], draws=40, tune=30, chains=3).update(FRAME[LATE])
    refit = model.sample(FRAME, draws=40, tune=30, chains=3)
    assert [updated.idata["posterior"].sizes[x] for x in ("chain", "draw")] == [3, 40]
    for name, slack in (("rmse", 0.01), ("coverage", 0.015)):
        assert updated.score(TEST)[name] == pytest.approx(refit.score(TEST)[name], abs=slack)


def test_each_row_starts_where_its_id_stood():
    model = bmf.HierarchicalPMF(rank=2, likelihood="ordinal")
    last = model.sample(FRAME[~LATE], draws=2, tune=2).idata["posterior"].to_dataset().isel(draw=-1)
    state = resumed(model._model(TRAIN), last, 1, np.random.default_rng(0))
    expected = last.isel(chain=1).reindex(user=TRAIN.users, item=TRAIN.items, fill_value=0)
    for name in (name for name in state if not name.endswith("noise_weight")):
        np.testing.assert_array_equal(state[name], expected[name])
    assert state["item_noise_weight"][7] == 1


@pytest.mark.parametrize(
    "model",
    [bmf.PMF(rank=2), bmf.WSNM(rank=2), bmf.baselines.Biases(), bmf.baselines.Popular()],
    ids=repr,
)
def test_a_rating_is_replaced_and_new_ids_join(model):
    user, item, rating = FRAME.iloc[0].astype(int)
    new = [(user, item, 1 + rating % 5), ("ann", "new film", 4)]
    updated = model.fit(TRAIN).update(new, withheld=[("bo", 3)])
    ratings = updated.ratings.to_frame().set_index(["user", "item"])["rating"]
    assert (len(ratings), ratings[str(user), str(item)]) == (len(TRAIN) + 1, 1 + rating % 5)
    assert updated.predict([("bo", "new film")])[["known_user", "known_item"]].all(axis=None)


def test_time_context_and_features_carry_over():
    frame = lists.in_time(TRAIN).assign(device=np.where(FRAME.index % 2, "tv", "web"))
    films = pd.DataFrame({"year": np.arange(90) % 9}, pd.Index(range(90), name="item"))
    model, test = bmf.AdaptivePMF(rank=3, time=True), lists.in_time(TEST).assign(device="tv")
    early, whole = (
        model.fit(bmf.Ratings.from_frame(x, context=["device"]).with_features(items=films))
        for x in (frame[~LATE], frame)
    )
    updated = early.update(frame[LATE])
    assert sorted(updated.items) == sorted(whole.items)
    np.testing.assert_allclose(updated.predict(test)["mean"], whole.predict(test)["mean"], atol=0.1)


@pytest.mark.parametrize("name", ["point", "posterior", "pairs"])
def test_a_recommender_learns_its_choices_again(name):
    fit = lists.fitted(name)
    fans = pd.DataFrame({"user": range(200), "item": 900, "rating": 5})
    updated = fit.update(fans.iloc[:, : 3 - (name == "pairs")])
    assert updated.recommend(range(200, 300), n=3)["item"].mode().item() == 900
    assert updated.recommend(7).columns.equals(fit.recommend(7).columns)


def test_what_cannot_be_updated_says_why():
    fit = bmf.baselines.Biases().fit(TRAIN)
    with pytest.raises(bmf.DataError, match="point fit, so draws"):
        fit.update(draws=5)
    with pytest.raises(bmf.DataError, match="scale"):
        fit.update([(1, 1, 9)])


@pytest.mark.parametrize(
    ("name", "message"), [("rank", "rank is not one"), ("item_features", "to fold_in, and then")]
)
def test_an_option_that_update_lacks_is_refused_with_the_way_to_go(name, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.PMF(rank=3).fit(TRAIN).update(**{name: 8})
