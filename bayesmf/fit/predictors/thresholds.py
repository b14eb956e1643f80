"""Predictions from a score and each user's thresholds between levels."""

from typing import Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.base import Predictor

_TIE_BREAK = 1e-9  # of the scale


class ThresholdPredictor(Predictor):
    """The level whose position is the number of the user's thresholds that the score reaches.

    The score is ``item_bias + user_factors . item_factors``.
    """

    kind = "thresholds"

    def __init__(self, posterior: xr.Dataset) -> None:
        self.posterior, self._levels = posterior, posterior["level"].to_numpy()
        point = {str(name): x.to_numpy()[0, 0] for name, x in posterior.data_vars.items()}
        # The last rows serve an unknown id's -1.
        self._users = np.pad(point["user_factors"], ((0, 1), (0, 0)))
        self._items = np.pad(point["item_factors"], ((0, 1), (0, 0)))
        self._item_bias = np.append(point["item_bias"], 0)
        self._thresholds = np.vstack([point["user_thresholds"], point["thresholds"]])

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        if not all(posterior.indexes[x].equals(getattr(train, f"{x}s")) for x in ("user", "item")):
            raise ValueError("its ids are not those of its ratings")
        return cls(posterior)

    def mean(self, pairs: Pairs) -> np.ndarray:
        products = np.vecdot(self._users[pairs.users], self._items[pairs.items])
        return self._level(products + self._item_bias[pairs.items], pairs.users)

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self._users[users] @ self._items[items].T + self._item_bias[items]
        # Hundreds of items share a user's best level, and would otherwise be listed by id.
        order = _TIE_BREAK * np.ptp(self._levels) * (np.arctan(scores) / np.pi + 0.5)
        return self._level(scores, users[:, None]) + order

    def _level(self, scores: np.ndarray, users: np.ndarray) -> np.ndarray:
        return self._levels[sum(scores >= each[users] for each in self._thresholds.T)]
