"""A mixture of Gaussians, in operations that NumPy vectorises. SciPy's cdf is not one of them."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 16
_KNEE = 3.5
_FARTHEST = 15.0
"""Beyond this many sds, single precision rounds the tail to zero."""


def _tail_series() -> list[float]:
    """Fit ``ndtr(-x) exp(x^2 / 2) / t``, which is nearly flat in ``t = 1 / (_KNEE + x)``."""
    series = Chebyshev.interpolate(
        lambda t: erfcx((1 / t - _KNEE) / np.sqrt(2)) / (2 * t),
        deg=6,
        domain=[1 / (_KNEE + _FARTHEST), 1 / _KNEE],
    )
    return series.convert(kind=Polynomial).coef[::-1].tolist()


_SERIES = _tail_series()


def cdf_and_density(
    values: np.ndarray, means: np.ndarray, sds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both at each value, for an even mixture of the Gaussians in its column.

    The cdf is good to five digits, far into the lower tail too.
    """
    sums = np.zeros((2, len(values)))
    for some in blocks(len(means), _CACHE_ENTRIES // max(len(values), 1)):
        z = values - means[some]
        z /= sds[some]
        above, x = z > 0, np.abs(z, out=z)
        t = np.add(x, _KNEE)
        np.divide(1, t, out=t)
        tail = _SERIES[0] * t
        for coefficient in _SERIES[1:]:
            tail += coefficient
            tail *= t
        x *= x
        x *= -0.5
        bell = np.exp(x, out=x)
        tail *= bell
        tail -= above
        sums[0] += np.abs(tail, out=tail).sum(0)
        bell /= sds[some]
        sums[1] += bell.sum(0)
    return sums[0] / len(means), sums[1] / (len(means) * np.sqrt(2 * np.pi))
