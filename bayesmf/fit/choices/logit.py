"""The chance that an item is the next that a user chooses."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from bayesmf.fit.choices.base import Choices
from bayesmf.fit.choices.interactions import Interactions
from bayesmf.fit.choices.signals import Associations, Items
from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 14
_RIVALS, _STANDARD_ERRORS = 1500, 5


class Layers(NamedTuple):
    """``utility = direct . z + output . tanh(hidden z + hidden_bias)``, for signals ``z``."""

    direct: np.ndarray
    hidden: np.ndarray
    hidden_bias: np.ndarray
    output: np.ndarray

    @classmethod
    def unpack(cls, vector: np.ndarray, signals: int) -> Self:
        """Cut up a vector of all the weights, in the order of the fields."""
        units = (len(vector) - signals) // (signals + 2)
        direct, hidden, *others = np.split(vector.astype(np.float32), [signals, -2 * units, -units])
        return cls(direct, hidden.reshape(units, signals), *others)

    def apply(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's utility, and its hidden units."""
        units = np.tanh(self.hidden @ signals + self.hidden_bias[:, None])
        return self.direct @ signals + self.output @ units, units


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitChoices(Associations, Choices):
    """A multinomial logit over the items that a user has not chosen yet.

    An item's chance is in proportion to the exponential of its utility under the `Layers`. For a
    user with no history it is in proportion to its popularity. An item that had no pairs in
    training has the median chance of the little-known items, or more if it has since passed them
    in popularity.
    """

    kind = "logit"

    direct: np.ndarray
    hidden: np.ndarray
    hidden_bias: np.ndarray
    output: np.ndarray
    threshold: float | None = None

    @property
    def liked_from(self) -> float | None:
        return self.threshold

    def scores(self, interactions: Interactions, users: np.ndarray) -> np.ndarray:
        own, popularity = interactions[users], self.popularity_among(interactions)
        trained = len(self.popularity)
        utilities = np.empty((len(users), len(popularity)), np.float32)
        utilities[:, :trained] = self._utilities(own.among_first(trained), slice(None))
        new = np.r_[np.flatnonzero(self.popularity == 0), trained : len(popularity)]
        if len(new):
            typical = np.median(utilities[:, self._little_known], axis=1, keepdims=True)
            lead = popularity[new] / np.median(self.popularity[self._little_known])
            utilities[:, new] = typical + np.log(np.maximum(lead, 1))
        taken = own.chosen.nonzero()
        utilities[taken] = np.finfo(np.float32).min / 2  # finite, in case all are taken
        chances = softmax(utilities, axis=1)
        chances[taken] = 1
        return chances

    def ceilings(
        self, interactions: Interactions, users: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Divide by a low estimate of each user's total, from a sample of the rival items."""
        if not np.isin(items, np.flatnonzero(self.popularity)).all():
            return super().ceilings(interactions, users, items)
        share = np.minimum(_RIVALS * self.popularity / self.popularity.sum(), 1)
        share[items] = 1
        rivals = np.flatnonzero(np.random.default_rng(0).random(len(share)) < share)
        own, share = interactions[users].among_first(len(share)), share[rivals]
        odds = softmax(self._utilities(own, rivals).astype(float), axis=1)
        wanted = odds[:, np.searchsorted(rivals, items)]
        odds[own.chosen[:, rivals].nonzero()] = 0
        # Horvitz and Thompson's estimate of a sum, and of its variance.
        total, variance = odds @ (1 / share), odds**2 @ ((1 - share) / share**2)
        least = np.maximum(total - _STANDARD_ERRORS * np.sqrt(variance), odds.sum(1))
        return 1.001 * wanted / np.maximum(least[:, None], wanted)  # scores are rounded

    def _utilities(self, own: Interactions, items: Items) -> np.ndarray:
        signals = np.stack(np.broadcast_arrays(*self.signals(own, items).values()))
        flat = signals.reshape(len(signals), -1)
        layers = Layers(self.direct, self.hidden, self.hidden_bias, self.output)
        parts = [layers.apply(flat[:, at])[0] for at in blocks(flat.shape[1], _CACHE_ENTRIES)]
        utilities = np.concatenate(parts).reshape(signals.shape[1:])
        utilities[own.sizes == 0] = np.log(np.maximum(self.counts[items], 1))
        return utilities

    @cached_property
    def _little_known(self) -> np.ndarray:
        """The less popular half of the items that someone chose."""
        chosen = self.popularity > 0
        return np.flatnonzero(chosen & (self.popularity <= np.median(self.popularity[chosen])))
