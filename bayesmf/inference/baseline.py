"""The global mean and a shrunken bias for each row, and the check of other fits against them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, FitError
from bayesmf.fit.record import Record
from bayesmf.fit.scoring import average_errors, clipped_error
from bayesmf.inference.holdout import (
    FEWEST_RATINGS,
    Excess,
    Residuals,
    Trial,
    Validation,
    hold_out,
    some_rows,
)
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State

PENALTY = 3.0
"""The default of `baselines.Biases`, in pseudo-ratings."""

CURE = "Use HierarchicalPMF().sample, or baselines.Biases()."

FOLDS = 8

_PRECISE = 0.015
"""The standard error at which trials may stop, since a fit's expected error rests on them too."""


class FittedBiases(NamedTuple):
    """An offset, and the biases of each side in ``penalties``."""

    ratings: Ratings
    penalties: dict[Side, float]
    state: State

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        """Return the default baseline, fitted just closely enough to measure its error."""
        penalties = {Side(name, ratings): PENALTY for name in ("item", "user")}
        steps = alternate(ratings, penalties, tolerance=0.05)
        return cls(ratings, penalties, next(state for state, _, is_done in steps if is_done))

    def means(self, pairs: Pairs) -> np.ndarray:
        offset = np.full(len(pairs), self.state["offset"])
        return sum((self._biases(side, pairs) for side in self.penalties), offset)

    def left_out(self, rows: np.ndarray) -> np.ndarray:
        """Return about the error on each of these training ratings, had it been left out."""
        pairs, values = Pairs.of(self.ratings)[rows], self.ratings.values[rows]
        biases = {side: self._biases(side, pairs) for side in self.penalties}
        residuals = values - self.state["offset"] - sum(biases.values())
        means = np.full(len(values), self.state["offset"])
        each = np.broadcast_to(self.ratings._relative_weights, len(self.ratings))
        own = each[rows]
        drift = own * (means - values) / np.maximum(each.sum() - own, own)  # of the global mean
        for side, penalty in self.penalties.items():
            others = _total_weights(side)[side.index[rows]] - own
            weight = np.maximum(others + penalty, 1e-30)
            means += (side.counts[side.index[rows]] > 1) * (biases[side] - own * residuals / weight)
            drift *= 1 - others / weight  # the bias takes up the rest
        return clipped_error(means + drift, values, self.ratings.bounds)

    def rmse_at(self, excess: Excess) -> float:
        """Return the RMSE that an excess over this baseline implies on new ratings like its own.

        A ratio to the baseline varies far less from sample to sample than an RMSE does, and the
        baseline's own errors are cheap to find for many more ratings.
        """
        errors = self.left_out(some_rows(self.ratings, 1 << 18))
        return (1 + excess.share) * float(average_errors(errors)["rmse"])

    def _biases(self, side: Side, pairs: Pairs) -> np.ndarray:
        index = pairs.users if side.name == "user" else pairs.items
        return np.append(self.state[f"{side.name}_bias"], 0)[index]


def alternate(
    ratings: Ratings, penalties: dict[Side, float], tolerance: float = 1e-4
) -> Iterator[tuple[State, float, bool]]:
    """Solve for each side's biases in turn, until none moves by ``tolerance`` sds."""
    values, weights = ratings.values, ratings._relative_weights
    state = {"offset": np.array(np.average(values, weights=ratings.weights))}
    state |= {f"{side.name}_bias": np.zeros(side.size) for side in penalties}
    residual, spread = values - state["offset"], values.std()
    totals = {side: _total_weights(side) for side in penalties}
    while True:
        moved = 0.0
        for side, penalty in penalties.items():
            old = state[f"{side.name}_bias"]
            sums = np.bincount(side.index, weights * residual, side.size)
            new = (sums + totals[side] * old) / np.maximum(totals[side] + penalty, 1e-30)
            residual -= (new - old)[side.index]
            state, moved = state | {f"{side.name}_bias": new}, max(moved, np.abs(new - old).max())
        state |= _balanced(state, penalties)
        is_done = len(penalties) < 2 or moved < tolerance * spread
        yield state, np.sqrt(np.einsum("k,k", residual, residual) / len(residual)), is_done


def _total_weights(side: Side) -> np.ndarray:
    if side.ratings.weights is None:
        return side.counts
    return np.bincount(side.index, side.ratings._relative_weights, side.size)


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


def applies(record: Record) -> bool:
    """Return whether a fit is to be measured. One that is not `Record.ok` has its warning."""
    return record.ok and record.totals is None and len(record.train) >= FEWEST_RATINGS


def judged(record: Record, excess: Excess, cure: str = CURE) -> Record:
    """Return the record, which says so and is no longer `Record.ok` if the excess matters."""
    if not excess.matters:
        return record
    message = (
        f"{record.message} It predicts worse than user and item averages: on held-out ratings "
        f"its RMSE was {excess.share:.1%} above that of Biases. {cure}"
    )
    return replace(record, message=message, excess_error=excess.share)


def _trial(fitted: Ratings, pairs: Pairs) -> list[np.ndarray]:
    return [FittedBiases.of(fitted).means(pairs)]


def excess_on(held: Validation, fitted: Ratings, residuals: Residuals) -> Excess:
    """Return how a fit with these residuals compares, on its validation ratings."""
    return Excess.of(residuals.squares, held.residuals(fitted, _trial(fitted, held.pairs)).squares)


def checked(
    record: Record, trial: Trial, rng: np.random.Generator, cure: str = CURE, most: int = 60_000
) -> tuple[Record, tuple[Excess, Residuals] | None]:
    """Return the record with the trials' verdict. No mishap in them may cost the fit itself."""
    trials = {"fit": trial, "baseline": _trial}
    try:
        for found in hold_out(record.train, trials, record.predictor.columns, FOLDS, most, rng):
            excess = Excess.of(found["fit"].squares, found["baseline"].squares)
            if (
                len(found["fit"].errors) >= FEWEST_RATINGS
                and excess.is_clear
                and excess.se < _PRECISE
            ):
                break
    except KeyboardInterrupt:
        note = "The fit is whole, but its check against Biases was interrupted."
        return replace(record, status="interrupted", message=f"{record.message} {note}"), None
    except (DataError, FitError) as error:
        note = f"It could not be checked against Biases: {error}"
        return replace(record, message=f"{record.message} {note}"), None
    return judged(record, excess, cure), (excess, found["fit"])
