"""Count how items go together, in memory that is bounded for any number of items."""

import numpy as np
from scipy import sparse

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.fit.choices.interactions import Interactions
from bayesmf.fit.choices.signals import PSEUDO_COUNT, Associations, item_means, quality_in
from bayesmf.inference.choices.ease import ease_weights, most_chosen
from bayesmf.ops.sparse_product import pruned_product
from bayesmf.ops.subspace import leading_directions
from bayesmf.runtime import memory
from bayesmf.runtime.threads import call_all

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
    return pruned_product(left, right, keep=NEIGHBOURS, favour=counts**0.1, dense=head)


def _scaled(
    matrix: sparse.csr_array, *, rows: np.ndarray, columns: np.ndarray | None = None
) -> sparse.csr_array:
    values = matrix.data * np.repeat(rows, np.diff(matrix.indptr))
    if columns is not None:
        values *= columns[matrix.indices]
    return sparse.csr_array(
        (values.astype(np.float32), matrix.indices, matrix.indptr), matrix.shape
    )
