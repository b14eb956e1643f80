"""The conditional restricted Boltzmann machine, trained by contrastive divergence."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings
from bayesmf.data.levels import levels_or_quantiles, nearest
from bayesmf.data.pairs import Pairs
from bayesmf.errors import FitError
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import RBMPredictor
from bayesmf.inference.training import Iterate, Trainer, one_draw, stop_early
from bayesmf.kernels.groups import Groups, group
from bayesmf.kernels.simd import kernel
from bayesmf.runtime import memory, options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.threads import blocks

# Chosen on validation slices of MovieLens 100K and 1M, MovieTweetings and simulated ratings.
TERM_SIZES = (2.0, 1.0, 0.3)
RATE_AT_A_MILLION = 0.003
SHARED_RATE = 0.1
AVERAGING = 0.2

_PSEUDO_RATINGS = 5
_PAIRS_AT_ONCE = 1 << 14


@dataclass(frozen=True, kw_only=True)
class RBM(Brief):
    """The conditional restricted Boltzmann machine (Salakhutdinov, Mnih and Hinton, ICML 2007).

    Each rating is a softmax unit over the levels, tied to its user's binary hidden units. Every
    item that a user rated also feeds those units whatever its value, pairs from
    `Ratings.with_withheld` included. It predicts the expected level after one mean-field pass.
    An unknown user has no ratings, and an unknown item has only the shared weights. Continuous
    ratings are rounded to 21 of their quantiles.

    Unlike the original, an item's weights are a quadratic in the level, and are shrunk towards
    weights that all items share. Training is contrastive divergence, one user at a time, with a
    running average over epochs in place of momentum.

    Parameters
    ----------
    hidden : int
        The number of hidden units, at most 1,000.
    penalty : float
        The weight decay on each item, against the log-likelihood of all its ratings.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split()
    >>> bool(bmf.baselines.RBM().fit(train).score(test)["rmse"] < 0.8)
    True
    """

    hidden: int = 100
    penalty: float = 25.0

    def __post_init__(self) -> None:
        options.whole("hidden", self.hidden, high=options.MAX_RANK)
        options.number("penalty", self.penalty)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        max_iter: int = 100,
        patience: int | None = 10,
    ) -> Fit:
        """Train the machine. Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, progress, patience
            As in `PMF.fit`.
        validation : Ratings, DataFrame or float, optional
            Ratings to stop on, or the share of ``train`` to set aside for that: by default a
            tenth, if there are at least 100. A share is put back for a last run.
        max_iter : int
            The most epochs. Reaching it is a normal end, since the method does not converge.

        Returns
        -------
        Fit
        """
        train, rng = training_ratings(train), options.generator(seed)
        size = 4 * (self.hidden + 1) * (18 * len(train.items) + 4 * len(train.users))
        memory.room_for(size, f"An RBM with {self.hidden:,} hidden units", "Use fewer.")
        trainer = Trainer(self, train, validation, rng, progress, tunes=True)
        algorithm = partial(ContrastiveDivergence, self, levels_or_quantiles(trainer.train), rng)
        return stop_early(trainer, algorithm, "contrastive divergence", max_iter, patience)


class Machine(NamedTuple):
    """An RBM in float32. Item ``i`` at level ``k`` sends ``terms[k] @ (weights[i] + weights[-1])``.

    Unit 0 is always on, so its weights are the items' biases. Term 0 is constant, so it is the
    conditional input; a withheld rating is a last row of ``terms`` that has only this one.
    """

    weights: np.ndarray
    """(item + 1, term, unit). The last row is shared by all items."""
    hidden_bias: np.ndarray
    level_bias: np.ndarray
    terms: np.ndarray
    """(level + 1, term). It is never trained."""


type Snapshot = tuple[Machine, np.ndarray]
"""A machine, and the result of `infer_hidden`."""


@dataclass(frozen=True)
class ContrastiveDivergence:
    """The training of ``model`` on ``train``, whose levels have these ``values``."""

    model: RBM
    values: np.ndarray
    rng: np.random.Generator
    train: Ratings

    def iterates(self) -> Iterator[Iterate[Snapshot]]:
        train, values, rng = self.train, self.values, self.rng
        rated = nearest(values, train.values)
        items = np.r_[train.item_index, train.withheld_item_index]
        users = group(np.r_[train.user_index, train.withheld_user_index], items, len(train.users))
        levels = np.r_[rated, np.full(len(items) - len(rated), len(values))][users.positions]
        # A user without ratings has no likelihood to learn from.
        raters = np.unique(train.user_index)
        rate = RATE_AT_A_MILLION * (len(train) / 1e6) ** -0.2
        shared_rate = SHARED_RATE / np.sqrt(len(raters))
        counts = np.maximum(np.bincount(items, minlength=len(train.items)), 1)
        shrink = np.exp(-rate * self.model.penalty / counts).astype(np.float32)
        machine = average = _start(values, rated, len(train.items), self.model.hidden, rng)
        while True:
            order = rng.permutation(raters)
            train_epoch(machine, users, levels, order, rate, shared_rate, shrink, rng)
            pairs = zip(average, machine, strict=True)
            average = Machine(*(old + AVERAGING * (new - old) for old, new in pairs))
            snapshot = average, infer_hidden(average, users, levels)
            rmse = np.sqrt(np.mean((self.means(snapshot, Pairs.of(train)) - train.values) ** 2))
            if not np.isfinite(rmse):
                raise FitError("The RBM's weights stopped being finite. Raise penalty.")
            yield Iterate(snapshot, {"train_rmse": rmse})

    def means(self, snapshot: Snapshot, pairs: Pairs) -> np.ndarray:
        """Predict as the `predictor` would, but several times sooner."""
        runs = blocks(len(pairs), _PAIRS_AT_ONCE)
        chances = (_down(*snapshot, pairs.users[at], pairs.items[at]) for at in runs)
        lowest = self.values[0]  # in single precision, the chances do not quite sum to 1
        return lowest + np.concatenate([x @ (self.values - lowest) for x in chances])

    def predictor(self, snapshot: Snapshot, error_sd: float) -> RBMPredictor:
        machine, hidden = snapshot
        variables = {
            "hidden": (("user", "unit"), hidden[:-1]),
            "weights": (("item", "term", "unit"), machine.weights[:-1]),
            "shared_weights": (("term", "unit"), machine.weights[-1]),
            "hidden_bias": (("unit",), machine.hidden_bias),
            "level_bias": (("level",), machine.level_bias),
            "terms": (("level", "term"), machine.terms[:-1]),
        }
        labels = {"user": self.train.users, "item": self.train.items, "level": self.values}
        return RBMPredictor(one_draw(variables, **labels))


def _start(
    values: np.ndarray, rated: np.ndarray, items: int, hidden: int, rng: np.random.Generator
) -> Machine:
    """Start at the levels' frequencies, with polynomials that are uncorrelated under them."""
    shares = (np.bincount(rated, minlength=len(values)) + 1) / (len(rated) + len(values))
    sizes, root = TERM_SIZES[: len(values)], np.sqrt(shares)[:, None]
    powers = np.vander((values - values.mean()) / values.std(), len(sizes), increasing=True)
    basis, triangle = np.linalg.qr(root * powers)
    terms = basis / root * np.sign(triangle.diagonal()) * sizes
    terms = np.vstack([terms, np.eye(len(sizes))[0] * sizes])
    weights = rng.normal(0, 0.01, (items + 1, len(sizes), hidden + 1))
    weights[-1, 0] = 0
    arrays = weights, np.zeros(hidden + 1), np.log(shares), terms
    return Machine(*(np.ascontiguousarray(x, np.float32) for x in arrays))


