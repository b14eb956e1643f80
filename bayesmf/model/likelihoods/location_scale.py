"""Likelihoods that latent variables make Gaussian, with a link and a noise in rating units."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from bayesmf.data import Ratings
from bayesmf.data.levels import rating_levels
from bayesmf.data.shapes import some
from bayesmf.model.blocks import SIDES, Hyperprior
from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.base import Family, Working
from bayesmf.model.likelihoods.noise import Noise, noise_weight
from bayesmf.model.likelihoods.predictive import Ends, NormalPredictive, Predictive, lower_tail
from bayesmf.model.parts import Data, Part, State, pt

LINKS = ("logistic", "identity")

JITTER = 0.15
"""The `LocationScale.jitter` of a model with a noise for each row, in steps between levels."""

FAR = 30.0
"""This many sds stand in for infinity, whose products and gradients would be NaN."""

_FAR_FROM_ZERO = 16
"""Beyond this many spans from zero, single precision blurs the differences between ratings."""


@dataclass(frozen=True)
class Link(Part):
    """``location = low + span * unit(score)``, where `unit` is the identity or the logistic."""

    kind = "link"
    name: str = "identity"
    low: Any = 0.0
    span: Any = 1.0

    @property
    def is_linear(self) -> bool:
        return self.name == "identity"

    def unit(self, scores: Any) -> Any:
        if self.is_linear:
            return scores
        return pt.sigmoid(scores) if hasattr(scores, "owner") else expit(scores)

    def slope(self, units: Any) -> Any:
        """Return the derivative of `unit`, where it has these values."""
        return 1.0 if self.is_linear else units * (1 - units)

    def __call__(self, scores: Any) -> Any:
        value = self.unit(scores)
        if isinstance(self.low, float) and abs(self.low) > _FAR_FROM_ZERO * self.span:
            value = value.astype(float)
        location = self.span * value
        location += self.low
        return location

    def to_unit(self, locations: Any) -> Any:
        return (locations - self.low) / self.span

    def within(self, model: Any) -> "Link":
        """Return the link that reads a PyMC model's data."""
        return Link(self.name, model["scale_low"], model["scale_span"])


