"""The conditional restricted Boltzmann machine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.baselines.contrastive_divergence import (
    Machine,
    expected_ratings,
    infer_hidden,
    train_epoch,
)
from bayesmf.baselines.stopping import stop_early
from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings
from bayesmf.data.levels import levels_or_quantiles, nearest
from bayesmf.errors import FitError
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import RBMPredictor
from bayesmf.inference.iterations import Iterate
from bayesmf.inference.validation import Validation
from bayesmf.kernels.groups import group
from bayesmf.runtime import memory, options

# Chosen on validation slices of MovieLens 100K and 1M, MovieTweetings and simulated ratings.
TERM_SIZES = (2.0, 1.0, 0.3)
RATE_AT_A_MILLION = 0.003
SHARED_RATE = 0.1
AVERAGING = 0.2

type _Snapshot = tuple[Machine, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class RBM:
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
        values = levels_or_quantiles(train)
        stopped = stop_early(
            lambda ratings, held_out: self._epochs(ratings, values, held_out, rng),
            lambda snapshot: _predictor(*snapshot, train, values),
            train,
            validation,
            rng,
            label="RBM",
            max_iter=max_iter,
            patience=patience,
            progress=progress,
        )
        predictor = _predictor(*stopped.outcome.value, train, values)
        return stopped.fit(predictor, train, self, "contrastive divergence")

    def _epochs(
        self,
        train: Ratings,
        values: np.ndarray,
        held_out: Validation | None,
        rng: np.random.Generator,
    ) -> Iterator[Iterate[_Snapshot]]:
        rated = nearest(values, train.values)
        items = np.r_[train.item_index, train.withheld_item_index]
        users = group(np.r_[train.user_index, train.withheld_user_index], items, len(train.users))
        levels = np.r_[rated, np.full(len(items) - len(rated), len(values))][users.positions]
        # A user without ratings has no likelihood to learn from.
        raters = np.unique(train.user_index)
        rate = RATE_AT_A_MILLION * (len(train) / 1e6) ** -0.2
        shared_rate = SHARED_RATE / np.sqrt(len(raters))
        counts = np.maximum(np.bincount(items, minlength=len(train.items)), 1)
        shrink = np.exp(-rate * self.penalty / counts).astype(np.float32)
        machine = average = _start(values, rated, len(train.items), self.hidden, rng)
        while True:
            order = rng.permutation(raters)
            train_epoch(machine, users, levels, order, rate, shared_rate, shrink, rng)
            pairs = zip(average, machine, strict=True)
            average = Machine(*(old + AVERAGING * (new - old) for old, new in pairs))
            hidden = infer_hidden(average, users, levels)
            fitted = expected_ratings(average, hidden, values, train.user_index, train.item_index)
            row = {"train_rmse": np.sqrt(np.mean((fitted - train.values) ** 2))}
            if not np.isfinite(row["train_rmse"]):
                raise FitError("The RBM's weights stopped being finite. Raise penalty.")
            if held_out is not None:
                asked = held_out.pairs.users, held_out.pairs.items
                row |= held_out.errors(expected_ratings(average, hidden, values, *asked))
            yield Iterate((average, hidden), row)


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


def _predictor(
    machine: Machine, hidden: np.ndarray, train: Ratings, values: np.ndarray
) -> RBMPredictor:
    point = xr.Dataset(
        {
            "hidden": (("user", "unit"), hidden[:-1]),
            "weights": (("item", "term", "unit"), machine.weights[:-1]),
            "shared_weights": (("term", "unit"), machine.weights[-1]),
            "hidden_bias": ("unit", machine.hidden_bias),
            "level_bias": ("level", machine.level_bias),
            "terms": (("level", "term"), machine.terms[:-1]),
        },
        {"user": train.users, "item": train.items, "level": values},
    )
    point = point.assign_coords({dim: np.arange(point.sizes[dim]) for dim in ("term", "unit")})
    return RBMPredictor(point.expand_dims(chain=[0], draw=[0]))
