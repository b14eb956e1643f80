"""Kernels for moves that integrate rows, or one column of them, out of the posterior.

Row ``i``'s ratings add ``slope[i] x - bend[i] x^2 / 2`` to the log density of ``x``, an entry's
distance from its prior mean. With ``x ~ Normal(0, variance)`` integrated out, they say the same of
that mean, divided by ``1 + bend variance``.
"""

from typing import NamedTuple

import numpy as np

from bayesmf.ops.groups import Groups
from bayesmf.ops.simd import kernel

_LOGS = 16  # one logarithm serves the product of so many terms


class Biases(NamedTuple):
    """Each row's bias has a ``prior`` precision, and lies ``apart`` from its prior mean.

    ``freedom`` is its variance given all else, or zero if the model has no biases.
    """

    prior: np.ndarray
    freedom: np.ndarray
    apart: np.ndarray


class Column(NamedTuple):
    """What the ratings say of one entry of each row, once the bias is integrated out.

    A step ``t`` of the bias's prior mean adds ``(level_slope - cross x) t - level_bend t^2 / 2``.
    """

    bend: np.ndarray
    slope: np.ndarray
    cross: np.ndarray
    level_bend: np.ndarray
    level_slope: np.ndarray


@kernel
def column_sums(
    groups: Groups,
    by_rating: tuple[np.ndarray, np.ndarray, np.ndarray],
    steps: tuple[np.ndarray, np.ndarray],
    facing: np.ndarray,
    x: np.ndarray,
    biases: Biases,
    out: Column,
) -> None:
    """Take the ``steps`` of the last column and of the biases off the errors, and sum the next.

    ``by_rating`` has weights, errors and what multiplied the last column, in the order of
    ``groups``. The last is refilled from the next ``facing`` column.
    """
    weights, errors, regressor = by_rating
    for i in range(len(x)):
        step, bias_step = steps[0][i], steps[1][i]
        squares = products = values = left = total = np.float32(0)
        for k in range(np.uintp(groups.starts[i]), np.uintp(groups.starts[i + 1])):
            errors[k] = error = errors[k] - step * regressor[k] - bias_step
            regressor[k] = value = facing[np.uintp(groups.columns[k])]
            weighted = weights[k] * value
            squares += weighted * value
            products += weighted * error
            values += weighted
            left += weights[k] * error
            total += weights[k]
        prior, freedom = biases.prior[i], biases.freedom[i]
        wanted = freedom * (left - prior * biases.apart[i])  # the bias's step to its mean
        out.bend[i] = max(squares - freedom * values * values, 0)
        out.cross[i] = prior * freedom * values
        out.slope[i] = products - values * wanted + out.bend[i] * x[i]
        out.level_bend[i] = prior * freedom * total
        out.level_slope[i] = prior * freedom * (left + total * biases.apart[i] + values * x[i])


@kernel
def weigh_trends(
    design: np.ndarray, column: Column, variance: np.ndarray, centre: float, out: np.ndarray
) -> None:
    """Write regressors and a last row of targets, in units of their noise, for steps ``s``.

    These add ``s @ design`` to the column's prior means, and take ``centre`` times that from the
    biases'. Entries of this ``variance`` are integrated out.
    """
    bend, slope, cross, level_bend, level_slope = column
    c, roots = np.float32(centre), np.empty_like(bend)
    for i in range(len(bend)):
        share = np.float32(1) / (np.float32(1) + bend[i] * variance[i])
        leak = c * cross[i] * variance[i] * share  # what an entry takes up of the biases' step
        own = share * bend[i] + c * (c * level_bend[i] - (share + share + leak) * cross[i])
        roots[i] = np.sqrt(max(own, np.float32(1e-12)))
        out[-1, i] = ((share + leak) * slope[i] - c * level_slope[i]) / roots[i]
    for t in range(len(design)):
        for i in range(len(roots)):
            out[t, i] = design[t, i] * roots[i]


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
def regress_pair(
    first: np.ndarray,
    second: np.ndarray,
    column: Column,
    variance: np.ndarray,
    moved: np.ndarray,
    lift: np.ndarray,
) -> tuple[np.float32, ...]:
    """Return the Gram matrix's three entries, and both slopes, for two more steps of the means."""
    a = b = c = d = e = np.float32(0)
    for i in range(len(first)):
        share = np.float32(1) / (np.float32(1) + column.bend[i] * variance[i])
        bend = share * column.bend[i]
        slope = share * (column.slope[i] - column.cross[i] * lift[i]) - bend * moved[i]
        a += bend * first[i] * first[i]
        b += bend * first[i] * second[i]
        c += bend * second[i] * second[i]
        d += slope * first[i]
        e += slope * second[i]
    return a, b, c, d, e


@kernel
def entry_steps(
    column: Column,
    biases: Biases,
    x: np.ndarray,
    variances: tuple[np.ndarray, np.ndarray],
    moved: np.ndarray,
    lift: np.ndarray,
    noise: np.ndarray,
    overshoot: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps of each entry and bias, once their priors have changed. Keep ``apart`` true.

    A standard score under a conditional is independent of the prior. So an entry's can be
    over-relaxed and a bias's kept, although the prior was drawn with both integrated out.
    """
    steps, bias_steps = np.empty_like(x), np.empty_like(x)
    one, kept = np.float32(1), np.float32(overshoot)
    bend, slope, cross, level_bend, _ = column
    for i in range(len(x)):
        old = variances[0][i] / (one + bend[i] * variances[0][i])
        new = variances[1][i] / (one + bend[i] * variances[1][i])
        score = np.sqrt(one - kept**2) * noise[i] - kept * (x[i] - old * slope[i]) / np.sqrt(old)
        pull = slope[i] - cross[i] * lift[i] - bend[i] * moved[i]
        steps[i] = moved[i] + new * pull + np.sqrt(new) * score - x[i]
        made_up = (cross[i] * steps[i] + level_bend[i] * lift[i]) / biases.prior[i]
        bias_steps[i] = lift[i] - made_up
        biases.apart[i] -= made_up
    return steps, bias_steps
