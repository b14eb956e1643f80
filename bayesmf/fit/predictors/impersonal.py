"""What stands for a rating model in fits that are made for their lists."""

from typing import NoReturn, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.predictors.base import Predictor


class ItemMeans(Predictor):
    """``rating = offset + item_bias``, for every user."""

    kind = "item means"

    def __init__(self, posterior: xr.Dataset) -> None:
        self.posterior = posterior
        # The last entry serves the unknown item's -1.
        self._means = posterior["offset"].item() + np.append(posterior["item_bias"], 0)

    def mean(self, pairs: Pairs) -> np.ndarray:
        return self._means[pairs.items]

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return np.tile(self._means[items], (len(users), 1))

    def widened(self, items: pd.Index) -> Self:
        """Return the predictor for these items, of which the last are new and average."""
        added = (0, len(items) - self.posterior.sizes["item"])
        return type(self)(
            self.posterior.pad(item=added, constant_values=0).assign_coords(item=items)
        )

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        if not train.items.equals(posterior.indexes["item"]):
            raise ValueError("its items are not those of its ratings")
        return cls(posterior)


class NoRatings(Predictor):
    """Refuses to predict, for a fit to pairs alone."""

    kind = "no ratings"

    def mean(self, pairs: Pairs) -> np.ndarray:
        self.refuse()

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        self.refuse()

    @staticmethod
    def refuse() -> NoReturn:
        raise DataError(
            "This model was fitted to pairs alone, so it has no ratings to predict. It can "
            "recommend, and its lists can be scored."
        )

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": xr.Dataset(coords={"chain": [0], "draw": [0]})}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        return cls()


IMPERSONAL = ItemMeans, NoRatings
"""These have no parameters for users, so a fold-in has nothing to solve for."""
