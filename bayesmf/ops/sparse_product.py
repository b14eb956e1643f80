"""The largest entries of a product of sparse matrices, which is never held whole."""

import numpy as np
from scipy import sparse

from bayesmf.ops.simd import kernel
from bayesmf.runtime.threads import blocks, in_parallel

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
