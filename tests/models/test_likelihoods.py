"""Each likelihood's halves agree with SciPy and with each other, and each does its job."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import integrate, stats

import bayesmf as bmf
from bayesmf.model.likelihoods.base import families
from bayesmf.model.likelihoods.predictive import Ends

LEVELS = np.arange(1.0, 6.0)
KINDS = ("normal", "student", "censored", "ordinal")
MODELS = (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF)
TRAIN, TEST = bmf.datasets.simulate(users=150, items=80, ratings=6000, rank=2).split()
SHORT = {"draws": 60, "tune": 60}

LOCATION = np.array([[0.2, 2.9, 4.4, 6.5, 3.0], [1.0, 3.3, 4.1, 5.0, -4.0]])
SD = np.array([[0.7], [1.1]])
STATE = {"nu": np.array([2.5, 40.0]), "cutpoints": np.array([[1.5, 2.2, 3.6, 4.5]] * 2)}


def likelihood(kind):
    return families()[kind].of(TRAIN).with_link("identity", TRAIN)


def latent(kind):
    return (
        stats.t(STATE["nu"][:, None], LOCATION, SD)
        if kind == "student"
        else stats.norm(LOCATION, SD)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_predictive_distribution_is_scipys(kind):
    found, exact = likelihood(kind).around(STATE, LOCATION, SD), latent(kind)
    edges = np.r_[-np.inf, STATE["cutpoints"][0] if kind == "ordinal" else LEVELS[1:] - 0.5, np.inf]
    low, high = edges[:-1], edges[1:]
    own = np.where(low > LOCATION, exact.sf(low) - exact.sf(high), exact.cdf(high) - exact.cdf(low))
    np.testing.assert_allclose(found.log_likelihood(LEVELS, LEVELS), np.log(own), atol=5e-4)
    chances = np.diff(exact.cdf(edges[:, None, None]), axis=0).mean(1).T
    np.testing.assert_allclose(found.level_probabilities(LEVELS), chances, atol=1e-4)
    if kind != "ordinal":
        at_an_end = np.isin(LEVELS, (1, 5)) & (kind == "censored")
        density = np.where(at_an_end, np.log(own), exact.logpdf(LEVELS))
        np.testing.assert_allclose(found.log_likelihood(LEVELS, None), density)
        for tail in (0.001, 0.055, 0.9):
            below = exact.cdf(found.quantile(tail))[:, :4].mean(0)
            np.testing.assert_allclose(below, tail, rtol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_its_mean_and_sd_are_those_of_its_simulations(kind):
    state = {name: x[1:].repeat(40_000, 0) for name, x in STATE.items()}
    found = likelihood(kind).around(state, LOCATION[1:].repeat(40_000, 0), SD[1:])
    simulated = found.sample(np.random.default_rng(0))
    np.testing.assert_allclose(found.mean(), simulated.mean(0), atol=0.02)
    np.testing.assert_allclose(found.sd(), simulated.std(0), atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_the_working_target_gives_the_log_likelihoods_slope(kind):
    """By Fisher's identity, that slope is the expected one of the Gaussian behind it."""
    own, rng = likelihood(kind), np.random.default_rng(0)
    above, below = (
        own.around(STATE, LOCATION + h, SD).log_likelihood(LEVELS, None) for h in (1e-5, -1e-5)
    )

    def slope(working):
        return working.weight * (working.target - LOCATION) / SD**2

    np.testing.assert_allclose(
        slope(own.augment(STATE, LEVELS, LOCATION, SD, None)), (above - below) / 2e-5, atol=1e-6
    )
    drawn = np.mean([slope(own.augment(STATE, LEVELS, LOCATION, SD, rng)) for _ in range(3000)], 0)
    np.testing.assert_allclose(drawn, (above - below) / 2e-5, atol=0.08, rtol=0.03)


def test_a_censored_ratings_variance_is_the_truncated_gaussians():
    working = likelihood("censored").augment({}, np.array([5.0]), np.array([3.8]), 0.9, None)
    density = stats.norm(3.8, 0.9).pdf
    mass, first, second = (
        integrate.quad(lambda z, k=k: z**k * density(z), 4.5, 15)[0] for k in range(3)
    )
    assert working.variance.item() == pytest.approx(second / mass - (first / mass) ** 2)


@cache
def fitted(model, kind, method):
    model = model(rank=2, likelihood=kind)
    return model.fit(TRAIN, tol=1e-3) if method == "fit" else model.sample(TRAIN, **SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "sample"])
@pytest.mark.parametrize(
    ("model", "kind"),
    [*zip(MODELS, KINDS[1:], strict=False), *((bmf.HierarchicalPMF, x) for x in KINDS[1:])],
)
def test_each_predicts_as_well_as_the_normal_and_folds_in(model, kind, method):
    fit, normal = fitted(model, kind, method), fitted(model, "normal", method)
    table = bmf.compare({kind: fit, "normal": normal}, TEST)
    assert table.loc[kind, "rmse"] < 1.03 * table.loc["normal", "rmse"]
    assert table.loc[kind, "elpd"] > 1.03 * table.loc["normal", "elpd"]
    if method == "sample":
        # Each rating takes a random place within its level's probability, which is then uniform.
        chances, level = fit.predict_proba(TEST).to_numpy(), TEST.values.astype(int) - 1
        at, jitter = (np.arange(len(TEST)), level), np.random.default_rng(0).random(len(TEST))
        place = chances.cumsum(1)[at] - jitter * chances[at]
        assert np.mean(np.abs(place - 0.5) < 0.89 / 2) == pytest.approx(0.89, abs=0.05)
        assert fit.predict(TEST).eval("1 <= lower <= upper <= 5").all()
    own = TRAIN.to_frame().query("user == 5")
    twin = fit.fold_in(own.assign(user=999)).to_dense()
    assert np.abs(twin.sel(user=999) - twin.sel(user=5)).max() < (0.03 if method == "fit" else 0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize("method", ["fit", "sample"])
@pytest.mark.parametrize("model", [bmf.PMF, bmf.HierarchicalPMF])
def test_student_t_shrugs_off_gross_outliers(model, method):
    rng = np.random.default_rng(0)
    wild = np.where(rng.random(len(TRAIN)) < 0.04, rng.choice([-20, 20], len(TRAIN)), 0)
    train, options = (
        replace(TRAIN, values=TRAIN.values + wild, scale=(-19, 25)),
        SHORT if method == "sample" else {},
    )
    normal, student = (
        getattr(model(rank=2, likelihood=kind), method)(train, **options).score(TEST)["rmse"]
        for kind in KINDS[:2]
    )
    assert student < 0.9 * normal


@pytest.mark.slow
def test_censoring_recovers_the_noise_and_compares_fairly_on_continuous_ratings():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(80, 1)) + rng.normal(size=40)
    train, test = bmf.Ratings.from_dense(
        np.minimum(truth + rng.normal(0, 0.5, truth.shape), 0)
    ).split()
    fits = {x: bmf.AdaptivePMF(rank=1, likelihood=x).sample(train, **SHORT) for x in KINDS[::2]}
    assert fits["censored"].summary().loc["sigma", "mean"] == pytest.approx(0.5, abs=0.04)
    table = bmf.compare(fits, test)
    assert table.index[0] == "censored"
    # The normal fit's ratings at the limit get a probability too, and not a density.
    record = fits["normal"]._record
    predictive = record.predictor.predictive(record.training_pairs.locate(train, test))
    expected = predictive.log_score(test.values, Ends(*train.scale)).sum()
    assert table.loc["normal", "elpd"] == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(fits["normal"].score(test)["elpd"], rel=0.01)
