"""The chance that an item is the next that a user chooses, learned on validation slices."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import softmax

from bayesmf.choice.base import Choices, Interactions
from bayesmf.choice.signals import Associations, Items, associate
from bayesmf.data import Ratings, splits
from bayesmf.runtime.threads import blocks, in_parallel, one_blas_thread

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


HIDDEN_SHARE = 0.15
HIDDEN_PAIRS = 30_000
"""Users, and then up to `MOST_SLICES` slices, are added until about so many pairs are hidden."""

MOST_SLICES = 3
MOST_USERS = 5000
SHORTLIST = 100
"""About how many items are drawn for a user's trial."""

_BLOCK_ENTRIES = 1 << 19


class Trials(NamedTuple):
    """A column for each item of each shortlist, and the ``sizes`` of the shortlists.

    ``inclusion`` is the chance that the item had of being drawn, were it not chosen.
    """

    signals: np.ndarray
    inclusion: np.ndarray
    chosen: np.ndarray
    sizes: np.ndarray


def run_trials(train: Ratings, rng: np.random.Generator) -> list[Trials]:
    """Return blocks of trials. There are none if no user has two pairs."""
    trials: list[Trials] = []
    total = 0
    for _ in range(MOST_SLICES):
        rest, hidden = _hide(train, rng)
        if len(hidden):
            trials += _trials(rest, hidden, rng)
        total += len(hidden)
        if total > 0.9 * HIDDEN_PAIRS:
            break
    return [block for block in trials if len(block.sizes)]


