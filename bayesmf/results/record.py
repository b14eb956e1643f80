"""The contents of a fit."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf.data import Ratings
from bayesmf.levels import rating_levels
from bayesmf.results.predictor import Predictor

type Status = Literal[
    "converged", "early_stopped", "completed", "max_iter", "collapsed", "interrupted"
]

_FROM_TRAIN = np.empty(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """All that a fit consists of. The package's own code works on this, and users on `Fit`.

    Attributes
    ----------
    model
        The model and its options, as text.
    method
        ``"map"``, ``"gibbs"``, ``"nuts"``, or the name of another solver.
    message
        Why the fit stopped, and what to do if that is a problem.
    error_sd
        For a point fit, the RMSE to expect on new ratings, estimated without any test rating.
        None marks a posterior.
    groups
        More groups for ``idata``, such as ``sample_stats``.
    levels
        The values that a rating can take, or None if ratings are continuous. By default they are
        found in ``train``, once: ratings that are folded in later do not change them.
    """

    predictor: Predictor
    train: Ratings
    model: str
    method: str
    status: Status
    message: str
    error_sd: float | None
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    levels: np.ndarray | None = field(default_factory=lambda: _FROM_TRAIN)

    def __post_init__(self) -> None:
        if self.levels is _FROM_TRAIN:
            object.__setattr__(self, "levels", rating_levels(self.train))

    @property
    def is_posterior(self) -> bool:
        return self.error_sd is None

    @property
    def ok(self) -> bool:
        return self.status in ("converged", "early_stopped", "completed")

    @cached_property
    def rated(self) -> sparse.csr_array:
        """Which items each user rated. A last, empty row serves the unknown user's -1."""
        return self._pairs(self.train.user_index, self.train.item_index)

    @cached_property
    def withheld(self) -> sparse.csr_array:
        """Like `rated`, for the pairs whose rating is unknown."""
        return self._pairs(self.train.withheld_user_index, self.train.withheld_item_index)

    def _pairs(self, users: np.ndarray, items: np.ndarray) -> sparse.csr_array:
        shape = len(self.train.users) + 1, len(self.train.items)
        return sparse.csr_array((np.ones(len(users), bool), (users, items)), shape)
