"""What ratings are made of, and the facts that hold of them wherever they are kept."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RatingArrays:
    """The fields of `Ratings`. Sharded ratings have no arrays, and are told the cached facts."""

    users: pd.Index
    items: pd.Index
    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray
    scale: tuple[float, float]
    times: np.ndarray | None = None
    withheld_user_index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    withheld_item_index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    context: dict[str, np.ndarray] = field(default_factory=dict)
    user_features: pd.DataFrame | None = None
    item_features: pd.DataFrame | None = None
    source_columns: dict[str, Hashable] = field(default_factory=dict)
    _numbering: dict[str, int] = field(default_factory=dict)
    """For a side whose ids only count a matrix's rows or columns, a token of that matrix."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, np.ndarray):
                view = value.view()  # the caller's array stays writeable
                view.flags.writeable = False
                vars(self)[name] = view

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # copying or pickling an array makes it writeable

    def __len__(self) -> int:
        return len(self.values)

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        """What is known of each rating besides its user, its item and its value."""
        return self.context if self.times is None else {"time": self.times, **self.context}

    def _features(self, side: str) -> pd.DataFrame | None:
        return self.user_features if side == "user" else self.item_features

    @cached_property
    def _mean(self) -> float:
        return float(self.values.mean())

    @cached_property
    def _sd(self) -> float:
        return float(self.values.std())

    @cached_property
    def _counts(self) -> dict[str, np.ndarray]:
        sides = {"user": (self.user_index, self.users), "item": (self.item_index, self.items)}
        return {side: np.bincount(at, minlength=len(ids)) for side, (at, ids) in sides.items()}

    @cached_property
    def _withheld_counts(self) -> dict[str, np.ndarray]:
        sides = {"user": self.withheld_user_index, "item": self.withheld_item_index}
        return {
            x: np.bincount(at, minlength=len(getattr(self, f"{x}s"))) for x, at in sides.items()
        }

    @cached_property
    def _distinct_values(self) -> np.ndarray:
        """All the values that occur, or else more than can be levels."""
        return pd.unique(self.values)
