"""Learn how to weigh the signals, from pairs that are hidden from them."""

from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.choice import Interactions, network, repeats, shape_of
from bayesmf.choice.logit import NEW_SHARE, SHORTLIST, LogitChoices
from bayesmf.choice.network import ChoiceSets
from bayesmf.choice.signals import At, associate, bar_for
from bayesmf.choice.traits import Encodings
from bayesmf.data import Ratings, splits
from bayesmf.data.checks import any_repeat
from bayesmf.data.feedback import has_values
from bayesmf.data.ids import pair_keys
from bayesmf.runtime.threads import blocks, call_all, one_blas_thread

HIDDEN_SHARE, ENOUGH, MOST_SLICES = 0.2, 14_000, 4
"""Users lose this share of their pairs. Users, and then slices, are added until they have enough
weight in the loss, where one who lost ``n`` pairs has ``sqrt(n)``."""

LATEST_SHARE = 0.04
"""With times, each slice ends so much earlier than the one before, as a share of the pairs."""

GAP, NEXT, NOW = range(3)
"""The tasks: to find pairs that were hidden at random, a user's latest, and the latest of all."""

BLENDS = {
    "no times": ((1, 0, 0), (1, 0, 0)),
    "an order": ((0, 1, 0), (0, 1, 0)),
    "dated pairs": ((0, 0.25, 0.75), (0, 0, 1)),
    "dated ratings": ((0.78, 0.22, 0), (1, 0, 0)),
}
"""Each task's share of the utility, for a user with pairs and for a stranger. A click is made when
the item is wanted, but a rating is often of something seen long before."""

NETWORKS = 3
"""At least so many are averaged, shared among the tasks, since each depends on where it started."""

STRANGERS = 0.1
"""Of the users, so many are seen as strangers, if features or the time can tell those anything."""

RIVALS = 80
"""About how many items of a user's shortlist are drawn for their choice set."""

PRIOR_MEANS = dict.fromkeys(("ease", "neighbours", "peers", "popularity", "trend over 4"), 0.3)
PRIOR_MEANS |= {"lift among the like": 0.5, "likeness": 0.2}
"""The direct weights that hold when there are too few pairs to learn from. The others are 0."""

_BLOCK_ENTRIES = 1 << 20


class Learned(NamedTuple):
    """``history`` has the loss at each pass, and ``hidden`` counts the validation pairs.

    ``share`` is that of the users who were learned from.
    """

    choices: LogitChoices
    history: pd.DataFrame
    hidden: int
    share: float = 1.0


class Slice(NamedTuple):
    """Pairs to find signals from, those to predict, and each user's task."""

    rest: Ratings
    hidden: sparse.csr_array
    tasks: np.ndarray


