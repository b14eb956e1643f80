"""How a point fit's error grows as a user or an item has fewer training ratings."""

from typing import NamedTuple

import numpy as np


class ErrorProfile(NamedTuple):
    """A pair's squared error, as a multiple of the fit's average one.

    It is ``floor``, plus an excess for each side. A row with no ratings has the whole excess, and
    one with ``half`` ratings has half of it.
    """

    floor: float
    user_excess: float
    user_half: float
    item_excess: float
    item_half: float

    def at(self, user_counts: np.ndarray, item_counts: np.ndarray) -> np.ndarray:
        return (
            self.floor
            + self.user_excess * novelty(user_counts, self.user_half)
            + self.item_excess * novelty(item_counts, self.item_half)
        )


def novelty(counts: np.ndarray, half: float) -> np.ndarray:
    """Return the share of a row's prior variance that its ratings leave."""
    return half / (half + counts)
