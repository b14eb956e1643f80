"""The mixture of predictive distributions that gives held-out ratings the most probability."""

import numpy as np
from scipy.optimize import nnls

_TOLERANCE = 1e-9
_MOST_STEPS = 100


def stacking_weights(log_scores: np.ndarray) -> np.ndarray:
    """Return the weights for log scores of shape (rating, fit). Equal fits share theirs equally.

    It maximises ``mean(log(chances @ w)) - sum(w)`` over ``w >= 0``, at whose peak the weights sum
    to one. Being a mean, it is as well scaled for a million ratings as for ten.
    EM would crawl, since good fits predict nearly alike.
    """
    # A shift of each rating's scores changes no weight, and keeps a surprise from underflowing.
    scores = np.maximum(log_scores, np.finfo(float).min)
    chances = np.exp(scores - scores.max(1, keepdims=True))
    size, fits = chances.shape
    weights = np.full(fits, 1 / fits)

    def height(at: np.ndarray) -> float:
        with np.errstate(divide="ignore"):
            return np.log(chances @ at).mean() - at.sum()

    for _ in range(_MOST_STEPS):
        shares = chances / (chances @ weights)[:, None]
        slope, bend = shares.mean(0) - 1, shares.T @ shares / size
        if slope.max() < _TOLERANCE and abs(slope @ weights) < _TOLERANCE:
            break
        # Newton's step, kept to w >= 0. The ridge leaves the split between equal fits as it is.
        root = np.linalg.cholesky(bend + np.diag(1e-9 * (1 + bend.diagonal()))).T
        step = nnls(root, root @ weights + np.linalg.solve(root.T, slope))[0] - weights
        # A weight never quite reaches zero, or a rating that needs it could not bring it back.
        length, before = 0.99, height(weights)
        while height(weights + length * step) < before and length > _TOLERANCE:
            length /= 2
        if length <= _TOLERANCE:
            break
        weights = weights + length * step
    return weights / weights.sum()
