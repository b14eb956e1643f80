"""Links map a model's score for a pair to the rating scale, taken as running from 0 to 1."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit


@dataclass(frozen=True)
class Link:
    """A function with its inverse, and its slope expressed through its own value."""

    name: str
    apply: Callable[..., np.ndarray]
    invert: Callable[..., np.ndarray]
    slope: Callable[..., np.ndarray | float]

    def __reduce__(self) -> str:
        return self.name.upper()  # links are compared by identity, which pickling must keep


IDENTITY = Link("identity", lambda score: score, lambda value: value, lambda value: 1.0)
LOGISTIC = Link("logistic", expit, logit, lambda value: value * (1 - value))
LINKS = {link.name: link for link in (LOGISTIC, IDENTITY)}
