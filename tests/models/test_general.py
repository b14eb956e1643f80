"""Counts, zeros and ones, and a likelihood of the user's own, from a fit to its file."""

import pickle
import warnings
from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit

import bayesmf as bmf
from bayesmf.evaluation import inside
from bayesmf.model.likelihoods.base import families

pytestmark = pytest.mark.slow


def gamma(score, shape):
    return pm.Gamma.dist(shape, shape / pm.math.exp(score))


OWN = bmf.Likelihood(gamma, shape=pm.HalfNormal.dist(5))
TRUTHS = {
    "poisson": lambda score: stats.poisson(2 * np.exp(score)),
    "negative_binomial": lambda score: stats.nbinom(3, 3 / (3 + 2 * np.exp(score))),
    "bernoulli": lambda score: stats.bernoulli(expit(2 * score)),
    "own": lambda score: stats.gamma(4, scale=np.exp(score) / 2),
}
every = pytest.mark.parametrize("kind", TRUTHS)


def model(kind, rank=3):
    return bmf.AdaptivePMF(rank=rank, likelihood=OWN if kind == "own" else kind)


@cache
def planted(kind, users=300, items=150, size=12_000):
    """Return training ratings, test ones, and the expectations of those."""
    rng = np.random.default_rng(0)
    size *= 1 + (kind == "bernoulli")  # a 0 or a 1 says less than a count
    user, item = np.divmod(rng.choice(users * items, size, replace=False), items)
    left, right = (rng.normal(0, [0.4, 0.55, 0.55, 0.55], (n, 4)) for n in (users, items))
    score = left[user, 0] + right[item, 0] + np.vecdot(left[user, 1:], right[item, 1:])
    truth = TRUTHS[kind](score)
    table = pd.DataFrame({"user": user, "item": item, "rating": truth.rvs(random_state=rng)})
    cut = size * 4 // 5
    return bmf.Ratings.from_frame(table[:cut]), table[cut:], truth.mean()[cut:]


@cache
def posterior(kind):
    return model(kind).sample(planted(kind)[0])


def error(fit, test, truth):
    """Return the RMSE of the expectation, as a share of that of its mean."""
    return np.sqrt(np.mean((fit.predict(test)["mean"] - truth) ** 2)) / truth.std()


@every
def test_intervals_cover_the_expectation(kind):
    (_, test, truth), fit = planted(kind), posterior(kind)
    found = fit.predict(test, include_noise=False)
    assert fit.diagnose().ok
    assert 0.85 <= np.mean((found.lower <= truth) & (truth <= found.upper)) <= 0.93


@every
def test_intervals_cover_new_ratings(kind):
    test = bmf.Ratings.from_frame(planted(kind)[1])
    assert inside(posterior(kind)._record, test, [0.89]).mean() == pytest.approx(0.89, abs=0.02)


@pytest.mark.parametrize("kind", ["poisson", "own"])
def test_the_largest_value_so_far_is_no_limit(kind, tmp_path):
    fit = posterior(kind)
    record = pd.DataFrame({"user": 1000, "item": range(20), "rating": 3 * round(fit.scale[1])})
    fit.fold_in(record).save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc", **({"likelihood": OWN} if kind == "own" else {}))
    assert loaded.predict(record)["mean"].median() > fit.scale[1]
    assert fit.predict(planted(kind)[1])["lower"].min() >= 0


def test_a_distribution_keeps_its_own_bounds():
    ten = bmf.Likelihood(lambda score: pm.Binomial.dist(10, logit_p=score))
    table = planted("poisson")[0].to_frame().eval("rating = rating.clip(0, 10)")
    train = bmf.Ratings.from_frame(table)
    assert bmf.PMF(likelihood=ten)._family(train).bounds(train) == (0, 10)
    assert posterior("bernoulli")._record.bounds == (0, 1)


@every
def test_a_point_fit_is_nearly_as_good(kind):
    train, *test = planted(kind)
    fit = model(kind).fit(train)
    assert fit.status == "converged"
    assert error(fit, *test) < min(0.75, 1.25 * error(posterior(kind), *test))
    table = bmf.compare({"point": fit, "posterior": posterior(kind)}, test[0])
    assert table.elpd["point"] == pytest.approx(table.elpd["posterior"], rel=0.03)
    assert table.rmse["point"] == pytest.approx(fit.score(test[0])["rmse"], rel=1e-5)
    if kind == "bernoulli":
        chance = fit.predict_proba(test[0])[1]
        np.testing.assert_allclose(chance, fit.predict(test[0])["mean"], atol=1e-4)


def test_counts_have_probabilities_however_many_there_are():
    fit, test = posterior("poisson"), planted("poisson")[1][:20]
    table = fit.predict_proba(test)
    assert table.columns.tolist() == list(range(int(fit.scale[1]) + 1))
    np.testing.assert_allclose(table @ table.columns, fit.predict(test)["mean"], rtol=0.01)


