import tracemalloc

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from bayesmf.fit import top
from tests.fit.helpers import all_pairs, by_hand, random_fit

TRAIN = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1)


def with_scores(*draws):
    """Ann has rated nothing but z, and has these scores for the items a, b, c..."""
    items = [*"abcdefgh"[: len(draws[0])], "z"]
    train = [("ann", "z", 3), *(("bo", item, 3) for item in items[:-1])]
    values = {
        "user_factors": np.ones((len(draws), 2, 1)),
        "item_factors": np.array([[*draw, 9.0] for draw in draws])[..., None],
    }
    return by_hand(train, values)


def test_lists_are_the_best_unrated_predictions(fit, monkeypatch):
    monkeypatch.setattr(top, "BLOCK_SCORES", 25 * 30)  # a block of many users, and one of few
    users = [*TRAIN.users, 999]
    everything = fit.predict(all_pairs(users, TRAIN.items)).merge(TRAIN.to_frame(), how="left")
    unrated = everything[everything["rating"].isna()]
    expected = (
        unrated.sort_values(["user", "mean"], ascending=[True, False]).groupby("user").head(3)
    )
    lists = fit.recommend(users, n=3)
    assert list(lists.columns[:4]) == ["user", "rank", "item", "mean"]
    assert lists["rank"].tolist() == (expected.groupby("user").cumcount() + 1).tolist()
    shared = lists.columns.drop(["rank", "item"])
    pd.testing.assert_frame_equal(lists[shared], expected[shared].reset_index(drop=True))
    assert lists[["user", "item"]].merge(TRAIN.to_frame()).empty
    again = fit.predict(lists)
    np.testing.assert_allclose(again["mean"], lists["mean"])


def test_the_dense_matrix_holds_every_prediction(fit):
    dense = fit.to_dense()
    assert dense.dims == ("user", "item")
    expected = fit.predict(all_pairs(dense["user"].values, dense["item"].values))["mean"]
    np.testing.assert_allclose(dense.to_numpy().ravel(), expected)


def test_one_user_many_or_all():
    fit = random_fit("point")
    everyone = fit.recommend(n=2)
    one = everyone[everyone["user"] == 7].reset_index(drop=True)
    for asked in (7, "7", 7.0, [7, 7], np.array([7]), pd.Series([7]), {7}):
        pd.testing.assert_frame_equal(fit.recommend(asked, n=2), one)
    assert fit.recommend([9, 3], n=1)["user"].tolist() == [9, 3]
    assert fit.recommend([]).columns.equals(everyone.columns)


def test_a_list_is_not_padded():
    train = [("a", "x", 5), ("a", "y", 1), ("b", "z", 3), ("b", "x", 3), ("b", "y", 3)]
    lists = bmf.baselines.ItemMean().fit(train).recommend(n=10)
    assert lists[["user", "rank", "item"]].to_numpy().tolist() == [["a", 1, "z"]]


def test_withheld_pairs_count_as_rated():
    train = bmf.Ratings.from_frame([("a", "x", 5), ("b", "y", 1), ("b", "z", 3)])
    fit = bmf.baselines.ItemMean().fit(train.with_withheld([("a", "z")]))
    assert fit.recommend("a")["item"].tolist() == ["y"]


@pytest.mark.parametrize(("n", "items"), [(1, "c"), (2, "ca"), (3, "cab"), (9, "cabed")])
def test_ties_go_by_id(n, items):
    assert "".join(with_scores([3, 3, 4, 2, 3]).recommend("ann", n=n)["item"]) == items


def test_clipping_does_not_change_the_ranking():
    lists = with_scores([5.2, 7.4]).recommend("ann")
    assert lists[["item", "mean"]].to_numpy().tolist() == [["b", 5], ["a", 5]]


def test_candidates_limit_the_choice():
    fit = with_scores([1, 2, 3, 4])
    assert fit.recommend("ann", candidates=["a", "z", "c", "a"])["item"].tolist() == ["c", "a"]
    assert fit.recommend("ann", candidates=[]).empty
    with pytest.warns(bmf.DataWarning, match="1 of the 2 candidates, such as 'nope'"):
        assert fit.recommend("ann", candidates=["nope", "b"])["item"].tolist() == ["b"]


