"""The evidence that features give: what users like this one chose, and what is like their items."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.linalg import inv

from bayesmf.choice import Interactions
from bayesmf.choice.signals import Evidence, Normalised
from bayesmf.data import Ratings
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.means import Encoding, Features
from bayesmf.model.parts import Part

PENALTY = 10.0
"""Of both ridge regressions. A label of so many users, or items, is trusted by half."""


@dataclass(frozen=True, eq=False)
class Encodings(Part):
    """How each side's features become numbers, as they do for the PMF models."""

    kind = "encodings"
    user: tuple[Encoding, ...]
    item: tuple[Encoding, ...]

    @classmethod
    def of(cls, train: Ratings) -> Self | None:
        """Return the encodings of the usable features, or None if there are none."""
        found = [Features.of(Side(side, train)) for side in SIDES]
        return cls(*(x.encodings if x else () for x in found)) if any(found) else None

    def design(self, side: str, ratings: Ratings) -> sparse.csr_array | None:
        """Return a 1 and the features of each id, or None. Users end with the unknown one."""
        if not (encodings := getattr(self, side)):
            return None
        rows = Features(encodings).matrix(ratings._features(side), getattr(ratings, f"{side}s"))
        rows.resize(rows.shape[0] + (side == "user"), rows.shape[1])
        return sparse.hstack([np.ones((rows.shape[0], 1)), rows], "csr", np.float32)


class Traits:
    """Ridge regressions of the matrix of pairs ``X`` on each side's design ``F``.

    With ``K = (F'F + penalty)^-1``, a user with the features ``f`` is expected to have the row
    ``f K F' X``. A user with the row ``x`` is expected to have ``x F K F'``, for the items' ``F``.
    """

    def __init__(
        self, matrix: Normalised, users: sparse.csr_array | None, items: sparse.csr_array | None
    ) -> None:
        self.items, self.totals = items, None
        if users is not None:
            active = np.flatnonzero(np.diff(matrix.ones.indptr))
            self.user_gain = _gain(users[active])
            self.totals = (matrix.ones[active].T @ users[active]).tocsr()
            self.usual = matrix.counts / len(active)
        if items is not None:
            self.is_new = matrix.ones.count_nonzero(axis=0) == 0
            known = items[np.flatnonzero(~self.is_new)]
            self.item_gain, self.centre = _gain(known), known.mean(0)
            self.appeal = items @ (self.item_gain @ (np.log(matrix.counts[~self.is_new]) @ known))

    def add_to(self, found: Evidence, own: Interactions) -> None:
        if self.totals is not None:
            expected = np.ascontiguousarray((self.totals @ (own.traits @ self.user_gain).T).T)
            lift = np.log(0.1 + (expected / self.usual).clip(0, 30))
            found.add(lambda at: lift.take(at.places), "lift among the like")
            found.of_scores("popular among the like", expected.clip(0), promise=0.3)
        if self.items is not None:
            profiles = (own.chosen @ self.items) @ self.item_gain
            likeness = np.ascontiguousarray((self.items @ profiles.T).T)
            likeness -= (profiles @ self.centre)[:, None]
            found.of_scores("likeness", likeness, promise=0.5)
            found.promise[:, self.is_new] *= 3  # since they have no other evidence
            found.of_items("appeal", self.appeal)
            found.of_items("new", self.is_new)


def _gain(design: sparse.csr_array) -> np.ndarray:
    """Return ``K``. The first column, of ones, is barely penalised."""
    gram = (design.T @ design.astype(float)).toarray()
    gram[np.diag_indices_from(gram)] += np.r_[1e-3, np.full(len(gram) - 1, PENALTY)]
    return inv(gram, assume_a="pos").astype(np.float32)
