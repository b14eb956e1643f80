"""Draw rows of factors from their conditional distributions, in single precision.

A row ``x`` is a `conditionals.RowSystem`. Its Gram matrix and linear term ``b`` are
accumulated as one matrix, with the targets as a last column. Factorising that as ``R'R`` leaves
``z = R'^-1 b`` in the last column, and ``x = R^-1 (z + noise)`` is a draw. A row with far fewer
ratings than factors solves a system the size of its ratings instead.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features

from bayesmf.kernels.groups import Groups
from bayesmf.kernels.simd import (
    aligned_zeros,
    fma,
    inner_kernel,
    kernel,
    lanes,
    load,
    prefetch,
    splat,
    store,
    total,
)
from bayesmf.runtime.threads import blocks

_CHUNK = 96  # ratings gathered at a time: they stay in the fastest cache
_AHEAD = 24  # ratings by which fetching from memory leads the arithmetic
_WEAKEST = 1e4  # the most that one rating may outweigh its prior by in `_solve_few`
# The rows of a Gram matrix that are summed at once. Any more would not fit in the registers.
_TILE = 8 if get_host_cpu_features().get("avx512f") else 4


class Targets(NamedTuple):
    """``target ~ Normal(x . design[j] + intercept[j] + extra, 1 / (own[i] other[j] weight))``.

    ``design`` comes from `aligned_zeros`, with at least one spare column. The last three are in
    the order before grouping, and the last two may be empty.
    """

    design: np.ndarray
    intercept: np.ndarray
    own: np.ndarray
    other: np.ndarray
    target: np.ndarray
    extra: np.ndarray
    weight: np.ndarray


class RowPriors(NamedTuple):
    """Row ``i`` has the precision ``scale[i] * precision[component[i]]`` on its factors.

    A bias, which is the last entry of a row, has ``bias_precision[i]``. ``mean[i]`` is the whole
    row's. Each ``precision`` is padded like the Gram matrix.
    """

    precision: np.ndarray
    component: np.ndarray
    scale: np.ndarray
    bias_precision: np.ndarray
    mean: np.ndarray


@kernel
def draw_rows(
    first: int,
    groups: Groups,
    targets: Targets,
    priors: RowPriors,
    rows: np.ndarray,
    noise: np.ndarray,
    relaxation: float,
) -> None:
    """Replace ``len(noise)`` rows from ``first`` on with draws.

    With ``relaxation`` between 0 and 1, a row lands on the far side of its conditional mean from
    where it was (Adler's over-relaxation). The conditional is preserved, and the chain wanders
    back over its own path less.
    """
    width, stride = rows.shape[1], targets.design.shape[1]
    gram, work = aligned_zeros(stride, stride, rows), aligned_zeros(_CHUNK, stride, rows)
    spare, fresh = aligned_zeros(6, stride, rows), np.sqrt(1 - relaxation**2)
    x, few = spare[0], min(_CHUNK, width // 2) if _is_diagonal(priors.precision) else -1
    for i in range(first, first + len(noise)):
        start, count = groups.starts[i], groups.starts[i + 1] - groups.starts[i]
        solved = False
        if count <= few:
            _gather(i, start, count, width, groups, targets, work)
            solved = _solve_few(
                i, priors, work, count, 1 + relaxation, fresh, noise[i - first], gram, spare
            )
        if not solved:
            _start_from_prior(i, priors, gram)
            _add_ratings(i, width, groups, targets, gram, work)
            _factorise(gram, width, x)
            _solve(gram, 1 + relaxation, fresh, noise[i - first], x)
        for d in range(width):
            rows[i, d] = x[d] - relaxation * rows[i, d]


def packed_size(width: int) -> int:
    """Return the size of the upper triangle of a Gram matrix, with the linear term beside it."""
    return width * (width + 3) // 2


@kernel
def sum_rows(first: int, width: int, groups: Groups, targets: Targets, out: np.ndarray) -> None:
    """Write the packed sums of ``len(out)`` rows from ``first`` on."""
    stride = targets.design.shape[1]
    gram, work = aligned_zeros(stride, stride, out), aligned_zeros(_CHUNK, stride, out)
    for i in range(len(out)):
        gram.fill(0)
        _add_ratings(first + i, width, groups, targets, gram, work)
        at = 0
        for d in range(width):
            for e in range(d, width + 1):
                out[i, at] = gram[d, e]
                at += 1


@kernel
def draw_summed_rows(
    sums: np.ndarray, priors: RowPriors, rows: np.ndarray, noise: np.ndarray, relaxation: float
) -> None:
    """Like `draw_rows`, given the total of `sum_rows` over any sets of ratings."""
    width, stride = rows.shape[1], priors.precision.shape[1]
    gram, x = aligned_zeros(stride, stride, rows), aligned_zeros(1, stride, rows)[0]
    for i in range(len(rows)):
        _start_from_prior(i, priors, gram)
        at = 0
        for d in range(width):
            for e in range(d, width + 1):
                gram[d, e] += sums[i, at]
                at += 1
        _factorise(gram, width, x)
        _solve(gram, 1 + relaxation, np.sqrt(1 - relaxation**2), noise[i], x)
        for d in range(width):
            rows[i, d] = x[d] - relaxation * rows[i, d]


@kernel
def step_rows(
    first: int,
    groups: Groups,
    targets: Targets,
    priors: RowPriors,
    starts: np.ndarray,
    ends: np.ndarray,
    noise: np.ndarray,
    inertia: np.ndarray,
    densities: np.ndarray,
) -> None:
    """Fill ``densities`` from row ``first`` on, as `conditionals.Approximation.step` does.

    Unless ``noise`` is empty, the ``ends`` are drawn first.
    """
    width, stride = starts.shape[1], targets.design.shape[1]
    gram, work = aligned_zeros(stride, stride, starts), aligned_zeros(_CHUNK + 2, stride, starts)
    old, new = work[_CHUNK], work[_CHUNK + 1]
    for n in range(len(densities)):
        i, kept = first + n, inertia[first + n]
        _start_from_prior(i, priors, gram)
        density = 0.0
        for d in range(width):
            old[d] = starts[i, d]
        for d in range(width):
            density += old[d] * (gram[d, width] - _dot(gram, d * stride, old) / 2)
        _add_ratings(i, width, groups, targets, gram, work)
        _factorise(gram, width, new)
        for d in range(width):
            gram[d, d] = 1 / new[d]
        if len(noise):
            _solve(gram, 1 - kept, np.sqrt(1 - kept**2), noise[n], new)
            for d in range(width):
                ends[i, d] = new[d] + kept * old[d]
        for d in range(width):
            new[d] = ends[i, d] - kept * old[d]
        for d in range(width):
            gap = _dot(gram, d * stride, new) - (1 - kept) * gram[d, width]
            density += np.log(gram[d, d]) - gap * gap / (1 - kept**2) / 2
            new[d] = 0  # the next row of the root has junk there
        densities[n] = density


@kernel
def _is_diagonal(precisions: np.ndarray) -> bool:
    for k, d, e in np.ndindex(precisions.shape):
        if d != e and precisions[k, d, e] != 0:
            return False
    return True


@inner_kernel
def _add_ratings(
    i: int, width: int, groups: Groups, targets: Targets, gram: np.ndarray, work: np.ndarray
) -> None:
    end = groups.starts[i + 1]
    for first in range(groups.starts[i], end, _CHUNK):
        count = min(_CHUNK, end - first)
        _gather(i, first, count, width, groups, targets, work)
        _add_gram(work, count, width, gram)


@inner_kernel
def _gather(
    i: int, first: int, count: int, width: int, groups: Groups, targets: Targets, work: np.ndarray
) -> None:
    """Write some ratings' regressors and targets into ``work``, in units of their noise."""
    design, intercept, own, other, target, extra, each = targets
    _, columns, positions = groups
    stride, single = design.shape[1], design.dtype.type
    zero = splat(single(0))
    for n in range(count):
        ahead = np.uintp(min(first + n + _AHEAD, len(columns) - 1))
        prefetch(target, positions[ahead])
        prefetch(intercept, columns[ahead])
        prefetch(other, columns[ahead])
        for d in range(0, stride, lanes(design)):
            prefetch(design, columns[ahead] * stride + d)
        j, at = np.uintp(columns[first + n]), positions[first + n]
        weight = np.sqrt(own[i] * other[j] * each[at] if len(each) else own[i] * other[j])
        rest = intercept[j] + extra[at] if len(extra) else intercept[j]
        for d in range(0, stride, lanes(design)):
            row = load(design, np.intp(j) * stride + d)
            store(work, n * stride + d, fma(splat(weight), row, zero))
        work[n, width] = weight * (target[at] - rest)


@inner_kernel
def _solve_few(
    i: int,
    priors: RowPriors,
    regressors: np.ndarray,
    count: int,
    of_mean: float,
    of_noise: float,
    noise: np.ndarray,
    root: np.ndarray,
    spare: np.ndarray,
) -> bool:
    """Like `_solve`, into ``spare[0]``, with an equation for each rating and not for each factor.

    In units of the sds of a diagonal prior, let the regressors be ``Z`` and ``I + Z Z' = L L'``.
    Errors ``r`` move the mean by ``Z' L'^-1 L^-1 r``, and ``I - Z' L'^-1 (L + I)^-1 Z`` is a root
    of the covariance (Andrews, 1968). Return False if the prior is too weak for single precision.
    """
    width, stride, single = len(noise), regressors.shape[1], regressors.dtype.type
    mean, sd, draw, own = spare[0], spare[1], spare[2], spare[3]
    of_errors, of_draw = spare[4], spare[5]
    for d in range(width):
        sd[d] = priors.scale[i] * priors.precision[priors.component[i], d, d]
    sd[width - 1] += priors.bias_precision[i]
    for d in range(width):
        inverse = np.sqrt(sd[d])
        sd[d], mean[d] = single(1) / inverse, priors.mean[i, d] * inverse
    for d in range(width):
        draw[d] = single(of_noise) * noise[d]
    for n in range(count):
        error = regressors[n, width]
        for d in range(stride):
            regressors[n, d] = own[d] = regressors[n, d] * sd[d]
        error, drawn = error - _dot(own, 0, mean), _dot(own, 0, draw)
        left = single(1) + _dot(own, 0, own)
        if not left < _WEAKEST:
            return False
        for m in range(n):
            entry = _dot(regressors, m * stride, own)
            for k in range(m):
                entry -= root[n, k] * root[m, k]
            root[n, m] = entry = entry / root[m, m]
            left -= entry * entry
            error -= entry * of_errors[m]
            drawn -= entry * of_draw[m]
        root[n, n] = pivot = np.sqrt(max(left, single(1)))
        of_errors[n], of_draw[n] = error / pivot, drawn / (pivot + single(1))
    for n in range(count):
        own[n] = of_mean * of_errors[n] - of_draw[n]
    for n in range(count - 1, -1, -1):
        solved = own[n] / root[n, n]
        for m in range(n):
            own[m] -= root[n, m] * solved
        for d in range(0, stride, lanes(draw)):
            store(draw, d, fma(splat(solved), load(regressors, n * stride + d), load(draw, d)))
    for d in range(width):
        mean[d] = sd[d] * (single(of_mean) * mean[d] + draw[d])
    return True


@inner_kernel
def _start_from_prior(i: int, priors: RowPriors, gram: np.ndarray) -> None:
    precision, component, scale, bias_precision, mean = priors
    width, first = mean.shape[1], component[i] * gram.size
    own, zero = splat(scale[i]), splat(gram.dtype.type(0))
    for at in range(0, gram.size, lanes(gram)):
        store(gram, at, fma(own, load(precision, first + at), zero))
    gram[width - 1, width - 1] += bias_precision[i]
    stride, last = gram.shape[1], gram.size - gram.shape[1]  # that row is spare
    for d in range(0, stride, lanes(gram)):
        linear = zero
        for e in range(width):
            linear = fma(splat(mean[i, np.uintp(e)]), load(gram, e * stride + d), linear)
        store(gram, last + d, linear)
    for d in range(width):
        gram[np.uintp(d), np.uintp(width)] = gram[np.uintp(stride - 1), np.uintp(d)]


@inner_kernel
def _add_gram(work: np.ndarray, count: int, width: int, gram: np.ndarray) -> None:
    """Add the upper triangle of ``work[:count].T @ work[:count]``, in register-sized tiles."""
    stride, step, flat = gram.shape[1], lanes(gram), work.reshape(-1)
    for top in range(0, width, _TILE):
        for left in range(top // step * step, stride, step):
            a = b = c = d = e = f = g = h = splat(gram.dtype.type(0))
            for n in range(count):
                row, at = load(work, n * stride + left), np.uintp(n * stride + top)
                a = fma(splat(flat[at]), row, a)
                b = fma(splat(flat[at + np.uintp(1)]), row, b)
                c = fma(splat(flat[at + np.uintp(2)]), row, c)
                d = fma(splat(flat[at + np.uintp(3)]), row, d)
                if _TILE > 4:
                    e = fma(splat(flat[at + np.uintp(4)]), row, e)
                    f = fma(splat(flat[at + np.uintp(5)]), row, f)
                    g = fma(splat(flat[at + np.uintp(6)]), row, g)
                    h = fma(splat(flat[at + np.uintp(7)]), row, h)
            corner = top * stride + left
            _add_tile(gram, corner, (a, b, c, d))
            if _TILE > 4:
                _add_tile(gram, corner + 4 * stride, (e, f, g, h))


@inner_kernel
def _add_tile(gram: np.ndarray, corner: int, rows: tuple[Any, ...]) -> None:
    for row in rows:
        store(gram, corner, fma(splat(gram.dtype.type(1)), row, load(gram, corner)))
        corner += gram.shape[1]


@inner_kernel
def _factorise(gram: np.ndarray, width: int, inverses: np.ndarray) -> None:
    """Overwrite what lies above the diagonal with the Cholesky factor, and the rest with junk.

    ``inverses`` gets one over each entry of the factor's diagonal.
    """
    stride, step, single = gram.shape[1], lanes(gram), gram.dtype.type
    zero, one, flat = splat(single(0)), splat(single(1)), gram.reshape(-1)
    for k in range(width):
        # Rounding must not make a pivot negative, nor a small one blow up the rows below it.
        own, floor = k * stride, single(1e-6) * gram[k, k]
        for d in range(k // step * step, stride, 2 * step):
            e = min(d + step, stride - step)
            a, b, c, g = load(gram, own + d), load(gram, own + e), zero, zero
            for at in range(0, own - stride, 2 * stride):  # four sums overlap in the processor
                x, y = splat(-flat[np.uintp(at + k)]), splat(-flat[np.uintp(at + stride + k)])
                a, b = fma(x, load(gram, at + d), a), fma(x, load(gram, at + e), b)
                c, g = (
                    fma(y, load(gram, at + stride + d), c),
                    fma(y, load(gram, at + stride + e), g),
                )
            a, b = fma(one, a, c), fma(one, b, g)
            if k % 2:
                x, at = splat(-flat[np.uintp(own - stride + k)]), own - stride
                a, b = fma(x, load(gram, at + d), a), fma(x, load(gram, at + e), b)
            if d <= k:
                store(gram, own + d, a)
                inverses[k] = single(1) / np.sqrt(max(flat[np.uintp(own + k)] + floor, floor))
            inverse = splat(inverses[k])
            store(gram, own + d, fma(inverse, a, zero))
            store(gram, own + e, fma(inverse, b, zero))


@inner_kernel
def _solve(
    root: np.ndarray, of_mean: float, of_noise: float, noise: np.ndarray, x: np.ndarray
) -> None:
    """Set ``x = R^-1 (of_mean * z + of_noise * noise)``. It starts as `_factorise`'s inverses."""
    width, stride, single = len(noise), root.shape[1], root.dtype.type
    flat = root.reshape(-1)
    for k in range(width - 1, -1, -1):
        left = single(of_mean) * root[k, width] + single(of_noise) * noise[k]
        for r in range(width - 1, k, -1):
            left -= flat[np.uintp(k * stride + r)] * x[np.uintp(r)]
        x[k] *= left


@inner_kernel
def _dot(matrix: np.ndarray, offset: int, x: np.ndarray) -> float:
    products = splat(x.dtype.type(0))
    for d in range(0, len(x), lanes(x)):
        products = fma(load(matrix, offset + d), load(x, d), products)
    return total(products)


_CACHE_ENTRIES = 1 << 15
_FEW = 1 << 13


def standard_normals(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return draws in single precision, by Box and Muller's transform if there are many."""
    if (size := math.prod(shape)) < _FEW:
        return rng.standard_normal(shape, np.float32)
    out = np.empty(size + size % 2, np.float32)
    for at in blocks(len(out), _CACHE_ENTRIES):
        first, second = both = out[at].reshape(2, -1)
        both[:] = (
            rng.integers(2**64, size=len(first), dtype=np.uint64).view(np.uint32).reshape(2, -1)
        )
        radius = np.sqrt(-2 * np.log((first + 0.5) * 2**-32))
        angle = second * (2 * math.pi * 2**-32)
        np.multiply(radius, np.cos(angle), out=first)
        np.multiply(radius, np.sin(angle), out=second)
    return out[:size].reshape(shape)
