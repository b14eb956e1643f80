"""Baselines made of averages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.data.training import training_ratings
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.populations import population_group
from bayesmf.fit.record import Record
from bayesmf.inference.iterations import Iterate, explain, follow
from bayesmf.inference.validation import hold_out
from bayesmf.model.blocks import Side
from bayesmf.model.description import Description
from bayesmf.model.part import State
from bayesmf.model.score import Score
from bayesmf.model.terms.rows import Bias, Offset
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

        def iterates() -> Iterator[Iterate[FactorPredictor]]:
            for state, rmse, settled in _alternate(fitted.values, penalties):
                predictor = _predictor(state, {"user": train.users, "item": train.items})
                row = {"train_rmse": rmse}
                if held_out is not None:
                    row |= held_out.errors(predictor.mean(held_out.pairs))
                yield Iterate(predictor, row, "converged" if settled else None)

        outcome = follow(iterates(), label=type(self).__name__, max_iter=1000, progress=progress)
        row = outcome.history.iloc[outcome.iteration - 1]
        effective = sum(
            np.sum(s.counts / np.maximum(s.counts + p, 1)) for s, p in penalties.items()
        )
        inflated = row["train_rmse"] / max(1 - effective / len(fitted), 0.5)
        return announce(
            Record(
                predictor=outcome.value,
                train=train,
                model=repr(self),
                method="least squares",
                status=outcome.status,
                message=explain(outcome),
                error_sd=max(row.get("validation_rmse", inflated), 0.01 * train.values.std()),
                history=outcome.history,
            )
        )


def _alternate(
    values: np.ndarray, penalties: dict[Side, float]
) -> Iterator[tuple[State, float, bool]]:
    """Solve for each side's biases in turn, until none moves."""
    state = {"offset": np.array(values.mean())}
    state |= {f"{side.name}_bias": np.zeros(side.size) for side in penalties}
    residual, spread = values - values.mean(), values.std()
    while True:
        moved = 0.0
        for side, penalty in penalties.items():
            old = state[f"{side.name}_bias"]
            sums = np.bincount(side.index, residual, side.size)
            new = (sums + side.counts * old) / np.maximum(side.counts + penalty, 1)
            residual -= (new - old)[side.index]
            state, moved = state | {f"{side.name}_bias": new}, max(moved, np.abs(new - old).max())
        state |= _balanced(state, penalties)
        settled = len(penalties) < 2 or moved < 1e-4 * spread
        yield state, np.sqrt(np.einsum("k,k", residual, residual) / len(residual)), settled


def _balanced(state: State, penalties: dict[Side, float]) -> State:
    """Move a constant from one side's biases to the other's, which alternating does very slowly."""
    if len(penalties) < 2 or not all(penalties.values()):
        return {}
    linear = weight = 0.0
    for sign, (side, penalty) in zip((1, -1), penalties.items(), strict=True):
        linear -= sign * penalty * state[f"{side.name}_bias"].sum()
        weight += penalty * np.count_nonzero(side.counts)
    return {
        f"{side.name}_bias": state[f"{side.name}_bias"] + sign * linear / weight * (side.counts > 0)
        for sign, side in zip((1, -1), penalties, strict=True)
    }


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

    lambda_user: float = 3.0
    lambda_item: float = 3.0

    def __post_init__(self) -> None:
        options.number("lambda_user", self.lambda_user)
        options.number("lambda_item", self.lambda_item)

    def _penalties(self) -> dict[str, float]:
        return {"item": self.lambda_item, "user": self.lambda_user}
