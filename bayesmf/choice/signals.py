"""The evidence that a user will choose an item, from what other users chose."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesmf import kernels
from bayesmf.choice.base import Interactions
from bayesmf.choice.ease import ease_weights, most_chosen
from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.kernels.subspace import leading_directions
from bayesmf.runtime import memory
from bayesmf.runtime.threads import call_all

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


HEAD_SIZES = 2500, 8000
"""The dense block grows with the root of the number of pairs, between these numbers of items."""

NEIGHBOURS = 100
DIRECTIONS = 32
_SUCCESSION_WINDOW, _SUCCESSION_DECAY = 10, 0.8
_BYTES_A_PAIR, _BYTES_AN_ITEM = 100, 4000


def associate(train: Ratings, interactions: Interactions, rng: np.random.Generator) -> Associations:
    """Return the associations in ``interactions``, which are those of ``train``."""
    chosen, sizes, counts = interactions.chosen, interactions.sizes, interactions.counts
    # An item that one user chose says nothing in EASE that it does not say as a neighbour.
    head = most_chosen(counts * (counts > 1), int(np.clip(2.5 * chosen.nnz**0.5, *HEAD_SIZES)))
    size = 4 * len(head) ** 2 + _BYTES_A_PAIR * chosen.nnz + _BYTES_AN_ITEM * len(counts)
    memory.room_for(size, "The model of choices", "Free some memory, or use fewer pairs.")
    gram, neighbours = _co_occurrence(interactions, head)
    weights, embedding = call_all(
        [
            lambda: ease_weights(gram, _penalty(interactions)[head]),
            lambda: _embedding(interactions, rng),
        ]
    )
    activity = np.log(np.maximum(sizes, 1))
    unit = float(train.values.std()) or 1.0
    return Associations(
        head=head,
        weights=weights,
        neighbours=neighbours,
        embedding=embedding,
        counts=counts.astype(np.float32),
        quality=quality_in(train, unit),
        audience=item_means(chosen.indices, np.repeat(activity, sizes), len(counts)),
        unit=unit if has_values(train) else None,
        successions=None if train.times is None else _successions(train, train.times, rng),
    )


def _co_occurrence(
    interactions: Interactions, head: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return ``X' W X`` among the head, and each item's neighbours.

    A user's weight is ``1 / sqrt(their pairs)``, so that the busiest do not drown the others. The
    weights average 1 over the pairs.
    """
    sizes, counts = interactions.sizes, interactions.counts
    weights = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes)
    by_item = interactions.chosen.T.tocsr()
    kept, gram = _strongest(by_item, interactions.holding(weights / weights.mean()), counts, head)
    return gram, _scaled(kept, rows=1 / (counts + PSEUDO_COUNT))


def _penalty(interactions: Interactions) -> np.ndarray:
    """Return each item's ridge.

    One part follows the counts that a typical pair's user and item have. The other follows the
    item's own count, as dropping inputs out at random would (Steck, 2020).
    """
    sizes, counts = interactions.sizes.astype(float), interactions.counts.astype(float)
    typical = np.sqrt((sizes @ sizes) * (counts @ counts)) / counts.sum()
    return typical + 0.75 * counts


def _embedding(interactions: Interactions, rng: np.random.Generator) -> np.ndarray:
    rows, columns = (np.maximum(x, 1) ** -0.5 for x in (interactions.sizes, interactions.counts))
    matrix = _scaled(interactions.chosen, rows=rows, columns=columns)
    _, _, right = leading_directions(
        lambda x: matrix @ x, lambda x: matrix.T @ x, matrix.shape, DIRECTIONS, rng
    )
    return right.astype(np.float32)


def _successions(train: Ratings, times: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
    """Count the items that a user chose a few places apart, in either order."""
    # Ties are broken at random, since a file's order is often that of its ids.
    order = np.lexsort((rng.random(len(train)), times, train.user_index))
    order = order[~np.isnan(times[order])]
    users, items, size = train.user_index[order], train.item_index[order], len(train.items)
    near = sparse.csr_array((size, size), dtype=np.float32)
    for gap in range(1, _SUCCESSION_WINDOW + 1):
        same = users[gap:] == users[:-gap]
        weights = np.full(same.sum(), _SUCCESSION_DECAY**gap, np.float32)
        near += sparse.csr_array((weights, (items[:-gap][same], items[gap:][same])), near.shape)
    near = near + near.T
    totals = near.sum(1)
    kept, _ = _strongest(sparse.eye_array(size, format="csr"), near, totals, np.empty(0, int))
    return _scaled(kept, rows=1 / (totals + PSEUDO_COUNT))


def _strongest(
    left: sparse.csr_array, right: sparse.csr_array, counts: np.ndarray, head: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return each row's `NEIGHBOURS` largest products, with near ties going to the commoner item.

    All the products among the head come second.
    """
    return kernels.products.pruned_product(
        left, right, keep=NEIGHBOURS, favour=counts**0.1, dense=head
    )


def _scaled(
    matrix: sparse.csr_array, *, rows: np.ndarray, columns: np.ndarray | None = None
) -> sparse.csr_array:
    values = matrix.data * np.repeat(rows, np.diff(matrix.indptr))
    if columns is not None:
        values *= columns[matrix.indices]
    return sparse.csr_array(
        (values.astype(np.float32), matrix.indices, matrix.indptr), matrix.shape
    )
