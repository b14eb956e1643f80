"""The global mean and a shrunken bias for each row: a baseline, and a yardstick for other fits."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.scoring import clipped_error
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State

PENALTY = 3.0
"""The default of `baselines.Biases`, in pseudo-ratings."""


class FittedBiases(NamedTuple):
    """An offset, and the biases of each side in ``penalties``."""

    ratings: Ratings
    penalties: dict[Side, float]
    state: State

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        """Return the default baseline, fitted just closely enough to measure its error."""
        penalties = {Side(name, ratings): PENALTY for name in ("item", "user")}
        steps = alternate(ratings.values, penalties, tolerance=0.05)
        return cls(ratings, penalties, next(state for state, _, settled in steps if settled))

    def means(self, pairs: Pairs) -> np.ndarray:
        offset = np.full(len(pairs), self.state["offset"])
        return sum((self._biases(side, pairs) for side in self.penalties), offset)

    def left_out(self, rows: np.ndarray) -> np.ndarray:
        """Return about the error on each of these training ratings, had it been left out."""
        pairs, values = Pairs.of(self.ratings)[rows], self.ratings.values[rows]
        biases = {side: self._biases(side, pairs) for side in self.penalties}
        residuals = values - self.state["offset"] - sum(biases.values())
        means = np.full(len(values), self.state["offset"])
        drift = (means - values) / max(len(self.ratings) - 1, 1)  # of the global mean
        for side, penalty in self.penalties.items():
            others = side.counts[side.index[rows]] - 1
            weight = np.maximum(others + penalty, 1)
            means += (others > 0) * (biases[side] - residuals / weight)
            drift *= 1 - others / weight  # the bias takes up the rest
        return clipped_error(means + drift, values, self.ratings.scale)

    def _biases(self, side: Side, pairs: Pairs) -> np.ndarray:
        index = pairs.users if side.name == "user" else pairs.items
        return np.append(self.state[f"{side.name}_bias"], 0)[index]


def alternate(
    values: np.ndarray, penalties: dict[Side, float], tolerance: float = 1e-4
) -> Iterator[tuple[State, float, bool]]:
    """Solve for each side's biases in turn, until none moves by ``tolerance`` sds."""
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
        settled = len(penalties) < 2 or moved < tolerance * spread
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
