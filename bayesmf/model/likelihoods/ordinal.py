"""An ordered probit: a rating is the level into which a noisy latent rating falls."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from bayesmf import kernels
from bayesmf.data import Ratings
from bayesmf.data.levels import MAX_LEVELS, boundaries, nearest, rating_levels
from bayesmf.errors import DataError
from bayesmf.model.likelihoods.base import LogLikelihood, Working
from bayesmf.model.likelihoods.location_scale import FAR, Link, LocationScale, between
from bayesmf.model.likelihoods.predictive import (
    Levels,
    NormalPredictive,
    Predictive,
    enclosing,
    quick_ndtr,
)
from bayesmf.model.parts import Data, Dims, State, Symbols, pm, pt

RELAXATION = 0.8


def _logp(value: Any, latent: Any, sigma: Any, cutpoints: Any, levels: Any) -> Any:
    cutpoints, levels = cutpoints.ravel(), levels.ravel()
    level = pt.searchsorted(boundaries(levels), value)
    padded = pt.concatenate([cutpoints[:1], cutpoints, cutpoints[-1:]])
    low, high = (padded[level] - latent) / sigma, (padded[level + 1] - latent) / sigma
    low = pt.where(pt.eq(level, 0), pt.minimum(high, 0) - FAR, low)
    high = pt.where(pt.eq(level, levels.shape[0] - 1), pt.maximum(low, 0) + FAR, high)
    return pm.distributions.dist_math.log_diff_normal_cdf(0, 1, high, low)


def _simulate(latent: Any, sigma: Any, cutpoints: Any, levels: Any, size: Any) -> Any:
    return levels[pt.searchsorted(cutpoints, pm.Normal.dist(latent, sigma, size=size))]


class _Surface(NamedTuple):
    """Each cut point's log conditional, and the Gaussian that a Newton step proposes for it."""

    log_density: np.ndarray
    mean: np.ndarray
    precision: np.ndarray

    def proposal(self, cutpoints: np.ndarray, relaxation: float) -> NormalPredictive:
        """Return the over-relaxed step from these cut points, at which the surface was found."""
        aim = self.mean + relaxation * (self.mean - cutpoints)
        return NormalPredictive(aim, np.sqrt((1 - relaxation**2) / self.precision))