@pytest.mark.parametrize("include_noise", [True, False])
def test_the_lower_bound_prefers_the_safe_item(include_noise):
    fit = with_scores([2, 3.2], [5, 3.2])
    assert fit.recommend("ann")["item"].tolist() == ["a", "b"]
    cautious = fit.recommend("ann", rank_by="lower", include_noise=include_noise)
    assert cautious["item"].tolist() == ["b", "a"]
    assert cautious["lower"].is_monotonic_decreasing


def test_thompson_picks_an_item_as_often_as_it_is_best():
    fit = with_scores([2, 3], [2, 3], [2, 3], [5, 3])
    picks = [fit.recommend("ann", n=1, rank_by="thompson", seed=s)["item"][0] for s in range(120)]
    assert 0.15 < picks.count("a") / 120 < 0.35


@pytest.mark.parametrize("kind", ["posterior", "logistic posterior", "ordinal"])
def test_a_thompson_draw_depends_only_on_the_seed(kind):
    fit = random_fit(kind)
    everyone = fit.recommend(rank_by="thompson", seed=3)
    alone = fit.recommend(5, rank_by="thompson", seed=3)
    assert alone["item"].tolist() == everyone[everyone["user"] == 5]["item"].tolist()
    assert not everyone.equals(fit.recommend(rank_by="thompson", seed=4))
    predictor, some = fit._record.predictor, np.arange(6)
    slow = [predictor.predictive(Pairs(np.full(6, user), some)).expected[7] for user in some]
    np.testing.assert_allclose(predictor.matrix_under(7, some, some), slow)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"rank_by": "best"}, "rank_by must be"),
        ({"rank_by": "lower"}, "needs a posterior"),
        ({"users": [1, None]}, "position 1"),
        ({"users": [(1, 2)]}, "flat list"),
        ({"users": TRAIN.to_frame()}, "not a table"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(bmf.DataError, match=message):
        random_fit("point").recommend(**options)


@pytest.fixture(scope="module")
def large():
    ids = np.arange(20_000)
    train = pd.DataFrame({"user": ids, "item": ids, "rating": 3})
    factors = np.random.default_rng(0).normal(size=(2, 1, len(ids), 2)).astype(np.float32)
    return by_hand(train, {"user_factors": factors[0], "item_factors": factors[1]})


def test_memory_is_bounded_by_a_block(large, monkeypatch):
    monkeypatch.setenv("BAYESMF_THREADS", "2")
    tracemalloc.start()
    lists = large.recommend(n=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lists) == 40_000
    assert peak < 60e6  # the whole matrix is 1,600 MB


def test_a_request_too_large_is_refused_with_its_size(large, monkeypatch):
    monkeypatch.setattr("bayesmf.runtime.memory.free_memory", lambda: 1e9)
    with pytest.raises(bmf.DataError, match=r"20,000 users by 20,000 items would need 3\.2 GB"):
        large.to_dense()
    with pytest.raises(bmf.DataError, match="20,000 lists of 20,000 would need"):
        large.recommend(n=10**9)


def test_ranking_metrics_by_hand():
    fit = with_scores([5, 4, 3, 2, 1])
    test = [("ann", "b", 5), ("ann", "c", 2), ("ann", "e", 4), ("ann", "new", 5), ("bo", "z", 1)]
    gain = 1 / np.log2(np.arange(2, 5))
    # Of a, b and c only b is liked. Bo liked nothing, so is not judged.
    expected = {"precision": 1 / 3, "recall": 1 / 3, "ndcg": gain[1] / gain.sum(), "n_users": 1}
    assert fit.score_ranking(test, k=3).to_dict() == pytest.approx(expected)
    # Her own test items rank b, c, e, new.
    expected |= {"precision": 2 / 3, "recall": 2 / 3, "ndcg": (gain[0] + gain[2]) / gain.sum()}
    assert fit.score_ranking(test, k=3, among="test").to_dict() == pytest.approx(expected)
    assert fit.score_ranking(test, k=3, threshold=1)[["recall", "n_users"]].tolist() == [0.75, 2]
    with pytest.raises(bmf.DataError, match="No test rating reaches 4"):
        fit.score_ranking(test[-1:])


def test_similarity_is_the_attenuated_correlation_of_interactions_whatever_the_basis():
    rng = np.random.default_rng(0)
    users, items = rng.normal(1, 1, (4, 40, 3)), rng.normal(2, 1, (4, len(TRAIN.items), 3))
    counts = np.bincount(TRAIN.item_index)

    def attenuated(scores):
        """Of each principal variance s, n ratings of precision 4 reveal s^2 / (s + 1 / 4n)."""
        centred = scores - np.average(scores, axis=0, weights=counts)
        centred -= centred.mean(1, keepdims=True)
        each = np.linalg.svdvals(centred * np.sqrt(counts / counts.sum() / 40)[:, None]) ** 2
        trust = np.sqrt(np.sum(each**2 / (each + 1 / (4 * counts[:, None])), axis=1) / each.sum())
        return np.corrcoef(centred) * np.outer(trust, trust)

    expected = np.mean([attenuated(scores) for scores in items @ users.mT], axis=0)[2]
    best = np.argsort(-expected)[1:6]
    for change in (np.eye(3), rng.normal(size=(4, 3, 3))):
        values = {"user_factors": users @ change, "item_factors": items @ np.linalg.inv(change).mT}
        similar = by_hand(TRAIN, values).similar_items(TRAIN.items[2], n=5)
        assert similar["similar_item"].tolist() == TRAIN.items[best].tolist()
        np.testing.assert_allclose(similar["similarity"], expected[best])


def test_users_are_similar_as_items_would_be_if_the_roles_were_swapped():
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(1, 40, 3)), rng.normal(size=(1, 25, 3))
    swapped = TRAIN.to_frame().rename(columns={"user": "item", "item": "user"})
    found = by_hand(TRAIN, {"user_factors": users, "item_factors": items}).similar_users()
    expected = by_hand(swapped, {"user_factors": items, "item_factors": users}).similar_items()
    assert found.columns.tolist() == ["user", "rank", "similar_user", "similarity"]
    np.testing.assert_allclose(found, expected)


