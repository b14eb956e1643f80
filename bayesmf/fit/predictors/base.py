"""What a `Fit` needs from the numbers inside it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.model.description import Description
from bayesmf.model.likelihoods.distributions import Predictive

BLOCK_ENTRIES = 1 << 21
"""How many draws x pairs are held at once."""


class Predictor(ABC):
    """Predicts from positions in the training ids, with -1 for an unknown id.

    Predictions are in rating units and are not clipped, so that they still rank.
    """

    kind: ClassVar[str]
    """The name under which this class is saved."""

    draws: int = 1

    columns: tuple[str, ...] = ()
    """Those of `Pairs.columns` that predictions depend on."""

    averaged: frozenset[str] = frozenset()
    """Those of `columns` for which an average occasion can stand in."""

    description: Description | None = None

    kinds: ClassVar[dict[str, type["Predictor"]]] = {}

    def __init_subclass__(cls) -> None:
        Predictor.kinds.setdefault(cls.kind, cls)

    @staticmethod
    def of(tree: xr.DataTree, train: Ratings) -> "Predictor":
        """Restore the kind of predictor that a tree names."""
        if (kind := tree.attrs["predictor"]) not in Predictor.kinds:
            raise DataError(
                f"This bayesmf cannot use a model of the kind {kind!r}. Upgrade bayesmf."
            )
        return Predictor.kinds[kind].restore(tree, train)

    def coefficients(self) -> dict[str, float]:
        """Return any numbers of its own that a summary should list."""
        return {}

    @abstractmethod
    def mean(self, pairs: Pairs) -> np.ndarray:
        """Return the expected rating of each pair."""

    @abstractmethod
    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the expected rating of each of these users for each of these known items.

        The array is new, and the caller may change it.
        """

    def matrix_under(self, draw: int, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return `matrix` under one draw alone. Only a posterior is asked for it."""
        rows = [
            self.predictive(Pairs(np.full_like(items, user), items)).expected[draw]
            for user in users
        ]
        return np.reshape(rows, (len(users), len(items)))

    def predictive(self, pairs: Pairs) -> Predictive:
        """Return the distribution of each pair's rating. Only a posterior is asked for it."""
        raise NotImplementedError

    def predictives(self, pairs: Pairs) -> Callable[[slice], Predictive]:
        """Do the work that many pairs share, and return `predictive` for any run of them.

        The pairs are in order of user.
        """
        return lambda at: self.predictive(pairs[at])

    def credible(self, pairs: Pairs, predictive: Predictive, tails: Any) -> np.ndarray:
        """Return quantiles of the pairs' expected ratings, given their `predictive`."""
        return np.quantile(predictive.expected.astype(float), tails, axis=0)

    @abstractmethod
    def groups(self) -> dict[str, xr.Dataset]:
        """Return all that `restore` needs, as groups of a DataTree."""

    @classmethod
    @abstractmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        """Undo `groups`."""
