"""An ordered probit: a rating is the level into which a noisy latent rating falls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import log_diff_normal_cdf
from scipy.special import ndtr, ndtri

from bayesmf.data.levels import MAX_LEVELS, boundaries, nearest, rating_levels
from bayesmf.errors import DataError
from bayesmf.model.layout import Data, Dims, State, Symbols
from bayesmf.model.likelihoods.normal import NormalLikelihood

CONCENTRATION = 2.0
"""The Dirichlet prior on the inner levels' widths."""

_FAR = 30.0  # this many sds stand in for infinity, whose gradient would be NaN


def _logp(value: Any, latent: Any, sigma: Any, cutpoints: Any, levels: Any) -> Any:
    level = pt.searchsorted((levels[1:] + levels[:-1]) / 2, value)
    padded = pt.concatenate([cutpoints[:1], cutpoints, cutpoints[-1:]])
    low, high = (padded[level] - latent) / sigma, (padded[level + 1] - latent) / sigma
    low = pt.where(pt.eq(level, 0), pt.minimum(high, 0) - _FAR, low)
    high = pt.where(pt.eq(level, levels.shape[0] - 1), pt.maximum(low, 0) + _FAR, high)
    return log_diff_normal_cdf(0, 1, high, low)


def _simulate(latent: Any, sigma: Any, cutpoints: Any, levels: Any, size: Any) -> Any:
    return levels[pt.searchsorted(cutpoints, pm.Normal.dist(latent, sigma, size=size))]


class _Surface(NamedTuple):
    """Each cut point's log conditional, and the Gaussian that a Newton step proposes for it."""

    log_density: np.ndarray
    mean: np.ndarray
    precision: np.ndarray
    data_log_density: float

    def log_proposal(self, cutpoints: np.ndarray) -> np.ndarray:
        return (np.log(self.precision) - self.precision * (cutpoints - self.mean) ** 2) / 2


