import numpy as np
from scipy import stats

from bayesmf.kernels.rows import standard_normals


def test_many_draws_are_independent_standard_normals():
    draws = standard_normals(np.random.default_rng(0), (32_769, 31))
    assert (draws.shape, draws.dtype) == ((32_769, 31), np.float32)
    flat = draws.ravel().astype(float)
    assert stats.kstest(flat, "norm").pvalue > 0.01
    assert (
        stats.binomtest(int(np.sum(np.abs(flat) > 4)), len(flat), 2 * stats.norm.sf(4)).pvalue
        > 0.01
    )
    for x in (flat, flat**2 - 1):  # no lag may show the two numbers that share a radius
        products = np.fft.irfft(np.abs(np.fft.rfft(x[:-1])) ** 2)
        assert np.abs(products[1:50_000] / products[0]).max() * np.sqrt(len(x)) < 5.5
