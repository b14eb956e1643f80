"""What a live shop needs: the time, features, new items and repeated purchases."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.data.pairs import count_seen
from tests.lists.helpers import OVER_BIASES, PAIRS

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")


def visits(ranges, size, rng):
    """Return a user for each range of items, who chose so many of it."""
    rows = [(user, x) for user, own in enumerate(ranges) for x in rng.choice(own, size, False)]
    return pd.DataFrame(rows, columns=["user", "item"])


@cache
def seasons():
    """Items 0 to 19 are the hits of 300 days, and 20 to 39 of the 100 since."""
    frame = visits([range(20)] * 300 + [range(20, 40)] * 100, 5, np.random.default_rng(0))
    return bmf.Recommender().fit(frame.assign(time=frame["user"] + frame.index % 5 / 10))


@cache
def genres():
    """Each user keeps to one of four genres, which is that of their region."""
    frame = visits([range(x % 4, 120, 4) for x in range(240)], 8, np.random.default_rng(0))
    users, items = (pd.DataFrame({"kind": list("abcd") * n}) for n in (60, 30))
    return frame, users, items


@cache
def informed():
    frame, users, items = genres()
    return bmf.Recommender().fit(
        bmf.Ratings.from_pairs(frame).with_features(users=users, items=items)
    )


def test_lists_hold_what_is_popular_now():
    with pytest.warns(bmf.DataWarning, match="No user asked for"):
        assert seasons().recommend("stranger")["item"].min() >= 20
    assert seasons().recommend(range(390, 400))["item"].min() >= 20


def test_later_clicks_move_the_trend_without_a_refit():
    revival = pd.DataFrame({"user": range(1000, 1060), "item": 3, "time": 401})
    lists = seasons().fold_in(revival).recommend([399, "stranger"], n=3)
    assert 3 in lists["item"][~lists["known_user"]].tolist()


@pytest.mark.parametrize("form", ["whole", "compact"])
def test_a_newcomer_gets_what_their_like_chose(form, tmp_path):
    (informed() if form == "whole" else informed().compact()).save(tmp_path / "model.nc")
    new = pd.DataFrame({"kind": ["a", "d"]}, [900, 903])
    lists = bmf.load(tmp_path / "model.nc").fold_in(user_features=new).recommend([900, 903])
    assert (lists["item"] % 4 == lists["user"] % 4).all()


def test_a_new_item_is_listed_from_its_features():
    wider = informed().fold_in(item_features=pd.DataFrame({"kind": ["b"]}, [501]))
    lists = wider.recommend(n=23).query("item == 501 and (rank < 23 or user % 4 == 1)")
    assert set(lists["user"]) == set(range(1, 240, 4))


def test_a_vast_catalogue_that_nobody_chose_floods_no_list():
    wider = informed().fold_in(
        item_features=pd.DataFrame({"kind": list("abcd") * 500}, range(200, 2200))
    )
    lists = wider.recommend(range(20))
    assert lists["item"].max() < 120
    assert (lists["item"] % 4 == lists["user"] % 4).all()


def test_ids_that_only_have_features_are_served():
    frame, users, _ = genres()
    train = bmf.Ratings.from_pairs(frame[frame["user"] > 1]).with_features(users=users)
    lists = bmf.Recommender().fit(train).recommend([0, 1])
    assert lists["known_user"].all()
    assert (lists["item"] % 4 == lists["user"]).all()


@pytest.mark.parametrize("timed", [False, True])
def test_a_folded_in_item_is_listed_for_the_like_of_those_who_chose_it(timed):
    ranges = [range(x % 4, 60 if x % 3 else 120, 4) for x in range(240)]  # some items are hits
    frame = visits(ranges, 8, np.random.default_rng(0))
    new = pd.DataFrame({"user": range(2, 160, 4), "item": 502})
    if timed:
        frame, new = (
            frame.assign(time=np.random.default_rng(0).random(len(frame))),
            new.assign(time=1),
        )
    fit = bmf.Recommender().fit(frame)
    lists = fit.fold_in(new, new_items=True).recommend(range(160, 240), n=8).query("item == 502")
    assert np.sum(lists["user"] % 4 == 2) >= 18
    assert timed or (lists["user"] % 4 == 2).all()


@pytest.mark.parametrize("fit", [seasons, informed])
def test_a_fit_with_a_folded_in_item_loads(fit, tmp_path):
    new = pd.DataFrame({"user": range(30), "item": 502, "time": 401})
    (wider := fit().fold_in(new, new_items=True)).save(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(bmf.load(tmp_path / "model.nc").recommend(), wider.recommend())


@pytest.mark.parametrize("method", ["fold_in", "update"])
def test_times_of_another_kind_are_not_taken_for_the_latest(method):
    with pytest.raises(bmf.DataError, match="written like"):
        getattr(seasons(), method)(pd.DataFrame({"user": [0], "item": 30, "time": "2024-01-31"}))


def baskets():
    """Each of 80 users has three staples, and tries something at random each week."""
    rng = np.random.default_rng(0)
    staples = [rng.choice(60, 3, False) for _ in range(80)]
    rows = [
        (user, item, week)
        for user in range(80)
        for week in range(8)
        for item in {*staples[user][rng.random(3) < 0.8], rng.integers(60)}
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def test_staples_are_listed_again():
    train, test = bmf.Ratings.from_pairs(baskets()).split(0.12, by="time")
    fit = bmf.Recommender().fit(train)
    had = train.to_frame()[["user", "item"]]
    counted = had.value_counts().rename("score").reset_index()
    table = bmf.compare({"ours": fit, "counted": counted}, test, k=3, repeats=True)
    assert table.loc["ours", "recall"] > table.loc["counted", "recall"] - 0.02 > 0.6
    assert fit.recommend().merge(had).empty
    chances = fit.recommend(n=60, repeats=True)
    np.testing.assert_allclose(chances.groupby("user")["score"].sum(), 1, rtol=1e-4)
    again = chances.merge(had.drop_duplicates())["score"].sum() / 80
    assert again == pytest.approx(
        len(test.to_frame().merge(had.drop_duplicates())) / len(test), abs=0.1
    )
    habit = fit.fold_in(pd.DataFrame({"user": 0, "item": 59, "time": range(8, 20)}))
    assert habit.recommend(0, repeats=True)["item"][0] == 59


def test_folds_are_judged_by_the_rules():
    clicks, fits = bmf.Ratings.from_pairs(baskets()), []
    rules = {"k": 3, "repeats": True, "exclude": [0, 1], "diversity": 0.5, "discovery": 0.2}

    def spy(train, **_):
        fits.append(bmf.baselines.Popular().fit(train))
        return fits[-1]

    table = bmf.cross_validate({"popular": spy}, clicks, folds=2, **rules)
    for ndcg, fit, other in zip(table["ndcg"], fits, fits[::-1], strict=True):
        assert ndcg == pytest.approx(fit.score_ranking(other.ratings, **rules)["ndcg"])


def test_a_pair_that_training_repeats_is_seen_once():
    train = bmf.Ratings.from_pairs([(0, 0)] * 5 + [(1, 1)])
    assert count_seen(train, np.array([0, 0]), np.array([0, 1])) == 1


def test_pairs_keep_every_row_and_split(tmp_path):
    frame = baskets()
    clicks = bmf.Ratings.from_pairs(frame.rename(columns={"user": "who"}), user="who")
    pd.testing.assert_frame_equal(clicks.to_frame(), frame)
    assert repr(clicks) == f"<Ratings: {len(frame):,} pairs from 80 users on 60 items>"
    assert sum(map(len, clicks.split(by="user_time"))) == len(frame)
    (fit := bmf.baselines.Popular().fit(clicks)).save(tmp_path / "model.nc")
    assert len(bmf.load(tmp_path / "model.nc").ratings) == len(frame)
    top = fit.recommend(0, repeats=True)
    users = frame.groupby("item")["user"].nunique()
    np.testing.assert_allclose(top["score"], users[top["item"]] / 80, rtol=1e-6)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PAIRS.assign(clicked=PAIRS.index % 2), "shown and not chosen"),
        (PAIRS[:0], "holds no pairs"),
        ([("ann", None)], "item is empty"),
    ],
)
def test_bad_pairs_are_refused(frame, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.Ratings.from_pairs(frame)


@pytest.mark.parametrize(
    "times", [[5] * 6, [1, 1, 1, 1, 1, 2], [None] * 5 + [1], range(6)], ids=str
)
@pytest.mark.parametrize("rated", [False, True])
def test_the_smallest_logs_give_lists(times, rated):
    frame = pd.DataFrame({"user": [0, 0, 1, 1, 2, 2], "item": [0, 1, 1, 2, 0, 3], "time": times})
    model = OVER_BIASES if rated else bmf.Recommender()
    fit = model.fit(frame.assign(rating=frame.index) if rated else frame)
    lists = fit.recommend([0, 99], repeats=True, diversity=0.5)
    assert len(lists) == 8
    assert np.isfinite(lists["score"]).all()
