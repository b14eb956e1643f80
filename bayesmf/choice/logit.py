"""The chance that an item is the next that a user chooses, learned on validation slices."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import softmax

from bayesmf.choice import Choices, Interactions, shape_of
from bayesmf.choice.signals import Associations, associate
from bayesmf.data import Ratings, splits
from bayesmf.runtime.threads import blocks, call_all, in_parallel, one_blas_thread

HIDDEN_SHARE, HIDDEN_PAIRS = 0.15, 30_000
"""Users, and then slices, are added until about so many pairs are hidden."""

MOST_USERS, MOST_SLICES = 5000, 3

SET_SIZE = 100
"""About how many items are drawn for a user's choice set."""

PRIOR_MEANS = {"ease": 1.0, "neighbours": 0.2, "taste": 1.0, "popularity": 0.6}
"""The direct weights that hold when there are too few pairs to learn from. The others are 0."""

PRECISION = 30.0
"""Of the Gaussian prior on each weight, for standardised signals."""

UNITS, ITERATIONS = 8, 80
_RIVALS, _STANDARD_ERRORS = 1500, 5
_CACHE_ENTRIES, _BLOCK_ENTRIES, _PIECES = 1 << 14, 1 << 19, 4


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

    def _utilities(self, own: Interactions, items: np.ndarray | slice) -> np.ndarray:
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


class ChoiceSets(NamedTuple):
    """A column for each item that some users could have chosen, and the ``sizes`` of their sets.

    ``inclusion`` is the chance that the item had of being drawn, were it not chosen.
    """

    signals: np.ndarray
    inclusion: np.ndarray
    chosen: np.ndarray
    sizes: np.ndarray

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))

    @property
    def choices(self) -> np.ndarray:
        """How many items were chosen from each set."""
        return np.add.reduceat(self.chosen, self.sizes.cumsum() - self.sizes, dtype=np.float32)


class Learned(NamedTuple):
    """``history`` has the loss at each iteration, and ``hidden`` counts the validation pairs.

    ``share`` is that of the users who were learned from.
    """

    choices: LogitChoices
    history: pd.DataFrame
    hidden: int
    share: float = 1.0


def fit_choices(train: Ratings, threshold: float | None, rng: np.random.Generator) -> Learned:
    """Weigh the signals on validation slices, and then find them again from all the pairs."""
    with one_blas_thread:
        sets = [block for block in _validation_sets(train, rng) if len(block.sizes)]
        interactions = Interactions.of(train)
        associations = associate(train, interactions, rng)
        names = associations.signals(interactions[np.zeros(1, int)], slice(None))
        prior = np.array([PRIOR_MEANS.get(name, 0.0) for name in names])
        layers, losses = _posterior_mode(sets, prior, rng)
    shared = {field.name: getattr(associations, field.name) for field in fields(associations)}
    choices = LogitChoices(
        popularity=interactions.popularity, threshold=threshold, **shared, **layers._asdict()
    )
    history = pd.DataFrame({"iteration": np.arange(len(losses)) + 1, "loss": np.array(losses)})
    return Learned(choices, history, sum(int(block.chosen.sum()) for block in sets))


def _validation_sets(train: Ratings, rng: np.random.Generator) -> Iterator[ChoiceSets]:
    """Yield blocks of choice sets. There are none if no user has two pairs."""
    total = 0
    for _ in range(MOST_SLICES):
        rest, hidden = _hide(train, rng)
        if hidden.nnz:
            yield from _sets_of_slice(rest, hidden, rng)
        if (total := total + hidden.nnz) > 0.9 * HIDDEN_PAIRS:
            return


def _hide(train: Ratings, rng: np.random.Generator) -> tuple[Ratings, sparse.csr_array]:
    """Hide a share of some users' pairs, withheld ones included. Return the rest, and those.

    Lists serve both to fill gaps and to foresee. So where there are times, a third of the users
    lose their latest pairs, and the others lose pairs at random.
    """
    users = np.r_[train.user_index, train.withheld_user_index]
    items = np.r_[train.item_index, train.withheld_item_index]
    order = rng.random(len(users))
    if train.times is not None:
        foreseen = np.flatnonzero((rng.random(len(train.users)) < 1 / 3)[train.user_index])
        foreseen = foreseen[~np.isnan(train.times[foreseen])]
        order[foreseen] += 1 + np.unique(train.times[foreseen], return_inverse=True)[1]
    held = splits.last_of_each_user(users, np.argsort(order), HIDDEN_SHARE, rng)
    held[0] &= not held[: len(train)].all()  # some rating must be left
    quota = np.bincount(users[held], minlength=len(train.users))
    queue = rng.permutation(np.flatnonzero(quota))[:MOST_USERS]
    held &= np.isin(users, queue[quota[queue].cumsum() - quota[queue] < HIDDEN_PAIRS])
    rated, withheld = np.split(held, [len(train)])
    rest = replace(
        splits.take(train, np.flatnonzero(~rated), compact=False),
        withheld_user_index=train.withheld_user_index[~withheld],
        withheld_item_index=train.withheld_item_index[~withheld],
    )
    return rest, sparse.csr_array((held[held], (users[held], items[held])), shape_of(train))


