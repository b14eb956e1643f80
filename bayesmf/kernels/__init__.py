"""numba kernels, and the PyTensor Ops around them: the loops over ratings.

``kernels.products`` and the like load on first use, so that a saved fit needs no compiler.
"""

from collections.abc import Callable

import lazy_loader
import numpy as np

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, ["graph", "groups", "probit", "products", "simd"]
)


def leading_directions(
    times: Callable[[np.ndarray], np.ndarray],
    transpose_times: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, int],
    rank: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a rough truncated SVD of a matrix that is known only through its products.

    It is left vectors, singular values and right vectors, found by subspace iteration.
    There are at most ``rank`` of each, largest first. Those too small to resolve are left out.
    """
    right = rng.standard_normal((shape[1], min(rank, *shape)))
    for _ in range(3):
        left, _, _ = _thin_svd(times(right))
        right, singular, rotation = _thin_svd(transpose_times(left))
    return left @ rotation, singular, right


def _thin_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decompose a tall matrix through its Gram matrix, which is many times quicker."""
    energy, rotation = np.linalg.eigh(matrix.T @ matrix)
    kept = np.flatnonzero(energy > 1e-10 * energy.max(initial=0))[::-1]
    singular, rotation = np.sqrt(energy[kept]), rotation[:, kept]
    return matrix @ (rotation / singular), singular, rotation


def coarse(rows: np.ndarray, share: float) -> np.ndarray:
    """Round each row to a power of two, below this share of its typical entry's size.

    That leaves few distinct numbers, mostly of zero bits, so that a file of them compresses well.
    """
    size = np.sqrt(np.sum(np.square(rows, dtype=float), -1, keepdims=True) / max(rows.shape[-1], 1))
    step = np.exp2(np.floor(np.log2(np.maximum(share * size, 1e-30))))
    return (np.round(rows / step) * step + 0).astype(rows.dtype)