def test_a_point_fit_is_less_sure_that_a_little_known_item_is_similar():
    counts = {"a": 199, "b": 200, "c": 1, "d": 400}
    train = [(user, item, 3) for item, count in counts.items() for user in range(count)]
    values = {
        "user_factors": np.resize([0.5, -0.5], (1, 400, 1)),
        "item_factors": [[[1], [1], [1], [-1]]],
    }
    # The scores' variance is 1/4, and so is the noise's: n ratings leave 1 / (1 + n) of it unknown.
    sure = {item: (1 - 1 / (1 + count)) ** 0.5 for item, count in counts.items()}
    found = by_hand(train, values).similar_items("a", n=2).set_index("similar_item")["similarity"]
    assert found.to_dict() == pytest.approx({x: sure["a"] * sure[x] for x in "bc"})


def test_a_fit_without_factors_compares_who_rated_and_says_so():
    values = {"user_factors": np.zeros((1, 40, 2)), "item_factors": np.zeros((1, 25, 2))}
    with pytest.warns(bmf.DataWarning, match="has no factors, so items are compared by the users"):
        found = by_hand(TRAIN, values).similar_items(0, n=1).iloc[0]
    raters = TRAIN.to_frame().groupby("item")["user"].agg(set)
    each = raters.drop(0).map(
        lambda x: len(x & raters[0]) / np.sqrt((len(x) + 10) * (len(raters[0]) + 10))
    )
    assert (found["similar_item"], found["similarity"]) == pytest.approx(
        (each.idxmax(), each.max())
    )


def test_similar_items_says_what_it_cannot_do():
    with pytest.raises(bmf.DataError, match="no item 'nope'"):
        random_fit("point").similar_items("nope")
    with pytest.raises(bmf.DataError, match="no item factors"):
        bmf.baselines.Biases().fit(TRAIN).similar_items(0)