@kernel
def _up(machine: Machine, items: np.ndarray, levels: np.ndarray, hidden: np.ndarray) -> None:
    """Fill in the probability that each hidden unit is on."""
    weights, hidden_bias, _, terms = machine
    inputs = hidden_bias.copy()
    for term in range(terms.shape[1]):
        total = np.float32(0)
        for n in range(len(items)):
            size, row = terms[levels[n], term], weights[items[n], term]
            total += size
            for j in range(len(inputs)):
                inputs[j] += size * row[j]
        for j in range(len(inputs)):
            inputs[j] += total * weights[-1, term, j]
    for j in range(len(inputs)):
        hidden[j] = 1 / (1 + np.exp(-inputs[j]))
    hidden[0] = 1


@kernel
def _down(machine: Machine, hidden: np.ndarray, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return each pair's probability of each level. Item -1 has only the shared weights."""
    weights, _, level_bias, terms = machine
    chances = np.empty((len(items), len(level_bias)), np.float32)
    for n in range(len(items)):
        units, own = hidden[users[n]], np.float32(items[n] >= 0)
        for k in range(len(level_bias)):
            chances[n, k] = level_bias[k]
        for term in range(1, terms.shape[1]):
            score, row, shared = np.float32(0), weights[items[n], term], weights[-1, term]
            for j in range(len(units)):
                score += (own * row[j] + shared[j]) * units[j]
            for k in range(len(level_bias)):
                chances[n, k] += score * terms[k, term]
        highest, total = chances[n, 0], np.float32(0)
        for k in range(len(level_bias)):
            highest = max(highest, chances[n, k])
        for k in range(len(level_bias)):
            chances[n, k] = np.exp(chances[n, k] - highest)
            total += chances[n, k]
        for k in range(len(level_bias)):
            chances[n, k] /= total
    return chances


@kernel
def infer_hidden(machine: Machine, users: Groups, levels: np.ndarray) -> np.ndarray:
    """Return each user's hidden probabilities, and a last row for a user with no ratings."""
    starts = users.starts
    hidden = np.empty((len(starts), len(machine.hidden_bias)), np.float32)
    for user in range(len(starts)):
        own = slice(starts[user], starts[min(user + 1, len(starts) - 1)])
        _up(machine, users.columns[own], levels[own], hidden[user])
    return hidden


@kernel
def train_epoch(
    machine: Machine,
    users: Groups,
    levels: np.ndarray,
    order: np.ndarray,
    rate: float,
    shared_rate: float,
    shrink: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Take a step of CD-1 for each user of ``order``, in place.

    Each step on an item's weights also multiplies them by its ``shrink``.
    """
    weights, hidden_bias, level_bias, terms = machine
    seen, dreamt = np.empty_like(hidden_bias), np.empty_like(hidden_bias)
    drawn, withheld = np.empty((1, len(seen)), np.float32), len(level_bias)
    for user in order:
        own = slice(users.starts[user], users.starts[user + 1])
        items, real = users.columns[own], levels[own]
        _up(machine, items, real, seen)
        for j in range(len(seen)):
            drawn[0, j] = rng.random() < seen[j]
        fake, chances = real.copy(), _down(machine, drawn, np.zeros_like(items), items)
        for n in range(len(items)):
            if real[n] != withheld:
                left, level = rng.random(), 0
                while level < withheld - 1 and left > chances[n, level]:
                    left, level = left - chances[n, level], level + 1
                fake[n] = level
        _up(machine, items, fake, dreamt)

        # A user with many ratings must not throw what all users share far off.
        share = shared_rate / (len(items) + _PSEUDO_RATINGS)
        for term in range(terms.shape[1]):
            all_up = all_down = 0.0
            for n in range(len(items)):
                up, down = terms[real[n], term], terms[fake[n], term]
                all_up, all_down = all_up + up, all_down + down
                row, keep, step = weights[items[n], term], shrink[items[n]], np.float32(rate)
                for j in range(len(seen)):
                    row[j] = keep * row[j] + step * (up * seen[j] - down * dreamt[j])
            if term:
                for j in range(len(seen)):
                    weights[-1, term, j] += share * (all_up * seen[j] - all_down * dreamt[j])
        for n in range(len(items)):
            if real[n] != withheld:
                level_bias[real[n]] += share
                level_bias[fake[n]] -= share
        for j in range(len(seen)):
            hidden_bias[j] += 2 * rate * (seen[j] - dreamt[j])
