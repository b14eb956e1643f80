"""What the engines need from a term."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataWarning, warn
from bayesmf.model.part import Part, Symbols


@dataclass(frozen=True)
class Term(Part):
    """A share of the score: the product of a user's row and an item's, where no row counts as 1."""

    has_level: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of `Pairs.columns` that it reads."""
        return ()

    @property
    def width(self) -> int:
        return 1

    def block(self, side: str) -> str | None:
        """Return the variable that has its row for each member of a side."""
        return None

    def level(self, side: str, values: Symbols) -> Any:
        """Return its share for each row of a side, if that does not depend on the other side."""
        return 0

    def by_pair(self, values: Symbols, pairs: Pairs) -> Any:
        """Return any share that the pairs themselves supply, for values with an axis of draws."""
        return 0

    def warn_left_out(self, cure: str) -> None:
        warn(
            f"This result leaves out the model's term {self.kind}, which is unknown here.",
            DataWarning,
            cure,
        )


@dataclass(frozen=True)
class Effect(Term, ABC):
    """``coefficients[group] * value``: a grouped effect, a covariate, or a slope for each group.

    The coefficients are the variable ``name``, and share a learned variance.
    """

    name: str
    groups: int = 1

    @abstractmethod
    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's group, or -1 for one that was not trained, and its value."""

    @property
    def title(self) -> str:
        """What a summary calls it."""
        return self.name

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any] | None:
        """Return its mean and variance over the training ratings, for a row of each draw.

        They stand in for a pair whose columns are not given. None says that nothing can.
        """
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedEffect(Effect):
    """A number for each group, which holds one of ``shares`` of the training ratings."""

    shares: np.ndarray

    @abstractmethod
    def locate(self, pairs: Pairs) -> np.ndarray:
        """Return each pair's group, or -1."""

    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        return self.locate(pairs), np.ones(len(pairs))

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any]:
        shares = self.shares.astype(coefficients.dtype)[:, None]
        mean = coefficients @ shares
        return mean, np.maximum(coefficients**2 @ shares - mean**2, 0)
