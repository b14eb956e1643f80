"""Ratings whose likelihood and noise are known."""

import numpy as np

import bayesmf as bmf

LOG_NOISE = 0.5


def ratings(observe, shape=(120, 80)):
    """Return half of a matrix: ``observe(score, noise)``, both of which have an sd near 1."""
    rng = np.random.default_rng(0)
    users, items = (rng.normal(size=(size, 3)) for size in shape)
    score = 0.5 * (users[:, :1] + items[:, 0] + users[:, 1:] @ items[:, 1:].T)
    matrix = observe(score, rng.normal(size=shape))
    return bmf.Ratings.from_dense(np.where(rng.random(shape) < 0.5, matrix, np.nan))


def amounts():
    return ratings(lambda score, noise: 10 * np.exp(score + LOG_NOISE * noise))
