"""Models of which items a user picks, whatever they then think of them.

Only learning needs numba, which loads on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import sparse

from bayesmf.data import Ratings
from bayesmf.data.ids import pair_keys
from bayesmf.model.parts import Part

_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


@dataclass(frozen=True)
class Interactions:
    """A row for each user, with an entry for each of their pairs: its rating, or NaN if withheld.

    The matrix of `of` has a last, empty row, which serves the unknown user's -1. Two others may
    have the same entries: each pair's latest time, and how often it was chosen. ``traits`` has the
    users' encoded features.
    """

    entries: sparse.csr_array
    times: sparse.csr_array | None = None
    repeats: sparse.csr_array | None = None
    traits: sparse.csr_array | None = None

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        users = np.r_[ratings.user_index, ratings.withheld_user_index]
        items = np.r_[ratings.item_index, ratings.withheld_item_index]
        order = np.argsort(keys := pair_keys(users, items))
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        rows = np.r_[0, np.bincount(users[order[starts]], minlength=len(ratings.users) + 1)]
        places = items[order[starts]].astype(np.int32), rows.cumsum(dtype=np.int32)

        def matrix(values: np.ndarray) -> sparse.csr_array:
            return sparse.csr_array((values, *places), shape_of(ratings))

        def greatest(values: np.ndarray) -> sparse.csr_array:
            known = np.where(np.isnan(values), np.nan, values.astype(float))  # NaT casts to -9e18
            padded = np.r_[known, np.full(len(users) - len(ratings), np.nan)]
            return matrix(np.fmax.reduceat(padded[order], starts))

        times = None if ratings.times is None else greatest(ratings.times)
        repeats = matrix(np.diff(starts, append=len(keys))) if len(starts) < len(keys) else None
        return cls(greatest(ratings.values), times, repeats)

    def __getitem__(self, users: np.ndarray | slice) -> Self:
        return self._map(lambda matrix: matrix[users], users)

    def among_first(self, items: int) -> Self:
        """Return the pairs of the first so many items."""
        if items == self.entries.shape[1]:
            return self
        return self._map(lambda x: x[:, :items], slice(None))

    def without_each(self, entries: np.ndarray) -> Self:
        """Return copies of the first row, each of which lacks one of these of its entries."""
        kept = np.nonzero(np.arange(self.sizes[0]) != entries[:, None])[1]
        starts = (self.sizes[0] - 1) * np.arange(len(entries) + 1)
        shape = len(entries), self.entries.shape[1]
        return self._map(
            lambda x: sparse.csr_array((x.data[kept], x.indices[kept], starts), shape), 0 * entries
        )

    def _map(self, change: Callable[[sparse.csr_array], sparse.csr_array], users: Any) -> Self:
        times, repeats = (None if x is None else change(x) for x in (self.times, self.repeats))
        traits = None if self.traits is None else self.traits[users]
        return type(self)(change(self.entries), times, repeats, traits)

    @property
    def sizes(self) -> np.ndarray:
        """Each user's number of pairs."""
        return np.diff(self.entries.indptr)

    @cached_property
    def owners(self) -> np.ndarray:
        """Each pair's row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def frequencies(self) -> np.ndarray:
        """How often each pair was chosen."""
        return np.ones(self.entries.nnz) if self.repeats is None else self.repeats.data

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

    def deviations(self) -> sparse.csr_array:
        """Return how far each rating is above its user's mean, and 0 if it is withheld."""
        rated, values = ~np.isnan(self.entries.data), np.nan_to_num(self.entries.data)
        means = np.bincount(self.owners, values) / np.maximum(np.bincount(self.owners, rated), 1)
        return self.with_values(rated * (values - means[self.owners]))

    @cached_property
    def ages(self) -> np.ndarray:
        """How many of its user's pairs came after each, and half of those at the same time.

        It is infinite for a pair with no time.
        """
        if self.times is None:
            return np.full(self.entries.nnz, np.inf)
        timed = ~np.isnan(self.times.data)
        age = np.unique(np.where(timed, -self.times.data, np.inf), return_inverse=True)[1]
        starts = np.repeat(self.entries.indptr[:-1].astype(np.int64), self.sizes)
        keys = starts * len(age) + age  # in order of user, and then from the latest pair
        first, last = (np.searchsorted(np.sort(keys), keys, side) for side in ("left", "right"))
        return np.where(timed, (first + last - 1) / 2 - starts, np.inf)

    def recency(self, scale: float) -> sparse.csr_array:
        """Return ``exp(-age / scale)`` for each pair, and 0 if it has no time."""
        return self.with_values(np.isfinite(self.ages) * np.exp(-np.minimum(self.ages / scale, 30)))

    def with_values(self, values: np.ndarray) -> sparse.csr_array:
        """Return a matrix with these values in the places of the pairs."""
        parts = values.astype(np.float32), self.entries.indices, self.entries.indptr
        return sparse.csr_array(parts, self.entries.shape)


def shape_of(ratings: Ratings) -> tuple[int, int]:
    """Return the shape of a matrix with a row for each user and one for the unknown user."""
    return len(ratings.users) + 1, len(ratings.items)


class Search(NamedTuple):
    """The scores that a caller needs. A model may save itself the others, and give them as about 0.

    They are those of each user's ``depth`` likeliest items, judged roughly and times any
    ``weights``, which broadcast to (user, item). ``repeats`` says that an item may be chosen again.
    """

    depth: int
    weights: np.ndarray | None = None
    repeats: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Choices(ABC):
    """Scores every item from a user's history, so that a new user needs no parameters.

    A subclass's fields are numbers, arrays, sparse arrays or None, and are saved by name. One may
    be a `Part`, named ``encodings``.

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

    def serving(self, train: Ratings, *, complete: bool) -> tuple[Self, Interactions]:
        """Return the model that scores these ratings' users, and what it knows of them.

        A fold-in may have added to the training ratings. Sharded ones are not ``complete``.
        """
        interactions = Interactions.of(train)
        if not len(added := interactions.popularity[len(self.popularity) :]):
            return self, interactions  # with all that it has cached
        return replace(self, popularity=np.r_[self.popularity, added]), interactions

    @abstractmethod
    def scores(self, own: Interactions, search: Search) -> np.ndarray:
        """Return a new array, with a score for each of these users and every item."""

    def rounded(self) -> Self:
        """Return the model with no more digits than lists need, so that its file compresses."""
        return self

    def group(self) -> xr.Dataset:
        """Return all that `restore` needs."""
        arrays: dict[str, np.ndarray] = {}
        group = xr.Dataset()
        for name, value in ((x.name, getattr(self, x.name)) for x in fields(self) if x.repr):
            if isinstance(value, Part):
                group = value.to_dataset()
            elif sparse.issparse(value):
                arrays |= {f"{name}_{x}": np.asarray(getattr(value, x)) for x in _SPARSE_PARTS}
            elif value is not None:
                arrays[name] = np.asarray(value)
        labelled = {
            name: ([f"{name}_axis_{k}" for k in range(x.ndim)], x) for name, x in arrays.items()
        }
        return group.assign(labelled).assign_attrs(kind=self.kind)

    @classmethod
    def restore(cls, group: xr.Dataset) -> Self:
        """Undo `group`."""
        found: dict[str, Any] = {}
        if "model" in group.attrs:
            found["encodings"] = Part.from_dataset(group)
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

    def scores(self, own: Interactions, search: Search) -> np.ndarray:
        return np.tile(self.popularity, (len(own.sizes), 1))
