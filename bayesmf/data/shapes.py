"""The shape of some values: whether they are counts or amounts, and the Gaussian behind them."""

import numpy as np
from scipy.special import ndtri

FEW_LEVELS = 11
"""As from 0 to 10. Each cut point costs time in every prediction, and finer ones gain little."""

SKEWED = 1.0
"""The skewness from which values of 0 or more are taken to be amounts."""

_RARE = 0.005
"""A largest count that is no commoner than this is only the record so far."""

_SAMPLE = 50_000


def are_counts(values: np.ndarray) -> bool:
    """Return whether these are whole numbers from 0 that thin out, where levels would stop."""
    low, high = values.min(), values.max()
    is_whole = low >= 0 and high >= 3 and np.all(values == values.round())
    is_record = np.sum(values == high) <= max(1, _RARE * len(values))
    is_wide = (low == 0 and len(values) >= 5 * FEW_LEVELS) or high - low >= FEW_LEVELS
    return bool(is_whole and is_record and is_wide and moment(values, 3) > SKEWED / 3)


def is_skewed(values: np.ndarray) -> bool:
    """Return whether they have a long upper tail, which is more than a few wild values."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    return moment(values, 3) > SKEWED and bool(high - middle >= 1.4 * (middle - low))


def some(values: np.ndarray) -> np.ndarray:
    """Return a sample that is large enough to show the values' shape."""
    return values[:: len(values) // _SAMPLE + 1]


def moment(values: np.ndarray, order: int) -> float:
    """Return a standardised moment. ``scipy.stats`` would add half a second to every start."""
    return float(np.mean(((values - values.mean()) / (values.std() or 1)) ** order))


def latent_normal(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the sd of a Gaussian that is like the values, between any piles."""
    scores, quantiles = _between_piles(values)
    if not np.ptp(quantiles):
        return float(values.mean()), float(values.std())
    sd, mean = np.polyfit(scores, quantiles, 1)
    return float(mean), float(sd)


def shifted_lognormal(values: np.ndarray) -> tuple[float, float, float]:
    """Return the shift whose logs have the straightest Q-Q plot, and their `latent_normal`."""
    shifts = np.median(values[values > 0]) * np.geomspace(0.03, 100, 36)
    scores, quantiles = _between_piles(values)
    logs = np.log(quantiles + shifts[:, None])
    shift = shifts[np.argmax(np.corrcoef(scores, logs)[0, 1:]) if np.ptp(quantiles) else 0]
    return float(shift), *latent_normal(np.log(values + shift))


def _between_piles(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a normal Q-Q plot, without the lowest and the highest value."""
    low, high = np.mean(values == values.min()), np.mean(values < values.max())
    shares = low + (high - low) * (np.arange(200) + 0.5) / 200
    return ndtri(shares), np.quantile(values, shares)
