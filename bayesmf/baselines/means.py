"""Baselines made of averages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xarray as xr

from bayesmf.data.feedback import training_ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor, population_group
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.record import Record
from bayesmf.inference.biases import PENALTY, FittedBiases, alternate
from bayesmf.inference.expected_error import MOST_MISSES, Misses, with_expected_error
from bayesmf.inference.iterations import Iterate, explain, follow
from bayesmf.inference.validation import hold_out, some_rows
from bayesmf.model.blocks import Side
from bayesmf.model.description import Description
from bayesmf.model.parts import State
from bayesmf.model.terms import Bias, Offset, Score
from bayesmf.runtime import options


@dataclass(frozen=True, kw_only=True)
class _Averages(ABC):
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
        fitted, held_out = hold_out(train, validation, options.generator(seed))
        penalties = {Side(name, fitted): penalty for name, penalty in self._penalties().items()}

        def iterates() -> Iterator[Iterate[FittedBiases]]:
            for state, rmse, settled in alternate(fitted.values, penalties):
                biases, row = FittedBiases(fitted, penalties, state), {"train_rmse": rmse}
                if held_out is not None:
                    row |= held_out.errors(biases.means(held_out.pairs))
                yield Iterate(biases, row, "converged" if settled else None)

        outcome = follow(iterates(), label=type(self).__name__, max_iter=1000, progress=progress)
        predictor = _predictor(outcome.value.state, {"user": train.users, "item": train.items})
        record = Record(
            predictor=predictor,
            train=train,
            model=repr(self),
            method="least squares",
            status=outcome.status,
            message=explain(outcome),
            history=outcome.history,
            groups=held_out.groups if held_out else {},
        )
        if held_out is None:
            rows = some_rows(fitted, MOST_MISSES)
            misses = Misses.left_out(fitted, Pairs.of(fitted)[rows], outcome.value.left_out(rows))
        else:
            misses = Misses.held_out(fitted, held_out, predictor.mean(held_out.pairs))
        return announce(with_expected_error(record, misses))


def _predictor(state: State, ids: dict[str, Any]) -> FactorPredictor:
    posterior = xr.Dataset(coords={"chain": [0], "draw": [0], **ids})
    for name, value in state.items():
        dims = ("chain", "draw", name.removesuffix("_bias"))[: 2 + value.ndim]
        posterior[name] = dims, value[None, None]
    score = Score((Offset(), *(Bias(side) for side in ids if f"{side}_bias" in state)))
    return FactorPredictor(posterior, population_group([[{}]], Description(score)))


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