@dataclass(frozen=True, eq=False)
class OrdinalLikelihood(NormalLikelihood):
    """The latent rating follows `NormalLikelihood`, and cut points turn it into a level.

    The outer cut points are fixed halfway between their levels, which gives the latent rating
    the user's units. The inner levels share the range between them by learned widths.
    """

    has_map_fit: ClassVar[bool] = False
    _jitter = 0.0  # a probability is bounded

    @cached_property
    def levels(self) -> np.ndarray:
        if (levels := rating_levels(self.layout.ratings)) is None:
            raise DataError(
                f"The ordinal likelihood needs ratings on at most {MAX_LEVELS} levels, and these "
                "are continuous. Round them, or use likelihood='normal'."
            )
        return levels

    @cached_property
    def _level(self) -> np.ndarray:
        return nearest(self.levels, self.layout.ratings.values)

    @property
    def _has_inner_cuts(self) -> bool:
        return len(self.levels) > 3

    def data(self) -> Data:
        return super().data() | {"levels": (("level",), self.levels)}

    def dims(self) -> Dims:
        return super().dims() | {"level_widths": ("inner_level",), "cutpoints": ("cutpoint",)}

    def coords(self) -> dict[str, np.ndarray]:
        return {
            "level": self.levels,
            "inner_level": self.levels[1:-1],
            "cutpoint": boundaries(self.levels),
        }

    def declare(self, model: Symbols, score: Any) -> None:
        cutpoints = boundaries(model["levels"])
        if self._has_inner_cuts:
            concentration = np.full(len(self.levels) - 2, CONCENTRATION)
            widths = pm.Dirichlet("level_widths", concentration, dims="inner_level")
            passed = pt.concatenate([pt.zeros(1), pt.cumsum(widths)])
            cutpoints = cutpoints[0] + (cutpoints[-1] - cutpoints[0]) * passed
        pm.CustomDist(
            "rating",
            self._mean(model, score),
            self._sigma(model),
            pm.Deterministic("cutpoints", cutpoints, dims="cutpoint"),
            model["levels"],
            dist=_simulate,
            logp=lambda value, mean, sigma, cuts, levels: _logp(
                value, mean, sigma, cuts.ravel(), levels.ravel()
            ),
            signature="(),(),(c),(l)->()",
            class_name="OrderedProbit",
            observed=model["rating_data"],
            dims="obs",
        )

    def start(self) -> State:
        widths = self._widths(boundaries(self.levels)) if self._has_inner_cuts else {}
        return super().start() | widths

    def derived(self, state: State) -> State:
        cutpoints = boundaries(self.levels)
        if self._has_inner_cuts:
            passed = np.cumulative_sum(state["level_widths"], axis=-1, include_initial=True)
            cutpoints = cutpoints[0] + np.ptp(cutpoints) * passed
        precision = state["noise_precision"]
        cutpoints = np.broadcast_to(cutpoints, (*precision.shape, len(self.levels) - 1))
        return super().derived(state) | {"cutpoints": cutpoints.copy()}

    def target(
        self, state: State, scores: Callable[[], np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Draw each latent rating from within its level, by inverting the Gaussian's cdf."""
        layout = self.layout
        mean, sd = layout.expected(scores()), self.precision(state) ** -0.5
        low, high, sign = self._tail_bounds(self.derived(state)["cutpoints"], mean, sd)
        z = np.clip(ndtri(rng.uniform(ndtr(low), ndtr(high))), np.maximum(low, high - _FAR), high)
        return ((mean + sign * sd * z - layout.low) / layout.span).astype(np.float32)

    def draw(
        self,
        state: State,
        scores: np.ndarray,
        tied: np.ndarray,
        rng: np.random.Generator,
        settled: bool,
    ) -> tuple[State, dict[str, float]]:
        """Draw the noise given the latent ratings, then cut points with those integrated out."""
        new, _ = super().draw(state, scores, tied, rng, settled)
        mean, sd = self.layout.expected(scores), self.precision(state | new) ** -0.5
        cutpoints = self.derived(state)["cutpoints"]
        here = self._surface(cutpoints, mean, sd)
        error = np.clip(mean, *self.layout.ratings.scale) - self.layout.ratings.values
        stats = {
            "data_log_density": here.data_log_density,
            "train_rmse": np.sqrt(np.mean(error**2)),
        }
        if not self._has_inner_cuts:
            return new, stats
        # Every other cut point is independent of the rest of its kind, so they move together.
        at = np.arange(1 + rng.integers(2), len(cutpoints) - 1, 2)
        trial = cutpoints.copy()
        trial[at] = rng.normal(here.mean[at], here.precision[at] ** -0.5)
        inside = (cutpoints[at - 1] < trial[at]) & (trial[at] < cutpoints[at + 1])
        trial[at[~inside]] = cutpoints[at[~inside]]
        there = self._surface(trial, mean, sd)
        ratio = there.log_density - here.log_density
        if settled:
            ratio += there.log_proposal(cutpoints) - here.log_proposal(trial)
        accepted = ratio > -rng.exponential(size=len(ratio))
        return new | self._widths(np.where(accepted, trial, cutpoints)), stats

    def _surface(self, cutpoints: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> _Surface:
        low, high, sign = self._tail_bounds(cutpoints, mean, sd)
        probability = np.maximum(ndtr(high) - ndtr(low), 1e-300)
        low, high = np.where(sign > 0, low, -high), np.where(sign > 0, high, -low)

        def by_level(values: np.ndarray) -> np.ndarray:
            return np.bincount(self._level, values, len(self.levels))

        slope, bend = np.zeros(len(cutpoints)), np.zeros(len(cutpoints))
        # A cut point is the top of the level below it, and the bottom of the one above.
        for z, way, side in ((high, 1, slice(None, -1)), (low, -1, slice(1, None))):
            z = np.clip(z, -_FAR, _FAR)
            hazard = way * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / probability
            slope += by_level(hazard / sd)[side]
            bend += by_level(np.maximum(hazard * (hazard + z), 0) / sd**2)[side]
        data = by_level(np.log(probability))
        # The outer levels have no width. They touch only the cut points that never move.
        gaps, extra = np.r_[1, np.diff(cutpoints), 1], CONCENTRATION - 1
        each = data + extra * np.log(gaps)
        slope -= extra * np.diff(1 / gaps)
        bend += extra * (gaps[1:] ** -2 + gaps[:-1] ** -2)
        return _Surface(each[1:] + each[:-1], cutpoints + slope / bend, bend, float(data.sum()))

    def _tail_bounds(
        self, cutpoints: np.ndarray, mean: np.ndarray, sd: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each rating's bounds in sds, reflected into the lower tail for precision."""
        edges = np.r_[-np.inf, cutpoints, np.inf]
        low, high = (edges[self._level] - mean) / sd, (edges[self._level + 1] - mean) / sd
        return np.minimum(low, -high), np.minimum(high, -low), np.where(high > -low, -1, 1)

    @staticmethod
    def _widths(cutpoints: np.ndarray) -> State:
        return {"level_widths": np.diff(cutpoints) / np.ptp(cutpoints)}
