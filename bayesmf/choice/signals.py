"""The evidence that a user will choose an item, from what other users chose, and when."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from bayesmf import kernels
from bayesmf.choice import Interactions
from bayesmf.choice.ease import ease_weights, most_chosen
from bayesmf.kernels import leading_directions
from bayesmf.runtime import memory
from bayesmf.runtime.threads import blocks, call_all

NEIGHBOURS, PEERS = 50, 150
"""How many of the most similar items an item keeps, and how many such users a user consults."""

WALK = 600, 200
"""A walk goes on from so many users, and then from so many items."""

BROAD, RANK = 16, (0.35, 256)
"""The embedding's leading directions stand for a broad taste. All of them number so many times the
root of the pairs, up to a limit."""

HEAD = 4, 3000
"""EASE's items number so many times the root of the pairs, up to a limit. So its matrix grows no
faster than they do."""

PERIODS, MEMORIES = 200, (1, 4, 16)
"""Time is cut into periods with equal numbers of pairs. Trends fade by e over so many periods."""

RECENCY = 0.7, 3.0
"""A user's pairs fade by e over so many later ones: quickly, and slowly."""

_WINDOW, _DECAY = 10, 0.7
_BYTES_A_PAIR, _BYTES_AN_ITEM = 100, 5000


class At(NamedTuple):
    """Some pairs, in order of row, and their places in a flattened array of users by items."""

    rows: np.ndarray
    items: np.ndarray
    places: np.ndarray

    @classmethod
    def where(cls, mask: np.ndarray) -> Self:
        return cls(*np.divmod(places := np.flatnonzero(mask), mask.shape[1]), places)


