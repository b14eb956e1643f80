"""What the engines and a fit need from a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.levels import Scale
from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.noise import Noise
from bayesmf.model.likelihoods.predictive import Ends, Predictive
from bayesmf.model.parts import KINDS, Data, Dims, Part, State, Symbols

type LogLikelihood = Callable[[Any], Any]
"""From a trial value of a likelihood's own variables, to numbers that add up over ratings."""

NOISE_SHARE = 0.8
"""Models of real ratings leave about two thirds of their variance, so this much of their sd."""


class Working(NamedTuple):
    """What a rating acts as, given its latent variables: a ``target``, with a relative ``weight``.

    ``variance`` is what the target's own uncertainty adds to its squared error.
    """

    target: np.ndarray
    weight: Any = 1.0
    variance: Any = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Family(Part, ABC):
    """A likelihood with its link and any noise, sized for some ratings.

    A new one subclasses `general.General`, or `location_scale.LocationScale` if latent variables
    make it a Gaussian. Its ``kind`` is then a value of ``likelihood=``.

    The last axis of ``scores`` is the ratings. Any before it are draws, with which the variables in
    ``state`` start too. ``weight`` is each rating's `noise.noise_weight`, times its `weight_of`.

    Attributes
    ----------
    sd, centre, unit
        The ratings' spread, the score of an average one, and what a unit of score adds to that.
    usual_weight
        The median of the ratings' own weights, if they have any.
    stretch
        How many times as wide the latent ratings are, where bounds squeeze the seen ones together.
    """

    sd: float = 1.0
    centre: float = 0.0
    unit: float = 1.0
    stretch: float = 1.0
    usual_weight: float | None = None
    noise: Noise | None = None

    has_latents: ClassVar[bool] = False
    """Whether `working` depends on the scores."""

    is_bounded: ClassVar[bool] = False
    """Whether the expected rating is held within the scale, so that `fitted` is only near it."""

    is_discrete: ClassVar[bool] = False
    """Whether PyMC takes its ratings as integers."""

    @classmethod
    @abstractmethod
    def of(cls, ratings: Ratings) -> Self:
        """Return the likelihood for ratings like these."""

    @abstractmethod
    def declare(self, model: Any, scores: Any, **observed: Any) -> None:
        """Add any variables of its own to the PyMC model, and then the variable ``"rating"``."""

    @abstractmethod
    def expansion(self, state: State, working: Working, scores: Any, weight: Any) -> Expansion:
        """Return the log-likelihood's expansion in the scores, given any latent variables."""

    @abstractmethod
    def predictive(self, state: State, scores: np.ndarray, weight: Any) -> Predictive:
        """Return the distribution of new ratings."""

    @abstractmethod
    def rough_scores(self, ratings: np.ndarray) -> np.ndarray:
        """Return the score that each rating suggests, less `centre`. A fit starts from these."""

    @abstractmethod
    def fitted(self, state: Any, scores: Any) -> Any:
        """Return a cheap stand-in for the expected ratings, from arrays or a PyMC model."""

    @abstractmethod
    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        """Return sizes, given in units of the score, under the names and in the units to show.

        ``gain`` is the sd of the expected ratings over that of their scores, under each draw.
        """

    def working(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, rng: Any = None
    ) -> Working:
        """Draw any latent variables or, without ``rng``, take their expectations."""
        return Working(ratings)

    def precision(self, state: State) -> Any:
        """Return what a typical rating adds to the precision of its score."""
        return (NOISE_SHARE * self.score_sd) ** -2

    def expected(self, state: State, scores: np.ndarray, weight: Any) -> np.ndarray:
        return self.predictive(state, scores, weight).expected

    def log_density(self, state: State, ratings: np.ndarray, scores: Any, weight: Any) -> float:
        """Return that of all these ratings, under one draw."""
        return self.predictive(state, scores, weight).log_likelihood(ratings, None).sum(dtype=float)

    def bounds(self, train: Ratings) -> Scale:
        """Return the `Ratings.bounds` of the training ratings, less what it cannot give."""
        return train.bounds if self.support is None else tuple(self.support[[0, -1]].tolist())

    def weight_of(self, columns: Symbols) -> Any:
        """Return what some pairs' own weights multiply a noise's precision by.

        Without a noise, they multiply the log-likelihood.
        """
        if self.usual_weight is None or "weight" not in columns:
            return 1.0
        return columns["weight"] / self.usual_weight if self.noise else columns["weight"]

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of `Pairs.columns` that it reads, where they are given."""
        return () if self.usual_weight is None else ("weight",)

    def impossible(self, values: np.ndarray) -> np.ndarray:
        """Return those of these values that no score can give."""
        return values[:0] if self.support is None else np.setdiff1d(values, self.support)

    def check(self, ratings: Ratings) -> None:
        """Refuse, by its row, a rating that cannot arise."""

    @property
    def score_sd(self) -> float:
        return self.stretch * self.sd / self.unit

    @property
    def is_conjugate(self) -> bool:
        """Whether `expansion` is exact, so that a row's conditional is Gaussian."""
        return False

    @property
    def line(self) -> tuple[float, float] | None:
        """The intercept and the slope of the expected rating, if it is linear in the score."""
        return None

    @property
    def support(self) -> np.ndarray | None:
        """The only values that a rating can take, if they are few."""
        return None

    @property
    def ends(self) -> Ends | None:
        """The bounds beyond which it gives a rating a probability, and not a density."""
        return None

    def data(self) -> Data:
        return {}

    def dims(self) -> Dims:
        return {}

    def coords(self) -> dict[str, np.ndarray]:
        return {}

    # Those with variables of their own, beside any noise, define the rest.

    def start(self) -> State:
        return {}

    def derived(self, state: State) -> State:
        """Return the values of its deterministic variables."""
        return {}

    def log_likelihood(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, variance: Any = 0.0
    ) -> LogLikelihood:
        """Return what `update` needs of these ratings. A point fit's scores have a ``variance``."""
        raise NotImplementedError

    def update(
        self, state: State, log_likelihood: LogLikelihood, count: int, rng: Any, exact: bool
    ) -> State:
        """Draw its variables given ``count`` ratings or, without ``rng``, move them to their mode.

        Any latent variables are integrated out. See `inference.gibbs` for ``exact``.
        """
        raise NotImplementedError


def families() -> dict[str, type[Family]]:
    """Return the likelihoods that have a name."""
    named = (x for kind, x in KINDS.items() if kind != "own")
    return {x.kind: x for x in named if isinstance(x, type) and issubclass(x, Family)}