@pytest.mark.parametrize("count", [500, 10_000])
def test_an_update_reaches_a_user_with_far_larger_counts(count):
    fit = model("poisson", 2).sample(planted("poisson", 60, 40, 1500)[0], draws=40, tune=40)
    pairs = [(1000, item) for item in range(10)]
    found = fit.update([(*pair, count) for pair in pairs]).predict(pairs)["mean"]
    np.testing.assert_allclose(found, count, rtol=0.2)


def test_a_score_inside_a_gamma_function_is_compiled():
    def beta(score):
        return pm.Beta.dist(9 * pm.math.sigmoid(score), 9 * pm.math.sigmoid(-score))

    scores, step = np.linspace(-2, 2, 9), 1e-4
    with warnings.catch_warnings(action="error"):
        curvature = bmf.Likelihood(beta)._call("expansion", 0.4, scores, {})[2]
    logp = [
        stats.beta(9 * expit(x), 9 * expit(-x)).logpdf(0.4)
        for x in scores + np.c_[[-step, 0, step]]
    ]
    np.testing.assert_allclose(curvature, -np.diff(logp, 2, 0)[0] / step**2, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "name", "true"), [("negative_binomial", "alpha", 3), ("own", "shape", 4)]
)
def test_its_own_parameter_is_recovered(kind, name, true):
    assert posterior(kind).summary().loc[name, "mean"] == pytest.approx(true, rel=0.12)


@every
def test_folded_in_users_are_predicted_as_well_as_fitted_ones(kind):
    (train, test, truth), fit = planted(kind), posterior(kind)
    few, asked = train.to_frame().query("user < 40"), (test.user < 40).to_numpy()
    folded = fit.fold_in(few.assign(user=few.user + 1000))
    again = error(folded, test[asked].assign(user=test.user + 1000), truth[asked])
    assert again == pytest.approx(error(fit, test[asked], truth[asked]), rel=0.15)


def test_compare_prefers_the_likelihood_that_made_the_counts():
    train, test, _ = planted("negative_binomial")
    fits = {"right": posterior("negative_binomial")}
    fits |= {x: model(x).sample(train, draws=100) for x in ("poisson", "normal")}
    table = bmf.compare(fits, test)
    assert table.index[0] == "right"
    draws = fits["right"].idata["posterior"].to_dataset().stack(sample=["chain", "draw"])
    user, item = (draws.sel({x: test[x].to_xarray()}) for x in ("user", "item"))
    score = draws["offset"] + user["user_bias"] + item["item_bias"]
    mean = np.exp(score + (user["user_factors"] * item["item_factors"]).sum("factor"))
    mean, alpha = mean.transpose(..., "sample").to_numpy(), draws["alpha"].to_numpy()
    chance = stats.nbinom(alpha, alpha / (alpha + mean)).pmf(test[["rating"]].to_numpy())
    assert table.loc["right", "elpd"] == pytest.approx(np.log(chance.mean(1)).sum(), rel=1e-3)


@pytest.mark.parametrize("kind", ["negative_binomial", "own"])
def test_arviz_reads_it(kind):
    train, fit = planted(kind)[0], posterior(kind)
    tree = fit.to_arviz(prior=model(kind).sample_prior(train, draws=50))
    simulated, seen = tree["posterior_predictive"]["rating"], tree["observed_data"]["rating"]
    assert float(simulated.mean()) == pytest.approx(float(seen.mean()), rel=0.05)
    az.plot_trace(tree, var_names="mean_rating")
    (az.plot_ppc_dist if kind == "own" else az.plot_ppc_rootogram)(tree)
    plt.close("all")


@every
def test_it_is_saved_whole(kind, tmp_path):
    fit, test = posterior(kind), planted(kind)[1][:50]
    for name, saved in {"whole": fit, "compact": fit.compact()}.items():
        saved.save(tmp_path / name)
        loaded = bmf.load(tmp_path / name, **({"likelihood": OWN} if kind == "own" else {}))
        pd.testing.assert_frame_equal(loaded.predict(test), saved.predict(test))
        assert repr(loaded.model) == repr(fit.model)
    np.testing.assert_allclose(loaded.predict(test)["mean"], fit.predict(test)["mean"], rtol=0.2)


def test_a_file_holds_no_code_and_asks_for_the_same_function(tmp_path):
    posterior("own").save(path := tmp_path / "model.nc")
    assert b"test_general" not in path.read_bytes()
    with pytest.raises(bmf.DataError, match=r"load\(path, likelihood=own\)"):
        bmf.load(path)
    other = bmf.Likelihood(lambda score, shape: gamma(2 * score, shape), **OWN.priors)
    for wrong in other, bmf.Likelihood(gamma, shape=pm.HalfNormal.dist(1)):
        with pytest.raises(bmf.DataError, match="not the one"):
            bmf.load(path, likelihood=wrong)
    again = pickle.loads(pickle.dumps(OWN))
    assert len(bmf.load(path, likelihood=again).resume(5).predict([(0, 0)])) == 1


