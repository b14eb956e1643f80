"""The evidence that a user will choose an item, from what other users chose."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesmf import kernels
from bayesmf.choice import Interactions
from bayesmf.choice.ease import ease_weights, most_chosen
from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.kernels import leading_directions
from bayesmf.runtime import memory
from bayesmf.runtime.threads import call_all

HEAD_SIZES = 2500, 8000
"""The dense block grows with the root of the number of pairs, between these numbers of items."""

DIRECTIONS, BROAD_DIRECTIONS = 32, 12
"""The embedding's rank, and how many of its leading directions stand for a broad taste."""

NEIGHBOURS = 100
_PSEUDO_COUNT = 5
_SUCCESSION_WINDOW, _SUCCESSION_DECAY = 10, 0.8
_BYTES_A_PAIR, _BYTES_AN_ITEM = 100, 4000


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

    def signals(self, own: Interactions, items: np.ndarray | slice) -> dict[str, np.ndarray]:
        """Return arrays that broadcast to (user, item), on scales like that of a log chance."""

        def ease(rows: sparse.csr_array, knee: float) -> np.ndarray:
            # Its scores may be negative, so their scale is a log only above the knee.
            scores, linear = np.zeros(rows.shape, np.float32), rows[:, self.head] @ self.weights
            scores[:, self.head] = np.copysign(np.log(1 + np.abs(linear) / knee), linear)
            return scores[:, items]

        def shares(rows: sparse.csr_array, links: sparse.csr_array) -> np.ndarray:
            return (rows @ links).toarray()[:, items]

        chosen, sizes = own.chosen, np.maximum(own.sizes, 1).astype(np.float32)[:, None]
        tastes, directions, broad = self._geometry
        taste, log_counts = chosen @ tastes, np.log1p(self.counts)
        signals = {
            "ease": ease(chosen, 0.03),
            "neighbours": np.log(shares(chosen, self.neighbours) / sizes + 1e-3),
            "taste": _unit_rows(taste) @ directions[items].T,
            "broad_taste": _unit_rows(taste[:, :BROAD_DIRECTIONS]) @ broad[items].T,
            "popularity": log_counts[items],
            "audience": self.audience[items],
            "activity": np.log1p(sizes),
            "mainstream": (chosen @ log_counts)[:, None] / sizes,
        }
        if self.unit is not None:
            signals["ease_of_ratings"] = ease(own.deviations(self.unit), 0.03)
            signals["quality"] = self.quality[items]
        if self.successions is not None:
            recent = own.recency()
            signals["ease_of_recent"] = ease(recent, 0.01)
            signals["successions"] = np.log(shares(chosen, self.successions) / sizes + 3e-4)
            signals["successions_of_recent"] = np.log(shares(recent, self.successions) + 1e-3)
        return signals

    @cached_property
    def _geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What each item adds to a user's taste, its direction, and its broad direction."""
        rows = self.embedding
        tastes = rows / np.sqrt(np.maximum(self.counts, 1))[:, None]
        return tastes, _unit_rows(rows), _unit_rows(rows[:, :BROAD_DIRECTIONS])


def associate(train: Ratings, interactions: Interactions, rng: np.random.Generator) -> Associations:
    """Return the associations in ``interactions``, which are those of ``train``."""
    chosen, sizes, counts = interactions.chosen, interactions.sizes, interactions.counts
    # An item that one user chose says nothing in EASE that it does not say as a neighbour.
    head = most_chosen(counts * (counts > 1), int(np.clip(2.5 * chosen.nnz**0.5, *HEAD_SIZES)))
    size = 4 * len(head) ** 2 + _BYTES_A_PAIR * chosen.nnz + _BYTES_AN_ITEM * len(counts)
    memory.room_for(size, "The model of choices", "Free some memory, or use fewer pairs.")
    neighbours, gram = _co_occurrence(interactions, head)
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
        audience=_item_means(chosen.indices, np.repeat(activity, sizes), len(counts)),
        unit=unit if has_values(train) else None,
        successions=None if train.times is None else _successions(train, train.times, rng),
    )


def quality_in(train: Ratings, unit: float) -> np.ndarray:
    """Return `Associations.quality`."""
    standardised = (train.values - train.values.mean()) / unit
    return _item_means(train.item_index, standardised, len(train.items))


def _item_means(items: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return each item's mean value, shrunk towards the overall mean."""
    totals = np.bincount(items, values, size) + _PSEUDO_COUNT * values.mean()
    return (totals / (np.bincount(items, minlength=size) + _PSEUDO_COUNT)).astype(np.float32)


def _co_occurrence(
    interactions: Interactions, head: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return each item's neighbours, and ``X' W X`` among the head.

    A user's weight is ``1 / sqrt(their pairs)``, so that the busiest do not drown the others. The
    weights average 1 over the pairs.
    """
    weights = np.repeat(interactions.sizes, interactions.sizes) ** -0.5
    weighted = interactions.with_values(weights / weights.mean())
    return _strongest_shares(interactions.chosen.T.tocsr(), weighted, interactions.counts, head)


def _penalty(interactions: Interactions) -> np.ndarray:
    """Return each item's ridge.

    One part follows the counts that a typical pair's user and item have. The other follows the
    item's own count, as dropping inputs out at random would (Steck, 2020).
    """
    sizes, counts = interactions.sizes.astype(float), interactions.counts.astype(float)
    typical = np.sqrt((sizes @ sizes) * (counts @ counts)) / counts.sum()
    return typical + 0.75 * counts


def _embedding(interactions: Interactions, rng: np.random.Generator) -> np.ndarray:
    sizes, counts = interactions.sizes, interactions.counts[interactions.entries.indices]
    matrix = interactions.with_values(np.repeat(sizes, sizes) ** -0.5 * counts**-0.5)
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
    return _strongest_shares(sparse.eye_array(size, format="csr"), near, near.sum(1), np.arange(0))[
        0
    ]


def _strongest_shares(
    left: sparse.csr_array, right: sparse.csr_array, counts: np.ndarray, head: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return each row's `NEIGHBOURS` largest products, as shares of its count.

    Near ties go to the commoner item. All the products among the head come second.
    """
    kept, dense = kernels.products.pruned_product(
        left, right, keep=NEIGHBOURS, favour=counts**0.1, dense=head
    )
    shares = kept.data * np.repeat(1 / (counts + _PSEUDO_COUNT), np.diff(kept.indptr))
    kept.data = shares.astype(np.float32)
    return kept, dense


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return the rows at a length of 1, or of 0 if they are no more than rounding errors."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
