import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.fit.helpers import by_hand, random_fit

TRAIN, TEST = bmf.datasets.simulate(users=40, items=25, ratings=400, seed=1).split()


def test_levels_outlast_a_fold_in_a_save_and_a_blend(tmp_path):
    fit = random_fit("posterior", TRAIN)
    folded = fit.fold_in([(1000, TRAIN.items[0], 3.5)])
    folded.save(tmp_path / "model.nc")
    for other in (folded, bmf.load(tmp_path / "model.nc")):
        pd.testing.assert_frame_equal(other.predict_proba(TEST), fit.predict_proba(TEST))
        assert other.score(TEST)["elpd"] == pytest.approx(fit.score(TEST)["elpd"])
    assert bmf.blend({"a": folded}, TEST).predict_proba(TEST).columns.tolist() == [1, 2, 3, 4, 5]


def test_continuous_ratings_stay_so_in_a_file(tmp_path):
    frame = TRAIN.to_frame().assign(rating=np.linspace(1, 5, len(TRAIN)))
    random_fit("point", bmf.Ratings.from_frame(frame)).save(tmp_path / "model.nc")
    with pytest.raises(bmf.DataError, match="continuous"):
        bmf.load(tmp_path / "model.nc").predict_proba(TEST)


def test_idata_cannot_change_the_model(fit):
    before = fit.to_dense()
    for node in fit.idata.descendants:
        assert not any(x.to_numpy().flags.writeable for x in node.data_vars.values())
    with pytest.raises(ValueError, match="read-only"):
        fit.idata["posterior"]["user_factors"].values *= 2
    fit.idata.copy(deep=True)["posterior"]["user_factors"].values *= 2
    assert fit.to_dense().equals(before)
    factors = fit._record.predictor.values["user_factors"]
    assert np.shares_memory(fit.idata["posterior"]["user_factors"].values, factors)


def test_users_and_items():
    fit = random_fit("point", TRAIN).fold_in([(-1, TRAIN.items[0], 3)])
    assert fit.users.tolist() == [*TRAIN.users, -1]
    assert fit.items.equals(TRAIN.items)
    with pytest.raises(AttributeError):
        fit.users = []


def test_recommending_to_no_known_user_warns(recwarn):
    fit = random_fit("point", TRAIN)
    fit.recommend(["nobody", TRAIN.users[0]])
    fit.recommend([])
    assert not recwarn
    with pytest.warns(bmf.DataWarning, match="No user asked for, such as 'nobody'"):
        assert len(fit.recommend("nobody", n=3)) == 3


@pytest.mark.parametrize(
    ("method", "asked"), [("predict", TEST), ("score", TEST), ("recommend", 3)]
)
def test_only_a_point_fit_warns_of_ci_prob(method, asked, recwarn):
    point = getattr(random_fit("point", TRAIN), method)
    getattr(random_fit("posterior", TRAIN), method)(asked, ci_prob=0.5)
    expected = point(asked)
    assert not recwarn
    with pytest.warns(bmf.DataWarning, match="no intervals"):
        assert point(asked, ci_prob=0.5).equals(expected)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda fit: fit.predict(("u1", "m1")), "goes in a list: [(user, item)]."),
        (lambda fit: fit.predict("pairs.csv"), "use read_pairs."),
        (lambda fit: fit.fold_in({"m1": 5}), "[(user, item, rating), ...]."),
        (lambda fit: bmf.blend({"a": fit}, 0.1), "use Ratings.split before you fit."),
    ],
)
def test_a_wrong_form_is_told_the_right_one(call, advice):
    with pytest.raises(bmf.DataError) as caught:
        call(random_fit("point", TRAIN))
    assert str(caught.value).endswith(advice)


def test_effects_are_those_of_the_training_ratings():
    rng = np.random.default_rng(0)
    users, items = (rng.normal(0.3, 1, (len(x), 2)) for x in (TRAIN.users, TRAIN.items))
    fit = by_hand(TRAIN, {"user_factors": users[None], "item_factors": items[None]})
    scores = users[TRAIN.user_index] @ items[TRAIN.item_index].T
    by_user, by_item = scores.mean(1), scores.mean(0)
    expected = [by_user.std(), by_item.std(), (scores - by_user[:, None] - by_item).std()]
    found = fit.summary()["mean"][["user_sd", "item_sd", "interaction_sd"]]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
