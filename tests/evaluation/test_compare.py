import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.baselines import Biases, ItemMean
from bayesmf.data.pairs import Pairs
from tests.fit.helpers import by_hand, random_fit

TRAIN, TEST = bmf.datasets.simulate(users=60, items=30, ratings=1000).split(by="user")
EDGES = np.array([-np.inf, 1.5, 2.5, 3.5, 4.5, np.inf])


def draws_of(fit, ratings):
    """Each rating's mean and noise under each draw, from the stored variables alone."""
    posterior = fit.idata.posterior.to_dataset().stack(sample=("chain", "draw"))
    frame = ratings.to_frame().to_xarray()
    x = posterior.sel(user=frame["user"], item=frame["item"])
    score = (x.user_factors * x.item_factors).sum("factor") + x.user_bias + x.item_bias + x.offset
    weight = x.get("user_noise_weight", 1) * x.get("item_noise_weight", 1)
    noise = (x.noise_precision * weight) ** -0.5 + 0 * score
    return (y.transpose("index", "sample").to_numpy() for y in (1 + 4 * score, noise))


def chance(edges, ratings, mean, noise):
    level = ratings.values.astype(int)[:, None]
    return norm.cdf(edges[level], mean, noise) - norm.cdf(edges[level - 1], mean, noise)


def test_log_scores_match_an_independent_calculation():
    fits = {kind: random_fit(kind, TRAIN) for kind in ("point", "hierarchical", "ordinal")}
    cuts = np.array([-np.inf, 1.5, 2.3, 3.4, 4.5, np.inf])
    point, _ = draws_of(fits["point"], TEST)
    chances = {
        "point": chance(EDGES, TEST, point, 0.5),
        "hierarchical": chance(EDGES, TEST, *draws_of(fits["hierarchical"], TEST)),
        "ordinal": chance(cuts, TEST, *draws_of(fits["ordinal"], TEST)),
    }
    table = bmf.compare(fits, TEST)
    logs = pd.DataFrame({name: np.log(x.mean(1)) for name, x in chances.items()})[table.index]
    behind, root = logs.sub(logs.iloc[:, 0], axis=0), np.sqrt(len(TEST))
    assert table["elpd"].is_monotonic_decreasing
    np.testing.assert_allclose(table["elpd"], logs.sum(), rtol=1e-6)
    np.testing.assert_allclose(table["se"], logs.std(ddof=0) * root, rtol=1e-6)
    np.testing.assert_allclose(table["elpd_diff"], behind.sum(), rtol=1e-5)
    np.testing.assert_allclose(table["dse"], behind.std(ddof=0) * root, rtol=1e-5)
    for name, fit in fits.items():
        for column in ("rmse", "mae", "n"):
            assert table.loc[name, column] == pytest.approx(fit.score(TEST)[column])


def test_one_continuous_fit_puts_all_on_densities():
    frame = TRAIN.to_frame()
    smooth = frame.assign(rating=frame["rating"] + np.sin(frame.index) / 9)
    fits = {"levels": Biases().fit(TRAIN), "smooth": Biases(lambda_user=30).fit(smooth)}
    table = bmf.compare(fits, TEST)
    for name, fit in fits.items():
        sd = fit._record.error_sds(Pairs.locate(fit.ratings, TEST))
        density = norm.logpdf(TEST.values, fit.predict(TEST)["mean"], sd)
        assert table.loc[name, "elpd"] == pytest.approx(density.sum(), rel=1e-3)
    with pytest.raises(bmf.DataError, match="'steps' is ordinal"):
        bmf.compare(fits | {"steps": random_fit("ordinal", TRAIN)}, TEST)


@pytest.mark.slow
@pytest.mark.parametrize("truth", ["normal", "ordinal"])
def test_it_picks_the_likelihood_that_made_the_data(truth):
    rng = np.random.default_rng(0)
    latent = 3 + 0.5 * rng.normal(size=(80, 2)) @ rng.normal(size=(2, 60))
    latent += rng.normal(0, 0.6, latent.shape)
    if truth == "ordinal":
        matrix = 1 + np.searchsorted([1.8, 2.0, 3.4, 3.6], latent)
    else:
        matrix = np.rint(2 * latent)  # far from any end, so only rounding sets it from a Gaussian
    train, test = bmf.Ratings.from_dense(matrix).split(0.4)
    models = {x: bmf.HierarchicalPMF(rank=2, likelihood=x) for x in ("normal", "ordinal")}
    fits = {name: model.sample(train, draws=60, tune=60) for name, model in models.items()}
    table = bmf.compare(fits | {"biases": Biases().fit(train)}, test)
    if truth == "ordinal":
        assert table.index[0] == "ordinal"
        assert table.loc["normal", "elpd_diff"] < -4 * table.loc["normal", "dse"]
    else:  # the ordinal model contains the normal one
        assert table.loc["normal", "elpd_diff"] >= -2 * table.loc["normal", "dse"]
    assert table.index[-1] == "biases"