def _hide(train: Ratings, rng: np.random.Generator) -> tuple[Ratings, Ratings]:
    """Hide a share of some users' pairs, withheld ones included.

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
    hidden = Ratings(
        users=train.users,
        items=train.items,
        user_index=users[held],
        item_index=items[held],
        values=np.ones(held.sum()),
        scale=(1, 1),
    )
    return rest, hidden


def _trials(rest: Ratings, hidden: Ratings, rng: np.random.Generator) -> list[Trials]:
    interactions, answers = Interactions.of(rest), Interactions.of(hidden)
    associations = associate(rest, interactions, rng)
    users = np.flatnonzero(answers.sizes)
    parts = blocks(len(users), _BLOCK_ENTRIES // len(rest.items))

    def run(task: tuple[slice, np.random.Generator]) -> Trials:
        return _trial(associations, interactions, answers, users[task[0]], task[1])

    return in_parallel(run, zip(parts, rng.spawn(len(parts)), strict=True))


def _trial(
    associations: Associations,
    interactions: Interactions,
    answers: Interactions,
    users: np.ndarray,
    rng: np.random.Generator,
) -> Trials:
    """Give each user a shortlist: their hidden items, and a draw of promising rivals."""
    signals = associations.signals(interactions[users])
    fame = associations.counts + 1
    promise = np.expm1(np.maximum(signals["ease"], 0)) + np.exp(signals["neighbours"])
    promise = promise / promise.sum(1, keepdims=True) + fame / (2 * fame.sum())
    promise[interactions[users].chosen.nonzero()] = 0
    # An item whose every pair is hidden is known only because it was chosen.
    promise[:, associations.counts == 0] = 0
    inclusion = SHORTLIST * promise / promise.sum(1, keepdims=True).clip(1e-30)
    chosen = (answers[users].chosen.toarray() > 0) & (inclusion > 0)
    drawn = chosen | (rng.random(inclusion.shape, np.float32) < inclusion)
    drawn &= chosen.any(1, keepdims=True)
    at = np.nonzero(drawn)
    return Trials(
        signals=np.stack([np.broadcast_to(x, chosen.shape)[at] for x in signals.values()]),
        inclusion=np.minimum(inclusion[at], 1),
        chosen=chosen[at],
        sizes=drawn.sum(1)[drawn.any(1)],
    )


UNITS = 8
ITERATIONS = 80
PRIOR_MEANS = {"ease": 1.0, "neighbours": 0.2, "taste": 1.0, "popularity": 0.6}
"""The direct weights that hold when there are too few pairs to learn from. The others are 0."""

PRECISION = 30.0
"""Of the Gaussian prior on each weight, for standardised signals."""

_PIECES = 4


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
        trials = run_trials(train, rng)
        interactions = Interactions.of(train)
        associations = associate(train, interactions, rng)
        names = associations.signals(interactions[np.zeros(1, int)])
        prior = np.array([PRIOR_MEANS.get(name, 0.0) for name in names])
        layers, losses = _posterior_mode(trials, prior, rng)
    choices = LogitChoices(
        popularity=interactions.popularity,
        threshold=threshold,
        **{field.name: getattr(associations, field.name) for field in fields(associations)},
        **layers._asdict(),
    )
    history = pd.DataFrame({"iteration": np.arange(len(losses)) + 1, "loss": np.array(losses)})
    return Learned(choices, history, sum(int(block.chosen.sum()) for block in trials))


def _posterior_mode(
    trials: list[Trials], prior: np.ndarray, rng: np.random.Generator
) -> tuple[Layers, list[float]]:
    """Return layers for the signals as they come, and the loss for a pair at each iteration."""
    width, others = len(prior), np.zeros(UNITS * (len(prior) + 2))
    if not trials:
        return Layers.unpack(np.r_[prior, others], width), []
    pieces = [_joined(trials[at]) for at in blocks(len(trials), -(-len(trials) // _PIECES))]
    whole = _joined(pieces)
    centre, spread = whole.signals.mean(1), whole.signals.std(1, dtype=float).astype(np.float32)
    spread[spread < 1e-4] = 1
    pieces = [x._replace(signals=(x.signals - centre[:, None]) / spread[:, None]) for x in pieces]
    mean = np.r_[prior * spread, others]
    pairs = whole.chosen.sum()
    scale = pairs / np.sum(np.sqrt(_hidden_counts(whole)))  # the pairs' weights average 1

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        layers, offset = Layers.unpack(vector, width), vector - mean
        losses, slopes = zip(*in_parallel(lambda x: loss(x, layers), pieces), strict=True)
        value = scale * sum(losses) + PRECISION * offset @ offset / 2
        return value / pairs, (scale * sum(slopes) + PRECISION * offset) / pairs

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
    return Layers(
        direct / spread, hidden / spread, bias - hidden @ (centre / spread), output
    ), losses


def loss(trials: Trials, layers: Layers) -> tuple[float, np.ndarray]:
    """Return minus the log likelihood of the hidden pairs, and its gradient.

    Each of a user's ``n`` hidden pairs has the weight ``1 / sqrt(n)``, since a list is judged by
    the user and not by the pair. Dividing an item's odds by its chance of inclusion lets a
    shortlist stand for all the items, as in sampled softmax.
    """
    starts, counts = trials.sizes.cumsum() - trials.sizes, _hidden_counts(trials)
    utilities, units = layers.apply(trials.signals)
    utilities -= np.log(trials.inclusion)
    utilities -= np.repeat(np.maximum.reduceat(utilities, starts), trials.sizes)
    odds = np.exp(utilities)
    totals, weights = np.add.reduceat(odds, starts), counts**-0.5
    observed = trials.chosen * np.repeat(weights, trials.sizes)
    value = (weights * counts) @ np.log(totals, dtype=float) - observed @ utilities.astype(float)
    residual = odds * np.repeat(weights * counts / totals, trials.sizes) - observed
    inner = (1 - units**2) * residual
    slopes = (
        trials.signals @ residual,
        (layers.output[:, None] * (inner @ trials.signals.T)).ravel(),
        layers.output * inner.sum(1),
        units @ residual,
    )
    return value, np.concatenate(slopes, dtype=float)


def _hidden_counts(trials: Trials) -> np.ndarray:
    return np.add.reduceat(trials.chosen, trials.sizes.cumsum() - trials.sizes, dtype=np.float32)


def _joined(trials: list[Trials]) -> Trials:
    return Trials(*(np.concatenate(each, axis=-1) for each in zip(*trials, strict=True)))
