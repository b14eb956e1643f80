"""Products of sparse matrices, most of them given as a list of (row, column) pairs.

Only the loops are kernels. What prepares their arrays is NumPy when Python calls it, and is
compiled when a graph does. Ratings are in order of user, so the loops can mostly take four pairs
with one fetch of that user's row.
"""

import numpy as np
from numba.extending import register_jitable
from scipy import sparse

from bayesmf.kernels.simd import (
    aligned,
    aligned_zeros,
    fma,
    kernel,
    lanes,
    load,
    splat,
    store,
    total,
)
from bayesmf.runtime.threads import blocks, in_parallel


@kernel
def _check(index: np.ndarray, pairs: int, size: int) -> None:
    # Nothing else checks bounds, and users can put any index into a model with `set_data`.
    if index.size != pairs:
        raise ValueError("The arrays that describe the pairs differ in length.")
    if not pairs:
        return
    low = high = index[0]
    for k in range(index.size):
        low, high = min(low, index[k]), max(high, index[k])
    if low < 0 or high >= size:
        raise IndexError("A user or item index is out of range.")


@register_jitable
def sampled_dot(
    left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return ``(left @ right.T)[rows, columns]`` without forming the product."""
    _check(rows, rows.size, left.shape[0])
    _check(columns, rows.size, right.shape[0])
    if left.shape[1] != right.shape[1]:
        raise ValueError("The two factor matrices differ in width.")
    out = np.empty(rows.size, dtype=left.dtype)
    _sample(aligned(left), aligned(right), rows, columns, out)
    return out


@kernel
def _sample(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    stride, zero, k = a.shape[1], splat(a.dtype.type(0)), 0
    while k < rows.size:
        i, j = rows[k] * stride, columns[k] * stride
        p = q = r = s = zero
        if k + 3 < rows.size and rows[k] == rows[k + 1] == rows[k + 2] == rows[k + 3]:
            j1, j2, j3 = columns[k + 1] * stride, columns[k + 2] * stride, columns[k + 3] * stride
            for d in range(0, stride, lanes(b)):
                x = load(a, i + d)
                p, q = fma(x, load(b, j + d), p), fma(x, load(b, j1 + d), q)
                r, s = fma(x, load(b, j2 + d), r), fma(x, load(b, j3 + d), s)
            out[k], out[k + 1], out[k + 2], out[k + 3] = total(p), total(q), total(r), total(s)
            k += 4
        else:
            for d in range(0, stride, lanes(b)):
                p = fma(load(a, i + d), load(b, j + d), p)
            out[k] = total(p)
            k += 1


@register_jitable
def sparse_dot(
    values: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int
) -> np.ndarray:
    """Return ``S @ right``, where ``S`` has ``size`` rows and ``S[rows, columns] = values``."""
    _check(rows, values.size, size)
    _check(columns, values.size, right.shape[0])
    out = aligned_zeros(size, right.shape[1], right)
    _scatter(values, aligned(right), rows, columns, out)
    return out[:, : right.shape[1]].copy()


@kernel
def _scatter(
    values: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    stride, own, k = b.shape[1], b.dtype.type, 0
    while k < rows.size:
        i, j, p = rows[k] * stride, columns[k] * stride, splat(own(values[k]))
        if k + 3 < rows.size and rows[k] == rows[k + 1] == rows[k + 2] == rows[k + 3]:
            j1, j2, j3 = columns[k + 1] * stride, columns[k + 2] * stride, columns[k + 3] * stride
            q, r, s = own(values[k + 1]), own(values[k + 2]), own(values[k + 3])
            for d in range(0, stride, lanes(b)):
                x = fma(splat(q), load(b, j1 + d), fma(p, load(b, j + d), load(out, i + d)))
                x = fma(splat(s), load(b, j3 + d), fma(splat(r), load(b, j2 + d), x))
                store(out, i + d, x)
            k += 4
        elif k + 3 < rows.size and columns[k] == columns[k + 1] == columns[k + 2] == columns[k + 3]:
            i1, i2, i3 = rows[k + 1] * stride, rows[k + 2] * stride, rows[k + 3] * stride
            q, r, s = own(values[k + 1]), own(values[k + 2]), own(values[k + 3])
            for d in range(0, stride, lanes(b)):
                x = load(b, j + d)
                store(out, i + d, fma(p, x, load(out, i + d)))
                store(out, i1 + d, fma(splat(q), x, load(out, i1 + d)))
                store(out, i2 + d, fma(splat(r), x, load(out, i2 + d)))
                store(out, i3 + d, fma(splat(s), x, load(out, i3 + d)))
            k += 4
        else:
            for d in range(0, stride, lanes(b)):
                store(out, i + d, fma(p, load(b, j + d), load(out, i + d)))
            k += 1


@register_jitable
def pair_sum(right: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Return `sparse_dot` with every value 1, without an array of them."""
    return sparse_dot(np.broadcast_to(np.ones(1), rows.shape), right, rows, columns, size)


type _Rows = tuple[np.ndarray, np.ndarray, np.ndarray]

_ROWS_A_TASK = 256


def pruned_product(
    left: sparse.csr_array,
    right: sparse.csr_array,
    *,
    keep: int,
    favour: np.ndarray,
    dense: np.ndarray,
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return two parts of the square matrix ``left @ right``, whose factors have positive entries.

    The first has the ``keep`` entries of each row that are largest once multiplied by their
    column's ``favour``. The second is the block whose rows and columns are ``dense``.
    """
    size = len(favour)
    block, slot = np.zeros((len(dense),) * 2, np.float32), np.full(size, -1)
    slot[dense] = np.arange(len(dense))
    columns, values = np.zeros((size, keep), np.int32), np.zeros((size, keep), np.float32)
    shared = _rows(left), _rows(right), favour.astype(np.float32), slot, block, columns, values
    in_parallel(lambda at: _multiply(at.start, at.stop, *shared), blocks(size, _ROWS_A_TASK))
    filled = values > 0
    starts = np.r_[0, filled.sum(1).cumsum()].astype(np.int32 if filled.size < 2**31 else np.int64)
    return sparse.csr_array((values[filled], columns[filled], starts), (size, size)), block


def _rows(matrix: sparse.csr_array) -> _Rows:
    # Unsigned indices spare numba a test for negative ones.
    starts, indices = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32)
    return starts, indices, matrix.data.astype(np.float32)


@kernel
def _multiply(
    start: int,
    stop: int,
    left: _Rows,
    right: _Rows,
    favour: np.ndarray,
    slot: np.ndarray,
    block: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    (starts, inners, scales), (inner_starts, indices, entries) = left, right
    sums, touched = np.zeros(favour.size, np.float32), np.empty(favour.size + 1, np.uint32)
    for row in range(start, stop):
        count = np.uint64(0)
        for k in range(starts[row], starts[row + 1]):
            inner, scale = inners[k], scales[k]
            for at in range(inner_starts[inner], inner_starts[inner + 1]):
                column = indices[at]
                touched[count] = column
                count += np.uint64(sums[column] == 0)
                sums[column] += scale * entries[at]
        strengths = np.zeros(columns.shape[1], np.float32)
        for column in touched[:count]:
            value, sums[column] = sums[column], 0
            if slot[row] >= 0 and slot[column] >= 0:
                block[slot[row], slot[column]] = value
            strength = value * favour[column]
            if strength > strengths[0]:
                place = _replace_least(strengths, columns[row], values[row], strength)
                strengths[place], columns[row, place], values[row, place] = strength, column, value


@kernel
def _replace_least(keys: np.ndarray, columns: np.ndarray, values: np.ndarray, key: float) -> int:
    """Drop the root of a min-heap, and return the place that is left free for ``key``."""
    place, child = 0, 1
    while child < keys.size:
        if child + 1 < keys.size and keys[child + 1] < keys[child]:
            child += 1
        if keys[child] >= key:
            break
        keys[place], columns[place], values[place] = keys[child], columns[child], values[child]
        place, child = child, 2 * child + 1
    return place
