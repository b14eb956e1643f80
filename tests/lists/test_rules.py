"""Exclusions, variety, other orders, and lists that were made elsewhere."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.similarity import varied
from bayesmf.fit.top import Top
from tests.lists.helpers import PAIRS, TEST, TEST_PAIRS, all_scores, fitted

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")

PAIR = ["user", "item"]


@pytest.mark.parametrize("kind", ["ratings", "pairs"])
def test_excluded_items_give_way_to_the_next(kind):
    fit = fitted(kind)
    longer = fit.recommend([7, 8], n=6)
    first = longer.loc[longer["rank"] <= 2, PAIR]
    as_dict = first.groupby("user")["item"].agg(list).to_dict()
    for given in (first, as_dict, list(first.itertuples(index=False))):
        found = fit.recommend([7, 8], n=4, exclude=given)
        assert found["item"].tolist() == longer["item"][longer["rank"] > 2].tolist()
    assert not set(fit.recommend(exclude=first["item"])["item"]) & set(first["item"])
    with pytest.warns(bmf.DataWarning, match="No item to exclude"):
        fit.recommend(7, exclude=["nothing"])


def test_exclusions_for_nobody_are_pointed_out():
    fit = fitted("pairs")
    with pytest.warns(bmf.DataWarning, match="No user with exclusions, such as 'u7'"):
        fit.recommend(7, exclude={"u7": [1]})
    assert fit.recommend(7, exclude={8: [1]}).equals(fit.recommend(7, exclude={}))
    first = fit.recommend([7, 999], n=1)["item"][1]
    assert first not in fit.recommend([7, 999], exclude={999: first})["item"][10:].tolist()


@pytest.mark.slow
def test_an_ordinal_posteriors_shortlist_holds_its_best(monkeypatch):
    ratings = bmf.datasets.simulate(users=60, items=400, ratings=5000, rank=2)
    fit = bmf.HierarchicalPMF(rank=2, likelihood="ordinal").sample(ratings, draws=20, tune=20)
    users, rules = [*range(60), 999], {"exclude": {3: range(0, 400, 2)}}
    with monkeypatch.context() as patch:
        patch.delattr(FactorPredictor, "_matrix_by_draw")
        found = fit.recommend(users, **rules)
    whole = fit.recommend(users, n=400, **rules)
    expected = whole[whole["rank"] <= 10].reset_index(drop=True)
    pd.testing.assert_frame_equal(found[PAIR], expected[PAIR])


def test_a_table_of_candidates_is_as_a_dict():
    fit, table = fitted("pairs"), TEST_PAIRS[:200]
    for ask, key, other in ((fit.recommend, *PAIR), (fit.recommend_users, *PAIR[::-1])):
        as_dict = table.groupby(key, sort=False)[other].agg(list).to_dict()
        pd.testing.assert_frame_equal(ask(candidates=table), ask(candidates=as_dict))


def test_an_excluded_test_pair_is_no_miss():
    fit, gone = fitted("pairs"), range(0, 150, 2)
    expected = fit.score_ranking(TEST_PAIRS, candidates=range(1, 150, 2))
    assert fit.score_ranking(TEST_PAIRS, exclude=gone).equals(expected)


def test_a_rating_model_lists_what_was_rated_too():
    lists = fitted("ratings").recommend(7, n=150, repeats=True)
    np.testing.assert_allclose(lists["mean"], np.sort(fitted("ratings").to_dense()[7])[::-1], 1e-6)


def test_variety_passes_over_a_twin():
    picks = Top(np.zeros(4, int), np.arange(1, 5), np.arange(4), np.array([9.0, 8, 7, 6]))
    vectors = np.array([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    # The third's merit is log(3/2) / log(4) = 0.29 lower, so it wins from 0.29 / 1.29.
    for diversity, second in ((0.22, 1), (0.23, 2)):
        assert varied(picks, vectors, np.arange(4), 2, diversity).column.tolist() == [0, second]


@pytest.mark.parametrize("kind", ["ratings", "pairs", "popular"])
def test_varied_lists_hold_less_similar_items(kind):
    fit = fitted(kind)
    similar = fit.similar_items(n=150)

    def likeness(diversity):
        lists = fit.recommend(range(30), n=5, diversity=diversity)
        assert lists["rank"].tolist() == [1, 2, 3, 4, 5] * 30
        assert lists.merge(PAIRS).empty
        both = lists[PAIR].merge(lists[PAIR].rename(columns={"item": "similar_item"}))
        return both.merge(similar)["similarity"].mean()

    assert likeness(0) > likeness(0.3) > likeness(0.9)


@pytest.mark.parametrize("lowest", [False, True])
@pytest.mark.parametrize("rank_by", ["mean", "lower", "upper", "sd"])
def test_lists_follow_the_column_that_they_rank_by(rank_by, lowest):

    fit = bmf.Fit(replace(fitted("posterior")._record, choices=None))
    for noise in (True, False):
        whole = fit.recommend(7, n=150, include_noise=noise)[rank_by]
        found = fit.recommend(7, rank_by=rank_by, lowest=lowest, include_noise=noise)
        np.testing.assert_allclose(found[rank_by], whole.sort_values(ascending=lowest)[:10], 1e-5)


def test_a_recommender_ranks_hopefully_by_doubt_and_from_the_lowest():
    fit = fitted("posterior")
    usual = all_scores(fit, 7)
    assert (all_scores(fit, 7, rank_by="upper") > usual).all(axis=None)
    np.testing.assert_allclose(fit.recommend(7, lowest=True)["score"], np.sort(usual)[0, :10], 1e-5)
    doubts = fit.recommend(7, n=150)["sd"].nlargest(10)
    np.testing.assert_allclose(fit.recommend(7, rank_by="sd")["sd"], doubts, 1e-5)
    lowest = fitted("ratings").recommend(7, lowest=True)["mean"]
    np.testing.assert_allclose(lowest, fitted("ratings").recommend(7, n=150)["mean"][:-11:-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank_by": "sd"}, "needs a posterior"),
        ({"diversity": 2}, "diversity must be"),
        ({"repeats": "yes"}, "repeats must be"),
        ({"exclude": pd.DataFrame({"a": [1]})}, "'user' and 'item'"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(bmf.DataError, match=message):
        fitted("pairs").recommend(7, **options)


@pytest.mark.parametrize("options", [{}, {"candidates": range(50)}, {"min_ratings": 30}], ids=str)
def test_a_fits_own_table_is_judged_as_the_fit_is(options):
    fit = fitted("popular")
    lists = fit.recommend(n=150, repeats=True)
    shuffled = lists.sample(frac=1, random_state=0)
    tables = {"rank": shuffled, "rows": lists[PAIR].astype(str)}
    tables["score"] = shuffled[PAIR].assign(score=-shuffled["rank"])
    found = bmf.compare({"fit": fit} | tables, TEST, k=5, **options).loc[:, "ndcg":]
    np.testing.assert_allclose(found, found.iloc[[0, 0, 0, 0]])


def test_a_table_needs_no_fit():
    lists = pd.DataFrame({"user": ["a", "a", "a"], "item": [1, 9, 2]})
    test = [("a", 2), ("a", 3), ("b", 1)]
    with pytest.warns(bmf.DataWarning, match="no list for 1 of the 2 test users"):
        row = bmf.compare({"theirs": lists}, test).loc["theirs"]
    assert row["recall"] == 0.25
    assert row["ndcg"] == pytest.approx(0.5 / (1 + 1 / np.log2(3)) / 2)
    with pytest.raises(bmf.DataError, match="must be a number"):
        bmf.compare({"theirs": lists.assign(rank=[1, None, 2])}, test)
    with pytest.raises(bmf.DataError, match="Pass some"):
        bmf.compare({"theirs": lists})
