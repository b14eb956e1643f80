"""Repeat a proximal step, plainly or with safeguarded extrapolation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesmf.data import Ratings

# Nesterov has 3. More keeps closer to the plain path, whose early iterates predict better.
_FRICTION = 12


class Point(NamedTuple):
    """The matrix ``left @ right.T``, and what the step that led to it measured."""

    left: np.ndarray
    right: np.ndarray
    objective: float = np.inf
    train_rmse: float = np.nan
    train_mae: float = np.nan
    rank: int = 0
    lipschitz: tuple[float, float] = (1.0, 1.0)


class Half(NamedTuple):
    """One side's factors. A row's penalty has the gradient ``row @ ridge``."""

    factors: np.ndarray
    ridge: np.ndarray


class Solver(ABC):
    """An objective on some ratings, with a step that lowers it. Lambda is ``penalty * unit``."""

    method: str
    ratings: Ratings
    unit: float
    weights: np.ndarray
    start: Point

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of ratings of each user, and of each item."""
        return (
            np.bincount(self.ratings.user_index, minlength=len(self.ratings.users)),
            np.bincount(self.ratings.item_index, minlength=len(self.ratings.items)),
        )

    @abstractmethod
    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Point:
        """Step from ``point + momentum * (point - last)``.

        The users' and the items' step constants are multiplied by ``shares``. With no momentum
        and shares of 1, the objective cannot rise.
        """

    @abstractmethod
    def blocks(self, penalty: float, point: Point) -> tuple[Half, Half]:
        """Return the users' and the items' side of a point, with the largest factor first."""


def descend(solver: Solver, penalty: float, accelerate: bool) -> Iterator[tuple[Point, float]]:
    """Yield points whose objective never rises, each with the momentum that led to it."""
    safe = np.ones(2)
    # The safe step constants assume a full matrix. The fullest row has about this share of them.
    users, items = solver.counts
    shares = np.array([users.max() / len(items), items.max() / len(users)]) if accelerate else safe
    point = last = solver.start
    run = 0
    while True:
        momentum = run / (run + _FRICTION) if accelerate else 0.0
        new = solver.step(penalty, point, last, momentum, shares)
        run += 1
        if accelerate and not new.objective <= point.objective:
            # Either the momentum or the longer steps overshot: drop the one, shorten the other.
            run, momentum, shares = 0, 0.0, np.minimum(1.5 * shares, 1)
            new = solver.step(penalty, point, last, momentum, safe)
        last, point = point, new
        yield point, momentum
