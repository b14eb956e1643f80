"""The ordered probit's passes over the ratings, in single precision.

A rating lies between two of some ``edges``, and its latent Gaussian between the matching ``cuts``.
The special functions are polynomials without branches, so that the loops vectorise. That makes them
ten times as fast as SciPy's, and they are good to six digits.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx, ndtri_exp

from bayesmf.kernels.simd import inner_kernel, kernel

F = np.float32
_BLOCK = 512
_FAR = F(12)
"""Beyond so many sds a probability would round to zero, so an interval is moved in to here."""


_inlined = partial(kernel, forceinline=True)


def _series(function: Any, degree: int, low: float, high: float) -> tuple[np.float32, ...]:
    """Return a polynomial in ``x - (low + high) / 2``, with its highest power first."""
    middle, reach = (low + high) / 2, (high - low) / 2
    series = Chebyshev.interpolate(lambda x: function(x + middle), degree, [-reach, reach])
    return F(middle), *map(F, series.convert(kind=Polynomial).coef[::-1])


_EXP = _series(np.exp2, 6, -1, 0)
_LOG = _series(lambda x: 2 * np.arctanh(np.sqrt(x)) / np.sqrt(x), 4, 1e-12, 1 / 9)
_TAIL = _series(lambda t: erfcx((1 / t - 4) / np.sqrt(2)) / (2 * t), 8, 1 / 17, 1 / 4)
_QUANTILE = _series(lambda t: -t * ndtri_exp(-0.5 / t**2), 10, 1 / 13.5, 0.85)


@_inlined
def _polynomial(series: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = F(0)
    for k in range(1, len(series)):
        total = total * (x - series[0]) + series[k]
    return total


@_inlined
def _bell(z: np.float32) -> np.float32:
    """Return ``exp(-z^2 / 2)``, as a power of two times a polynomial."""
    power = min(z * z * F(0.5 / np.log(2)), F(120))
    whole = np.int32(power)
    return np.int32((127 - whole) << 23).view(F) * _polynomial(_EXP, F(whole) - power)


@_inlined
def _log(x: np.float32) -> np.float32:
    bits = F(x).view(np.int32)
    mantissa = np.int32(bits & 0x7FFFFF | 0x3F800000).view(F)
    s = (mantissa - F(1)) / (mantissa + F(1))
    return F(np.int32((bits >> 23) - 127)) * F(np.log(2)) + s * _polynomial(_LOG, s * s)


@_inlined
def _tail(z: np.float32) -> np.float32:
    """Return the probability beyond ``|z|``."""
    t = F(1) / (F(4) + min(abs(z), F(13)))
    return _bell(z) * t * _polynomial(_TAIL, t)


@_inlined
def _interval(low: np.float32, high: np.float32) -> tuple[np.float32, ...]:
    """Reflect standard bounds into the lower tail, and return them, the mass below and between."""
    a, b = min(low, -high), min(high, -low)
    a, b = a + max(-_FAR - b, F(0)), max(b, -_FAR)
    below, beyond = _tail(a), _tail(b)
    return a, b, below, max((F(1) - beyond if b > 0 else beyond) - below, F(1e-36))


@inner_kernel
def _standard_bounds(
    ratings: np.ndarray,
    edges: np.ndarray,
    cuts: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    level: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> None:
    for n in range(len(ratings)):
        level[n], low[n], high[n] = 0, -1e15, cuts[0]
    for k in range(len(edges)):
        edge, below, above = edges[k], cuts[k], cuts[k + 1] if k + 1 < len(cuts) else F(1e15)
        for n in range(len(ratings)):
            is_above = ratings[n] > edge
            level[n] += np.int32(is_above)
            low[n], high[n] = below if is_above else low[n], above if is_above else high[n]
    for n in range(len(ratings)):
        root = np.sqrt(precisions[n])
        low[n] = max((low[n] - means[n]) * root, F(-1e4))
        high[n] = min((high[n] - means[n]) * root, F(1e4))


@kernel
def draw_latents(
    ratings: np.ndarray,
    edges: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    cuts: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Turn each uniform number into a latent rating, by the inverse of its truncated cdf."""
    level, low, high = np.empty(_BLOCK, np.int32), np.empty(_BLOCK, F), np.empty(_BLOCK, F)
    for start in range(0, len(ratings), _BLOCK):
        at = slice(start, start + _BLOCK)
        mean, precision, out = means[at], precisions[at], uniforms[at]
        _standard_bounds(ratings[at], edges, cuts, mean, precision, level, low, high)
        for n in range(len(out)):
            _, _, below, mass = _interval(low[n], high[n])
            p = below + mass * (out[n] + F(3e-8))
            t = F(1) / np.sqrt(F(-2) * _log(max(min(p, F(1) - p), F(3e-8) * mass, F(1e-37))))
            z = _polynomial(_QUANTILE, t) / t
            z = z if (p > F(0.5)) == (high[n] <= -low[n]) else -z
            out[n] = mean[n] + min(max(z, low[n]), high[n]) / np.sqrt(precision[n])


@kernel
def level_sums(
    ratings: np.ndarray,
    edges: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    cuts: np.ndarray,
) -> np.ndarray:
    """Return five sums for each level: the log-likelihood, and then its gradient and its curvature.

    Those are in the cut point below the level, and then in the one above.
    """
    level, low, high = np.empty(_BLOCK, np.int32), np.empty(_BLOCK, F), np.empty(_BLOCK, F)
    logs, of_low, of_high = np.empty(_BLOCK, F), np.empty(_BLOCK, F), np.empty(_BLOCK, F)
    sums = np.zeros((len(cuts) + 1, 5))
    for start in range(0, len(ratings), _BLOCK):
        at = slice(start, start + _BLOCK)
        precision = precisions[at]
        _standard_bounds(ratings[at], edges, cuts, means[at], precision, level, low, high)
        for n in range(len(precision)):
            a, b, _, mass = _interval(low[n], high[n])
            a, b = (a, b) if high[n] <= -low[n] else (-b, -a)
            unit, root = F((2 * np.pi) ** -0.5) / mass, np.sqrt(precision[n])
            under, over = -unit * _bell(a), unit * _bell(b)
            logs[n], of_low[n], of_high[n] = _log(mass), under * root, over * root
            low[n] = max(under * (under + a), F(0)) * precision[n]
            high[n] = max(over * (over + b), F(0)) * precision[n]
        for n in range(len(precision)):
            own = np.uintp(level[n])
            sums[own, 0] += logs[n]
            sums[own, 1] += of_low[n]
            sums[own, 2] += low[n]
            sums[own, 3] += of_high[n]
            sums[own, 4] += high[n]
    return sums
