import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import optimize, special, stats

import bayesmf as bmf
from bayesmf.kernels.groups import group
from bayesmf.kernels.rows import RowPriors, Targets, draw_rows
from bayesmf.kernels.simd import aligned
from bayesmf.model.conditionals import Expansion, RowSystem
from bayesmf.model.priors.base import NewRowPrior
from tests.fit.helpers import all_pairs, by_hand, random_fit

pytestmark = pytest.mark.slow

TRAIN = [("a", "x", 4), ("a", "y", 2), ("b", "z", 3), ("b", "w", 1)]
NEW = [("n", "x", 5), ("n", "y", 1), ("n", "z", 3)]
RATINGS = np.array([5.0, 1.0, 3.0])
EVERYTHING = all_pairs([*range(40), 100, 101], range(20))


def draws_of(fit, name, user="n"):
    variable = fit.idata["posterior"][name].sel(user=user).to_numpy()
    return variable.reshape(-1, *variable.shape[2:])


@pytest.mark.parametrize("link", ["identity", "logistic"])
def test_a_point_fit_folds_in_at_the_mode(link):
    rng = np.random.default_rng(0)
    shapes = {"user_factors": (2, 2), "item_factors": (4, 2), "user_factors_history": (4, 2)}
    shapes |= {"user_bias": (2,), "item_bias": (4,), "user_bias_history": (4,), "offset": ()}
    v = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    mean, precision = np.array([0.3, -0.2]), np.array([[2.0, 0.5], [0.5, 1.0]])
    populations = {
        "user_factors": NewRowPrior(np.ones(1), mean[None], precision[None], 0.5),
        "user_bias": NewRowPrior(np.ones(1), np.zeros((1, 1)), np.full((1, 1, 1), 3.0)),
    }
    values = {name: x[None] for name, x in v.items()}
    fit = by_hand(TRAIN, values, populations=populations, link=link, low=1, span=4, history=0.7)
    folded = fit.fold_in(NEW, withheld=[("n", "w")])

    def cost(row):
        score = (v["item_factors"] @ row[:2] + row[2] + v["item_bias"] + v["offset"])[1:]
        expected = 1 + 4 * (special.expit(score) if link == "logistic" else score)
        apart = row[:2] - mean - v["user_factors_history"].sum(0) / 4**0.7
        bias = row[2] - v["user_bias_history"].sum() / 4**0.7
        misfit = 4 * np.sum((RATINGS - expected) ** 2)
        return misfit + 3**0.5 * apart @ precision @ apart + 3 * bias**2

    row = np.r_[draws_of(folded, "user_factors")[0], draws_of(folded, "user_bias")]
    np.testing.assert_allclose(row, optimize.minimize(cost, np.zeros(3)).x, atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["gaussian", "mixture", "logistic", "logistic mixture", "noise", "ordinal noise"]
)
def test_a_posterior_folds_in_draws_of_the_exact_conditional(kind):
    draws, link = 20_000, "logistic" if "logistic" in kind else "identity"
    items, weights = np.array([0.0, 0.9, -0.5, 0.7]), np.array([1.0, 0.5, 2.0, 1.0])
    offset, cuts = 0.0 if link == "logistic" else 0.5, np.array([1.5, 2.2, 3.6, 4.5])
    one = {"user_factors": np.zeros((2, 1)), "item_factors": items[:, None], "offset": offset}
    one["noise_precision"] = 1.5
    share, mean, precision = np.ones(1), np.array([0.2]), np.array([1.5])
    if "mixture" in kind:
        share, mean, precision = np.array([0.7, 0.3]), np.array([-0.1, 1.0]), np.array([30.0, 3.0])
    if "noise" in kind:
        one |= {"user_noise_weight": np.ones(2), "user_noise_shape": 3.0}
        one |= {"item_noise_weight": weights, "item_noise_shape": 3.0}
    if "ordinal" in kind:
        one["cutpoints"] = cuts
    values = {name: np.repeat(np.array(x)[None], draws, axis=0) for name, x in one.items()}
    populations = {"user_factors": NewRowPrior(share, mean[:, None], precision[:, None, None])}
    fit = by_hand(TRAIN, values, populations=populations, link=link, low=1, span=4)
    folded = fit.fold_in(NEW)

    # The same distribution on a grid of the factor u and the noise weight p.
    u = np.linspace(-5, 6, 1101)[:, None, None]
    p = np.linspace(0.005, 6, 300)[:, None] if "noise" in kind else np.ones((1, 1))
    score = offset + u * items[1:]
    centre = 1 + 4 * (special.expit(score) if link == "logistic" else score)
    noise = stats.norm(centre, (1.5 * p * (weights[1:] if "noise" in kind else 1)) ** -0.5)
    likelihood = noise.pdf(RATINGS)
    if "ordinal" in kind:
        edges, level = np.r_[-np.inf, cuts, np.inf], RATINGS.astype(int)
        likelihood = noise.cdf(edges[level]) - noise.cdf(edges[level - 1])
    prior = stats.norm.pdf(u, mean, precision**-0.5) @ share * stats.gamma.pdf(p.T, 3, scale=1 / 3)
    density = prior * likelihood.prod(-1)
    density /= density.sum()

    found = np.sort(draws_of(folded, "user_factors")[:, 0])
    below = np.searchsorted(found, u.ravel() + 0.005) / draws
    assert np.abs(below - density.sum(1).cumsum()).max() < 0.015
    if "noise" in kind:
        expected = density.sum(0) @ p.ravel()
        assert draws_of(folded, "user_noise_weight").mean() == pytest.approx(expected, rel=0.02)


