"""A predictor with some users' rows added or replaced."""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.populations import by_draw
from bayesmf.runtime import memory


class FoldedPredictor(FactorPredictor):
    """Keeps the new rows apart, so that every other user's draws are shared and not copied.

    ``rows`` holds, for each user variable, the draws of the users at the sorted ``positions``.
    """

    def __init__(
        self,
        base: FactorPredictor,
        users: pd.Index,
        positions: np.ndarray,
        rows: dict[str, np.ndarray],
    ) -> None:
        super().__init__(base._posterior, base.population)
        if isinstance(base, FoldedPredictor):
            # Where a user is in both, `unique` keeps the first: the newer row.
            both = np.concatenate([positions, base._positions])
            positions, keep = np.unique(both, return_index=True)
            rows = {name: np.hstack([x, base._rows[name]])[:, keep] for name, x in rows.items()}
        self._users = users
        self._positions: np.ndarray = positions
        self._rows: dict[str, np.ndarray] = {
            name: x.astype(self._arrays[name].dtype) for name, x in rows.items()
        }

    @cached_property
    def posterior(self) -> xr.Dataset:
        return widened(self._posterior, "user", self._users, self._positions, self._rows)

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        return by_draw(self.posterior)

    def _take(self, name: str, index: np.ndarray, draws: slice) -> np.ndarray:
        if name not in self._rows:
            return super()._take(name, index, draws)
        slot = np.searchsorted(self._positions, index).clip(max=len(self._positions) - 1)
        folded = self._positions[slot] == index
        rows = super()._take(name, np.where(folded, 0, index), draws)
        rows[:, folded] = self._rows[name][draws, slot[folded]]
        return rows


def widened(
    old: xr.Dataset, side: str, ids: pd.Index, positions: np.ndarray, rows: dict[str, np.ndarray]
) -> xr.Dataset:
    """Return a posterior with these ids for a side, and the draws of ``rows`` at ``positions``."""
    by_row = {str(name): x for name, x in old.data_vars.items() if side in x.dims}
    size = sum(x.nbytes for x in by_row.values()) * len(ids) / old.sizes[side]
    memory.room_for(size, f"A copy of every {side}'s draws", "Free some memory.")
    merged = old.drop_dims(side).assign_coords({side: ids})
    for name, variable in by_row.items():
        # Zero is right for the rest: a newcomer has no weight in the other side's history.
        widths = [(0, 0)] * variable.ndim
        widths[2] = 0, len(ids) - old.sizes[side]
        whole = np.pad(variable.to_numpy(), widths)
        if name in rows:
            whole[:, :, positions] = rows[name].reshape(*whole.shape[:2], -1, *whole.shape[3:])
        merged[name] = variable.dims, whole
    return merged