@dataclass(frozen=True, eq=False, kw_only=True)
class Ordinal(LocationScale):
    """Cut points turn a latent ``Normal(location, sd**2)`` rating into one of the ``levels``.

    The outer cut points are fixed halfway between their levels, which gives the latent rating
    the user's units. The inner levels share the range between them by learned widths.
    """

    kind = "ordinal"
    is_bounded = True
    levels: tuple[float, ...]
    concentration: float = 2.0
    """Of the Dirichlet prior on the inner levels' widths."""

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        if (levels := rating_levels(ratings)) is None:
            raise DataError(
                f"The ordinal likelihood needs ratings on at most {MAX_LEVELS} levels, and these "
                "are continuous. Round them, or use likelihood='normal'."
            )
        return cls(sd=float(ratings._sd), levels=tuple(levels.tolist()))

    @property
    def support(self) -> np.ndarray:
        return np.array(self.levels)

    def cuts_seen(self, ratings: np.ndarray) -> np.ndarray:
        """Only the outer cut points are known."""
        return boundaries(np.unique(self.support.clip(ratings[0], ratings[-1])))[[0, -1]]

    def data(self) -> Data:
        return super().data() | {"levels": (("level",), self.support)}

    def dims(self) -> Dims:
        return super().dims() | {"level_widths": ("inner_level",), "cutpoints": ("cutpoint",)}

    def coords(self) -> dict[str, np.ndarray]:
        levels = self.support
        return {"level": levels, "inner_level": levels[1:-1], "cutpoint": boundaries(levels)}

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        if self.start():
            concentration = np.full(len(self.levels) - 2, self.concentration)
            pm.Dirichlet("level_widths", concentration, dims="inner_level")
        cuts = pm.Deterministic(
            "cutpoints", _cutpoints(model["levels"], model, pt), dims="cutpoint"
        )
        probit = {"dist": _simulate, "logp": _logp, "class_name": "OrderedProbit"}
        parameters = location, sd, cuts, model["levels"]
        pm.CustomDist("rating", *parameters, signature="(),(),(c),(l)->()", **probit, **observed)

    def start(self) -> State:
        return widths(boundaries(self.support)) if len(self.levels) > 3 else {}

    def derived(self, state: State) -> State:
        shape = *self.noise.precision(state).shape[:-1], len(self.levels) - 1
        return super().derived(state) | {
            "cutpoints": np.broadcast_to(self.cuts(state), shape).copy()
        }

    def cuts(self, state: State) -> np.ndarray:
        return state["cutpoints"] if "cutpoints" in state else _cutpoints(self.support, state, np)

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        bounds = enclosing(self.cuts(state), nearest(self.support, ratings))
        return between(*bounds, location, sd, rng)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> Predictive:
        cuts = np.atleast_2d(self.cuts(state))
        return OrdinalPredictive(NormalPredictive(location, sd), cuts, self.support)

    def log_likelihood(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, variance: Any = 0.0
    ) -> LogLikelihood:
        given = self._for_kernels(state, ratings, scores, weight)
        starts, means, precisions = kernels.probit.by_level(*given)
        return _LevelSums(self.link, starts, means, precisions, {}).at

    def log_density(self, state: State, ratings: np.ndarray, scores: Any, weight: Any) -> float:
        return self.log_likelihood(state, ratings, scores, weight)(self.cuts(state))[0].sum()

    def working(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, rng: Any = None
    ) -> Working:
        if rng is None or scores.ndim > 1:  # a fold-in has many draws, and no compiler
            return super().working(state, ratings, scores, weight, rng)
        given, cuts = self._for_kernels(state, ratings, scores, weight), self.cuts(state)
        latents = rng.random(len(ratings), np.float32)
        kernels.probit.draw_latents(*given, np.float32(self.link.to_unit(cuts)), latents)
        return Working(latents)

    def _for_kernels(self, state: State, ratings: np.ndarray, scores: Any, weight: Any) -> Any:
        precisions = np.multiply(self.precision(state), weight, out=np.empty(len(ratings), "f"))
        means = np.asarray(self.link.unit(scores), np.float32)
        return kernels.simd.frozen(ratings), boundaries(self.support), means, precisions

    def update(
        self, state: State, log_likelihood: LogLikelihood, count: int, rng: Any, exact: bool
    ) -> State:
        """Take a Newton step that keeps the cut points in order, or propose one to Metropolis."""
        surface = partial(_surface, log_likelihood, self.concentration - 1)
        here, relaxation = surface(cuts := self.cuts(state)), RELAXATION * exact
        if rng is None:
            reach = np.diff(cuts) / 3
            return widths(cuts + np.r_[0, (here.mean - cuts)[1:-1].clip(-reach[:-1], reach[1:]), 0])
        # Every other cut point is independent of the rest of its kind, so they move together.
        for first in range(1, min(3, len(cuts) - 1)):
            at, forth = np.arange(first, len(cuts) - 1, 2), here.proposal(cuts, relaxation)
            trial = cuts.copy()
            trial[at] = forth.sample(rng)[at]
            inside = (cuts[at - 1] < trial[at]) & (trial[at] < cuts[at + 1])
            trial[at[~inside]] = cuts[at[~inside]]
            there = surface(trial)
            ratio = there.log_density - here.log_density
            if exact:
                back = there.proposal(trial, relaxation)
                ratio += back.log_likelihood(cuts, None) - forth.log_likelihood(trial, None)
            cuts = np.where(ratio > -rng.exponential(size=len(ratio)), trial, cuts)
            if first == 1 and len(cuts) > 3:
                here = surface(cuts)
        return widths(cuts)