def test_draws_have_the_conditional_covariance():
    items, draws = np.array([[0, 0], [0.9, 0.5], [-0.5, -0.6], [0.7, 0.1]]), 20_000
    values = {
        "user_factors": np.zeros((draws, 2, 2)),
        "item_factors": np.tile(items, (draws, 1, 1)),
    }
    rows = draws_of(by_hand(TRAIN, values).fold_in(NEW), "user_factors")
    covariance = np.linalg.inv(np.eye(2) + 4 * items.T @ items)
    np.testing.assert_allclose(np.cov(rows.T), covariance, atol=0.015)
    np.testing.assert_allclose(rows.mean(0), covariance @ (4 * items[1:].T @ RATINGS), atol=0.02)


def test_the_old_fit_and_the_other_users_are_unchanged(fit):
    before, tree = fit.predict(EVERYTHING), fit.idata.copy(deep=True)
    after = fit.fold_in([(100, 0, 5), (100, 1, 1), (3, 2, 5)]).predict(EVERYTHING)
    pd.testing.assert_frame_equal(fit.predict(EVERYTHING), before)
    xr.testing.assert_identical(fit.idata, tree)
    changed = ~np.isclose(after["mean"], before["mean"], rtol=0, atol=1e-12)
    assert set(EVERYTHING["user"][changed]) == {3, 100}
    assert after["known_user"].tolist() == (EVERYTHING["user"] != 101).tolist()


def test_a_folded_fit_saves_and_loads(fit, tmp_path):
    folded = fit.fold_in([(101, 0, 5), (3, 2, 5)]).fold_in([(100, 1, 1), (101, 4, 2)])
    folded.save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(loaded.predict(EVERYTHING), folded.predict(EVERYTHING))
    pd.testing.assert_frame_equal(loaded.recommend(), folded.recommend())
    tree = folded.idata
    assert tree["posterior"]["user"].equals(tree["constant_data"]["user"])
    assert tree["observed_data"].sizes["obs"] == tree["constant_data"].sizes["obs"]
    assert not {0, 4} & set(loaded.recommend(101, n=99)["item"])


def test_a_known_user_is_solved_from_old_and_new_ratings():
    fit = random_fit("point")
    at_once = fit.fold_in([(100, 0, 5), (100, 1, 1), (100, 2, 4)])
    stepwise = fit.fold_in([(100, 0, 5), (100, 1, 3)], withheld=[(100, 2)])
    stepwise = stepwise.fold_in([(100, 1, 1), (100, 2, 4)], withheld=[(100, 0)])
    for name in ("posterior", "observed_data", "constant_data"):
        xr.testing.assert_allclose(stepwise.idata[name].dataset, at_once.idata[name].dataset)


