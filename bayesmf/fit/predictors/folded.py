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
        old = self._posterior
        by_user = {str(name): x for name, x in old.data_vars.items() if "user" in x.dims}
        size = sum(x.nbytes for x in by_user.values()) * len(self._users) / old.sizes["user"]
        memory.room_for(size, "A copy of every user's draws", "Free some memory.")
        merged = old.drop_dims("user").assign_coords(user=self._users)
        for name, variable in by_user.items():
            # Zero is right for the rest: a newcomer has no weight in any item's history.
            widths = [(0, 0)] * variable.ndim
            widths[2] = 0, len(self._users) - old.sizes["user"]
            whole = np.pad(variable.to_numpy(), widths)
            if name in self._rows:
                rows = self._rows[name]
                whole[:, :, self._positions] = rows.reshape(*whole.shape[:2], *rows.shape[1:])
            merged[name] = variable.dims, whole
        return merged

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
