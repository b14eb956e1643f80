"""Marginal adaptation ends where the evidence lower bound, written out densely, is level."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import digamma, gammaln

import bayesmf as bmf

pytestmark = pytest.mark.slow

TRAIN = bmf.datasets.simulate(users=40, items=30, ratings=900, rank=2, seed=3)
AT, Y = (TRAIN.user_index, TRAIN.item_index), (TRAIN.values - 1) / 4
RATED = np.zeros((40, 30))
RATED[AT] = 1


def gamma(x, sd):
    return stats.gamma.logpdf(x, 2, scale=1 / (2 * sd**2)).sum()


def expected_normal(mean, variance, precision):
    return np.sum(np.log(precision / (2 * np.pi)) - precision * (mean**2 + variance)) / 2


def elbo(s):
    """E[log p(ratings, rows | the rest)] + entropy + log hyperprior, for `AdaptivePMF`."""
    u, v, u_var, v_var = (
        s[f"{x}_factors{end}"] for end in ("", "_variance") for x in ("user", "item")
    )
    score = u @ v.T + s["user_bias"][:, None] + s["item_bias"] + s["offset"]
    variance = (u**2 + u_var) @ (v**2 + v_var).T - u**2 @ (v**2).T
    variance += s["user_bias_variance"][:, None] + s["item_bias_variance"]
    total = expected_normal(
        4 * (Y - score[AT]), 16 * variance[AT], np.full(len(Y), s["noise_precision"])
    )
    total += gamma(s["noise_precision"], 0.55 * TRAIN.values.std())
    total += stats.norm.logpdf(s["offset"], Y.mean(), Y.std())
    for name in (f"{side}_{block}" for side in ("user", "item") for block in ("factors", "bias")):
        precision, mean = s[f"{name}_precision"], s.get(f"{name}_mean", 0)
        sd = (0.55**2 / 8 * Y.var()) ** 0.25 if "factors" in name else 0.3 * Y.std()
        total += expected_normal(s[name] - mean, s[f"{name}_variance"], precision + 0 * s[name])
        total += np.log(s[f"{name}_variance"]).sum() / 2 + gamma(precision, sd)
        if "factors" in name:
            total += expected_normal(mean, 0, 20 * precision)
    return total


def point(fit):
    return {name: x.to_numpy()[0, 0].copy() for name, x in fit.idata["posterior"].items()}


def test_adaptive_pmf_maximises_the_elbo_in_every_variable():
    fit = bmf.AdaptivePMF(rank=2).fit(TRAIN, tol=1e-5, max_iter=5000)
    state, rng = point(fit), np.random.default_rng(0)
    best = elbo(state)
    for name in state.keys() - {"sigma"}:
        step = 0.003 * np.abs(state[name]).mean() * rng.choice([-1, 1], state[name].shape)
        up, down = (elbo(state | {name: state[name] + x}) - best for x in (step, -step))
        assert max(up, down) < 0, name
        assert abs(up - down) < 0.2 * abs(up + down), name


def test_hierarchical_pmfs_noise_maximises_the_elbo():
    s = point(bmf.HierarchicalPMF(rank=2, likelihood="normal").fit(TRAIN, tol=1e-5, max_iter=5000))
    u, v, u_var, v_var = (
        s[f"{x}_factors{end}"] for end in ("", "_variance") for x in ("user", "item")
    )
    error = 4 * (u @ v.T + s["user_bias"][:, None] + s["item_bias"] + s["offset"])[AT] - 4 * Y
    variance = (u**2 + u_var) @ (v**2 + v_var).T - u**2 @ (v**2).T
    variance += s["user_bias_variance"][:, None] + s["item_bias_variance"]
    squares = np.zeros_like(RATED)
    squares[AT] = error**2 + 16 * variance[AT] + 0.15**2
    # Each user's weight has a Gamma posterior, and the fit holds its mean.
    sums, prior = s["noise_precision"] * squares @ s["item_noise_weight"], s["user_noise_shape"]
    shape = prior + RATED.sum(1) / 2

    def bound(mean, prior):
        rate, log = shape / mean, digamma(shape) - np.log(shape / mean)
        own = prior * np.log(prior) - gammaln(prior) + (prior - 1) * log - prior * mean
        entropy = stats.gamma.entropy(shape, scale=1 / rate)
        return np.sum(RATED.sum(1) / 2 * log - mean * sums / 2 + own + entropy) - np.log(prior)

    best = bound(s["user_noise_weight"], prior)
    for factor in (0.99, 1.01):
        assert bound(s["user_noise_weight"] * factor, prior) < best
        assert bound(s["user_noise_weight"], prior * factor) < best


@pytest.mark.parametrize(
    ("model", "method"),
    [(bmf.PMF(rank=2), "map"), (bmf.AdaptivePMF(rank=2), "variational EM")],
)
def test_a_fit_says_what_it_is(model, method):
    assert f"point estimate by {method}" in repr(model.fit(TRAIN))
