"""Kernels for moves that integrate rows, or one column of them, out of the posterior.

Row ``i``'s ratings add ``slope[i] x - bend[i] x^2 / 2`` to the log density of ``x``, an entry's
distance from its prior mean. With ``x ~ Normal(0, variance)`` integrated out, they say the same of
that mean, divided by ``1 + bend variance``.
"""

import numpy as np

from bayesmf.ops.groups import Groups
from bayesmf.ops.simd import kernel

_LOGS = 16  # one logarithm serves the product of so many terms


@kernel
def column_sums(
    groups: Groups,
    weights: np.ndarray,
    errors: np.ndarray,
    regressor: np.ndarray,
    step: np.ndarray,
    facing: np.ndarray,
    x: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Take the last column's ``step`` off the errors, and return the next one's bend and slope.

    ``regressor`` holds what multiplied the last column in each rating, and is refilled from the
    next ``facing`` column. All that goes by rating is in the order of ``groups``.
    """
    bend, slope = np.empty_like(x), np.empty_like(x)
    for i in range(len(x)):
        own_bend = own_slope = np.float32(0)
        for k in range(np.uintp(groups.starts[i]), np.uintp(groups.starts[i + 1])):
            errors[k] = error = errors[k] - step[i] * regressor[k]
            regressor[k] = value = facing[np.uintp(groups.columns[k])]
            own_bend += weights[k] * value * value
            own_slope += weights[k] * value * error
        bend[i], slope[i] = own_bend, own_slope + own_bend * x[i]
    return bend, slope


@kernel
def log_evidence(bend: np.ndarray, slope: np.ndarray, variance: np.ndarray, factor: float) -> float:
    """Return the log-likelihood with each ``x ~ Normal(0, factor * variance)`` integrated out."""
    explained, products = 0.0, np.ones(-(-len(bend) // _LOGS))
    for first in range(0, len(bend), max(len(products), 1)):
        for n in range(min(len(products), len(bend) - first)):
            i = np.uintp(first + n)
            inflation = 1 + factor * variance[i] * bend[i]
            products[n] *= inflation
            explained += factor * variance[i] * slope[i] ** 2 / inflation
    return (explained - np.log(products).sum()) / 2


@kernel
def without_factors(reduced: np.ndarray, scale: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Integrate out factors of precision ``scale``, given `row_draws.reduce_rows`.

    Return the log-likelihood that they leave at a bias of zero, and the bias's bend and slope.
    """
    diagonal, joins, linear = reduced[0], reduced[1], reduced[2]
    bend, slope = diagonal[0].astype(np.float64), linear[0].astype(np.float64)
    total, products, variance = 0.0, np.ones(len(scale)), 1 / scale
    for d in range(1, len(diagonal)):
        for i in range(len(scale)):
            pivot = max(bend[i], 0.0) + scale[i]  # rounding must not make a bend negative
            products[i] *= pivot * variance[i]
            join, mean = joins[d, i] / pivot, slope[i] / pivot
            total += slope[i] * mean
            bend[i], slope[i] = diagonal[d, i] - join * joins[d, i], linear[d, i] - join * slope[i]
        if d % (2 * _LOGS) == 0 or d == len(diagonal) - 1:
            total -= np.log(products).sum()
            products[:] = 1
    return total / 2, np.maximum(bend, 1e-12), slope


@kernel
def draw_coefficients(
    design: np.ndarray,
    bend: np.ndarray,
    slope: np.ndarray,
    values: np.ndarray,
    precision: float,
    noise: np.ndarray,
    overshoot: float,
) -> np.ndarray:
    """Draw in turn, and in place, zero-mean ``values`` that each add a row of ``design`` to means.

    Here ``bend`` and ``slope`` are the means'. Return how far those moved.
    """
    moved = np.zeros_like(slope)
    for t, own in enumerate(design):
        total, linear = np.float32(0), np.float32(0)
        for i in range(len(own)):
            total += bend[i] * own[i] * own[i]
            linear += (slope[i] - bend[i] * moved[i]) * own[i]
        variance = 1 / (total + precision)
        step = (1 + overshoot) * (linear - precision * values[t]) * variance
        step += np.sqrt((1 - overshoot**2) * variance) * noise[t]
        values[t] += step
        for i in range(len(own)):
            moved[i] += np.float32(step) * own[i]
    return moved


@kernel
def entry_steps(
    bend: np.ndarray,
    slope: np.ndarray,
    x: np.ndarray,
    variances: tuple[np.ndarray, np.ndarray],
    moved: np.ndarray,
    noise: np.ndarray,
    overshoot: float,
) -> np.ndarray:
    """Draw each entry once its prior's mean has ``moved``, and its variance from one to the other.

    An entry's standard score under its conditional is independent of the prior. So it can be
    over-relaxed, although the prior was drawn with the entries integrated out.
    """
    steps, one, kept = np.empty_like(x), np.float32(1), np.float32(overshoot)
    for i in range(len(x)):
        old = variances[0][i] / (one + bend[i] * variances[0][i])
        new = variances[1][i] / (one + bend[i] * variances[1][i])
        score = np.sqrt(one - kept**2) * noise[i] - kept * (x[i] - old * slope[i]) / np.sqrt(old)
        steps[i] = moved[i] + new * (slope[i] - bend[i] * moved[i]) + np.sqrt(new) * score - x[i]
    return steps
