"""Validation slices: hide some pairs, and note the signals of those and of their rivals."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesmf.data import Ratings, splits
from bayesmf.fit.choices.interactions import Interactions
from bayesmf.fit.choices.signals import Associations
from bayesmf.inference.choices.associations import associate
from bayesmf.runtime.threads import blocks, in_parallel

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
