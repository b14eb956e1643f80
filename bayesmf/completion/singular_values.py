"""Singular values of a matrix that is sparse plus low rank, and the weights that they give."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, svd

from bayesmf.data import Ratings
from bayesmf.kernels.products import sparse_dot

_OVERSAMPLING = 10
_PASSES = 8


class Decomposition(NamedTuple):
    """``left * values @ right.T``, with orthonormal columns and the largest value first."""

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray


def refine(
    ratings: Ratings, sparse: np.ndarray, left: np.ndarray, right: np.ndarray, guess: np.ndarray
) -> Decomposition:
    """Improve a guess of the leading right singular vectors, by one pass of subspace iteration.

    The matrix, which is never formed, is ``left @ right.T`` plus ``sparse`` at the rated pairs.
    """
    users, items = ratings.user_index, ratings.item_index
    image = left @ (right.T @ guess) + sparse_dot(sparse, guess, users, items, len(left))
    basis = np.ascontiguousarray(qr(image, mode="economic")[0])
    image = right @ (left.T @ basis) + sparse_dot(sparse, basis, items, users, len(right))
    vectors, values, rotation = svd(image, full_matrices=False)
    return Decomposition(basis @ rotation.T, values, np.ascontiguousarray(vectors))


def filled_svd(ratings: Ratings, rank: int) -> Decomposition:
    """Return the truncated SVD of the matrix of ratings with their mean in its gaps."""
    users, items, mean = len(ratings.users), len(ratings.items), ratings.values.mean()
    parts = ratings.values - mean, np.full((users, 1), mean), np.ones((items, 1))
    width = min(rank + _OVERSAMPLING, users, items)
    # The seed is fixed because this only approximates a deterministic quantity.
    right = np.random.default_rng(0).standard_normal((items, width))
    for _ in range(_PASSES):
        left, values, right = refine(ratings, *parts, right)
    return Decomposition(left[:, :rank].copy(), values[:rank], right[:, :rank].copy())


def weigh(ratings: Ratings, values: np.ndarray, p: float) -> tuple[float, np.ndarray]:
    """Return the lambda that a penalty of 1 stands for, and the weights ``C / (values + eps)``.

    Both are measured against noise, so that a penalty means about the same at any size, density
    and unit of rating.
    """
    users, items = len(ratings.users), len(ratings.items)
    density = len(ratings) / (users * items)
    # The largest singular value that noise as wide as the ratings would have on as many pairs.
    noise = ratings.values.std() * np.sqrt(density) * (np.sqrt(users) + np.sqrt(items))
    return noise * (noise / density) ** (1 - p), 1 / (values / noise + 1e-8)
