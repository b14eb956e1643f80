import re

import arviz as az
import numpy as np
import pytensor
import pytest
from scipy import stats

import bayesmf as bmf

TRAIN = bmf.datasets.simulate(users=60, items=40, ratings=1200, rank=2)
SIZES = {"noise_sd": 0.3, "user_sd": 0.8, "item_sd": 0.2, "interaction_sd": 1.1}
MODELS = [
    x(rank=3, likelihood="normal")
    for x in (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF)
]


def with_priors(model, **sizes):
    return type(model)(**vars(model) | {"priors": bmf.Priors(**sizes)})


@pytest.mark.parametrize("model", MODELS, ids=type)
def test_the_repr_lists_every_prior_and_the_sizes(model):
    built = with_priors(model, **SIZES).build(TRAIN)
    listed = re.findall(r"(?m)^ (\w+).* ~", repr(built))
    assert listed == [rv.name for rv in built.basic_RVs]
    assert ", ".join(f"{name}={size}" for name, size in SIZES.items()) in repr(built)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:3], ids=type)
def test_firm_sizes_are_those_of_the_prior_draws_in_rating_units(model):
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        prior = with_priors(model, **SIZES, strength=1e5).sample_prior(TRAIN, draws=400)["prior"]
    users, items = (
        prior[f"{x}_factors"][0, :, getattr(TRAIN, f"{x}_index")] for x in ("user", "item")
    )
    if isinstance(model, bmf.AdaptivePMF):  # the learned mean is no part of the spread
        users, items = users - prior["user_factors_mean"][0], items - prior["item_factors_mean"][0]
    drawn = {
        "noise_sd": prior["sigma"],
        "user_sd": 4 * prior["user_bias"],
        "item_sd": 4 * prior["item_bias"],
        "interaction_sd": 4 * np.vecdot(users.to_numpy(), items.to_numpy()),
    }
    found = {name: float(np.sqrt(np.mean(x**2))) for name, x in drawn.items()}
    assert found == pytest.approx(SIZES, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=type)
def test_a_firm_size_holds_in_the_posterior_and_a_loose_one_gives_way(model):
    def sampled(**sizes):
        return with_priors(model, **sizes).sample(TRAIN, draws=40, tune=40)

    firm = sampled(user_sd=0.01, noise_sd=2, strength=1e6).idata["posterior"]
    assert (4 * firm["user_bias"].std(), firm["sigma"].mean()) == pytest.approx(
        (0.01, 2), abs=0.015
    )
    # Left free, a bias trades with the factors, and sigma with the rows' noise weights.
    loose, usual = (
        (fit.summary()["mean"]["user_sd"], fit.predict(TRAIN)["sd"].mean())
        for fit in (sampled(noise_sd=2), sampled())
    )
    assert loose == pytest.approx(usual, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["normal", "ordinal"])
def test_the_sizes_are_those_of_the_summary_and_the_defaults_cover_the_ratings(likelihood):
    def sizes(model):
        prior = model.sample_prior(TRAIN)
        tree = model.sample(TRAIN, draws=20, tune=60, chains=1).to_arviz(prior=prior)
        return (tree[x].to_dataset().rename(sigma="noise_sd") for x in ("prior", "posterior"))

    model = bmf.HierarchicalPMF(likelihood=likelihood)
    prior, posterior = sizes(model)
    given, _ = sizes(with_priors(model, **(asked := dict.fromkeys(SIZES, 0.4))))
    for name, size in asked.items():
        assert prior[name].min() < posterior[name].mean() < prior[name].max()
        assert given[name].median() == pytest.approx(size, rel=0.4)


def test_default_priors_change_nothing():
    fits = [x.sample(TRAIN, draws=3, tune=3) for x in (MODELS[2], with_priors(MODELS[2]))]
    assert fits[0].idata["posterior"].equals(fits[1].idata["posterior"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bmf.Priors(noise_sd=0), "noise_sd"),
        (lambda: bmf.Priors(strength=-1), "strength"),
        (lambda: bmf.PMF(priors={"noise_sd": 1}), "bmf.Priors"),
        (lambda: bmf.PMF(lambda_user=1, priors=bmf.Priors(interaction_sd=1)), "same prior"),
        (lambda: bmf.AdaptivePMF(biases=False, priors=bmf.Priors(item_sd=1)), "biases=False"),
    ],
)
def test_a_prior_that_cannot_apply_is_refused(make, message):
    with pytest.raises(bmf.DataError, match=message):
        make()


@pytest.mark.slow
def test_power_scaling_finds_a_prior_that_fights_the_ratings(tmp_path):
    def sensitivity(**sizes):
        fit = with_priors(MODELS[2], **sizes).sample(
            TRAIN, draws=400, chains=1, hyperparameters="sampled"
        )
        fit.save(tmp_path / "model.nc")
        tree = bmf.load(tmp_path / "model.nc").to_arviz(log_prior=True, size=500)
        return tree, az.psense_summary(tree, var_names=["sigma"])["prior"].item()

    (_, calm), (tree, fighting) = sensitivity(), sensitivity(noise_sd=1.5, strength=100)
    assert 10 * calm < fighting
    exact = stats.gamma.logpdf(tree["posterior"]["sigma"] ** -2, 101, scale=1 / (101 * 1.5**2))
    np.testing.assert_allclose(tree["log_prior"]["noise_precision"], exact, rtol=1e-4)
    assert "user_factors" not in tree["log_prior"]


def test_power_scaling_sees_every_rating_and_needs_a_posterior():
    fit = MODELS[0].sample(TRAIN, draws=10, tune=10)
    some, whole = (fit.to_arviz(log_prior=True, size=x)["log_likelihood"] for x in (100, None))
    np.testing.assert_allclose(some["rating"], whole["rating"], rtol=1e-6)
    for other in (bmf.baselines.Biases().fit(TRAIN), fit.fold_in([(999, 0, 5)])):
        with pytest.raises(bmf.DataError, match="posterior"):
            other.to_arviz(log_prior=True)
