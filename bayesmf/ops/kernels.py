"""Products on a list of (row, column) pairs. Their gradients are again among them.

Only the loops are kernels. What prepares their arrays is NumPy when Python calls it, and is
compiled when a graph does.
"""

import numpy as np
from numba.extending import register_jitable

from bayesmf.ops.simd import aligned, aligned_zeros, fma, kernel, lanes, load, splat, store, total


@kernel
def _check(index: np.ndarray, pairs: int, size: int) -> None:
    # Nothing else checks bounds, and users can put any index into a model with `set_data`.
    if index.size != pairs:
        raise ValueError("The arrays that describe the pairs differ in length.")
    outside = False
    for k in range(index.size):
        outside |= (index[k] < 0) | (index[k] >= size)
    if outside:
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
    stride = a.shape[1]
    for k in range(rows.size):
        i, j = rows[k] * stride, columns[k] * stride
        products = splat(a.dtype.type(0))
        for d in range(0, stride, lanes(b)):
            products = fma(load(a, i + d), load(b, j + d), products)
        out[k] = total(products)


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
    stride = b.shape[1]
    for k in range(rows.size):
        i, j = rows[k] * stride, columns[k] * stride
        value = splat(b.dtype.type(values[k]))
        for d in range(0, stride, lanes(b)):
            store(out, i + d, fma(value, load(b, j + d), load(out, i + d)))


@register_jitable
def pair_sum(right: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Return `sparse_dot` with every value 1, without an array of them."""
    return sparse_dot(np.broadcast_to(np.ones(1), rows.shape), right, rows, columns, size)
