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

from bayesmf.kernels.simd import kernel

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


@_inlined
def _standard(low: F, high: F, mean: F, root: F) -> tuple[np.float32, np.float32]:
    return max((low - mean) * root, F(-1e4)), min((high - mean) * root, F(1e4))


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
    low, high = np.empty(_BLOCK, F), np.empty(_BLOCK, F)
    for start in range(0, len(ratings), _BLOCK):
        at = slice(start, start + _BLOCK)
        rating, mean, precision, out = ratings[at], means[at], precisions[at], uniforms[at]
        for n in range(len(out)):
            low[n], high[n] = -1e15, cuts[0]
        for k, edge in enumerate(edges):
            bottom, top = cuts[k], cuts[k + 1] if k + 1 < len(cuts) else F(1e15)
            for n in range(len(out)):
                is_above = rating[n] > edge
                low[n], high[n] = bottom if is_above else low[n], top if is_above else high[n]
        # Short loops are quicker than one long one, since more of their rounds overlap.
        for n in range(len(out)):
            low[n], high[n] = _standard(low[n], high[n], mean[n], np.sqrt(precision[n]))
        for n in range(len(out)):
            _, _, below, mass = _interval(low[n], high[n])
            p = below + mass * (out[n] + F(3e-8))
            tail = max(min(p, F(1) - p), F(3e-8) * mass, F(1e-37))
            out[n] = tail if (p > F(0.5)) == (high[n] <= -low[n]) else -tail
        for n in range(len(out)):
            size = np.sqrt(F(-2) * _log(abs(out[n])))
            out[n] = size if out[n] > 0 else -size
        for n in range(len(out)):
            z = _polynomial(_QUANTILE, F(1) / abs(out[n])) * out[n]
            out[n] = mean[n] + min(max(z, low[n]), high[n]) / np.sqrt(precision[n])


@kernel
def by_level(
    ratings: np.ndarray, edges: np.ndarray, means: np.ndarray, precisions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where each level starts, and the means and precisions in order of level."""
    level, starts = np.zeros(len(ratings), np.uint8), np.zeros(len(edges) + 2, np.uintp)
    for start in range(0, len(ratings), _BLOCK):
        some, own = ratings[start : start + _BLOCK], level[start : start + _BLOCK]
        for k, edge in enumerate(edges):
            below = 0
            for n in range(len(some)):
                own[n] += some[n] > edge
                below += some[n] <= edge
            starts[k + 1] += below
    starts[-1] = len(ratings)
    free, centres, weights = starts.copy(), np.empty_like(means), np.empty_like(precisions)
    for n, each in enumerate(level):
        at = free[each]
        centres[at], weights[at], free[each] = means[n], precisions[n], at + np.uintp(1)
    return starts, centres, weights


@kernel
def level_sums(means: np.ndarray, precisions: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return one level's log-likelihood, and then its gradient and its curvature.

    Those are in the cut point below the level, and then in the one above.
    """
    sums, bottom, top = np.zeros(5), F(max(low, -1e15)), F(min(high, 1e15))
    lows, highs, masses = np.empty(_BLOCK, F), np.empty(_BLOCK, F), np.empty(_BLOCK, F)
    for start in range(0, len(means), _BLOCK):  # so that single precision is enough
        mean, precision = means[start : start + _BLOCK], precisions[start : start + _BLOCK]
        for n in range(len(mean)):
            lows[n], highs[n] = _standard(bottom, top, mean[n], np.sqrt(precision[n]))
        for n in range(len(mean)):
            a, b, _, masses[n] = _interval(lows[n], highs[n])
            lows[n], highs[n] = (a, b) if highs[n] <= -lows[n] else (-b, -a)
        logs = of_low = of_high = at_low = at_high = F(0)
        for n in range(len(mean)):
            a, b, mass, root = lows[n], highs[n], masses[n], np.sqrt(precision[n])
            unit = F((2 * np.pi) ** -0.5) / mass
            under, over = -unit * _bell(a), unit * _bell(b)
            logs, of_low, of_high = logs + _log(mass), of_low + under * root, of_high + over * root
            at_low += max(under * (under + a), F(0)) * precision[n]
            at_high += max(over * (over + b), F(0)) * precision[n]
        for k, each in enumerate((logs, of_low, at_low, of_high, at_high)):
            sums[k] += each
    return sums
