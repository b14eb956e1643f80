"""Pairs grouped by row, for kernels that finish one row before they start the next."""

from typing import Any, NamedTuple

import numpy as np

from bayesmf.kernels.simd import aligned_zeros, fma, inner_kernel, kernel, lanes, load, splat, store


class Groups(NamedTuple):
    """Row ``i`` owns entries ``starts[i]`` to ``starts[i + 1]`` of the other two arrays."""

    starts: np.ndarray
    columns: np.ndarray
    positions: np.ndarray
    """Where each entry stood before grouping."""

    def pieces(self, cost_of_a_row: int, cost_of_a_piece: int) -> list[slice]:
        """Cut the rows into runs of about equal work, counted in entries.

        The cuts depend on the data alone, so results do not depend on the number of threads.
        """
        work = self.starts + cost_of_a_row * np.arange(len(self.starts))
        count = (
            min(2 * -(-work[-1] // (2 * cost_of_a_piece)), 256) if work[-1] > cost_of_a_piece else 1
        )
        cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))
        return list(map(slice, cuts[:-1], cuts[1:]))


def group(rows: np.ndarray, columns: np.ndarray, size: int) -> Groups:
    """Sort pairs by row, keeping their order within each."""
    return Groups(*_counting_sort(rows, columns, size))


