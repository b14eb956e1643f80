"""A rough truncated SVD of a sparse matrix, in a few passes over its entries."""

import numpy as np

from bayesmf.ops.kernels import sparse_dot


def leading_directions(
    values: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
    rank: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return left vectors, singular values and right vectors, by subspace iteration.

    There are at most ``rank`` of each, largest first. Those too small to resolve are left out.
    """
    right = rng.standard_normal((shape[1], min(rank, *shape)))
    for _ in range(3):
        left, _, _ = _thin_svd(sparse_dot(values, right, rows, columns, shape[0]))
        right, singular, rotation = _thin_svd(sparse_dot(values, left, columns, rows, shape[1]))
    return left @ rotation, singular, right


def _thin_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decompose a tall matrix through its Gram matrix, which is many times quicker."""
    energy, rotation = np.linalg.eigh(matrix.T @ matrix)
    kept = np.flatnonzero(energy > 1e-12 * energy.max(initial=0))[::-1]
    singular, rotation = np.sqrt(energy[kept]), rotation[:, kept]
    return matrix @ (rotation / singular), singular, rotation
