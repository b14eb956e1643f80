"""The baselines that are solved in closed form: averages for ratings, and two for lists."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.choice import Choices, Interactions, PopularChoices
from bayesmf.choice.ease import fit_ease
from bayesmf.data import Ratings, splits
from bayesmf.data.feedback import has_values, liking_threshold, training_feedback, training_ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit import scoring
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import ItemMeans, NoRatings
from bayesmf.fit.record import Recipe, Record
from bayesmf.inference.baseline import PENALTY, FittedBiases, alternate
from bayesmf.inference.expected_error import with_expected_error
from bayesmf.inference.holdout import Residuals, some_rows
from bayesmf.inference.training import Iterate, Trainer, factor_predictor, one_draw
from bayesmf.model.blocks import Side
from bayesmf.runtime import options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.progress import progress_bar

_MOST_RESIDUALS = 1 << 20
"""More would cost memory, and tell nothing more."""

_VALIDATION_SHARE, _VALIDATION_USERS = 0.15, 3000
_USUAL_PENALTY, _PENALTY_RANGE = 200.0, (200 / 64, 200 * 1024)  # of EASE


@dataclass(frozen=True, kw_only=True)
class _Averages(Brief, ABC):
    """The global mean, plus a shrunken mean of what is left for each row of some sides."""

    @abstractmethod
    def _penalties(self) -> dict[str, float]:
        """Return the penalty of each side that has biases, in pseudo-ratings."""

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
    ) -> Fit:
        """Work out the averages.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, validation, progress
            As in `PMF.fit`.

        Returns
        -------
        Fit
        """
        train = training_ratings(train)
        trainer = Trainer(self, train, validation, options.generator(seed), progress)
        fitted = trainer.fitted
        penalties = {Side(name, fitted): penalty for name, penalty in self._penalties().items()}

        def sweeps() -> Iterator[Iterate[FittedBiases]]:
            for state, rmse, converged in alternate(fitted, penalties):
                biases = FittedBiases(fitted, penalties, state)
                yield Iterate(biases, {"train_rmse": rmse}, "converged" if converged else None)

        run = trainer.run(sweeps(), FittedBiases.means, max_iter=1000)
        if run.residuals is None:
            rows = some_rows(train, _MOST_RESIDUALS)
            residuals = Residuals.of(
                fitted, Pairs.of(fitted)[rows], [run.value.left_out(rows)], less=1
            )
            run = replace(run, residuals=residuals)
        return trainer.finish(run, factor_predictor(train, run.value.state, {}), "least squares")


@dataclass(frozen=True, kw_only=True)
class GlobalMean(_Averages):
    """Predicts the mean of all training ratings."""

    def _penalties(self) -> dict[str, float]:
        return {}


@dataclass(frozen=True, kw_only=True)
class ItemMean(_Averages):
    """Predicts an item's mean rating, and the global mean for an unknown item."""

    def _penalties(self) -> dict[str, float]:
        return {"item": 0.0}


@dataclass(frozen=True, kw_only=True)
class Biases(_Averages):
    """Predicts ``mean + b_user + c_item``, by ridge regression. An unknown id's bias is zero.

    Parameters
    ----------
    lambda_user, lambda_item : float
        How many ratings at the mean are added to each user's and each item's own.
    """

    lambda_user: float = PENALTY
    lambda_item: float = PENALTY

    def __post_init__(self) -> None:
        options.number("lambda_user", self.lambda_user)
        options.number("lambda_item", self.lambda_item)

    def _penalties(self) -> dict[str, float]:
        return {"item": self.lambda_item, "user": self.lambda_user}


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
        return Fit(
            replace(_list_record(self, train, choices, "counted the pairs."), history=history)
        )


@dataclass(frozen=True, kw_only=True)
class EASE(Brief):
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
        record = _list_record(self, train, choices, f"solved with a penalty of {penalty:g}.")
        history = pd.DataFrame(tried.items(), columns=["penalty", "validation_ndcg"], dtype=float)
        return Fit(replace(record, history=history))

    def _tune(
        self, train: Ratings, threshold: float, rng: np.random.Generator, progress: bool | None
    ) -> dict[float, float]:
        """Return the validation NDCG of each penalty tried, on a climb from a usual one."""
        users = train.user_index
        held = splits.last_of_each_user(users, rng.permutation(len(train)), _VALIDATION_SHARE, rng)
        held &= np.isin(users, rng.permutation(np.unique(users[held]))[:_VALIDATION_USERS])
        pairs = users.astype(np.int64) * len(train.items) + train.item_index
        held &= ~np.isin(pairs, pairs[~held])  # a repeat of a pair that stays would be no test
        rest, test = (splits.take(train, np.flatnonzero(x), compact=False) for x in (~held, held))
        if not (liked := test.values >= threshold).any():
            return {_USUAL_PENALTY: np.nan}
        interactions = Interactions.of(rest)
        with progress_bar("EASE", None, progress) as bar:

            def ndcg(penalty: float) -> float:
                record = _list_record(self, rest, fit_ease(interactions, threshold, penalty), "")
                judged = scoring.judge(record, test, liked, scoring.ListProtocol())
                bar.update()
                return judged.by_user["ndcg"].mean()

            return _climb(ndcg, _USUAL_PENALTY, *_PENALTY_RANGE)


def _climb(
    height: Callable[[float], float], start: float, low: float, high: float
) -> dict[float, float]:
    """Return the heights seen on the way to a local maximum, by doubling and halving.

    Double strides come first, so that a small bump does not stop the climb.
    """
    seen, best = {start: height(start)}, start
    for ratio in (4, 1 / 4, 2, 1 / 2):
        while low <= (step := best * ratio) <= high and step not in seen:
            seen[step] = height(step)
            best = max(seen, key=seen.__getitem__)
    return seen


def _list_record(model: object, train: Ratings, choices: Choices, message: str) -> Record:
    """Return the record of a model that ranks by ``choices``, and predicts items' means."""
    common: dict[str, Any] = {"train": train, "choices": choices, "message": message}
    common |= {"recipe": Recipe.of(model), "method": "closed form", "status": "completed"}
    if not has_values(train):
        return Record(predictor=NoRatings(), error_sd=np.nan, levels=np.ones(1), **common)
    items, size, offset = train.item_index, len(train.items), train.values.mean()
    weight = np.bincount(items, minlength=size) + PENALTY
    bias = np.bincount(items, train.values - offset, size) / weight
    # Leaving a rating out of its item's mean divides its residual by one minus its leverage.
    pairs = Pairs.of(train)[rows := some_rows(train, _MOST_RESIDUALS)]
    errors = (offset + bias[pairs.items] - train.values[rows]) / (1 - 1 / weight[pairs.items])
    point = one_draw({"offset": ((), offset), "item_bias": (("item",), bias)}, item=train.items)
    record = Record(predictor=ItemMeans(point), **common)
    return with_expected_error(record, Residuals.of(train, pairs, [errors], less=1))
