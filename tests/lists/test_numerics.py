"""The models of choices, against plain calculations."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp

import bayesmf as bmf
from bayesmf.choice import Interactions, ease, logit, signals
from bayesmf.choice.logit import Layers
from tests.lists.helpers import PAIRS, TEST_PAIRS, TRAIN, all_scores, fitted


def regressions(matrix, penalty):
    """Regress each column on the others."""
    size = matrix.shape[1]
    weights, penalty = np.zeros((size, size)), np.broadcast_to(penalty, size)
    for column in range(size):
        rest = np.arange(size) != column
        gram = matrix[:, rest].T @ matrix[:, rest] + np.diag(penalty[rest])
        weights[rest, column] = np.linalg.solve(gram, matrix[:, rest].T @ matrix[:, column])
    return weights


@pytest.mark.parametrize(("users", "kind"), [(90, "ease"), (20, "dual ease")])
def test_ease_is_a_ridge_regression_of_each_liked_item_on_the_others(users, kind, monkeypatch):
    monkeypatch.setattr(ease, "_TILE", 7)
    rng = np.random.default_rng(0)
    grid = np.where(rng.random((users, 40)) < 0.4, rng.integers(5, size=(users, 40)), np.nan)
    fit = bmf.baselines.EASE(penalty=5).fit(bmf.Ratings.from_dense(grid))
    liked = (grid >= 3) * 1.0
    expected = np.where(np.isnan(grid), liked @ regressions(liked, 5), np.nan)
    np.testing.assert_allclose(all_scores(fit), expected, atol=1e-5)
    assert fit.idata["choices"].attrs["kind"] == kind


def test_ease_takes_the_best_penalty_that_it_tried():
    tried = fitted("ease").history.set_index("penalty")["validation_ndcg"]
    assert len(tried) >= 3
    fixed = bmf.baselines.EASE(penalty=tried.idxmax()).fit(TRAIN)
    assert fixed.recommend().equals(fitted("ease").recommend())


def test_popular_counts_users_and_predicts_item_means():
    counts, top = PAIRS["item"].value_counts(), fitted("popular").recommend(7, n=20)
    np.testing.assert_allclose(top["score"], counts[top["item"]] / 300, rtol=1e-6)
    means = TRAIN.to_frame().groupby("item")["rating"].mean()
    np.testing.assert_allclose(top["mean"], means[top["item"]], atol=0.1)


def test_no_matrix_outgrows_its_bound_and_items_beyond_it_are_still_listed(monkeypatch):
    monkeypatch.setattr(signals, "HEAD_SIZES", (20, 20))
    monkeypatch.setattr(signals, "NEIGHBOURS", 30)
    monkeypatch.setattr(ease, "MAX_SIDE", 20)
    fits = bmf.Recommender().fit(PAIRS), bmf.baselines.EASE().fit(PAIRS)
    assert [fit.idata["choices"]["weights"].shape for fit in fits] == [(20, 20)] * 2
    assert np.diff(fits[0].idata["choices"]["neighbours_indptr"]).max() == 30
    ours, popular = (x.score_ranking(TEST_PAIRS)["ndcg"] for x in (fits[0], fitted("popular")))
    assert ours > popular
    assert fits[0].recommend()["item"].nunique() > 40


def test_the_associations_are_those_of_the_weighted_pairs(monkeypatch):
    monkeypatch.setattr("bayesmf.kernels.products._ROWS_A_TASK", 40)
    monkeypatch.setattr(signals, "NEIGHBOURS", 5)
    found = signals.associate(TRAIN, Interactions.of(TRAIN), np.random.default_rng(0))
    matrix = np.zeros((len(TRAIN.users), len(TRAIN.items)))
    matrix[TRAIN.user_index, TRAIN.item_index] = 1
    sizes, counts = matrix.sum(1), matrix.sum(0)
    weighted = matrix * np.sqrt(sizes**-0.5 / np.mean(sizes[TRAIN.user_index] ** -0.5))[:, None]
    typical = np.sqrt(sizes[TRAIN.user_index].mean() * counts[TRAIN.item_index].mean())
    expected = regressions(weighted[:, counts > 1], typical + 0.75 * counts[counts > 1])
    np.testing.assert_allclose(found.weights, expected, atol=1e-5)
    shares, kept = weighted.T @ weighted / (counts[:, None] + 5), found.neighbours.toarray()
    np.testing.assert_allclose(kept[kept > 0], shares[kept > 0], rtol=1e-5)
    # By strength and not by position, since two items can tie.
    strongest = [np.sort(x * counts**0.1)[:, -5:] for x in (kept, shares)]
    np.testing.assert_allclose(*strongest, rtol=1e-5)
    assert np.count_nonzero(kept, axis=1).max() == 5


def test_recency_counts_later_pairs_and_halves_ties():
    rows = [(0, 0, 1, 50), (0, 1, 2, 10), (0, 2, 0, 50), (0, 3, 1, 0), (1, 0, 1, 7)]
    ratings = bmf.Ratings.from_frame(rows, time=3).with_withheld([(1, 2)])
    later = [[0, np.inf, np.inf, np.inf], [0.5, 2, 0.5, 3], [np.inf] * 4]
    found = Interactions.of(ratings)[np.array([1, 0, -1])].recency().toarray()
    np.testing.assert_allclose(found, np.exp(-np.array(later) / 8), rtol=1e-6)


def test_the_loss_and_its_gradient_are_those_of_a_weighted_softmax():
    rng, sizes = np.random.default_rng(0), np.array([5, 9, 4])
    chosen = np.isin(np.arange(18), [0, 5, 8, 9, 17])
    block = logit.ChoiceSets(rng.normal(size=(3, 18)), rng.random(18), chosen, sizes)
    vector = rng.normal(size=3 + logit.UNITS * 5)

    def plain(vector):
        direct, hidden, bias, output = np.split(vector, [3, -2 * logit.UNITS, -logit.UNITS])
        rows = block.signals.T
        utility = rows @ direct + np.tanh(rows @ hidden.reshape(-1, 3).T + bias) @ output
        utility, total = utility - np.log(block.inclusion), 0
        for at in np.split(np.arange(18), sizes.cumsum()[:-1]):
            log_chance = utility[at] - logsumexp(utility[at])
            total -= log_chance[chosen[at]].sum() / np.sqrt(chosen[at].sum())
        return total

    value, gradient = logit.loss(block, Layers.unpack(vector, 3))
    assert value == pytest.approx(plain(vector), rel=1e-5)
    np.testing.assert_allclose(gradient, approx_fprime(vector, plain), atol=1e-4)


def test_a_slice_hides_pairs_from_everything_that_scores_them():
    few, others = TRAIN.split(0.5)
    whole = few.with_withheld(others)
    left, hidden = logit._hide(whole, np.random.default_rng(0))
    rest = Interactions.of(left)
    assert (rest.chosen + hidden != Interactions.of(whole).chosen).nnz == 0
    assert hidden.nnz == pytest.approx(0.15 * len(TRAIN), rel=0.1)
    assert rest.sizes[:-1].min() >= 1