@kernel
def _counting_sort(
    rows: np.ndarray, columns: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(size + 1, np.int64)
    for row in rows:
        starts[row + 1] += 1
    for row in range(size):
        starts[row + 1] += starts[row]
    free = starts.copy()
    sorted_columns, positions = np.empty(rows.size, np.int32), np.empty(rows.size, np.uint32)
    for k, row in enumerate(rows):
        sorted_columns[free[row]], positions[free[row]] = columns[k], k
        free[row] += 1
    return starts, sorted_columns, positions


@kernel
def draw_regression(
    starts: np.ndarray,
    members: np.ndarray,
    values: np.ndarray | None,
    scale: np.ndarray,
    row_precision: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    prior_ratio: np.ndarray,
    noise: np.ndarray,
    relaxation: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw each weight of a sparse regression in turn, and return them and the rows' change.

    Weight ``k`` adds ``scale[i] * weights[k]``, times any value of that entry, to each of its
    ``members`` ``i``, whose residuals have ``row_precision[i]``. Each column is a regression of its
    own. Both the prior's precision ``prior_ratio`` and the standard normal ``noise`` are relative
    to that column's unit of precision. ``relaxation`` is as in `rows.draw_rows`.
    """
    width, new, weighted = weights.shape[1], weights.copy(), scale * row_precision
    # Each row's gradients, and last its curvature, so that one fetch has all that a member needs.
    if width == 1:
        left = np.empty((len(scale), 2), scale.dtype)
    else:
        left = aligned_zeros(len(scale), width + 1, scale)
    for i in range(len(left)):
        for d in range(width):
            left[i, d] = weighted[i] * residuals[i, d]
        left[i, width] = weighted[i] * scale[i]
    change = np.zeros(left.shape[1], left.dtype)
    for k in range(len(weights)):
        sum_members(left, members, values, starts[k], starts[k + 1], change)
        curvature, change[width] = np.float64(change[width]), 0
        if values is not None:
            curvature = np.float64(0)
            for n in range(starts[k], starts[k + 1]):
                curvature += left[members[n], width] * values[n] ** 2
        for d in range(width):
            new[k, d] = _redrawn(
                weights[k, d], curvature, change[d], prior_ratio[k, d], noise[k, d], relaxation
            )
            change[d] = weights[k, d] - new[k, d]
        move_members(left, width, members, values, starts[k], starts[k + 1], change)
    moved = np.empty_like(residuals)
    for i in range(len(left)):
        for d in range(width):
            moved[i, d] = residuals[i, d] - left[i, d] / weighted[i]
    return new, moved


@inner_kernel
def sum_members(
    rows: np.ndarray, members: np.ndarray, values: Any, first: int, end: int, out: np.ndarray
) -> None:
    """Set ``out`` to the sum of some members' rows, each times any value of its entry."""
    stride, step, zero = rows.shape[1], lanes(rows), rows.dtype.type(0)
    if stride < step:
        x = y = zero
        for n in range(np.uintp(first), np.uintp(end)):
            x += _entry(values, n) * rows[np.uintp(members[n]), 0]
            y += rows[np.uintp(members[n]), 1]
        out[0], out[1] = x, y
        return
    for d in range(0, stride, 2 * step):  # two vectors at a time, so that their sums overlap
        a, b, e = splat(zero), splat(zero), min(d + step, stride - step)
        for n in range(np.uintp(first), np.uintp(end)):
            at, value = members[n] * stride, splat(_entry(values, n))
            a, b = fma(value, load(rows, at + d), a), fma(value, load(rows, at + e), b)
        store(out, d, a)
        store(out, e, b)


@inner_kernel
def move_members(
    rows: np.ndarray,
    width: int,
    members: np.ndarray,
    values: Any,
    first: int,
    end: int,
    change: np.ndarray,
) -> None:
    """Add ``change`` to those rows, times their entry in column ``width`` and any value."""
    stride, step = rows.shape[1], lanes(rows)
    if stride < step:
        for n in range(np.uintp(first), np.uintp(end)):
            i = np.uintp(members[n])
            rows[i, 0] += _entry(values, n) * rows[i, 1] * change[0]
        return
    for d in range(0, stride, 2 * step):
        e = min(d + step, stride - step)
        of_d, of_e = load(change, d), load(change, e)
        for n in range(np.uintp(first), np.uintp(end)):
            at = members[n] * stride
            times = splat(_entry(values, n) * rows[np.uintp(members[n]), np.uintp(width)])
            a, b = fma(times, of_d, load(rows, at + d)), fma(times, of_e, load(rows, at + e))
            store(rows, at + d, a)
            store(rows, at + e, b)


@kernel
def regression_steps(
    gram: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    prior_ratio: np.ndarray,
    noise: np.ndarray,
    relaxation: float,
) -> np.ndarray:
    """Return how far `draw_regression` moves the weights, from a `packed_gram` and gradients."""
    steps = gradients.copy()  # each row becomes a step once its turn has come
    for k in range(len(weights)):
        first = k * (k + 1) // 2
        for earlier in range(k):
            for d in range(weights.shape[1]):
                steps[k, d] -= gram[first + earlier] * steps[earlier, d]
        for d in range(weights.shape[1]):
            old, curvature = weights[k, d], np.float64(gram[first + k])
            new = _redrawn(old, curvature, steps[k, d], prior_ratio[k, d], noise[k, d], relaxation)
            steps[k, d] = new - old
    return steps


@kernel
def _redrawn(
    weight: float, curvature: float, gradient: float, prior: float, noise: float, relaxation: float
) -> float:
    precision = curvature + prior
    mean = (gradient + curvature * weight) / precision
    return mean + relaxation * (mean - weight) + np.sqrt((1 - relaxation**2) / precision) * noise


@kernel
def packed_gram(groups: Groups, weights: np.ndarray, size: int) -> np.ndarray:
    """Return the lower triangle of ``X' diag(weights) X``, row by row.

    ``X`` has a 1 for each pair, and each of its rows has its columns in rising order.
    """
    gram = np.zeros(size * (size + 1) // 2, weights.dtype)
    starts, columns, _ = groups
    for i, weight in enumerate(weights):
        for a in range(starts[i], starts[i + 1]):
            first = np.uintp(columns[a] * (columns[a] + 1) // 2)
            for column in columns[starts[i] : a + 1]:
                gram[first + np.uintp(column)] += weight
    return gram


@kernel
def _entry(values: np.ndarray | None, at: int) -> np.float32:
    if values is None:  # numba settles this as it compiles
        return np.float32(1)
    return values[at]


@kernel
def weighted_sums(
    values: np.ndarray, weights: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int
) -> np.ndarray:
    """Return, for each row, the sum over its pairs of ``values * weights[columns]``."""
    sums = np.zeros((size, 4))  # a run of one row's pairs would otherwise wait for each sum
    for k in range(rows.size):
        sums[np.uintp(rows[k]), np.uintp(k & 3)] += values[k] * weights[np.uintp(columns[k])]
    return sums[:, 0] + sums[:, 1] + sums[:, 2] + sums[:, 3]


@kernel
def outer_at(a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return ``a[rows] * b[columns]``."""
    products = np.empty(rows.size, a.dtype)
    for k in range(rows.size):
        products[k] = a[np.uintp(rows[k])] * b[np.uintp(columns[k])]
    return products


@kernel
def regression_sums(
    groups: np.ndarray,
    values: np.ndarray | None,
    weights: np.ndarray,
    targets: np.ndarray,
    scores: np.ndarray,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's sums of ``weight value^2`` and of ``weight value (target - score)``."""
    curvature, gradient = np.zeros(size), np.zeros(size)
    for k in range(groups.size):
        group, weighted = np.uintp(groups[k]), weights[k] * _entry(values, k)
        curvature[group] += weighted * _entry(values, k)
        gradient[group] += weighted * (targets[k] - scores[k])
    return curvature, gradient


@kernel
def add_by_group(
    total: np.ndarray, groups: np.ndarray, values: np.ndarray | None, amounts: np.ndarray
) -> None:
    """Add ``amounts[groups] * values`` to ``total``."""
    for k in range(groups.size):
        total[k] += amounts[np.uintp(groups[k])] * _entry(values, k)
