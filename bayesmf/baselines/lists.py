"""Baselines for lists, which rank without a model of each user's ratings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.choice.base import Choices, Interactions, PopularChoices
from bayesmf.choice.ease import fit_ease
from bayesmf.data import Ratings, splits
from bayesmf.data.feedback import has_values, liking_threshold, training_feedback
from bayesmf.data.pairs import Pairs
from bayesmf.fit import ranking
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import ItemMeans, NoRatings
from bayesmf.fit.record import Record
from bayesmf.inference.expected_error import MOST_MISSES, Misses, with_expected_error
from bayesmf.inference.validation import some_rows
from bayesmf.runtime import options
from bayesmf.runtime.progress import progress_bar

_PSEUDO_RATINGS = 3
_VALIDATION_SHARE, _VALIDATION_USERS = 0.15, 3000
_PENALTIES = 200 * 2.0 ** np.arange(-6, 11)


@dataclass(frozen=True, kw_only=True)
class Popular:
    """Lists the items that most users chose, withheld pairs included. It takes pairs alone too.

    Its ``score`` is the share of the users who chose the item. It predicts an item's mean rating.
    """

    def fit(self, train: Any, *, seed: int | None = 0, progress: bool | None = None) -> Fit:
        """Count each item's users.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, progress
            Taken so that every model is called alike. Counting is quick, and is not random.

        Returns
        -------
        Fit
        """
        train = training_feedback(train)
        choices = PopularChoices(popularity=Interactions.of(train).popularity)
        history = pd.DataFrame({"pairs": [len(train) + len(train.withheld_user_index)]})
        return Fit(replace(_record(self, train, choices, "counted the pairs."), history=history))


@dataclass(frozen=True, kw_only=True)
class EASE:
    """Regresses whether a user liked each item on whether they liked the others (Steck, 2019).

    With ``X`` the 0/1 matrix of liked pairs, ``B`` minimises ``|X - X B|^2 + penalty |B|^2`` with
    a zero diagonal, and the ``score`` is ``X B``. Withheld pairs and pairs alone count as liked.
    It predicts an item's mean rating.

    With over 10,000 users and over 10,000 liked items, ``B`` covers the 10,000 most liked.

    Parameters
    ----------
    penalty : float, optional
        By default it is chosen by NDCG@10 on a validation slice.
    threshold : float, optional
        The lowest rating that counts as liked, as in `Recommender`.
    """

    penalty: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            options.number("penalty", self.penalty, ends=False)
        if self.threshold is not None:
            options.number("threshold", self.threshold, -np.inf)

    def fit(self, train: Any, *, seed: int | None = 0, progress: bool | None = None) -> Fit:
        """Solve for the weights.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed : int or None
            It makes the validation slice.
        progress : bool, optional
            As in `PMF.fit`.

        Returns
        -------
        Fit
            Its ``history`` has a row for each penalty that was tried.
        """
        train, rng = training_feedback(train), options.generator(seed)
        threshold = liking_threshold(train, self.threshold)
        tried = (
            {self.penalty: np.nan} if self.penalty else self._tune(train, threshold, rng, progress)
        )
        penalty = max(tried, key=tried.__getitem__)
        choices = fit_ease(Interactions.of(train), threshold, penalty)
        record = _record(self, train, choices, f"solved with a penalty of {penalty:g}.")
        history = pd.DataFrame(tried.items(), columns=["penalty", "validation_ndcg"], dtype=float)
        return Fit(replace(record, history=history))

    def _tune(
        self, train: Ratings, threshold: float, rng: np.random.Generator, progress: bool | None
    ) -> dict[float, float]:
        """Return the validation NDCG of each penalty tried, on a climb from a usual one."""
        users, start = train.user_index, 6
        held = splits.last_of_each_user(users, rng.permutation(len(train)), _VALIDATION_SHARE, rng)
        held &= np.isin(users, rng.permutation(np.unique(users[held]))[:_VALIDATION_USERS])
        rest, test = (splits.take(train, np.flatnonzero(x), compact=False) for x in (~held, held))
        if not (liked := test.values >= threshold).any():
            return {_PENALTIES[start]: np.nan}
        interactions = Interactions.of(rest)
        with progress_bar("EASE", None, progress) as bar:

            def ndcg(step: int) -> float:
                record = _record(
                    self, rest, fit_ease(interactions, threshold, _PENALTIES[step]), ""
                )
                bar.update()
                return ranking.judge(record, test, liked, ranking.Protocol()).by_user["ndcg"].mean()

            return {_PENALTIES[k]: x for k, x in _climb(ndcg, start, len(_PENALTIES)).items()}


def _climb(height: Callable[[int], float], start: int, size: int) -> dict[int, float]:
    """Return the heights seen on the way to a local maximum in ``range(size)``.

    Strides of two come first, so that a small bump does not stop the climb.
    """
    seen, best = {start: height(start)}, start
    for stride in (2, -2, 1, -1):
        while 0 <= (step := best + stride) < size and step not in seen:
            seen[step] = height(step)
            best = max(seen, key=seen.__getitem__)
    return seen


def _record(model: object, train: Ratings, choices: Choices, message: str) -> Record:
    common: dict[str, Any] = {"train": train, "choices": choices, "message": message}
    common |= {"model": repr(model), "method": "closed form", "status": "completed"}
    if not has_values(train):
        return Record(predictor=NoRatings(), error_sd=np.nan, levels=np.ones(1), **common)
    items, size, offset = train.item_index, len(train.items), train.values.mean()
    weight = np.bincount(items, minlength=size) + _PSEUDO_RATINGS
    bias = np.bincount(items, train.values - offset, size) / weight
    # Leaving a rating out of its item's mean divides its residual by one minus its leverage.
    pairs = Pairs.of(train)[rows := some_rows(train, MOST_MISSES)]
    errors = (offset + bias[pairs.items] - train.values[rows]) / (1 - 1 / weight[pairs.items])
    point = xr.Dataset({"offset": offset, "item_bias": ("item", bias)}, {"item": train.items})
    predictor = ItemMeans(point.expand_dims(chain=[0], draw=[0]))
    record = Record(predictor=predictor, **common)
    return with_expected_error(record, Misses.left_out(train, pairs, errors))
