"""A draw of one number from a density known up to a constant."""

from collections.abc import Callable

import numpy as np


def slice_step(
    log_density: Callable[[float], float], x: float, width: float, rng: np.random.Generator
) -> float:
    """Neal's slice sampler, shrinking a window placed at random around ``x``."""
    height = log_density(x) - rng.exponential()
    low = x - width * rng.random()
    high = low + width
    while log_density(new := low + (high - low) * rng.random()) < height:
        low, high = (new, high) if new < x else (low, new)
    return new
