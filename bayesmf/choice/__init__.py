"""Models of which items a user picks, whatever they then think of them.

Each learns and serves in one file. Only learning needs numba, which loads on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from scipy import sparse

from bayesmf.data import Ratings

RECENCY_SCALE = 8
"""A pair's recency falls by a factor of e with every so many that the user chooses after it."""

_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


@dataclass(frozen=True)
class Interactions:
    """A row for each user, with an entry for each of their pairs: its rating, or NaN if withheld.

    The matrix of `of` has a last, empty row, which serves the unknown user's -1. ``times`` has
    the same entries, where ratings have times.
    """

    entries: sparse.csr_array
    times: sparse.csr_array | None = None

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        users = np.r_[ratings.user_index, ratings.withheld_user_index]
        items = np.r_[ratings.item_index, ratings.withheld_item_index]

        def matrix(values: np.ndarray) -> sparse.csr_array:
            known = np.where(np.isnan(values), np.nan, values.astype(float))  # NaT casts to -9e18
            padded = np.r_[known, np.full(len(users) - len(ratings), np.nan)]
            return sparse.csr_array((padded, (users, items)), shape_of(ratings))

        return cls(matrix(ratings.values), None if ratings.times is None else matrix(ratings.times))

    def __getitem__(self, users: np.ndarray) -> Self:
        return self._map(lambda matrix: matrix[users])

    def among_first(self, items: int) -> Self:
        """Return the pairs of the first so many items."""
        return self if items == self.entries.shape[1] else self._map(lambda x: x[:, :items])

    def without_each(self, entries: np.ndarray) -> Self:
        """Return copies of the first row, each of which lacks one of these of its entries."""
        kept = np.nonzero(np.arange(self.sizes[0]) != entries[:, None])[1]
        starts = (self.sizes[0] - 1) * np.arange(len(entries) + 1)
        shape = len(entries), self.entries.shape[1]
        return self._map(lambda x: sparse.csr_array((x.data[kept], x.indices[kept], starts), shape))

    def _map(self, change: Callable[[sparse.csr_array], sparse.csr_array]) -> Self:
        return type(self)(change(self.entries), None if self.times is None else change(self.times))

    @property
    def sizes(self) -> np.ndarray:
        """Each user's number of pairs."""
        return np.diff(self.entries.indptr)

    @property
    def counts(self) -> np.ndarray:
        """Each item's number of pairs."""
        return np.bincount(self.entries.indices, minlength=self.entries.shape[1])

    @cached_property
    def popularity(self) -> np.ndarray:
        """The share of the users who chose each item."""
        return (self.counts / max(np.count_nonzero(self.sizes), 1)).astype(np.float32)

    @property
    def chosen(self) -> sparse.csr_array:
        """A 1 for each pair."""
        return self.with_values(np.ones(self.entries.nnz))

    def liked(self, threshold: float) -> sparse.csr_array:
        """Return a 1 for each pair, unless its rating is known to be below the threshold."""
        liked = self.with_values(~(self.entries.data < threshold)).copy()
        liked.eliminate_zeros()
        return liked

    def deviations(self, unit: float) -> sparse.csr_array:
        """Return how many units each rating is above its user's mean, and 0 if it is withheld."""
        rated = ~np.isnan(self.entries.data)
        rows = np.repeat(np.arange(len(self.sizes)), self.sizes)
        values = np.where(rated, self.entries.data, 0)
        means = np.bincount(rows, values) / np.maximum(np.bincount(rows, rated), 1)
        return self.with_values(rated * (values - means[rows]) / unit)

    def recency(self) -> sparse.csr_array:
        """Return ``exp(-later / RECENCY_SCALE)`` for each pair, and 0 if it has no time.

        ``later`` counts the user's pairs that came after, and half of those at the same time.
        """
        if self.times is None:
            return self.with_values(np.zeros(self.entries.nnz))
        timed = ~np.isnan(self.times.data)
        age = np.unique(np.where(timed, -self.times.data, np.inf), return_inverse=True)[1]
        starts = np.repeat(self.entries.indptr[:-1].astype(np.int64), self.sizes)
        keys = starts * len(age) + age  # in order of user, and then from the latest pair
        first, last = (np.searchsorted(np.sort(keys), keys, side) for side in ("left", "right"))
        later = (first + last - 1) / 2 - starts
        return self.with_values(timed * np.exp(-np.minimum(later / RECENCY_SCALE, 30)))

    def with_values(self, values: np.ndarray) -> sparse.csr_array:
        """Return a matrix with these values in the places of the pairs."""
        parts = values.astype(np.float32), self.entries.indices, self.entries.indptr
        return sparse.csr_array(parts, self.entries.shape)


def shape_of(ratings: Ratings) -> tuple[int, int]:
    """Return the shape of a matrix with a row for each user and one for the unknown user."""
    return len(ratings.users) + 1, len(ratings.items)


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


@dataclass(frozen=True, eq=False, kw_only=True)
class PopularChoices(Choices):
    """An item's score is its popularity."""

    kind = "popular"

    def scores(self, interactions: Interactions, users: np.ndarray) -> np.ndarray:
        return np.tile(self.popularity_among(interactions), (len(users), 1))
