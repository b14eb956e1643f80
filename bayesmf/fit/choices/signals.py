"""The evidence that a user will choose an item, from what other users chose."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesmf.data import Ratings
from bayesmf.fit.choices.interactions import Interactions

type Items = np.ndarray | slice

_ALL = slice(None)

BROAD_DIRECTIONS = 12
"""How many of the embedding's leading directions stand for a broad taste."""

PSEUDO_COUNT = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Associations:
    """How items go together. Each way gives some `signals`.

    Attributes
    ----------
    head, weights
        The most chosen items, and EASE's matrix among them.
    neighbours
        For each item, the share of its users who chose each of the items that go most with it.
    embedding
        The leading right singular vectors of the matrix of pairs, normalised by its counts.
    counts, quality, audience
        Each item's number of pairs, its mean rating in ``unit``s from the overall mean, and the
        mean log number of pairs of its users.
    unit
        The sd of the ratings, or None for pairs alone.
    successions
        Like ``neighbours``, for items that one user chose at nearly the same time, or None
        without times.
    """

    head: np.ndarray
    weights: np.ndarray
    neighbours: sparse.csr_array
    embedding: np.ndarray
    counts: np.ndarray
    quality: np.ndarray
    audience: np.ndarray
    unit: float | None = None
    successions: sparse.csr_array | None = None

    def signals(self, own: Interactions, items: Items = _ALL) -> dict[str, np.ndarray]:
        """Return arrays that broadcast to (user, item), on scales like that of a log chance."""
        chosen, sizes = own.chosen, np.maximum(own.sizes, 1).astype(np.float32)[:, None]
        fame = np.log1p(self.counts)
        taste = chosen @ self._item_tastes

        def shares(rows: sparse.csr_array, links: sparse.csr_array) -> np.ndarray:
            return (rows @ links).toarray()[:, items]

        broad = self._broad_directions[items]
        signals = {
            "ease": self._ease(chosen, 0.03, items),
            "neighbours": np.log(shares(chosen, self.neighbours) / sizes + 1e-3),
            "taste": unit_rows(taste) @ self.directions[items].T,
            "broad_taste": unit_rows(taste[:, :BROAD_DIRECTIONS]) @ broad.T,
            "popularity": fame[items],
            "audience": self.audience[items],
            "activity": np.log1p(sizes),
            "mainstream": (chosen @ fame)[:, None] / sizes,
        }
        if self.unit is not None:
            signals["ease_of_ratings"] = self._ease(own.deviations(self.unit), 0.03, items)
            signals["quality"] = self.quality[items]
        if self.successions is not None:
            recent = own.recency()
            signals["ease_of_recent"] = self._ease(recent, 0.01, items)
            signals["successions"] = np.log(shares(chosen, self.successions) / sizes + 3e-4)
            signals["successions_of_recent"] = np.log(shares(recent, self.successions) + 1e-3)
        return signals

    @cached_property
    def directions(self) -> np.ndarray:
        """A unit vector for each item. Items that the same users choose point the same way."""
        return unit_rows(self.embedding)

    @cached_property
    def _broad_directions(self) -> np.ndarray:
        return unit_rows(self.embedding[:, :BROAD_DIRECTIONS])

    @cached_property
    def _item_tastes(self) -> np.ndarray:
        return self.embedding / np.sqrt(np.maximum(self.counts, 1))[:, None]

    def _ease(self, rows: sparse.csr_array, knee: float, items: Items) -> np.ndarray:
        """Return EASE's scores, which may be negative, on a scale that is a log above the knee."""
        scores = np.zeros(rows.shape, np.float32)
        linear = rows[:, self.head] @ self.weights
        scores[:, self.head] = np.copysign(np.log(1 + np.abs(linear) / knee), linear)
        return scores[:, items]


def quality_in(train: Ratings, unit: float) -> np.ndarray:
    """Return `Associations.quality`."""
    standardised = (train.values - train.values.mean()) / unit
    return item_means(train.item_index, standardised, len(train.items))


def item_means(items: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return each item's mean value, shrunk towards the overall mean."""
    totals = np.bincount(items, values, size) + PSEUDO_COUNT * values.mean()
    return (totals / (np.bincount(items, minlength=size) + PSEUDO_COUNT)).astype(np.float32)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return the rows at a length of 1, or of 0 if they are no more than rounding errors."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
