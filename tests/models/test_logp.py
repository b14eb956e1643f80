"""Each model's ``logp`` against its published formula, written out on dense matrices."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit, logsumexp

import bayesmf as bmf
from bayesmf.inference import em
from bayesmf.inference.objective import Objective
from tests.tiny import BUILT_IN, MODELS, RATINGS, density, prior_draws, ratings_of

pytestmark = pytest.mark.slow

USERS, ITEMS = len(RATINGS.users), len(RATINGS.items)
AT = RATINGS.user_index, RATINGS.item_index
RATED = np.zeros((USERS, ITEMS))
RATED[AT] = 1
SEEN = RATED.copy()
SEEN[RATINGS.withheld_user_index, RATINGS.withheld_item_index] = 1
Y = (RATINGS.values - 1) / 4
FILMS = np.c_[[*stats.zscore([1, 4, 2]), 0], [1, 0.5**0.5, 0, 0], [0, 0.5**0.5, 1, 0]]


def normal(x, mean, precision):
    return stats.norm.logpdf(x, mean, np.asarray(precision) ** -0.5).sum()


def gamma(x, shape, rate):
    return stats.gamma.logpdf(x, shape, scale=1 / rate).sum()


def row_prior(model, s, name, spread, rated, seen, slope):
    """The log density of one block of rows, and of its prior's own variables."""
    x, own = s[name], {key.removeprefix(f"{name}_"): value for key, value in s.items()}
    column = (lambda values: values[:, None]) if x.ndim == 2 else (lambda values: values)
    counts, kind = np.maximum(rated.sum(1), 1), type(model).__name__
    shift = seen @ own["history"] / column(np.sqrt(seen.sum(1))) if "history" in own else 0
    if isinstance(model, bmf.PMF):
        if "noise_precision" in s:
            unit = 16 * s["noise_precision"]  # the noise precision of ratings mapped to 0..1
        else:  # that of the usual noise, in units of the score
            unit = (slope / (0.8 * RATINGS.values.std())) ** 2
        if x.ndim == 1:
            penalty, similarity = 2.5, 25
        else:
            penalty = getattr(model, f"lambda_{name[:4]}") * column(counts**model.count_power)
            similarity = getattr(model, "lambda_similarity", None)
        weights = normal(own["history"], 0, similarity * unit) if "history" in own else 0
        return normal(x, shift, penalty * unit) + weights
    tau, mean = own["precision"], own.get("mean", 0)
    if kind == "HierarchicalPMF":
        pairs = np.log(np.maximum(seen.sum(1), 1))
        a = column(pairs - pairs.mean())
        usual = np.average(seen / np.sqrt(seen.sum(1))[:, None], axis=0, weights=rated.sum(1))
        share = max(1 - usual @ usual, 0.1)
        rate = 2 * spread**2 / (1 + share * (1 - usual @ usual))
        return (
            normal(x, mean + own["slope"] * a + shift, tau * np.exp(own["power"] * a))
            + sum(normal(own[term], 0, 20 * tau) for term in ("mean", "slope") if term in own)
            + normal(own["power"], 0, 4)
            + normal(own["history"], 0, own["history_precision"])
            + gamma(tau, 2, rate)
            + gamma(own["history_precision"], 2, share * rate)
        )
    if x.ndim == 2 and model.prior == "full":
        covariance = np.linalg.inv(tau)
        return (
            stats.multivariate_normal.logpdf(x, mean, covariance).sum()
            + stats.multivariate_normal.logpdf(mean, cov=covariance / 20)
            + stats.wishart.logpdf(tau, 4, np.eye(2) / (4 * spread**2))
        )
    hyper = gamma(tau, 2, 2 * spread**2) + (normal(mean, 0, 20 * tau) if "mean" in own else 0)
    if "share" in own:
        each = stats.norm.logpdf(x[:, None], mean, tau**-0.5).sum(2) + np.log(own["share"])
        return logsumexp(each, axis=1).sum() + stats.dirichlet.logpdf(own["share"], [2, 2]) + hyper
    if "features" in own:
        mean = mean + FILMS @ own["features"]
        hyper += normal(own["features"], 0, column(own["features_precision"][[0, 1, 1]]))
        hyper += gamma(own["features_precision"], 2, 2 * (0.2 * spread) ** 2)
    return normal(x, mean, tau) + hyper


