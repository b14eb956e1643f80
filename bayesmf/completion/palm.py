"""The step of WSNM-PALM, as a PyTensor function."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from bayesmf.completion import singular_values
from bayesmf.completion.descent import Half, Point, Solver
from bayesmf.data import Ratings
from bayesmf.kernels.graph import sampled_dot, sparse_dot

# A Gram matrix cannot tell singular values below this share of the largest from zero.
_RESOLUTION = 1e-7
_TINY = 1e-100  # keeps a factor that has shrunk to zero from dividing by zero

_lock = threading.Lock()  # a compiled function keeps its arguments in itself


def shrink(matrix: Any, thresholds: Any, ridge: Any) -> tuple[Any, Any]:
    """Return a matrix's proximal point, and that point's singular values ``s``.

    The penalty is ``thresholds @ s + ridge / 2 * s @ s``. The thresholds must not descend.
    """
    energy, rotation = pt.linalg.eigh(matrix.T @ matrix)
    old = pt.sqrt(pt.maximum(energy, _TINY))  # smallest first
    new = pt.maximum(old - thresholds[::-1], 0) * (old > _RESOLUTION * old[-1]) / (1 + ridge)
    return matrix @ (rotation * (new / old) @ rotation.T), new[::-1]


@cache
def _compiled_step() -> Callable[..., list[np.ndarray]]:
    """Compile one step for both values of p, which differ only in thresholds and ridges."""
    users, items, values = pt.ivector(), pt.ivector(), pt.dvector()
    left_from, right_from, right = pt.dmatrix(), pt.dmatrix(), pt.dmatrix()
    thresholds, ridges, shares = pt.dmatrix(), pt.dvector(), pt.dvector()

    def update(side: int, block: Any, other: Any, *pairs: Any) -> tuple[Any, ...]:
        lipschitz = pt.maximum(shares[side] * pt.linalg.eigh(other.T @ other)[0][-1], _TINY)
        residual = sampled_dot(block, other, *pairs) - values
        moved = block - sparse_dot(residual, other, *pairs, block.shape[0]) / lipschitz
        return *shrink(moved, thresholds[side] / lipschitz, ridges[side] / lipschitz), lipschitz

    a, a_sigma, a_lipschitz = update(0, left_from, right, users, items)
    b, b_sigma, b_lipschitz = update(1, right_from, a, items, users)
    error = sampled_dot(a, b, users, items) - values
    return pytensor.function(
        [users, items, values, left_from, right_from, right, thresholds, ridges, shares],
        [a, b, a_sigma, b_sigma, a_lipschitz, b_lipschitz, (error**2).sum(), abs(error).sum()],
        mode="NUMBA",
        trust_input=True,
    )


class Palm(Solver):
    """Alternating proximal gradient steps on the two factors."""

    method = "palm"

    def __init__(self, ratings: Ratings, rank: int, p: float) -> None:
        left, values, right = singular_values.filled_svd(ratings, rank)
        self.ratings, self.p = ratings, p
        self.unit, self.weights = singular_values.weigh(ratings, values, p)
        self.start = Point(left * values**p, right * values ** (1 - p))

    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Point:
        data = self.ratings.user_index, self.ratings.item_index, self.ratings.values
        left_from = point.left + momentum * (point.left - last.left)
        right_from = point.right + momentum * (point.right - last.right)
        thresholds, ridges = self._terms(penalty)
        with _lock:
            left, right, *measured = _compiled_step()(
                *data, left_from, right_from, point.right, thresholds, ridges, shares
            )
        sigma = np.array(measured[:2])
        left_lipschitz, right_lipschitz, squares, distances = map(float, measured[2:])
        return Point(
            left,
            right,
            objective=squares / 2 + np.sum(thresholds * sigma) + np.sum(ridges @ sigma**2) / 2,
            train_rmse=np.sqrt(squares / len(self.ratings)),
            train_mae=distances / len(self.ratings),
            rank=np.count_nonzero(sigma, axis=1).min(),
            lipschitz=(left_lipschitz, right_lipschitz),
        )

    def blocks(self, penalty: float, point: Point) -> tuple[Half, Half]:
        def block(factors: np.ndarray, thresholds: np.ndarray, ridge: float) -> Half:
            _, sigma, axes = np.linalg.svd(factors, full_matrices=False)
            # At zero the penalty has a corner, for which a steep ridge stands in.
            slopes = thresholds / np.maximum(sigma, 1e-3 * (sigma[0] or 1)) + ridge
            return Half(factors, axes.T * slopes @ axes)

        # Rotating both sides alike changes neither the product nor the objective.
        rotation = np.linalg.svd(point.left, full_matrices=False).Vh.T
        sides = point.left @ rotation, point.right @ rotation
        users, items = map(block, sides, *self._terms(penalty))
        return users, items

    def _terms(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each side's thresholds, and each side's ridge."""
        strength = self.p * penalty * self.unit
        frobenius = np.array([0.0, self.p != 1 / 2])
        return strength * np.outer(1 - frobenius, self.weights), strength * frobenius
