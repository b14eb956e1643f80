"""A latent Gaussian rating that is known only to lie between two bounds."""

from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.predictive import NormalPredictive, lower_tail

FAR = 30.0
"""This many sds stand in for infinity, whose products and gradients would be NaN."""


def between(low: Any, high: Any, location: Any, sd: Any, rng: Any) -> Working:
    """Return a draw of each latent rating or, without ``rng``, its mean and variance."""
    a, b, sign = lower_tail((low - location) / sd, (high - location) / sd)
    if rng is not None:
        z = np.clip(ndtri(rng.uniform(ndtr(a), ndtr(b))), np.maximum(a, b - FAR), b)
        return Working(location + sign * sd * np.where(b < -FAR, b, z))
    a, b = np.maximum(a, np.minimum(b, 0) - FAR), np.minimum(b, FAR)
    log_mass = NormalPredictive(location, sd).log_between(low, high) + np.log(2 * np.pi) / 2
    at_a, at_b = (np.exp(-(z**2) / 2 - log_mass) for z in (a, b))
    mean = at_a - at_b
    return Working(
        location + sign * sd * mean, variance=sd**2 * (1 + a * at_a - b * at_b - mean**2)
    )