class Evidence:
    """The signals of some users.

    ``promise`` is a rough score of every item, by which a few are picked to be judged in full.
    """

    def __init__(self, own: Interactions) -> None:
        self.promise = np.zeros(own.entries.shape, np.float32)
        self.taken = own.owners, own.entries.indices
        self.names: list[str] = []
        self._signals: list[Callable[[At], np.ndarray]] = []

    def add(self, signal: Callable[[At], np.ndarray], *names: str) -> None:
        """Add a function that gives a row for each of these names."""
        self._signals.append(signal)
        self.names += names

    def of_users(self, name: str, values: np.ndarray) -> None:
        self.add(lambda at: values[at.rows], name)

    def of_items(self, name: str, values: np.ndarray) -> None:
        self.add(lambda at: values[at.items], name)

    def of_scores(self, name: str, scores: Any, promise: float = 0) -> None:
        """Take each user's scores of the other items to unit length, and then to a log scale.

        They may be zero or negative, so the scale is linear around zero.
        """
        scores = scores.toarray() if sparse.issparse(scores) else scores
        scores[self.taken] = 0
        scale = 1 / np.maximum(np.sqrt(np.vecdot(scores, scores)), 1e-12)
        if promise:
            self.promise += scores * (promise * scale[:, None])
        self.add(lambda at: np.arcsinh(50 * scale[at.rows] * scores.take(at.places)), name)

    def __getitem__(self, at: At) -> np.ndarray:
        """Return a row for each signal, and a column for each pair."""
        return np.array([row for x in self._signals for row in np.atleast_2d(x(at))], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Associations:
    """How items go together. With ``X`` the 0/1 matrix of pairs, and ``D`` diagonal counts:

    Attributes
    ----------
    pairs
        ``X``, with each pair's period from 1 in place of its 1, or -1 if it has no time.
    ends
        Each period's last time, or None unless the times are of a calendar.
    neighbours
        Each row's largest entries of ``Di^-1/2 X' Du^-1/2 X Di^-1/2``, a weighted cosine.
    embedding, energy
        The leading eigenvectors and eigenvalues of ``A' A``, where ``A = Du^-1/2 X Di^-1/2``.
    head, weights, pivots
        The most chosen items, and `ease_weights` among them.
    successors
        Like ``neighbours``, for the items that a user chose soon after each, or None.
    places
        Unit vectors that embed ``successors`` plus its transpose, or None.
    """

    pairs: sparse.csr_array
    ends: np.ndarray | None = None
    neighbours: sparse.csr_array
    embedding: np.ndarray
    energy: np.ndarray
    head: np.ndarray
    weights: np.ndarray
    pivots: np.ndarray
    successors: sparse.csr_array | None = None
    places: np.ndarray | None = None

    @cached_property
    def matrix(self) -> "Normalised":
        return Normalised(self.pairs)

    def evidence(self, own: Interactions) -> Evidence:
        """Return the signals for users with these pairs."""
        found, chosen, matrix = Evidence(own), own.chosen, self.matrix
        sizes, log_counts = np.maximum(own.sizes, 1), np.log(matrix.counts)
        rare = own.with_values(1 / matrix.spread[chosen.indices])
        found.promise += 0.02 * matrix.counts / np.linalg.norm(matrix.counts)
        found.of_scores("neighbours", chosen @ self.neighbours, promise=1)
        found.of_scores("neighbours of rare items", rare @ self.neighbours)
        for name, links in self._links.items():
            found.of_scores(name, chosen @ links)
        peers = largest(chosen @ matrix.transposed, PEERS)
        found.of_scores("peers", peers.power(2) @ matrix.ones, promise=1)
        found.of_scores("close peers", peers.power(4) @ matrix.ones)
        walk = largest(rare @ matrix.transposed, WALK[0]) @ matrix.scaled
        found.of_scores("walk", walk.toarray() * matrix.spread, promise=0.5)
        found.of_scores("longer walk", largest(walk, WALK[1]) @ self.neighbours)
        found.of_scores("ease", self.ease(chosen), promise=0.5)
        self._add_tastes(found, rare)
        found.of_items("popularity", log_counts)
        for name, values in self._of_items.items():
            found.of_items(name, values)
        found.of_users("activity", np.log(sizes))
        found.of_users("stranger", own.sizes == 0)
        found.of_users("mainstream", chosen @ log_counts / sizes)
        if self.successors is not None:
            self._add_order(found, own)
        if self.ends is not None:
            self._add_calendar(found, own)
        return found

    def ease(self, rows: sparse.csr_array) -> np.ndarray:
        scores = np.zeros(rows.shape, np.float32)
        scores[:, self.head] = rows[:, self.head] @ self.weights
        return scores

    def _add_tastes(self, found: Evidence, rows: sparse.csr_array) -> None:
        """Add the rows' projections onto the embedding, and their cosines with each item."""
        whole, (lengths, scale) = rows @ self.embedding, self._geometry
        tastes = [whole * (np.arange(whole.shape[1]) < k) for k in (BROAD, RANK[1])]

        def signals(at: At) -> np.ndarray:
            products = _products(tastes, self.embedding, at)
            return np.r_[products / lengths[:, at.items], np.arcsinh(products * scale[at.items])]

        found.add(signals, "broad cosine", "cosine", "broad taste", "taste")

    def _add_order(self, found: Evidence, own: Interactions) -> None:
        """Add what follows the user's items, what precedes them, and what goes with the latest."""
        assert self.successors is not None
        places, counts = np.asarray(self.places), self.matrix.counts
        last, late = (own.recency(scale) for scale in RECENCY)
        for name, rows in (("any", own.chosen), ("the late", late), ("the last", last)):
            found.of_scores(f"after {name}", rows @ self.successors, promise=0.5)
            found.of_scores(f"before {name}", rows @ self._predecessors, promise=0.2)
        for name, rows in (("the late", late), ("the last", last)):
            found.of_scores(f"neighbours of {name}", rows @ self.neighbours, promise=0.5)
        found.of_scores("late ease", self.ease(late))
        # What follows a rare item may be a fluke, but so may the lack of a link.
        sure = (late + last) * (np.sqrt(counts) / (counts + 20))
        found.of_scores("after the sure", sure @ self.successors)
        near = largest(sure @ self.successors + sure @ self._predecessors, NEIGHBOURS)
        found.of_scores("two steps on", near @ self.successors, promise=0.5)
        recent = [rows @ places for rows in (own.chosen, late, last)]
        found.add(lambda at: _products(recent, places, at), "place", "late place", "last place")

    def _add_calendar(self, found: Evidence, own: Interactions) -> None:
        """Add what is popular now, and what was when the user was active."""
        assert own.times is not None
        assert self.ends is not None
        counts, ages = self._calendar
        period = np.searchsorted(self.ends, own.times.data).clip(max=len(ages) - 1)
        for span, trend in zip(MEMORIES, self._trends, strict=True):
            found.of_items(f"trend over {span}", np.log(trend + 0.1 / len(trend)))
        found.promise += 0.3 * self._trends[1] / np.linalg.norm(self._trends[1]).clip(1e-12)
        nearness = np.exp(-np.minimum(np.abs(ages - ages[:, None]) / 2, 20))
        for name, weights in (
            ("own", np.isfinite(own.ages)),
            ("last", own.recency(RECENCY[0]).data),
        ):
            active = np.zeros((len(own.sizes), len(ages)), np.float32)
            np.add.at(active, (own.owners, period), weights)
            found.of_scores(f"popular at the {name} times", active @ nearness @ counts, promise=0.3)
        found.of_users("absence", active @ np.log1p(ages) / active.sum(1).clip(1e-12))

    @cached_property
    def _links(self) -> dict[str, sparse.csr_array]:
        links = self.neighbours
        return {
            "close neighbours": links.power(2),
            "shares of neighbours": (links / links.sum(1).clip(1e-12)[:, None]).tocsr(),
            "having them as neighbours": links.T.tocsr(),
        }

    @cached_property
    def _predecessors(self) -> sparse.csr_array:
        assert self.successors is not None
        return self.successors.T.tocsr()

    @cached_property
    def _of_items(self) -> dict[str, np.ndarray]:
        matrix = self.matrix
        activity = np.log(matrix.sizes)
        usual = activity @ matrix.sizes / matrix.sizes.sum()
        return {
            "audience": (activity @ matrix.ones + usual) / (matrix.ones.sum(0) + 1),
            "centrality": np.log(self.neighbours.sum(0) + 0.01),
        }

    @cached_property
    def _geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's length in the broad and the whole embedding, and its projections' scale."""
        lengths = np.array(
            [np.linalg.norm(self.embedding[:, :k], axis=1) for k in (BROAD, RANK[1])]
        )
        scale = self.matrix.spread
        typical = np.linalg.norm(lengths[1] * scale) / np.sqrt(max(len(self.energy), 1))
        return lengths.clip(1e-4), 50 * scale / max(typical, 1e-12)

    @cached_property
    def _calendar(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's pairs in each period, and how many periods' worth of pairs came after it."""
        assert self.ends is not None
        timed, counts = self.pairs.data > 0, np.zeros((len(self.ends), self.pairs.shape[1]), "f")
        np.add.at(counts, (self.pairs.data[timed] - 1, self.pairs.indices[timed]), 1)
        totals = counts.sum(1)
        return counts, PERIODS * (1 - totals.cumsum() / max(totals.sum(), 1)).clip(0)

    @cached_property
    def _trends(self) -> np.ndarray:
        """Each item's share of the latest pairs, for each of `MEMORIES`."""
        counts, ages = self._calendar
        trends = np.exp(-np.minimum(ages / np.array(MEMORIES)[:, None], 30)) @ counts
        return trends / trends.sum(1, keepdims=True).clip(1e-12)

    def caught_up(self, interactions: Interactions) -> Self:
        """Return the associations with these pairs in place of their own.

        Counts, peers and trends follow all the pairs. An item that had none is `_placed` among the
        others, which stay as they were learned.
        """
        pairs, ends = _dated(interactions, self.ends is not None)
        grown = replace(self, pairs=pairs, ends=ends)
        new = np.flatnonzero((interactions.counts > 0) & (self.pairs.count_nonzero(axis=0) == 0))
        return grown._placed(new) if len(new) else grown

    def _placed(self, new: np.ndarray) -> Self:
        """Find what these items would have had. Their neighbours stand in for their successors."""
        matrix, embedding = self.matrix, self.embedding.copy()
        embedding[new] = matrix.transposed[new] @ (matrix.scaled @ embedding) / self.energy
        weighted = matrix.weighted(0.25)
        by_item = weighted.T.tocsr()
        links = _links_of(new, by_item, weighted, self.neighbours)
        # An item's regression on the head is P times their counts, and P = (I - B) diag(P).
        counts = matrix.counts[new]
        joining = new[
            most_chosen(counts * (counts >= matrix.counts[self.head].min(initial=np.inf)), HEAD[1])
        ]
        shares = (by_item[self.head] @ by_item[joining].T).toarray() * matrix.roots[joining]
        shares *= (self.pivots * matrix.roots[self.head])[:, None]
        weights = np.c_[self.weights, shares - self.weights @ shares]
        placed = replace(
            self,
            embedding=embedding,
            neighbours=self.neighbours + links,
            head=np.r_[self.head, joining],
            weights=np.pad(weights, ((0, len(joining)), (0, 0))),
        )
        if self.successors is None or self.places is None:
            return placed
        places, scale = self.places.copy(), self.successors.sum() / self.neighbours.sum()
        places[new] = unit_rows(links[new] @ places)
        return replace(placed, places=places, successors=self.successors + scale * links)

    def widened(self, items: int) -> Self:
        """Return the associations among so many items, of which the last have no pairs."""

        def resized(matrix: Any, rows: int) -> Any:
            if matrix is not None:
                (matrix := matrix.copy()).resize(rows, items)
            return matrix

        if not (added := items - len(self.embedding)):
            return self
        return replace(
            self,
            pairs=resized(self.pairs, self.pairs.shape[0]),
            neighbours=resized(self.neighbours, items),
            successors=resized(self.successors, items),
            embedding=np.pad(self.embedding, ((0, added), (0, 0))),
            places=None if self.places is None else np.pad(self.places, ((0, added), (0, 0))),
        )


class Normalised:
    """``X``, its rows' and columns' counts, of at least 1, and ``A = Du^-1/2 X Di^-1/2``."""

    def __init__(self, pairs: sparse.csr_array) -> None:
        self.ones = Interactions(pairs).chosen
        self.sizes, self.counts = (self.ones.sum(axis).clip(1) for axis in (1, 0))
        self.scaled = self.weighted(0.5)
        self.transposed = self.scaled.T.tocsr()
        self.spread = self.counts**0.4  # a hit says so much less of a user than a rare item does

    @cached_property
    def roots(self) -> np.ndarray:
        """Two of these turn a weighted cosine into a count, whose users' weights average 1."""
        return np.sqrt(self.counts * self.ones.nnz / np.sqrt(self.ones.sum(1)).sum())

    def weighted(self, power: float) -> sparse.csr_array:
        """Return ``Du^-power X Di^-1/2``."""
        by_user = np.repeat(self.sizes**-power, np.diff(self.ones.indptr))
        return Interactions(self.ones).with_values(by_user * self.counts[self.ones.indices] ** -0.5)


def associate(interactions: Interactions, calendar: bool, rng: np.random.Generator) -> Associations:
    """Find the associations in some pairs, whose times are of a ``calendar`` or only an order."""
    pairs, ends = _dated(interactions, calendar)
    # An item that one user chose says nothing in EASE that it does not say as a neighbour.
    counts = interactions.counts
    head = most_chosen(counts * (counts > 1), int(min(HEAD[0] * pairs.nnz**0.5, HEAD[1])))
    size = 4 * len(head) ** 2 + _BYTES_A_PAIR * pairs.nnz + _BYTES_AN_ITEM * len(counts)
    memory.room_for(size, "The model of choices", "Free some memory, or use fewer pairs.")
    matrix = Normalised(pairs)
    weighted = matrix.weighted(0.25)  # so that the busiest users do not drown the others
    neighbours, cosines = _strongest(weighted.T.tocsr(), weighted, matrix, head)
    rank = int(np.clip(RANK[0] * pairs.nnz**0.5, BROAD, RANK[1]))
    steps: list[Callable[[], Any]] = [
        lambda: _ease_from(cosines, matrix, head),
        lambda: _embedded(matrix.scaled, rank, rng),
    ]
    (weights, pivots), (embedding, singular) = call_all(steps)
    successors = places = None
    if interactions.times is not None:
        successors = _successors(interactions, matrix, rng)
        vectors, sizes = _embedded(successors + successors.T, min(rank, RANK[1] // 2), rng)
        places = unit_rows(vectors * np.sqrt(sizes))
    return Associations(
        pairs=pairs,
        ends=ends,
        neighbours=neighbours,
        embedding=embedding,
        energy=singular**2,
        head=head,
        weights=weights,
        pivots=pivots,
        successors=successors,
        places=places,
    )


def _embedded(matrix: Any, rank: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading right singular vectors and values that single precision resolves."""
    _, singular, right = leading_directions(
        lambda x: matrix @ np.float32(x),
        lambda x: matrix.T @ np.float32(x),
        matrix.shape,
        rank,
        rng,
    )
    kept = singular > 0.01 * singular.max(initial=0)
    return np.ascontiguousarray(right[:, kept], np.float32), singular[kept].astype(np.float32)


def _products(vectors: list[np.ndarray], embedding: np.ndarray, at: At) -> np.ndarray:
    """Multiply the users' vectors, at unit length, by those of the items asked for."""
    stacked = np.stack([unit_rows(x) for x in vectors], axis=2)
    each = np.split(at.items, np.searchsorted(at.rows, np.arange(1, len(stacked))))
    return np.vstack([embedding.take(x, 0) @ y for x, y in zip(each, stacked, strict=True)]).T


def _dated(
    interactions: Interactions, calendar: bool
) -> tuple[sparse.csr_array, np.ndarray | None]:
    """Return `Associations.pairs` and `Associations.ends`."""
    pairs, ends = interactions.chosen.astype(np.int16), None
    if calendar and interactions.times is not None:
        timed = ~np.isnan(times := interactions.times.data)
        shares = np.arange(1, PERIODS + 1) / PERIODS
        ends = np.unique(np.quantile(times[timed] if timed.any() else 0, shares, method="lower"))
        pairs.data[:] = np.where(timed, 1 + np.searchsorted(ends, times), -1)
    return pairs, ends


def _ease_from(cosines: np.ndarray, matrix: Normalised, head: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return `ease_weights` for users weighted as in the cosines, which are overwritten.

    One part of an item's ridge follows the counts that a typical pair's user and item have. The
    other follows the item's own count, as dropping inputs out at random would (Steck, 2020).
    """
    sizes, counts = matrix.ones.sum(1, dtype=float), matrix.ones.sum(0, dtype=float)
    cosines *= matrix.roots[head]
    cosines *= matrix.roots[head, None]
    typical = np.sqrt((sizes @ sizes) * (counts @ counts)) / counts.sum()
    return ease_weights(cosines, typical + 0.75 * counts[head])


def _successors(
    interactions: Interactions, matrix: Normalised, rng: np.random.Generator
) -> sparse.csr_array:
    """Count the items that a user chose a few places after each, and normalise as a cosine."""
    # Ties are broken at random, since the pairs are in order of id.
    ages, owners = interactions.ages, interactions.owners
    order = np.lexsort((rng.random(len(ages)), -ages, owners))
    order = order[np.isfinite(ages[order])]
    users, items = owners[order], interactions.entries.indices[order]
    scale, size = matrix.counts**-0.5, len(matrix.counts)
    each = np.arange(len(items), dtype=np.int32)
    before = sparse.csr_array((scale[items], (items, each)), (size, len(items)))
    after = sparse.csr_array((len(items), size), dtype=np.float32)
    for gap in range(1, _WINDOW + 1):
        later = each[gap:][users[gap:] == users[:-gap]]
        weights = _DECAY**gap * scale[items[later]]
        after += sparse.csr_array((weights, (later - gap, items[later])), after.shape)
    return _strongest(before, after, matrix, np.arange(0))[0]


def _strongest(
    left: sparse.csr_array, right: sparse.csr_array, matrix: Normalised, head: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return each row's `NEIGHBOURS` largest products, and all those among the head.

    Near ties go to the commoner item.
    """
    favour = matrix.counts**0.1
    return kernels.products.pruned_product(left, right, keep=NEIGHBOURS, favour=favour, dense=head)


def _links_of(
    new: np.ndarray, by_item: sparse.csr_array, weighted: sparse.csr_array, old: sparse.csr_array
) -> sparse.csr_array:
    """Return the entries that `Associations.neighbours` would have had for these items."""
    size, filled = old.shape[0], np.diff(old.indptr)
    weakest = np.zeros(size, np.float32)
    weakest[filled > 0] = np.minimum.reduceat(old.data, old.indptr[:-1][filled > 0])
    weakest[filled < NEIGHBOURS], weakest[new] = 0, np.inf
    rows, columns = [], []
    for at in blocks(len(new), (1 << 22) // size):
        cosines = by_item[new[at]] @ weighted
        rows.append(largest(cosines, NEIGHBOURS))
        columns.append(_only(cosines, cosines.data > weakest[cosines.indices]))
    place = sparse.eye_array(size, format="csc", dtype=np.float32)[:, new]
    return (place @ sparse.vstack(rows) + (place @ sparse.vstack(columns)).T).tocsr()


def bar_for(scores: np.ndarray, count: int) -> np.ndarray:
    """Return a column that at most ``count`` of each row's scores are above, and is at least 0."""
    if count >= scores.shape[1]:
        return np.zeros((len(scores), 1), scores.dtype)
    return np.partition(scores, -count - 1, axis=1)[:, -count - 1, None].clip(0)


def largest(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Keep at most ``count`` entries of each row. Those that tie for the last place go."""
    bars = np.zeros(len(sizes := np.diff(matrix.indptr)), matrix.dtype)
    for row in np.flatnonzero(sizes > count):
        values = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        bars[row] = np.partition(values, -count - 1)[-count - 1]
    return _only(matrix, matrix.data > bars.repeat(sizes))


def _only(matrix: sparse.csr_array, kept: np.ndarray) -> sparse.csr_array:
    at = np.flatnonzero(kept)
    starts = at.searchsorted(matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[at], matrix.indices[at], starts), matrix.shape)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return the rows at a length of 1, or of 0 if they are no more than rounding errors."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
