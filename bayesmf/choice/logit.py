"""The chance that an item is the next that a user chooses."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesmf.choice import Choices, Interactions, Search, repeats
from bayesmf.choice.network import utilities
from bayesmf.choice.signals import Associations, At, Evidence, bar_for
from bayesmf.choice.traits import Encodings, Traits
from bayesmf.data import Ratings
from bayesmf.kernels import coarse

SHORTLIST, OTHERS = 300, 40
"""So many of a user's most promising items are judged, and about so many stand for all others."""

NEW_SHARE = 0.1
"""Of the items, so many are new in a validation slice. Any more share the chance of that many."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitChoices(Associations, Choices):
    """A multinomial logit over the items that a user has not chosen yet.

    An item's chance is in proportion to the exponential of its utility, which the ``networks``
    find from its signals. For a stranger, without features or dates, it is in proportion to its
    popularity.

    Attributes
    ----------
    networks, blends
        A row of weights for each network, and each one's share of the utility: for
        a user with pairs, and then for a stranger.
    repeat_network
        The weights for a choice between a new item and the user's own.
    repeat_rates
        From `repeats.rates_in`, or None if no training pair was repeated.
    encodings, traits
        For any features. `serving` finds the traits, which are not saved.
    """

    kind = "shortlist logit"

    networks: np.ndarray
    blends: np.ndarray
    repeat_network: np.ndarray
    repeat_rates: np.ndarray | None = None
    threshold: float | None = None
    encodings: Encodings | None = None
    traits: Traits | None = field(default=None, repr=False)

    @property
    def liked_from(self) -> float | None:
        return self.threshold

    @property
    def features(self) -> Encodings:
        return self.encodings or Encodings((), ())

    @property
    def knows_strangers(self) -> bool:
        """Whether any signal but popularity speaks to a user with no pairs."""
        return self.ends is not None or self.encodings is not None

    def serving(self, train: Ratings, *, complete: bool) -> tuple[Self, Interactions]:
        """Catch up with any pairs that are of a new item, or are later than all before."""
        model, live = super().serving(train, complete=complete)
        model, items = model.widened(len(train.items)), live.entries.indices
        if self.repeat_rates is not None and (added := len(train.items) - len(self.repeat_rates)):
            model = replace(model, repeat_rates=np.pad(self.repeat_rates, (0, added)))
        # Sharded ratings have neither dates nor features, which the other branch would lose.
        if complete or self.knows_strangers:
            fresh = model.pairs.count_nonzero(axis=0)[items] == 0
            if self.ends is not None and live.times is not None:
                fresh |= live.times.data > self.ends[-1]
            model = model.caught_up(live) if fresh.any() else model
        elif len(users := np.unique(live.owners[items >= len(self.popularity)])):
            both = sparse.vstack([model.matrix.ones, live[users].chosen], "csr")
            model = model.caught_up(Interactions(both))
        return model.with_traits(train, live)

    def with_traits(self, train: Ratings, live: Interactions) -> tuple[Self, Interactions]:
        """Return the model and the users' pairs, each with what it needs of any features."""
        if self.encodings is None:
            return self, live
        users, items = (self.encodings.design(side, train) for side in ("user", "item"))
        return replace(self, traits=Traits(self.matrix, users, items)), replace(live, traits=users)

    def evidence(self, own: Interactions) -> Evidence:
        found = super().evidence(own)
        if self.threshold is not None:
            found.of_scores("ease of ratings", self.ease(deviations := own.deviations()))
            found.of_scores("neighbours of ratings", deviations @ self.neighbours)
        if self.repeat_rates is not None:
            favourites = own.with_values(np.log(own.frequencies))
            found.of_scores("neighbours of favourites", favourites @ self.neighbours)
        if self.traits is not None:
            self.traits.add_to(found, own)
            found.promise *= self._crowding
        np.maximum(found.promise, 0, out=found.promise)
        found.promise += self._floor
        found.promise[found.taken] = 0
        return found

    def scores(self, own: Interactions, search: Search) -> np.ndarray:
        found = self.evidence(own)
        shortlist = found.promise > bar_for(found.promise, SHORTLIST)
        judged = shortlist | self._sampled
        if search.weights is not None or search.depth > SHORTLIST:
            wanted = found.promise * (1 if search.weights is None else search.weights)
            judged |= wanted > bar_for(wanted, max(search.depth, SHORTLIST))
        judged[found.taken] = False
        rows, items, places = at = At.where(judged)
        signals, strangers = found[at], own.sizes[rows] == 0
        each = np.array([utilities(weights, signals) for weights in self.networks], float)
        utility = np.where(strangers, *(self.blends[::-1] @ each))
        if not self.knows_strangers:
            utility[strangers] = np.log(self.matrix.counts[items[strangers]])
        odds = np.exp(utility.clip(-300, 300)) * self._crowding[items]
        # Horvitz and Thompson's estimate of the total, which no request changes.
        stands_for = self._sampled[items] / self.sampling[items]
        stands_for[shortlist.take(places)] = 1
        totals = np.bincount(rows, odds * stands_for, len(judged))
        chances = found.promise * np.float32(1e-25)  # ties would make sorting them slow
        chances[rows, items], chances[found.taken] = np.maximum(odds / totals[rows], 1e-20), 1
        if search.repeats:
            novel, again = repeats.chances(own, self.repeat_network, self.repeat_rates)
            chances *= novel[:, None]
            chances[found.taken] = again
        return chances

    @cached_property
    def sampling(self) -> np.ndarray:
        """Each item's chance of being drawn to stand for those that are not on a shortlist."""
        weights = np.sqrt(self.matrix.counts)
        return np.minimum(OTHERS * weights / weights.sum(), 1)

    @cached_property
    def _sampled(self) -> np.ndarray:
        """One draw for all users, spread evenly from the rarest items to the commonest."""
        order, drawn = np.argsort(self.sampling, kind="stable"), np.empty(len(self.sampling), bool)
        steps = np.floor(0.5 + self.sampling[order].cumsum(dtype=float))
        drawn[order] = np.diff(steps, prepend=0) > 0
        return drawn

    @cached_property
    def _floor(self) -> np.ndarray:
        """A little promise for every item, which breaks ties."""
        return np.linspace(2e-6, 1e-6, len(self.embedding), dtype=np.float32)

    @cached_property
    def _crowding(self) -> np.ndarray:
        """What each item's odds are multiplied by, so that many new ones flood no list."""
        if self.traits is None or self.traits.items is None:
            return np.ones(len(self.embedding))
        new = self.traits.is_new
        return np.where(
            new, min(NEW_SHARE / (1 - NEW_SHARE) * np.sum(~new) / max(new.sum(), 1), 1), 1
        )

    def rounded(self) -> Self:
        def links(matrix: sparse.csr_array) -> sparse.csr_array:
            matrix = matrix.sorted_indices()
            return Interactions(matrix).with_values(coarse(matrix.data[:, None], 1 / 16).ravel())

        return replace(
            self,
            neighbours=links(self.neighbours),
            successors=None if self.successors is None else links(self.successors),
            embedding=coarse(self.embedding, 1 / 2),
            places=None if self.places is None else coarse(self.places, 1 / 2),
            weights=coarse(self.weights, 1 / 2),
        )