def fit_choices(train: Ratings, threshold: float | None, rng: np.random.Generator) -> Learned:
    """Weigh the signals on validation slices, and then find them again from all the pairs."""
    encodings, blends = Encodings.of(train), np.array(BLENDS[kind := _kind(train)], float)
    repeated = _has_repeats(train)
    tasks: list[int] = np.flatnonzero(blends.any(0)).tolist()
    copies = -(-NETWORKS // len(tasks))

    def unweighed(ratings: Ratings) -> tuple[LogitChoices, Interactions]:
        """Return a model that has its signals, and no weights yet."""
        found = associate(interactions := Interactions.of(ratings), kind.startswith("dated"), rng)
        return LogitChoices(
            **{field.name: getattr(found, field.name) for field in fields(found)},
            popularity=interactions.popularity,
            repeat_rates=repeats.rates_in(interactions) if repeated else None,
            encodings=encodings,
            threshold=threshold,
            blends=blends[:, tasks * copies] / copies,
            networks=np.empty(0),
            repeat_network=np.empty(0),
        ).with_traits(ratings, interactions)

    new: dict[int, list[ChoiceSets]] = {task: [] for task in tasks}
    again: list[ChoiceSets] = []
    with one_blas_thread:
        for turn in range(MOST_SLICES):
            part = hide(train, tasks, turn, bool(encodings and encodings.item), rng)
            if part.hidden.nnz:
                for task, sets, *others in _choice_sets(part, *unweighed(part.rest), rng):
                    new[task].append(sets)
                    again += others
            if (turn + 1) * np.sqrt(np.diff(part.hidden.indptr)).sum() > 0.9 * ENOUGH:
                break
        hidden = sum(int(sets.chosen.sum()) for each in new.values() for sets in each)
        model, interactions = unweighed(train)
        names = model.evidence(interactions[-1:]).names
        prior = np.array([PRIOR_MEANS.get(name, 0) for name in names])
        calls = [
            partial(network.learn, new[task], prior, rng.spawn(1)[0]) for task in tasks * copies
        ]
        networks, losses = zip(*call_all(calls), strict=True)
        repeat_network, _ = network.learn(again, repeats.PRIOR_MEANS, rng, linear=True)
    model = replace(model, networks=np.array(networks), repeat_network=repeat_network)
    loss = np.array(losses[model.blends[0].argmax()])
    history = pd.DataFrame({"iteration": np.arange(len(loss)) + 1, "loss": loss})
    return Learned(model, history, hidden)


def _has_repeats(train: Ratings) -> bool:
    return not has_values(train) and any_repeat(train.user_index, train.item_index)


def _kind(train: Ratings) -> str:
    """Return a key of `BLENDS`. Where nearly all users start at once, times are only an order."""
    if train.times is None:
        return "no times"
    starters = np.unique(train.user_index[train.times == np.nanmin(train.times)])
    if len(starters) > 0.9 * np.count_nonzero(train._counts["user"]):
        return "an order" if np.nanmax(train.times) > np.nanmin(train.times) else "no times"
    return "dated ratings" if has_values(train) else "dated pairs"


def hide(
    train: Ratings, tasks: list[int], turn: int, new_items: bool, rng: np.random.Generator
) -> Slice:
    """Hide some users' pairs, withheld ones included. With ``new_items``, some items lose all."""
    users = np.r_[train.user_index, train.withheld_user_index]
    items = np.r_[train.item_index, train.withheld_item_index]
    moment, task = (
        np.full(len(users), -1),
        rng.choice([x for x in tasks if x != NOW], len(train.users)),
    )
    if train.times is not None:
        timed = np.flatnonzero(~np.isnan(train.times))
        moment[timed] = np.unique(train.times[timed], return_inverse=True)[1]
    end, horizon = _window(moment[moment >= 0], turn) if NOW in tasks else (np.inf, np.inf)
    future = moment >= end
    held = _of_some_users(users, future & (moment < horizon), ENOUGH / len(tasks), rng)
    task[users[held]] = NOW
    past, last = np.flatnonzero(~future), np.zeros(len(users), bool)
    order = np.argsort((rng.random(len(users)) + moment * (task[users] == NEXT))[past])
    # How far ahead a user must be foreseen varies, so that what comes soonest counts most.
    shares: Any = HIDDEN_SHARE * np.where(task == NEXT, 1.5 * rng.random(len(task)), 1)
    shares = shares[: users[past].max() + 1]
    last[past] = splits.last_of_each_user(users[past], order, shares, rng)
    if NEXT in tasks and _has_repeats(train):
        # A basket goes whole, or what is left of it would seem to be never chosen again at once.
        baskets = pair_keys(users, moment + 1)
        last |= np.isin(baskets, baskets[last])
    for each in (GAP, NEXT):
        held |= _of_some_users(users, last & (task[users] == each), ENOUGH / len(tasks), rng)
    gone = held | future | (new_items & (rng.random(len(train.items)) < NEW_SHARE)[items])
    rated, withheld = np.split(gone, [len(train)])
    held &= not gone.all()  # some pair must be left
    rest = replace(
        splits.take(train, np.flatnonzero(~rated), compact=False),
        withheld_user_index=train.withheld_user_index[~withheld],
        withheld_item_index=train.withheld_item_index[~withheld],
    )
    hidden = sparse.csr_array((held[held], (users[held], items[held])), shape_of(train))
    return Slice(rest, hidden, task)


def _window(moments: np.ndarray, turn: int) -> tuple[float, float]:
    """Return the first moment that a slice does not see, and the first that it does not predict.

    Moments number the distinct times, and a window holds at least one. If over half of the
    pairs would go, there is none.
    """
    before = np.r_[0, np.bincount(moments).cumsum()]
    end = horizon = len(before) - 1
    for _ in range(turn + 1):
        end, horizon = (
            np.searchsorted(before, before[end] - LATEST_SHARE * len(moments), "right") - 1,
            end,
        )
    return (end, horizon) if end > 0 and before[end] >= len(moments) / 2 else (np.inf, np.inf)


def _of_some_users(
    users: np.ndarray, rows: np.ndarray, enough: float, rng: np.random.Generator
) -> np.ndarray:
    """Keep the rows of random users, until they have enough weight."""
    weights = np.sqrt(np.bincount(users[rows]))
    queue = rng.permutation(np.flatnonzero(weights))
    return rows & np.isin(users, queue[weights[queue].cumsum() - weights[queue] < enough])


def _choice_sets(
    part: Slice, model: LogitChoices, interactions: Interactions, rng: np.random.Generator
) -> list[tuple[Any, ...]]:
    """Return blocks of users: their task, their sets of new items, and any sets for repeats.

    A user's set has their hidden items, and a draw of rivals that favours their shortlist.
    """
    # Without features, an item whose every pair is hidden is known only because it was chosen.
    on_offer = (interactions.counts > 0) | bool(model.features.item)

    def draw(task: int, users: np.ndarray, rng: np.random.Generator) -> tuple[Any, ...]:
        whole, hidden = interactions[users], part.hidden[users]
        unseen = model.knows_strangers & (rng.random(len(users)) < STRANGERS)
        own = replace(interactions[np.where(unseen, -1, users)], traits=whole.traits)
        found = model.evidence(own)
        promise = found.promise * (found.promise > bar_for(found.promise, SHORTLIST))
        inclusion = promise * (RIVALS / promise.sum(1, keepdims=True).clip(1e-30)) + model.sampling
        inclusion *= on_offer
        inclusion[whole.chosen.nonzero()] = 0
        # Choices far down the ranking are thinned out too, by the root of the rivals' rate, so that
        # the network attends to the top. Only the ratio of the two rates is left to correct for.
        luck = rng.random(inclusion.shape, np.float32)
        chosen = hidden.toarray() & (luck**2 < inclusion)
        drawn = chosen | (luck < inclusion)
        drawn &= chosen.any(1, keepdims=True)
        at, sizes = At.where(drawn), np.count_nonzero(drawn, axis=1)
        share = np.sqrt(inclusion.take(at.places).clip(max=1))
        new = ChoiceSets(found[at], share, chosen.take(at.places), sizes[sizes > 0])
        if model.repeat_rates is None:
            return task, new
        return task, new, repeats.choice_sets(whole, hidden, model.repeat_rates)

    calls, users = [], np.flatnonzero(np.diff(part.hidden.indptr))
    for task in np.unique(part.tasks[users]).tolist():
        theirs = users[part.tasks[users] == task]
        for rows in blocks(len(theirs), _BLOCK_ENTRIES // len(part.rest.items)):
            calls.append(partial(draw, task, theirs[rows], rng.spawn(1)[0]))
    return call_all(calls)
