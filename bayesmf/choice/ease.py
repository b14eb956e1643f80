"""EASE (Steck, 2019): scores that are linear in the items that a user liked."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bayesmf.choice import Choices, Interactions, Search
from bayesmf.errors import FitError
from bayesmf.runtime import memory
from bayesmf.runtime.threads import blocks, in_parallel, one_blas_thread

MAX_SIDE = 10_000
"""The most rows of the matrix that is inverted: 400 MB."""

_TILE = 512
_TIE_BREAK = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class EaseChoices(Choices):
    """``score = x B`` among the items of ``head``, for a user's 0/1 row ``x`` of liked items.

    Popularity breaks ties, and so ranks for a user who has liked nothing.
    """

    head: np.ndarray
    threshold: float

    @abstractmethod
    def _times_weights(self, rows: sparse.csr_array) -> np.ndarray:
        """Return ``rows @ B``."""

    def scores(self, own: Interactions, search: Search) -> np.ndarray:
        scores = np.tile(_TIE_BREAK * self.popularity, (len(own.sizes), 1))
        liked = own.liked(self.threshold)
        scores[:, self.head] += self._times_weights(liked[:, self.head])
        return scores


@dataclass(frozen=True, eq=False, kw_only=True)
class PrimalEase(EaseChoices):
    """Holds ``B``, which is items by items."""

    kind = "ease"

    weights: np.ndarray

    def _times_weights(self, rows: sparse.csr_array) -> np.ndarray:
        return rows @ self.weights


@dataclass(frozen=True, eq=False, kw_only=True)
class DualEase(EaseChoices):
    """Holds ``X`` and ``K = (X X' + penalty I)^-1``, which is users by users.

    By Woodbury's identity ``B = (H - diag(h)) / (1 - h)``, where ``H = X' K X`` has the diagonal
    ``h``, the leverage.
    """

    kind = "dual ease"

    liked: sparse.csr_array
    inverse: np.ndarray
    leverage: np.ndarray

    def _times_weights(self, rows: sparse.csr_array) -> np.ndarray:
        smoothed = ((rows @ self.liked.T) @ self.inverse) @ self.liked
        return (smoothed - rows.toarray() * self.leverage) / (1 - self.leverage)


def fit_ease(interactions: Interactions, threshold: float, penalty: float) -> EaseChoices:
    """Fit the liked pairs, by inverting the smaller of the items' and the users' Gram matrices."""
    liked = interactions.liked(threshold)
    liked = liked[np.flatnonzero(np.diff(liked.indptr))]
    counts, users = liked.sum(0), liked.shape[0]
    dual = users < np.count_nonzero(counts) and users <= MAX_SIDE
    head = most_chosen(counts, len(counts) if dual else MAX_SIDE)
    liked = liked[:, head]
    memory.room_for(5 * min(liked.shape) ** 2, "EASE", "Free some memory.")
    shared: Any = {"popularity": interactions.popularity, "head": head, "threshold": threshold}
    with one_blas_thread:
        if not dual:
            return PrimalEase(weights=ease_weights(_gram(liked.T.tocsr()), penalty)[0], **shared)
        inverse, by_item = _ridge_inverse(_gram(liked), penalty), liked.T.tocsr()
    leverage = in_parallel(
        lambda at: by_item[at].multiply(by_item[at] @ inverse).sum(1), blocks(len(head), _TILE)
    )
    return DualEase(liked=liked, inverse=inverse, leverage=np.concatenate(leverage), **shared)


def most_chosen(counts: np.ndarray, limit: int) -> np.ndarray:
    """Return, in order of position, at most ``limit`` of the items whose counts are above 0."""
    return np.sort(np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts))])


def ease_weights(gram: np.ndarray, penalty: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``B = I - P / diag(P)`` and ``diag(P)``, with ``P`` the `_ridge_inverse`."""
    weights = _ridge_inverse(gram, penalty)
    weights /= -(pivots := weights.diagonal().copy())
    np.fill_diagonal(weights, 0)
    return weights, pivots


def _ridge_inverse(gram: np.ndarray, penalty: float | np.ndarray) -> np.ndarray:
    """Return ``(gram + diag(penalty))^-1``, in the memory of ``gram``, which is of float32."""
    if not len(gram):
        return gram
    gram[np.diag_indices_from(gram)] += penalty
    factor, failed = lapack.spotrf(gram.T, overwrite_a=True)
    if failed:
        raise FitError("The penalty is too small for these pairs.", "Raise {penalty}.")
    inverse = lapack.spotri(factor, overwrite_c=True)[0].T
    for rows in blocks(len(inverse), _TILE):  # LAPACK fills in one triangle
        inverse[rows, rows] += np.tril(inverse[rows, rows], -1).T
        inverse[rows, rows.stop :] = inverse[rows.stop :, rows].T
    return inverse


def _gram(rows: sparse.csr_array) -> np.ndarray:
    gram, columns = np.empty((rows.shape[0],) * 2, np.float32), rows.T.tocsr()
    in_parallel(lambda at: (rows[at] @ columns).toarray(out=gram[at]), blocks(len(gram), _TILE))
    return gram
