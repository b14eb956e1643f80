"""People pick what suits them, so a newcomer is rated higher than its features predict."""

import numpy as np
from scipy.sparse import csr_array

from bayesmf.model.blocks import Side

_PAIRS_A_COLUMN = 10
"""The shift is halved when there are only this many pairs for each of its entries."""


class Audience:
    """Who rated each of some ``examples`` of a side, and the ``shares`` of those rows."""

    def __init__(self, side: Side, examples: np.ndarray, shares: np.ndarray) -> None:
        pairs = (side.facing.index, side.index)
        rated = csr_array((np.ones(len(side.index)), pairs), (side.facing.size, side.size))
        each = shares / np.maximum(side.counts[examples], 1)
        self._weights = csr_array(rated[:, examples] * each, dtype=np.float32)
        self._totals = self._weights.sum(1)

    def shift(self, design: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the row ``d`` that minimises ``sum_ij w_ij (design_i . (errors_j - d))^2``.

        The sum is over rated pairs. Over all pairs, ``d`` would be the mean error, which is zero.
        """
        missed = np.vecdot(design, self._weights @ errors)
        best = np.linalg.lstsq(design.T * self._totals @ design, design.T @ missed, 1e-6)[0]
        return best * self._weights.nnz / (self._weights.nnz + _PAIRS_A_COLUMN * len(best))
