import numpy as np
import pytest

from bayesmf.data import Ratings, as_ratings, splits
from bayesmf.datasets import simulate
from bayesmf.errors import DataError
from tests.data.helpers import rows, withheld

RATINGS = simulate(users=200, items=50, ratings=1000)


@pytest.mark.parametrize(("test_size", "size"), [(0.2, 800), (0.1, 900), (0.9, 100), (0.07, 930)])
def test_the_random_split_is_the_head_of_a_seeded_permutation(test_size, size):
    train, test = RATINGS.split(test_size, seed=3)
    order, everything = np.random.default_rng(3).permutation(1000), rows(RATINGS)
    assert rows(train) == [everything[n] for n in sorted(order[:size])]
    assert rows(test) == [everything[n] for n in sorted(order[size:])]


@pytest.mark.parametrize("share", [0.2, 0.95])
def test_each_user_gives_a_share_and_keeps_a_rating(share):
    train, test = RATINGS.split(share, by="user")
    counts = np.bincount(RATINGS.user_index)
    assert train.users.equals(RATINGS.users)
    assert np.abs(counts - np.bincount(train.user_index) - share * counts).max() < 1
    assert sorted(rows(train) + rows(test)) == sorted(rows(RATINGS))


def test_the_latest_ratings_are_held_out():
    frame = RATINGS.to_frame().assign(time=np.random.default_rng(0).permutation(1000))
    train, test = Ratings.from_frame(frame).split(by="time")
    assert (train.times.max(), test.times.min()) == (799, 800)


def test_parts_are_compact_and_keep_the_scale_and_train_keeps_withheld_pairs():
    ratings = as_ratings([("a", 1, 1), ("b", 2, 3), ("c", 1, 5)]).with_withheld([("z", 2)])
    train, test = ratings.hold_out([("b", "2")])
    assert (rows(train), withheld(train)) == ([("a", 1, 1), ("c", 1, 5)], [("z", 2)])
    assert (rows(test), withheld(test)) == ([("b", 2, 3)], [])
    assert (train.users.tolist(), test.users.tolist()) == (["a", "c", "z"], ["b"])
    assert test.scale == (1, 5)
    assert splits.take(ratings, np.array([1]), compact=False).users.equals(ratings.users)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_size": 20}, "between 0 and 1"),
        ({"test_size": 0.9999}, "train part empty"),
        ({"by": "item"}, "by must be"),
        ({"by": "time"}, "time="),
    ],
)
def test_an_impossible_split_is_refused(options, message):
    with pytest.raises(DataError, match=message):
        RATINGS.split(**options)


def test_an_unrated_pair_cannot_be_held_out():
    with pytest.raises(DataError, match="1 of the pairs, such as user 'x' and item 0"):
        RATINGS.hold_out([rows(RATINGS)[0][:2], ("x", 0)])
