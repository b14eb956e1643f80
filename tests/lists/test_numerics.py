"""The models of choices, against plain calculations."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp

import bayesmf as bmf
from bayesmf.choice import Interactions, Search, ease, learning, logit, network, signals
from bayesmf.choice.signals import At
from tests.lists.helpers import PAIRS, TEST_PAIRS, TRAIN, all_scores, fitted, in_time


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
    monkeypatch.setattr(signals, "HEAD", (4, 20))
    monkeypatch.setattr(signals, "NEIGHBOURS", 30)
    monkeypatch.setattr(ease, "MAX_SIDE", 20)
    fits = bmf.Recommender().fit(PAIRS), bmf.baselines.EASE().fit(PAIRS)
    assert [fit.idata["choices"]["weights"].shape for fit in fits] == [(20, 20)] * 2
    assert np.diff(fits[0].idata["choices"]["neighbours_indptr"]).max() == 30
    ours, popular = (x.score_ranking(TEST_PAIRS)["ndcg"] for x in (fits[0], fitted("popular")))
    assert ours > popular
    assert fits[0].recommend()["item"].nunique() > 40


def dense(ratings):
    matrix = np.zeros((len(ratings.users), len(ratings.items)))
    matrix[ratings.user_index, ratings.item_index] = 1
    return matrix, matrix.sum(1), matrix.sum(0)


def test_the_associations_are_those_of_the_weighted_pairs(monkeypatch):
    monkeypatch.setattr("bayesmf.kernels.products._ROWS_A_TASK", 40)
    monkeypatch.setattr(signals, "NEIGHBOURS", 5)
    found = signals.associate(Interactions.of(TRAIN), False, np.random.default_rng(0))
    matrix, sizes, counts = dense(TRAIN)
    weighted = matrix * np.sqrt(sizes**-0.5 / np.mean(sizes[TRAIN.user_index] ** -0.5))[:, None]
    typical = np.sqrt(sizes[TRAIN.user_index].mean() * counts[TRAIN.item_index].mean())
    expected = regressions(weighted[:, counts > 1], typical + 0.75 * counts[counts > 1])
    np.testing.assert_allclose(found.weights, expected, atol=1e-5)
    cosines = matrix.T / np.sqrt(sizes) @ matrix / np.sqrt(np.outer(counts, counts))
    kept = found.neighbours.toarray()
    np.testing.assert_allclose(kept[kept > 0], cosines[kept > 0], rtol=1e-5)
    # By strength and not by position, since two items can tie.
    strongest = [np.sort(x * counts**0.1)[:, -5:] for x in (kept, cosines)]
    np.testing.assert_allclose(*strongest, rtol=1e-5)
    assert np.count_nonzero(kept, axis=1).max() == 5


def test_the_signals_are_those_of_dense_products(monkeypatch):
    monkeypatch.setattr(signals, "PEERS", 1000)
    monkeypatch.setattr(signals, "RANK", (100, 1000))
    interactions = Interactions.of(TRAIN)
    model = signals.associate(interactions, False, np.random.default_rng(0))
    found = model.evidence(interactions[:3])
    values = dict(zip(found.names, found[At.where(np.ones((3, 150)))], strict=True))
    matrix, sizes, counts = dense(TRAIN)
    scaled, own = matrix / np.sqrt(np.outer(sizes, counts)), matrix[:3]
    for name, scores in {
        "walk": own * counts**-0.4 @ scaled.T @ scaled * counts**0.4,
        "peers": (own @ scaled.T) ** 2 @ matrix,
    }.items():
        others = scores * (1 - own)
        expected = np.arcsinh(50 * others / np.linalg.norm(others, axis=1, keepdims=True))
        np.testing.assert_allclose(values[name], expected.ravel(), rtol=1e-4)
    np.testing.assert_allclose(model.energy, np.linalg.svdvals(scaled) ** 2, atol=1e-4)


def test_successors_count_what_came_soon_after():
    rows = [(0, "a", 1), (0, "b", 2), (0, "c", 3), (1, "b", 5), (1, "a", 9), (2, "c", None)]
    interactions = Interactions.of(bmf.Ratings.from_pairs(rows, time=2))
    found = signals.associate(interactions, True, np.random.default_rng(0))
    expected = np.array([[0, 0.7, 0.49], [0.7, 0, 0.7], [0, 0, 0]]) / 2
    np.testing.assert_allclose(found.successors.toarray(), expected, rtol=1e-6)


def test_a_shortlist_holds_the_best_items_and_no_request_changes_a_score(monkeypatch):
    choices, interactions = fitted("pairs")._record.serving
    own = interactions[:100]
    exact = choices.scores(own, Search(150)) * (1 - own.chosen.toarray())
    monkeypatch.setattr(logit, "SHORTLIST", 40)
    short, whole = (choices.scores(own, Search(x)) * (exact > 0) for x in (1, 150))
    judged = short > 1e-20
    assert 0.3 < judged.mean() < 0.6
    np.testing.assert_allclose(short[judged], whole[judged], rtol=1e-4)
    assert np.sqrt(np.mean((whole.sum(1) - 1) ** 2)) < 0.1  # the total is from a sample
    assert np.mean(np.take_along_axis(judged, np.argsort(-exact)[:, :3], 1)) > 0.98
    rarest = np.argsort(choices.popularity)[:30]
    listed = fitted("pairs").recommend(range(20), n=3, candidates=TRAIN.items[rarest])
    np.testing.assert_allclose(listed["score"], -np.sort(-whole[:20, rarest])[:, :3].ravel(), 1e-4)


def test_recency_counts_later_pairs_and_halves_ties():
    rows = [(0, 0, 1, 50), (0, 1, 2, 10), (0, 2, 0, 50), (0, 3, 1, 0), (1, 0, 1, 7)]
    ratings = bmf.Ratings.from_frame(rows, time=3).with_withheld([(1, 2)])
    later = [[0, np.inf, np.inf, np.inf], [0.5, 2, 0.5, 3], [np.inf] * 4]
    found = Interactions.of(ratings)[np.array([1, 0, -1])].recency(8).toarray()
    np.testing.assert_allclose(found, np.exp(-np.array(later) / 8), rtol=1e-6)


def test_the_loss_and_its_gradient_are_those_of_a_weighted_softmax():
    rng, sizes = np.random.default_rng(0), np.array([5, 9, 4])
    chosen = np.isin(np.arange(18), [0, 5, 8, 9, 17])
    block = network.ChoiceSets(rng.normal(size=(3, 18)), rng.random(18), chosen, sizes)
    vector = rng.normal(size=3 + network.UNITS * 5)

    def plain(vector):
        direct, hidden, bias, output = np.split(vector, [3, -2 * network.UNITS, -network.UNITS])
        rows = block.signals.T
        utility = rows @ direct + (rows @ hidden.reshape(-1, 3).T + bias).clip(0) @ output
        utility, total = utility - np.log(block.inclusion), 0
        for at in np.split(np.arange(18), sizes.cumsum()[:-1]):
            log_chance = utility[at] - logsumexp(utility[at])
            total -= log_chance[chosen[at]].sum() / np.sqrt(chosen[at].sum())
        return total

    value, gradient = network.loss(block, network.Network.unpack(vector, 3))
    assert value == pytest.approx(plain(vector), rel=1e-5)
    np.testing.assert_allclose(gradient, approx_fprime(vector, plain), atol=1e-4)


def test_the_network_finds_planted_utilities():
    rng = np.random.default_rng(0)
    z = rng.normal([[5], [0]], [[3], [1]], (2, 60_000)).astype(np.float32)
    truth = (0.3 * z[0] + np.abs(z[1])).reshape(-1, 20)
    noisy = truth + rng.gumbel(size=truth.shape)
    chosen = (noisy == noisy.max(1, keepdims=True)).ravel()
    sets = network.ChoiceSets(z, np.ones(60_000, np.float32), chosen, np.full(3000, 20))
    found = network.utilities(network.learn([sets], np.zeros(2), rng)[0], z)
    assert np.std(found - truth.ravel()) < 0.15 * truth.std()


def test_a_slice_hides_pairs_from_everything_that_scores_them():
    few, others = TRAIN.split(0.5)
    whole = few.with_withheld(others)
    left, hidden, _ = learning.hide(whole, [learning.GAP], 0, False, np.random.default_rng(0))
    rest = Interactions.of(left)
    assert (rest.chosen + hidden != Interactions.of(whole).chosen).nnz == 0
    assert hidden.nnz == pytest.approx(learning.HIDDEN_SHARE * len(TRAIN), rel=0.1)
    assert rest.sizes[:-1].min() >= 1


@pytest.mark.parametrize("turn", [0, 2])
def test_a_slice_in_time_sees_nothing_of_its_future(turn):
    train, tasks = bmf.Ratings.from_pairs(in_time(TRAIN)), [learning.NEXT, learning.NOW]
    rest, hidden, task = learning.hide(train, tasks, turn, False, np.random.default_rng(0))
    held = hidden[train.user_index, train.item_index]
    now = held & (task[train.user_index] == learning.NOW)
    assert train.times[now].min() > rest.times.max()
    assert now.mean() == pytest.approx(learning.LATEST_SHARE, abs=0.015)
    latest = rest.to_frame().groupby("user")["time"].max()
    theirs = train.to_frame()[held & ~now]
    assert len(theirs) > 100
    assert (theirs["time"] >= theirs["user"].map(latest)).all()