def test_intervals_narrow_as_a_newcomer_rates():
    fit, asked = random_fit("hierarchical"), [(100, item) for item in range(20, 24)]
    fits = [fit] + [fit.fold_in([(100, item, 3) for item in range(n)]) for n in (2, 20)]
    spreads = [each.predict(asked, include_noise=False)["sd"].mean() for each in fits]
    assert spreads[0] > spreads[1] > spreads[2]


def test_a_seed_repeats_whoever_else_is_folded_in():
    fit, mine = random_fit("ordinal"), [(3, 0, 5)]
    first = draws_of(fit.fold_in(mine, seed=1), "user_factors", 3)
    together = draws_of(fit.fold_in([(2, 0, 1), *mine], seed=1), "user_factors", 3)
    np.testing.assert_array_equal(together, first)
    assert not np.allclose(draws_of(fit.fold_in(mine, seed=2), "user_factors", 3), first)


def test_withheld_pairs_alone_place_a_user():
    history = np.array([[[1.0], [2.0], [3.0], [4.0]]])
    values = {"user_factors": np.zeros((1, 2, 1)), "item_factors": np.ones((1, 4, 1))}
    population = NewRowPrior(np.ones(1), np.zeros((1, 1)), np.ones((1, 1, 1)))
    fit = by_hand(
        TRAIN,
        values | {"user_factors_history": history},
        populations={"user_factors": population},
        history=1.0,
    )
    lists = fit.fold_in(withheld=[("n", "x"), ("n", "z")]).recommend("n")
    assert lists[["item", "mean"]].to_numpy().tolist() == [["w", 3], ["y", 3]]


def test_a_short_history_leans_towards_an_unknown_user():
    values = {"user_factors": np.zeros((1, 2, 1)), "item_factors": np.ones((1, 4, 1))}
    values["user_factors_history"] = np.ones((1, 4, 1))
    average = {"average_mean": np.array([0.4]), "average_covariance": np.array([[2.0]])}
    one = np.ones(1)
    population = NewRowPrior(one, one[None], one[None, None], 1, one, **average, few_pairs=8)
    fit = by_hand(TRAIN, values, populations={"user_factors": population}, history=1.0)
    found = draws_of(fit.fold_in([("n", "x", 5)], withheld=[("n", "y")]), "user_factors")
    mean, variance = (2 + np.log(2)) / 4 + 0.4 * 3 / 4, 0.5 / 4 + 2 * 3 / 4
    assert found.item() == pytest.approx((mean / variance + 4 * 5) / (1 / variance + 4))


def test_unknown_items_are_reported():
    fit = random_fit("point")
    with pytest.warns(bmf.DataWarning, match="2 of the 3 pairs were left out.*'new'"):
        folded = fit.fold_in([("ann", 0, 5), ("ann", "new", 1), ("bo", "new", 3)])
    known = folded.predict([("ann", 1), ("bo", 1), (3, 1)])["known_user"]
    assert known.tolist() == [True, False, True]
    with pytest.warns(bmf.DataWarning, match="stays unknown"):
        assert fit.fold_in([("bo", "new", 3)]).recommend().equals(fit.recommend())


@pytest.mark.parametrize(
    ("kind", "ratings", "message"),
    [
        ("point", None, "Give ratings"),
        ("point", [(1, 1, 9)], "outside the model's scale"),
        ("point", bmf.Ratings.from_frame([(1, 1, 9), (1, 2, 1)]), "outside the model's scale"),
        ("ordinal", [(1, 1, 3.5)], "not one of this ordinal model's levels"),
    ],
)
def test_bad_ratings_are_refused(kind, ratings, message):
    with pytest.raises(bmf.DataError, match=message):
        random_fit(kind).fold_in(ratings)


def test_a_model_without_a_prior_says_why_it_cannot():
    with pytest.raises(bmf.DataError, match="no prior over users' factors"):
        bmf.baselines.Biases().fit(TRAIN).fold_in(NEW)