def _sets_of_slice(
    rest: Ratings, hidden: sparse.csr_array, rng: np.random.Generator
) -> list[ChoiceSets]:
    """Give each user a choice set: their hidden items, and a draw of promising rivals."""
    interactions = Interactions.of(rest)
    associations = associate(rest, interactions, rng)
    counts = associations.counts + 1

    def draw(users: np.ndarray, rng: np.random.Generator) -> ChoiceSets:
        signals = associations.signals(own := interactions[users], slice(None))
        promise = np.expm1(np.maximum(signals["ease"], 0)) + np.exp(signals["neighbours"])
        promise = promise / promise.sum(1, keepdims=True) + counts / (2 * counts.sum())
        promise[own.chosen.nonzero()] = 0
        # An item whose every pair is hidden is known only because it was chosen.
        promise[:, associations.counts == 0] = 0
        inclusion = SET_SIZE * promise / promise.sum(1, keepdims=True).clip(1e-30)
        chosen = hidden[users].toarray() & (inclusion > 0)
        drawn = chosen | (rng.random(inclusion.shape, np.float32) < inclusion)
        drawn &= chosen.any(1, keepdims=True)
        at, sizes = np.nonzero(drawn), drawn.sum(1)
        columns = np.stack([np.broadcast_to(x, chosen.shape)[at] for x in signals.values()])
        return ChoiceSets(columns, np.minimum(inclusion[at], 1), chosen[at], sizes[sizes > 0])

    users = np.flatnonzero(np.diff(hidden.indptr))
    parts = blocks(len(users), _BLOCK_ENTRIES // len(rest.items))
    return call_all([partial(draw, users[at], rng.spawn(1)[0]) for at in parts])


def _posterior_mode(
    sets: list[ChoiceSets], prior: np.ndarray, rng: np.random.Generator
) -> tuple[Layers, list[float]]:
    """Return layers for the signals as they come, and the loss for a pair at each iteration."""
    width, others = len(prior), np.zeros(UNITS * (len(prior) + 2))
    if not sets:
        return Layers.unpack(np.r_[prior, others], width), []
    pieces = [ChoiceSets.join(sets[at]) for at in blocks(len(sets), -(-len(sets) // _PIECES))]
    whole = ChoiceSets.join(pieces)
    centre, sd = whole.signals.mean(1), whole.signals.std(1, dtype=float).astype(np.float32)
    sd[sd < 1e-4] = 1
    pieces = [x._replace(signals=(x.signals - centre[:, None]) / sd[:, None]) for x in pieces]
    mean, pairs = np.r_[prior * sd, others], whole.chosen.sum()
    scale = pairs / np.sum(np.sqrt(whole.choices))  # the pairs' weights average 1

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        layers, offset = Layers.unpack(vector, width), vector - mean
        losses, gradients = zip(*in_parallel(lambda x: loss(x, layers), pieces), strict=True)
        value = scale * sum(losses) + PRECISION * offset @ offset / 2
        return value / pairs, (scale * sum(gradients) + PRECISION * offset) / pairs

    losses: list[float] = []
    found = minimize(
        objective,
        mean + np.r_[np.zeros(width), rng.normal(0, 0.3, len(others))],
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": ITERATIONS},
        callback=lambda intermediate_result: losses.append(intermediate_result.fun),
    )
    direct, hidden, bias, output = Layers.unpack(found.x, width)
    return Layers(direct / sd, hidden / sd, bias - hidden @ (centre / sd), output), losses


def loss(sets: ChoiceSets, layers: Layers) -> tuple[float, np.ndarray]:
    """Return minus the log likelihood of the hidden pairs, and its gradient.

    Each of a user's ``n`` hidden pairs has the weight ``1 / sqrt(n)``, since a list is judged by
    the user and not by the pair. Dividing an item's odds by its chance of inclusion lets a
    choice set stand for all the items, as in sampled softmax.
    """
    starts, counts = sets.sizes.cumsum() - sets.sizes, sets.choices
    utilities, units = layers.apply(sets.signals)
    utilities -= np.log(sets.inclusion)
    utilities -= np.repeat(np.maximum.reduceat(utilities, starts), sets.sizes)
    odds = np.exp(utilities)
    totals, weights = np.add.reduceat(odds, starts), counts**-0.5
    observed = sets.chosen * np.repeat(weights, sets.sizes)
    value = (weights * counts) @ np.log(totals, dtype=float) - observed @ utilities.astype(float)
    residual = odds * np.repeat(weights * counts / totals, sets.sizes) - observed
    inner = (1 - units**2) * residual
    gradients = (
        sets.signals @ residual,
        (layers.output[:, None] * (inner @ sets.signals.T)).ravel(),
        layers.output * inner.sum(1),
        units @ residual,
    )
    return value, np.concatenate(gradients, dtype=float)
