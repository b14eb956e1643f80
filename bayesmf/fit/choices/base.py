"""What a `Fit` needs from a model of choices, and how one is saved."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from scipy import sparse

from bayesmf.fit.choices.interactions import Interactions

_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


@dataclass(frozen=True, eq=False, kw_only=True)
class Choices(ABC):
    """Scores every item from a user's history, so that a new user needs no parameters.

    A subclass's fields are numbers, arrays, sparse arrays or None, and are saved by name.

    Attributes
    ----------
    popularity
        The share of the training users who chose each item.
    """

    kind: ClassVar[str]
    """The name under which this class is saved."""

    popularity: np.ndarray

    @property
    def liked_from(self) -> float | None:
        """The rating whose probability multiplies the scores, or None if they stand alone."""
        return None

    @abstractmethod
    def scores(self, interactions: Interactions, users: np.ndarray) -> np.ndarray:
        """Return a new array, with a score for each of these users and every item.

        A fold-in may have added items after those that the model was trained on.
        """

    def ceilings(
        self, interactions: Interactions, users: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return numbers that the `scores` of a few items do not pass, at far less cost."""
        return np.full((len(users), len(items)), np.inf)

    def popularity_among(self, interactions: Interactions) -> np.ndarray:
        """Return `popularity`, and then that of any items that were added since."""
        if (trained := len(self.popularity)) == interactions.entries.shape[1]:
            return self.popularity
        return np.r_[self.popularity, interactions.popularity[trained:]]

    def group(self) -> xr.Dataset:
        """Return all that `restore` needs."""
        arrays: dict[str, np.ndarray] = {}
        for name, value in ((x.name, getattr(self, x.name)) for x in fields(self)):
            if sparse.issparse(value):
                arrays |= {f"{name}_{x}": np.asarray(getattr(value, x)) for x in _SPARSE_PARTS}
            elif value is not None:
                arrays[name] = np.asarray(value)
        labelled = {
            name: ([f"{name}_axis_{k}" for k in range(x.ndim)], x) for name, x in arrays.items()
        }
        return xr.Dataset(labelled, attrs={"kind": self.kind})

    @classmethod
    def restore(cls, group: xr.Dataset) -> Self:
        """Undo `group`."""
        found: dict[str, Any] = {}
        for name in (field.name for field in fields(cls)):
            if name in group:
                found[name] = group[name].to_numpy() if group[name].ndim else group[name].item()
            elif f"{name}_indptr" in group:
                *parts, shape = (group[f"{name}_{x}"].to_numpy() for x in _SPARSE_PARTS)
                found[name] = sparse.csr_array(tuple(parts), tuple(shape))
                found[name].check_format()  # SciPy's products trust their indices
        return cls(**found)