@pytest.mark.parametrize("model", ["PMF", "ConstrainedPMF", "AdaptivePMF", "HierarchicalPMF"])
def test_a_newcomer_with_a_users_ratings_gets_that_users_fitted_row(model):
    train = bmf.datasets.simulate().to_frame()
    fit = getattr(bmf, model)(rank=3).fit(train, tol=1e-4, max_iter=2000)
    counts = train["user"].value_counts()
    assert fit.status == "converged"
    users = counts.index[counts >= counts.quantile(0.25)]  # a shorter history is trusted less
    dense = fit.fold_in(train.assign(user=train["user"] + 1000)).to_dense()
    np.testing.assert_allclose(dense.sel(user=users + 1000), dense.sel(user=users), atol=2e-3)


def test_the_compiled_row_system_is_the_one_that_a_fold_in_solves():
    rng, single = np.random.default_rng(0), np.float32
    design, weights, targets = (
        rng.normal(size=(200, 3)),
        rng.gamma(2, size=200),
        rng.normal(size=200),
    )
    mean, precision = rng.normal(size=3), np.diag([1.0, 2.0, 3.0])
    halves = (
        RowSystem.of_ratings(design[x], targets[x], Expansion(0.0, 0.0, weights[x]))
        for x in (slice(70), slice(70, None))
    )
    system = sum(halves, RowSystem.of_prior(np.ones(1), mean, precision))

    padded, ones, rows = (
        aligned(design.astype(single)),
        np.ones(200, single),
        np.zeros((1, 3), single),
    )
    evidence = Targets(
        padded, 0 * ones, ones, ones, targets.astype(single), ones[:0], weights.astype(single)
    )
    square = np.pad(precision, (0, 13))[None].astype(single)
    priors = RowPriors(square, np.zeros(1, np.intp), ones, 0 * ones, mean[None].astype(single))
    draw_rows(
        0,
        group(np.zeros(200, np.int32), np.arange(200, dtype=np.int32), 1),
        evidence,
        priors,
        rows,
        0 * rows,
        0.0,
    )
    np.testing.assert_allclose(rows[0], system.mode, rtol=1e-4)


@pytest.mark.parametrize("model", ["PMF", "ConstrainedPMF", "AdaptivePMF"])
def test_folded_users_score_as_well_as_after_a_refit(model, data_folder):
    train, test = (
        bmf.read_ratings(data_folder / "ml-100k" / name).to_frame()
        for name in ("u1.base", "u1.test")
    )
    late, model = train["user"] % 10 == 0, getattr(bmf, model)(rank=10)
    with pytest.warns(bmf.DataWarning, match="left out"):
        folded = model.fit(train[~late]).fold_in(train[late])
    theirs = test[test["user"] % 10 == 0]
    assert folded.score(theirs)["rmse"] <= model.fit(train).score(theirs)["rmse"] + 0.01


def test_folding_in_nothing_changes_nothing():
    fit = random_fit("posterior")
    for empty in ([], pd.DataFrame(columns=["user", "item", "rating"])):
        assert fit.fold_in(empty).predict(EVERYTHING).equals(fit.predict(EVERYTHING))


def test_a_folded_fit_holds_only_what_was_added():
    train = bmf.datasets.simulate(users=1000, items=1000, ratings=400_000)
    fit = random_fit("point", train)
    fit.fold_in([(1000, 1, 5)])
    tracemalloc.start()
    first = fit.fold_in([(1000, 1, 5), (0, 1, 2)])
    second = first.fold_in([(1000, 1, 4), (1001, 2, 3)])
    second.predict([(1000, 2)])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1e6  # one copy of the ratings takes 6.4 MB
    added = pd.DataFrame([(0, 1, 2), (1000, 1, 4), (1001, 2, 3)], columns=list(train.to_frame()))
    expected = bmf.Ratings.from_frame(pd.concat([train.to_frame(), added]), duplicates="last")
    for found in (second, pickle.loads(pickle.dumps(second))):
        one, other = (x.to_frame().sort_values(["user", "item"]) for x in (found.ratings, expected))
        np.testing.assert_array_equal(one, other)
