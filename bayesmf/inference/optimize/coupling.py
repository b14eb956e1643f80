"""The curvature that a diagonal misses in a prior mean's weights. It only speeds L-BFGS up.

Popular items are rated together, so moving their weights in step has a large effect. The curvature
of column ``t`` is about its diagonal plus ``precision[t] * B @ B.T``, with a few columns in ``B``.
"""

from collections.abc import Callable

import numpy as np

from bayesmf.kernels.subspace import leading_directions
from bayesmf.model.means import Design

DIRECTIONS = 8
"""With this many, L-BFGS needs a third of the iterations on MovieLens. More do not help."""


def directions(design: Design, scale: np.ndarray) -> np.ndarray:
    """Return ``B``, for rows whose precisions are in proportion to ``scale``."""
    root, diagonal = np.sqrt(scale), design.transposed_times(scale, 2)
    size = np.sqrt(diagonal + diagonal.mean())
    _, singular, right = leading_directions(
        lambda x: root * design.times(x / size),
        lambda x: design.transposed_times(root * x) / size,
        (len(root), len(size)),
        DIRECTIONS,
        np.random.default_rng(0),
    )
    return size * right * np.sqrt(np.maximum(singular**2 - 1, 0))


def woodbury(
    basis: np.ndarray, precision: np.ndarray, diagonal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return what the coupling takes off a step that was divided by the diagonal."""
    inner = np.stack([basis.T @ (basis / column[:, None]) for column in diagonal.T])
    inverse = np.linalg.inv(inner + np.eye(basis.shape[1]) / precision[:, None, None])
    return lambda step: basis @ np.einsum("tab,bt->at", inverse, basis.T @ step) / diagonal
