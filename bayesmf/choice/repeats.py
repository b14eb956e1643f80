"""Whether a user next chooses one of their items again, or any new one."""

import numpy as np
from scipy import sparse

from bayesmf.choice import Interactions
from bayesmf.choice.network import ChoiceSets, utilities

PRIOR_MEANS = np.array([0.0, 1.0, -0.5, 0.0, 0.0, 0.0, 0.0])
"""Of the direct weights, in the order of `_options`. Habits and recent choices come first."""

_PSEUDO_COUNT = 5


def rates_in(interactions: Interactions) -> np.ndarray:
    """Return how often each item's users chose it, on a log scale, less the overall mean."""
    logs, counts = np.log(interactions.frequencies), interactions.counts
    totals = np.bincount(interactions.entries.indices, logs - logs.mean(), len(counts))
    return (totals / (counts + _PSEUDO_COUNT)).astype(np.float32)


def _options(own: Interactions, rates: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the signals of each user's options, and which are pairs.

    Before a user's pairs stands the option of a new item, whose signals are zero.
    """
    counts = own.frequencies
    events = np.bincount(own.owners, counts)[own.owners]
    sizes = own.sizes[own.owners]
    signals = [
        np.ones(len(counts)),
        np.log(counts),
        np.log1p(np.minimum(own.ages, sizes)),
        np.log(events),
        np.log(events / sizes),
        counts / events,
        np.zeros(len(counts)) if rates is None else rates[own.entries.indices],
    ]
    padded = np.insert(np.array(signals, np.float32), own.entries.indptr[:-1], 0, axis=1)
    return padded, padded[0] > 0


def choice_sets(
    own: Interactions, hidden: sparse.csr_array, rates: np.ndarray | None
) -> ChoiceSets:
    """Return the sets of users who each have some ``hidden`` pairs, new or not."""
    signals, is_pair = _options(own, rates)
    again = hidden.toarray()[own.owners, own.entries.indices]
    novel = np.diff(hidden.indptr) - np.bincount(own.owners, again, len(own.sizes))
    chosen = np.insert(np.float32(again), own.entries.indptr[:-1], novel)
    return ChoiceSets(signals, np.ones(len(is_pair), np.float32), chosen, own.sizes + 1)


def chances(
    own: Interactions, weights: np.ndarray, rates: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's chance of choosing a new item, and each pair's of being chosen again."""
    signals, is_pair = _options(own, rates)
    values = utilities(weights, signals)
    odds = np.exp((values[is_pair] - values[~is_pair][own.owners]).clip(-30, 30))
    novel = 1 / (1 + np.bincount(own.owners, odds, len(own.sizes)))
    return novel, odds * novel[own.owners]