def conjugate_fit(draws, seed=0):
    """The exact posterior of a mean for each user, with known noise and a Normal(3, 1) prior."""
    own = TRAIN.to_frame().groupby("user")["rating"]
    count = own.size() + 1
    means = np.random.default_rng(seed).normal((own.sum() + 3) / count, count**-0.5, (draws, 60))
    values = {
        "user_factors": means[..., None],
        "item_factors": np.ones((draws, 30, 1)),
        "noise_precision": np.ones(draws),
    }
    return by_hand(TRAIN, values, chains=2)


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
def test_loo_matches_exact_leave_one_out():
    own = TRAIN.to_frame().groupby("user")["rating"]
    others = own.transform("size").to_numpy()  # the prior takes the place of the one left out
    mean = (own.transform("sum").to_numpy() + 3 - TRAIN.values) / others
    exact = chance(EDGES, TRAIN, mean[:, None], np.sqrt(1 + 1 / others)[:, None])
    row = bmf.compare({"only": conjugate_fit(2000)}, size=None).loc["only"]
    assert row["elpd"] == pytest.approx(np.log(exact).sum(), abs=2)
    assert row["rmse"] == pytest.approx(np.sqrt(np.mean((mean - TRAIN.values) ** 2)), abs=0.005)
    assert 20 < row["p"] < 60
    assert row["n"] == len(TRAIN)


def test_loo_warns_of_high_pareto_k_and_states_its_subsample():
    with pytest.warns(bmf.FitWarning, match=r"Pareto k is above .* of 300 ratings"):
        table = bmf.compare({k: conjugate_fit(50, seed=k) for k in range(2)}, size=300)
    assert (table["n"] == 300).all()
    assert table["diag_elpd"].str.contains(">").all()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: random_fit("point", TRAIN), "point fit.*Pass test ratings"),
        (lambda: random_fit("posterior", TRAIN), "20 draws"),
        (Biases, "Biases, not a Fit"),
    ],
)
def test_loo_refuses_with_the_reason(other, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.compare({"good": conjugate_fit(60), "other": other()})


def test_loo_needs_the_same_ratings():
    other = bmf.PMF(rank=2).sample(TEST, draws=30, tune=5)
    with pytest.raises(bmf.DataError, match="same ratings"):
        bmf.compare({"a": conjugate_fit(60), "b": other})


def test_no_column_is_blank():
    table = bmf.compare({"mean": ItemMean().fit(TRAIN), "biases": Biases().fit(TRAIN)}, TEST)
    assert (table.notna() & table.ne("")).any().all()
    assert "diag_elpd" in bmf.compare({"only": conjugate_fit(2000)}, size=50)


def test_any_names_work_and_arviz_plots_the_table():
    table = bmf.compare({("a", 1): ItemMean().fit(TRAIN), ("a", 2): Biases().fit(TRAIN)}, TEST)
    assert table.index.tolist() == [("a", 2), ("a", 1)]
    assert table["weight"].sum() == pytest.approx(1)
    assert isinstance(az.plot_compare(table, backend="none"), az.PlotCollection)


def test_a_rating_that_surprises_every_fit_does_not_even_out_the_weights():
    fits = {"item": ItemMean().fit(TRAIN), "biases": Biases().fit(TRAIN)}
    frame = TEST.to_frame().assign(rating=lambda x: x["rating"] + np.sin(x.index) / 9)
    frame.loc[0, "rating"] = 100
    with pytest.warns(bmf.DataWarning, match="outside the model's scale"):
        assert bmf.compare(fits, frame).loc["biases", "weight"] > 0.6


def test_training_ratings_in_the_test_set_get_a_warning():
    with pytest.warns(bmf.DataWarning, match=f"trained on {len(TRAIN)} of"):
        bmf.compare({"biases": Biases().fit(TRAIN)}, TRAIN)


@pytest.mark.parametrize("fits", [{}, [], None])
def test_fits_must_be_a_dict(fits):
    with pytest.raises(bmf.DataError, match="dict from names to fits"):
        bmf.compare(fits, TEST)