def _cutpoints(levels: Any, values: Symbols, xp: Any) -> Any:
    cuts = boundaries(levels)
    if "level_widths" not in values:
        return cuts
    widths = values["level_widths"]
    passed = xp.concatenate([0 * widths[..., :1], xp.cumsum(widths, axis=-1)], axis=-1)
    return cuts[0] + (cuts[-1] - cuts[0]) * passed


def widths(cutpoints: np.ndarray) -> State:
    return {"level_widths": np.diff(cutpoints) / np.ptp(cutpoints)}


class _LevelSums(NamedTuple):
    """The log-likelihood of the cut points. A level is summed again only if its own have moved."""

    link: Link
    starts: np.ndarray
    means: np.ndarray
    precisions: np.ndarray
    known: dict[tuple[int, float, float], np.ndarray]

    def at(self, cutpoints: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each level's log-likelihood, and its gradient and curvature in each cut point."""
        cuts = [-np.inf, *self.link.to_unit(cutpoints).tolist(), np.inf]
        sums = np.array([self._of(k, *ends) for k, ends in enumerate(pairwise(cuts))])
        # A cut point is the top of the level below it, and the bottom of the one above.
        gradient, curvature = (sums[1:, 1:3] + sums[:-1, 3:]).T
        return sums[:, 0], gradient / self.link.span, curvature / self.link.span**2

    def _of(self, level: int, low: float, high: float) -> np.ndarray:
        if (key := (level, low, high)) not in self.known:
            own = slice(*self.starts[level : level + 2])
            self.known[key] = kernels.probit.level_sums(
                self.means[own], self.precisions[own], low, high
            )
        return self.known[key]


def _surface(log_likelihood: LogLikelihood, extra: float, cutpoints: np.ndarray) -> _Surface:
    each, gradient, curvature = log_likelihood(cutpoints)
    # The outer levels have no width. They touch only the cut points that never move.
    gaps = np.r_[1, np.diff(cutpoints), 1]
    each = each + extra * np.log(gaps)
    gradient = gradient - extra * np.diff(1 / gaps)
    curvature = curvature + extra * (gaps[1:] ** -2 + gaps[:-1] ** -2)
    return _Surface(each[1:] + each[:-1], cutpoints + gradient / curvature, curvature)


@dataclass(frozen=True)
class OrdinalPredictive(Predictive):
    """The level whose cut points, of shape (draw, level - 1), enclose a noisy latent rating.

    `cdf` and `quantile` are those of the latent rating, stretched so that each cut point falls
    midway between its levels. Intervals of whole levels would cover far more than they claim.
    """

    latent: NormalPredictive
    cutpoints: np.ndarray
    levels: np.ndarray

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        expected, below = np.full_like(self.latent.expected, self.levels[-1]), []
        for cut, gap in zip(self.cutpoints.T, np.diff(self.levels).tolist(), strict=True):
            probability = quick_ndtr((cut[:, None] - self.latent.expected) / self.latent.noise)
            expected -= gap * probability
            below.append(probability.mean(0, dtype=float))
        return expected, np.column_stack(below)

    @property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self._moments[0]

    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        return np.diff(self._moments[1], prepend=0, append=1)

    def sd(self) -> np.ndarray:
        deviations = self.levels - self.mean()[:, None]
        return np.sqrt(np.sum(self.level_probabilities(self.levels) * deviations**2, axis=1))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        latent = _stretch(values, boundaries(self.levels), self.cutpoints.mean(0))
        return self.latent.cdf(latent)

    def quantile(self, probability: float) -> np.ndarray:
        latent = self.latent.quantile(probability)
        return _stretch(latent, self.cutpoints.mean(0), boundaries(self.levels))

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        return self.latent.log_between(*enclosing(self.cutpoints, nearest(self.levels, values)))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        noisy = self.latent.sample(rng)
        return self.levels[sum(noisy > cut[:, None] for cut in self.cutpoints.T)]


def _stretch(values: np.ndarray, knots: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Map knots to images, with straight lines between them and a slope of 1 beyond."""
    return values + np.interp(values, knots, images - knots)