@dataclass(frozen=True, eq=False, kw_only=True)
class LocationScale(Family):
    """Given its latent variables, a rating is Gaussian around ``link(score)``.

    A subclass sees a ``location`` and a noise ``sd``, both in rating units, and defines `observe`,
    `augment` and `around`. `Working` targets are on the link's scale, from 0 to 1.

    A density is averaged over a Gaussian ``jitter`` of the rating. Without one, a user who has a
    noise of their own and always gives five stars could be fitted for an unbounded density.
    """

    link: Link = field(default_factory=Link)
    noise: Noise = field(default_factory=Noise)
    jitter: float = 0.0

    has_latents = True

    def __init_subclass__(cls) -> None:
        """Each engine reads another of these, so one alone would give them different models."""
        if "observe" in vars(cls) and not {"augment", "around"} <= vars(cls).keys():
            raise TypeError(f"{cls.__name__} must define augment and around to match observe.")
        super().__init_subclass__()

    @abstractmethod
    def observe(self, model: Any, location: Any, sd: Any, **observed: Any) -> None:
        """Add any variables of its own to the PyMC model, and then ``"rating"``, as observed."""

    @abstractmethod
    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        """Return ``Working(target, weight)``, where ``target ~ Normal(location, sd**2 / weight)``.

        Draw the latent variables behind those or, if ``rng`` is None, take their expectations.
        """

    @abstractmethod
    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        """Return the distribution of new ratings, which may subclass `NormalPredictive`."""

    def warped(self, ratings: Any) -> Any:
        """Return the locations that these ratings stand for."""
        return ratings

    def unwarped(self, location: Any, model: Any = None) -> Any:
        """Invert `warped`, for arrays or for the variables of a PyMC model."""
        return location

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        return cls(sd=float(ratings._sd))

    def with_link(self, name: str, ratings: Ratings) -> Self:
        low, high = map(float, ratings.scale)
        link = Link(name, low, high - low)
        mean = float(link.to_unit(ratings._mean))
        sized = replace(self, link=link, unit=link.span * link.slope(mean))
        if not link.is_linear:
            return replace(sized, centre=float(logit(mean)))
        cuts = self.cuts_seen(values := np.sort(some(ratings._local.values)))
        below = values.searchsorted(cuts) / len(values)
        if len(np.unique(below := below[inner := (below > 0) & (below < 1)])) < 2:
            return replace(sized, centre=mean)
        sd, mean = np.polyfit(ndtri(below), cuts[inner], 1)  # the line of a normal Q-Q plot
        return replace(sized, centre=float(link.to_unit(mean)), stretch=float(sd / self.sd))

    def cuts_seen(self, ratings: np.ndarray) -> np.ndarray:
        """Return latent values that part the ratings as they do those, if not all are seen."""
        return np.empty(0)

    def with_noise(self, hyperprior: Hyperprior, ratings: Ratings, *, individual: bool) -> Self:
        levels = rating_levels(ratings)
        step = 0.1 * self.sd if levels is None else float(np.diff(levels).min())
        # A probability is bounded, and needs no jitter.
        jitter = JITTER * step * (individual and self.support is None)
        return replace(self, noise=Noise(hyperprior, SIDES * individual), jitter=jitter)

    @property
    def is_conjugate(self) -> bool:
        return self.link.is_linear

    @property
    def line(self) -> tuple[float, float] | None:
        is_linear = self.link.is_linear and not self.is_bounded
        return (self.link.low, self.link.span) if is_linear else None

    def data(self) -> Data:
        data = {"scale_low": self.link.low, "scale_span": self.link.span, "jitter": self.jitter}
        return {name: ((), x) for name, x in data.items()} | self.noise.hyperprior.data()

    def dims(self) -> dict[str, tuple[str, ...]]:
        return self.noise.dims()

    def derived(self, state: State) -> State:
        return {"sigma": state["noise_precision"] ** -0.5}

    def declare(self, model: Any, scores: Any, **observed: Any) -> None:
        weight = noise_weight(model, model["user_index"], model["item_index"])
        sd = model["sigma"] * (weight * model["rating_weight"] if self.columns else weight) ** -0.5
        self.observe(model, self.link.within(model)(scores), sd, **observed)

    def location_and_sd(self, state: State, scores: Any, weight: Any) -> tuple[Any, Any]:
        return self.link(scores), 1 / np.sqrt(self.noise.precision(state) * weight)

    def working(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, rng: Any = None
    ) -> Working:
        location, sd = (
            self.location_and_sd(state, scores, weight) if self.has_latents else (None, None)
        )
        target, own, variance = self.augment(state, ratings, location, sd, rng)
        return Working(self.link.to_unit(target), own, variance / self.link.span**2)

    def precision(self, state: State) -> np.ndarray:
        """Return the noise's overall precision, on the link's scale."""
        return self.noise.precision(state) * self.link.span**2

    def expansion(self, state: State, working: Working, scores: Any, weight: Any) -> Expansion:
        """The curvature is Gauss-Newton's."""
        precision, units = self.precision(state) * working.weight * weight, self.link.unit(scores)
        errors, slope = working.target - units, self.link.slope(units)
        pulls = precision * errors
        return Expansion(-pulls * errors / 2, pulls * slope, precision * slope**2)

    def squares(self, working: Working, scores: np.ndarray, variance: Any = 0.0) -> np.ndarray:
        """Return each expected squared error in rating units, for scores with this variance."""
        squares = working.target - (units := self.link.unit(scores))
        squares *= squares  # in place, since fresh memory is a large part of the cost
        if np.any(variance) or np.any(working.variance):
            squares += working.variance + self.link.slope(units) ** 2 * variance
        squares *= self.link.span**2 * working.weight
        return squares

    def predictive(self, state: State, scores: np.ndarray, weight: Any) -> Predictive:
        return self.around(state, *self.location_and_sd(state, scores, weight))

    def expected(self, state: State, scores: np.ndarray, weight: Any) -> np.ndarray:
        return super().expected(state, scores, weight) if self.is_bounded else self.link(scores)

    def rough_scores(self, ratings: np.ndarray) -> np.ndarray:
        centre, latents = self.link(np.float64(self.centre)), self.warped(ratings)
        if self.stretch != 1:
            distinct = np.unique(ratings)
            given = np.full(len(distinct), centre), self.stretch * self.sd
            expected = self.augment(self.start(), distinct, *given, None).target
            latents = expected[distinct.searchsorted(ratings)]
        return (latents - centre) / self.unit

    def fitted(self, state: Any, scores: Any) -> Any:
        model = None if isinstance(state, dict) else state
        link = self.link if model is None else self.link.within(model)
        if not self.is_bounded:
            return link(scores)
        return self.unwarped(link(scores), model).clip(link.low, link.low + link.span)

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        """A latent rating's scale is barely identified, so sizes are shrunk as its spread is."""
        found = {name: gain * size for name, size in sizes.items()}
        if "sigma" in sizes and not self.is_bounded:
            found["sigma"] = sizes["sigma"] * self.unit
        return found


def between(low: Any, high: Any, location: Any, sd: Any, rng: Any) -> Working:
    """Return a draw of latent ratings between bounds or, without ``rng``, the mean and variance."""
    a, b, sign = lower_tail((low - location) / sd, (high - location) / sd)
    if rng is not None:
        z = np.clip(ndtri(rng.uniform(ndtr(a), ndtr(b))), np.maximum(a, b - FAR), b)
        return Working(location + sign * sd * np.where(b < -FAR, b, z))
    a, b = np.maximum(a, np.minimum(b, 0) - FAR), np.minimum(b, FAR)
    log_mass = NormalPredictive(location, sd).log_between(low, high) + np.log(2 * np.pi) / 2
    at_a, at_b = (np.exp(-(z**2) / 2 - log_mass) for z in (a, b))
    mean = at_a - at_b
    variance = sd**2 * (1 + a * at_a - b * at_b - mean**2)
    return Working(location + sign * sd * mean, variance=variance)


def beyond_ends(
    ends: Ends, ratings: np.ndarray, location: Any, sd: Any, jitter: float, rng: Any
) -> Working:
    """Like `between` for the ratings at an end. The others are seen as they are."""
    at_an_end, low, high = ends.enclosing(ratings)
    at, sd = np.flatnonzero(at_an_end), np.broadcast_to(sd, location.shape)
    latent = between(low[at], high[at], location[..., at], sd[..., at], rng)
    target, variance = np.full(location.shape, ratings), np.full(location.shape, jitter**2)
    target[..., at], variance[..., at] = latent.target, latent.variance
    return Working(target, variance=variance)