def without_noise(kind, ratings, score, s):
    """The log-likelihood, and the log prior of any parameter of its own."""
    if kind == "poisson":
        return stats.poisson.logpmf(ratings, np.exp(score)).sum()
    if kind == "bernoulli":
        return stats.bernoulli.logpmf(ratings, expit(score)).sum()
    if kind == "negative_binomial":
        each = stats.nbinom.logpmf(ratings, s["alpha"], s["alpha"] / (s["alpha"] + np.exp(score)))
        return each.sum() + stats.lognorm.logpdf(s["alpha"], 2, scale=np.e)
    prior = stats.lognorm.logpdf(s["shape"], 0.5, scale=np.exp(1.5))
    return gamma(ratings, s["shape"], s["shape"] / np.exp(score)) + prior


def formula(case, s):
    model, ratings = MODELS[case], ratings_of(case).values
    logistic, sd = getattr(model, "link", "") == "logistic", ratings.std()
    if "noise_precision" in s:
        slope = 4 * (Y.mean() * (1 - Y.mean()) if logistic else 1)
        centre = logit(Y.mean()) if logistic else Y.mean()
        if model.likelihood in ("ordinal", "censored"):  # the line of a Q-Q plot
            cuts = np.array([1.5, 4.5] if model.likelihood == "ordinal" else [1.5, 2.5, 3.5, 4.5])
            line = stats.linregress(stats.norm.ppf((ratings[:, None] < cuts).mean(0)), cuts)
            sd, centre = line.slope, (line.intercept - 1) / 4
        usual = 0.8 if isinstance(model, bmf.PMF) else 0.55
        total = gamma(s["noise_precision"], 2, 2 * (usual * sd) ** 2)
    else:  # these are found by a search, which a test below holds to closed forms
        family, total = density(case).model.likelihood, 0
        slope, centre = family.unit, family.centre
    spread, score = sd / slope, s["user_factors"] @ s["item_factors"].T
    if "offset" in s:
        score += s["offset"] + s["user_bias"][:, None] + s["item_bias"]
        total += normal(s["offset"], centre, spread**-2)
    if "periods" in s:
        price, period = stats.zscore(AT[1] ** 0.5), density("informed").model.effects["periods"][0]
        score[AT] += s["context_0"] * price + s["periods"][period]
        for name, sd in (("context_0", 0.08 * spread), ("periods", 0.5 / slope)):
            tau = s[f"{name}_precision"]
            total += normal(s[name], 0, tau) + gamma(tau, 2, 2 * sd**2)
    taste = 0.85 if model.likelihood == "ordinal" else 0.55
    for side, rated, seen in (("user", RATED, SEEN), ("item", RATED.T, SEEN.T)):
        total += row_prior(
            model, s, f"{side}_factors", (taste**2 / 8 * spread**2) ** 0.25, rated, seen, slope
        )
        if "offset" in s:
            total += row_prior(model, s, f"{side}_bias", 0.3 * spread, rated, seen, slope)
        if (shape := s.get(f"{side}_noise_shape")) is not None:
            total += stats.pareto.logpdf(shape, 1, scale=3) + gamma(
                s[f"{side}_noise_weight"], shape, shape
            )
    if "noise_precision" not in s:
        return total + without_noise(model.likelihood, ratings, score[AT], s)
    precision = s["noise_precision"] * np.ones_like(RATED)
    if "user_noise_weight" in s:
        precision *= np.outer(s["user_noise_weight"], s["item_noise_weight"])
    mean = 1 + 4 * (expit(score) if logistic else score)[AT]
    sd = precision[AT] ** -0.5
    if "nu" in s:
        jittered = np.hypot(ratings - mean, 0.15)
        return (
            total
            + stats.t.logpdf(jittered, s["nu"], 0, sd).sum()
            + stats.pareto.logpdf(s["nu"], 1, scale=2)
        )
    if model.likelihood == "censored":
        latent = stats.norm(mean, sd)
        inside = latent.logpdf(ratings) - (0.15 / sd) ** 2 / 2
        return (
            total
            + np.select(
                [ratings == 1, ratings == 5], [latent.logcdf(1.5), latent.logsf(4.5)], inside
            ).sum()
        )
    if model.likelihood == "lognormal":
        shift = np.quantile(ratings, 0.1)
        logs = np.log(ratings + shift)
        slope = ratings.std() / logs.std()
        median = np.exp(logs.mean() + (mean - ratings.mean()) / slope)
        each = stats.lognorm.logpdf(ratings, sd / slope, -shift, median)
        return total + np.sum(each - (0.15 / sd) ** 2 / 2)
    if "level_widths" not in s:
        jitter = 0.15**2 * precision[AT].sum() / 2 if "user_noise_weight" in s else 0
        return total + normal(RATINGS.values, mean, precision[AT]) - jitter
    edges, level = (
        np.r_[-np.inf, 1.5, 1.5 + 3 * np.cumsum(s["level_widths"]), np.inf],
        RATINGS.values.astype(int),
    )
    latent = stats.norm(mean, precision[AT] ** -0.5)
    below, above = edges[level - 1], edges[level]
    inside = np.where(
        mean > below, latent.cdf(above) - latent.cdf(below), latent.sf(below) - latent.sf(above)
    )
    return total + np.log(inside).sum() + stats.dirichlet.logpdf(s["level_widths"], [2, 2, 2])