@pytest.mark.parametrize(
    ("kind", "value"),
    [("poisson", 1.5), ("poisson", -1), ("negative_binomial", 0.5), ("bernoulli", 2), ("own", -3)],
)
def test_an_impossible_value_is_refused_by_its_row(kind, value):
    table = planted(kind)[0].to_frame().astype({"rating": float})
    table.loc[7, "rating"] = value
    user, item = table.user[7], table.item[7]
    with pytest.raises(
        bmf.DataError, match=rf"row 7, .* user {user} .* item {item} the rating {value}\."
    ):
        model(kind).fit(bmf.Ratings.from_frame(table))
    for call in posterior(kind).fold_in, posterior(kind).score:
        with pytest.raises(bmf.DataError, match=str(value)):
            call(table[:20].assign(user=table.user + 1000))


@pytest.mark.parametrize("kind", ["poisson", "negative_binomial", "bernoulli"])
def test_the_numpy_half_is_the_pymc_half(kind):
    train = planted(kind)[0]
    family, ratings = families()[kind].of(train), train.values[:200]
    own, scores = family.start(), np.linspace(-3, 3, 200)
    score = pt.dvector()
    logp = pm.logp(family.distribution(score, **own), ratings)
    gradient = pt.grad(logp.sum(), score)
    outputs = [logp, gradient, -pt.grad(gradient.sum(), score)]
    exact = pytensor.function([score], outputs, mode="FAST_COMPILE")
    here, there = (family.derivatives(ratings, x, **own) for x in (scores, 0 * scores))
    np.testing.assert_allclose(family.frozen(scores, **own).logpmf(ratings), exact(scores)[0])
    np.testing.assert_allclose(here.value - there.value, exact(scores)[0] - exact(0 * scores)[0])
    np.testing.assert_allclose(here[1:], exact(scores)[1:], atol=1e-12)


def test_a_distribution_without_a_formula_for_its_mean_is_simulated():
    def logp(value, rate):
        return pm.logp(pm.Poisson.dist(rate), value)

    def counts(score):
        return pm.CustomDist.dist(
            pm.math.exp(score),
            logp=logp,
            random=lambda rate, rng, size: rng.poisson(rate, size),
            dtype="int64",
        )

    train, test, _ = planted("poisson", 60, 40, 1500)
    custom, named = (
        bmf.AdaptivePMF(rank=2, likelihood=x).sample(train, draws=200).predict(test)
        for x in (bmf.Likelihood(counts), "poisson")
    )
    for column in "mean", "sd", "upper":
        assert np.median(np.abs(custom[column] / named[column] - 1)) < 0.05


@pytest.mark.parametrize(
    ("function", "priors", "message"),
    [
        (lambda score: pm.Poisson.dist(score), {}, "Give the score a link"),
        (lambda score: score, {}, "must return the distribution"),
        (lambda score: pm.Binomial.dist(np.arange(9), logit_p=score), {}, "cannot hold an array"),
        (lambda score: pm.Poisson.dist(np.ones(9) * np.e**score), {}, "cannot hold an array"),
        (gamma, {}, "a function of the score"),
        (gamma, {"shape": 2.0}, "needs the prior of one continuous number"),
        (gamma, {"shape": pm.HalfNormal.dist(1, shape=3)}, "one continuous number"),
        (gamma, {"offset": pm.HalfNormal.dist(1)}, "own use for the name 'offset'"),
    ],
)
def test_a_likelihood_that_cannot_work_says_why(function, priors, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.Likelihood(function, **priors)


@pytest.mark.parametrize(
    ("preset", "option"),
    [
        (bmf.PMF, {"link": "logistic"}),
        (bmf.HierarchicalPMF, {"noise": "individual"}),
        (bmf.AdaptivePMF, {"priors": bmf.Priors(noise_sd=1)}),
    ],
)
def test_it_has_no_other_link_or_noise(preset, option):
    with pytest.raises(bmf.DataError, match="poisson"):
        preset(likelihood="poisson", **option).build(planted("poisson")[0])


def test_nuts_agrees_with_the_sweep():
    kind = "negative_binomial"
    train, test, _ = planted(kind, 20, 12, 200)
    gibbs = model(kind, 1).sample(train, draws=1000, hyperparameters="sampled").predict(test)
    nuts = model(kind, 1).sample(train, sampler="nuts", draws=400, tune=300).predict(test)
    assert np.median(np.abs(nuts["mean"] / gibbs["mean"] - 1)) < 0.04
