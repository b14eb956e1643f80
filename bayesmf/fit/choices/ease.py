"""Scores that are linear in the items that a user liked (Steck, 2019)."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bayesmf.fit.choices.base import Choices
from bayesmf.fit.choices.interactions import Interactions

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

    def scores(self, interactions: Interactions, users: np.ndarray) -> np.ndarray:
        scores = np.tile(_TIE_BREAK * self.popularity_among(interactions), (len(users), 1))
        liked = interactions[users].liked(self.threshold)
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