@pytest.mark.parametrize("name", BUILT_IN)
def test_logp_is_the_formula(name):
    for state in prior_draws(name):
        assert density(name).without_jacobian(state) == pytest.approx(formula(name, state))


@pytest.mark.parametrize(
    ("name", "link"), [("informed-poisson", np.log), ("bernoulli", logit), ("own", np.log)]
)
def test_priors_are_sized_by_the_link_of_each_rating_and_the_mean(name, link):
    family, ratings = density(name).model.likelihood, ratings_of(name).values
    assert family.centre == pytest.approx(link(ratings.mean()), abs=1e-3)
    halfway = link((ratings + ratings.mean()) / 2)
    assert family.score_sd == pytest.approx(2 * halfway.std(), rel=0.02)


@pytest.mark.parametrize("name", BUILT_IN)
def test_map_descends_that_logp_and_its_gradient_matches_differences(name):
    objective, state = Objective(density(name).model), prior_draws(name)[0]
    objective.hold(state)
    vector = objective.flatten(state)
    evaluation = objective(vector)
    assert -evaluation.loss == pytest.approx(density(name).without_jacobian(state))
    steps = 1e-6 * np.eye(len(vector))
    differences = [(objective(vector + h).loss - objective(vector - h).loss) / 2e-6 for h in steps]
    np.testing.assert_allclose(evaluation.gradient, differences, rtol=1e-5, atol=1e-5)
    halves = [
        objective(vector, rows).gradient for rows in (np.arange(5), np.arange(5, len(RATINGS)))
    ]
    np.testing.assert_allclose(
        np.average(halves, 0, [5, len(RATINGS) - 5]), evaluation.gradient, atol=1e-9
    )


@pytest.mark.parametrize("name", ["spherical-logistic", "diagonal", "full", "mixture"])
def test_repeated_updates_reach_a_mode_of_that_logp(name):
    model, state = density(name).model, dict(prior_draws(name)[0])
    for _ in range(300):
        state |= em.update_priors(model, state, em.flat(model))
    state |= em.update_likelihood(model, state, em.flat(model))
    best = density(name).without_jacobian(state)
    for key in [key for key in state if key.endswith(("mean", "precision"))]:
        for factor in (0.99, 1.01):
            assert density(name).without_jacobian(state | {key: state[key] * factor}) < best
