"""The ordered probit's kernels, against SciPy."""

import numpy as np
from scipy.stats import norm, truncnorm

from bayesmf.kernels.probit import by_level, draw_latents, level_sums
from bayesmf.kernels.simd import frozen

RNG, SIZE = np.random.default_rng(0), 3000
LEVEL, EDGES, CUTS = RNG.integers(5, size=SIZE), np.arange(4) + 0.5, np.float32([0, 0.6, 1.9, 3])
MEANS, PRECISIONS = np.float32(RNG.normal(1.5, 1, SIZE)), np.float32(RNG.uniform(0.1, 3, SIZE))
GIVEN = frozen(1.0 * LEVEL), EDGES, MEANS, PRECISIONS


def bounds(cuts):
    edges = np.r_[-np.inf, cuts.astype(float), np.inf]
    return [(edges[LEVEL + k] - MEANS) * np.sqrt(PRECISIONS.astype(float)) for k in (0, 1)]


def test_a_latent_rating_is_a_quantile_of_its_truncated_gaussian():
    uniforms, (a, b) = RNG.random(SIZE, np.float32), bounds(CUTS)
    draw_latents(*GIVEN, CUTS, latents := uniforms.copy())
    exact = truncnorm.ppf(np.where(b <= -a, uniforms, 1 - uniforms.astype(float)), a, b)
    np.testing.assert_allclose((latents - MEANS) * np.sqrt(PRECISIONS), exact, atol=1e-4)


def test_a_latent_rating_stays_in_its_level_however_unlikely_that_is():
    for uniform in 0, 1 - 2**-24:
        latents = np.full(SIZE, uniform, np.float32)
        draw_latents(*GIVEN[:2], 100 * MEANS, 100 * PRECISIONS, CUTS, latents)
        edges = np.r_[-1e3, CUTS, 1e3]
        assert np.all((edges[LEVEL] - 1e-3 < latents) & (latents < edges[LEVEL + 1] + 1e-3))


def test_the_sums_are_the_log_likelihood_and_its_derivatives():
    def exact(cuts):
        a, b = bounds(cuts)
        return np.log(norm.cdf(np.minimum(b, -a)) - norm.cdf(np.minimum(a, -b))).sum()

    starts, *arrays = by_level(*GIVEN)
    levels = zip(*(np.split(x, starts[1:-1]) for x in arrays), strict=True)
    ends, steps = np.r_[-np.inf, CUTS.astype(float), np.inf], 1e-3 * np.eye(4)
    sums = np.array([level_sums(*x, *ends[k : k + 2]) for k, x in enumerate(levels)])
    above, below = (np.array([exact(CUTS + sign * x) for x in steps]) for sign in (1, -1))
    np.testing.assert_allclose(sums[:, 0].sum(), exact(CUTS), rtol=1e-6)
    gradient, curvature = (sums[1:, 1:3] + sums[:-1, 3:]).T
    np.testing.assert_allclose(gradient, (above - below) / 2e-3, atol=0.02, rtol=1e-4)
    np.testing.assert_allclose(curvature, (2 * exact(CUTS) - above - below) / 1e-6, rtol=1e-3)
