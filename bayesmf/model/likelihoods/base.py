"""What the engines and a fit need from a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.model.likelihoods.predictive import Ends, Predictive
from bayesmf.model.parts import Data, Dims, Part, State, Symbols

type Evidence = Callable[[Any], Any]
"""From a trial value of a likelihood's own variables, to numbers that add up over ratings."""


class Working(NamedTuple):
    """Given its latent variables, a rating acts as ``target ~ Normal(location, sd**2 / weight)``.

    ``variance`` is what the target's own uncertainty adds to its squared error.
    """

    target: np.ndarray
    weight: Any = 1.0
    variance: Any = 0.0

    def squares(self, location: np.ndarray, variance: Any = 0.0) -> np.ndarray:
        """Return each expected squared error, weighted, for a location with this variance."""
        squares = self.target - location
        squares *= squares  # in place, since fresh memory is a large part of the cost
        if np.any(variance := variance + self.variance):
            squares += variance
        return squares * self.weight if np.ndim(self.weight) else squares


@dataclass(frozen=True, kw_only=True)
class Likelihood(Part, ABC):
    """How a rating arises from a ``location`` and a noise ``sd``, both in rating units.

    Their last axis is the ratings. Any before it are draws, with which the likelihood's own
    variables in ``state`` start too.

    A density is averaged over a Gaussian ``blur`` of the rating. Without one, a user who has a
    noise level of their own and always gives five stars could be fitted for an unbounded density.
    """

    blur: float = 0.0

    is_gaussian: ClassVar[bool] = False
    """Whether `working` is the ratings themselves, and so needs no pass over them."""

    is_bounded: ClassVar[bool] = False
    """Whether the expected rating stays within the scale, and so is not the location itself."""

    def __init_subclass__(cls) -> None:
        if "declare" in vars(cls) and not {"working", "predictive"} <= set(vars(cls)):
            raise TypeError(f"{cls.__name__} must define working and predictive to match declare.")

    @classmethod
    def of(cls, ratings: Ratings, blur: float) -> Self:
        """Return the likelihood for ratings like these."""
        return cls(blur=blur)

    @staticmethod
    def spread(ratings: Ratings) -> float:
        """Return the sd of the ratings, which the default priors are sized by."""
        return ratings._sd

    @abstractmethod
    def declare(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        """Add any variables of its own to the PyMC model, and then the variable ``"rating"``."""

    @abstractmethod
    def working(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any = None
    ) -> Working:
        """Draw the latent variables or, without ``rng``, take their expectations."""

    @abstractmethod
    def predictive(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        """Return the distribution of new ratings."""

    def warped(self, ratings: Any) -> Any:
        """Return the locations that these ratings stand for."""
        return ratings

    def unwarped(self, location: Any, model: Symbols | None = None) -> Any:
        """Invert `warped`, for arrays or for the variables of a PyMC model."""
        return location

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        """Return sizes in units of the location under the names, and in the units, to show.

        ``gain`` is the sd of the expected ratings over that of their locations, under each draw.
        """
        return {name: gain * size for name, size in sizes.items()}

    def data(self) -> Data:
        return {"jitter": ((), self.blur)} if self.blur else {}

    def declared_blur(self, model: Symbols) -> Any:
        return model["jitter"] if self.blur else 0.0

    def dims(self) -> Dims:
        return {}

    def coords(self) -> dict[str, np.ndarray]:
        return {}

    def start(self) -> State:
        """Return starting values for its own variables."""
        return {}

    def derived(self, state: State) -> State:
        """Return the values of its deterministic variables."""
        return {}

    def update(
        self, state: State, ratings: np.ndarray, location: np.ndarray, sd: Any, variance: Any
    ) -> State:
        """Move its own variables towards their mode, for locations with this variance."""
        return {}

    def evidence(self, ratings: np.ndarray, location: Any, sd: Any) -> Evidence:
        """Return what `draw` needs to know of these ratings."""
        return lambda _: 0.0

    def draw(self, state: State, evidence: Evidence, count: int, rng: Any, settled: bool) -> State:
        """Draw its own variables, given ``count`` ratings, with the latent ones integrated out.

        See `gibbs.sweeps` for ``settled``.
        """
        return {}

    @property
    def support(self) -> np.ndarray | None:
        """The only values that a rating can take, or None for any."""
        return None

    @property
    def ends(self) -> Ends | None:
        """The bounds beyond which it gives a rating a probability, and not a density."""
        return None
