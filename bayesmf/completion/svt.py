"""The step of SVT and WNNM, which thresholds the singular values of the whole matrix."""

import numpy as np

from bayesmf.completion import singular_values
from bayesmf.completion.descent import Half, Point, Solver
from bayesmf.data import Ratings
from bayesmf.kernels.products import sampled_dot


class WholeMatrix(Solver):
    """Proximal gradient steps on a matrix that is kept as its SVD, with the values on the left."""

    method = "proximal gradient"

    def __init__(self, ratings: Ratings, rank: int, weighted: bool) -> None:
        left, values, right = singular_values.filled_svd(ratings, rank)
        self.ratings = ratings
        self.unit, weights = singular_values.weigh(ratings, values, 1)
        self.weights = weights if weighted else np.ones_like(weights)
        self.start = Point(left * values, right)

    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Point:
        lipschitz, thresholds = shares.max(), penalty * self.unit * self.weights
        left = np.hstack([(1 + momentum) * point.left, -momentum * last.left])
        right = np.hstack([point.right, last.right])
        downhill = self._error(left, right)
        downhill /= -lipschitz
        # The last singular vectors are so close that one pass is enough.
        left, values, right = singular_values.refine(
            self.ratings, downhill, left, right, point.right
        )
        values = np.maximum(values - thresholds / lipschitz, 0)
        left = left * values
        error = self._error(left, right)
        squares = error @ error
        return Point(
            left,
            right,
            objective=squares / 2 + thresholds @ values,
            train_rmse=np.sqrt(squares / len(error)),
            train_mae=np.abs(error, out=error).mean(),
            rank=int(np.count_nonzero(values)),
            lipschitz=(lipschitz, lipschitz),
        )

    def blocks(self, penalty: float, point: Point) -> tuple[Half, Half]:
        # A singular value is half the squared length of its two balanced factors.
        roots = np.sqrt(np.linalg.norm(point.left, axis=0))
        ridge = np.diag(penalty * self.unit * self.weights)
        left = point.left / np.where(roots > 0, roots, 1)
        return Half(left, ridge), Half(point.right * roots, ridge)

    def _error(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        error = sampled_dot(left, right, self.ratings.user_index, self.ratings.item_index)
        error -= self.ratings.values
        return error
