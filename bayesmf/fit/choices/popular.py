"""The same list for everyone."""

from dataclasses import dataclass

import numpy as np

from bayesmf.fit.choices.base import Choices
from bayesmf.fit.choices.interactions import Interactions


@dataclass(frozen=True, eq=False, kw_only=True)
class PopularChoices(Choices):
    """An item's score is its popularity."""

    kind = "popular"

    def scores(self, interactions: Interactions, users: np.ndarray) -> np.ndarray:
        return np.tile(self.popularity_among(interactions), (len(users), 1))
