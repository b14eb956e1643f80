"""Serves the model of choices that files of format 2 hold. Nothing fits one any more."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import softmax

from bayesmf.choice import Choices, Interactions, Search
from bayesmf.choice.signals import unit_rows


@dataclass(frozen=True, eq=False, kw_only=True)
class EarlierLogit(Choices):
    """A multinomial logit with a tanh layer, over every item that a user has not chosen."""

    kind = "logit"

    head: np.ndarray
    weights: np.ndarray
    neighbours: sparse.csr_array
    embedding: np.ndarray
    counts: np.ndarray
    quality: np.ndarray
    audience: np.ndarray
    unit: float | None = None
    successions: sparse.csr_array | None = None
    direct: np.ndarray
    hidden: np.ndarray
    hidden_bias: np.ndarray
    output: np.ndarray
    threshold: float | None = None

    @property
    def liked_from(self) -> float | None:
        return self.threshold

    def rounded(self) -> Self:
        # An item's mean rating would give its ratings away, where it has few.
        return replace(self, quality=np.zeros_like(self.quality))

    def scores(self, own: Interactions, search: Search) -> np.ndarray:
        signals = np.stack(np.broadcast_arrays(*self._signals(own.among_first(len(self.counts)))))
        units = np.tanh(np.tensordot(self.hidden, signals, 1) + self.hidden_bias[:, None, None])
        trained = np.tensordot(self.direct, signals, 1) + np.tensordot(self.output, units, 1)
        trained[own.sizes == 0] = np.log(np.maximum(self.counts, 1))
        utilities = np.pad(trained, ((0, 0), (0, len(self.popularity) - len(self.counts))))
        # An item that had no pairs is like the less popular half of the others.
        known = np.flatnonzero(self.counts)
        if len(new := np.setdiff1d(np.arange(len(self.popularity)), known)):
            rare = known[self.counts[known] <= np.median(self.counts[known])]
            lead = np.maximum(self.popularity[new] / np.median(self.popularity[rare]), 1)
            utilities[:, new] = np.median(trained[:, rare], axis=1, keepdims=True) + np.log(lead)
        utilities[taken := own.chosen.nonzero()] = np.finfo(np.float32).min / 2
        chances = softmax(utilities, axis=1)
        chances[taken] = 1
        return chances

    def _signals(self, own: Interactions) -> list[np.ndarray]:
        def ease(rows: sparse.csr_array, knee: float) -> np.ndarray:
            scores, linear = np.zeros(rows.shape, np.float32), rows[:, self.head] @ self.weights
            scores[:, self.head] = np.copysign(np.log(1 + np.abs(linear) / knee), linear)
            return scores

        chosen, sizes = own.chosen, np.maximum(own.sizes, 1).astype(np.float32)[:, None]
        taste = chosen.multiply(np.maximum(self.counts, 1) ** -0.5) @ self.embedding
        signals = [
            ease(chosen, 0.03),
            np.log((chosen @ self.neighbours).toarray() / sizes + 1e-3),
            *(unit_rows(taste[:, :k]) @ unit_rows(self.embedding[:, :k]).T for k in (32, 12)),
            log_counts := np.log1p(self.counts),
            self.audience,
            np.log1p(sizes),
            (chosen @ log_counts)[:, None] / sizes,
        ]
        if self.unit is not None:
            signals += ease(own.deviations() / self.unit, 0.03), self.quality
        if self.successions is not None:
            signals += (
                ease(recent := own.recency(8), 0.01),
                np.log((chosen @ self.successions).toarray() / sizes + 3e-4),
                np.log((recent @ self.successions).toarray() + 1e-3),
            )
        return signals
