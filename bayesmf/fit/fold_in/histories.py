"""What is known of the users or items that are folded in: their ratings, and their prior."""

from functools import cached_property
from typing import Any

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.model.blocks import Side
from bayesmf.model.priors.means.base import PriorMean
from bayesmf.model.priors.means.features import Features
from bayesmf.model.row_system import RowSystem


class Histories:
    """All the ratings and withheld pairs of some of a side's rows, in order of row."""

    def __init__(self, predictor: FactorPredictor, ratings: Ratings, side: str = "user") -> None:
        self.predictor, self.side = predictor, Side(side, ratings)
        self._pairs = Pairs.of(ratings, predictor.columns)

    def ratings(self, row: int) -> tuple[Pairs, np.ndarray]:
        own = slice(*self.side.index.searchsorted([row, row + 1]))
        return self._pairs[own], self.side.ratings.values[own]

    def prior(self, row: int, draws: slice) -> RowSystem:
        """Return a system with the axes (draw, component)."""
        score, side = self.predictor.score, self.side.name
        share, width = self.predictor.populations[f"{side}_factors"].share[draws], score.width(side)
        mean, precision = np.zeros((*share.shape, width)), np.zeros((*share.shape, width, width))
        for name, at in score.blocks(side).items():
            at = at if isinstance(at, slice) else slice(at, at + 1)
            mean[..., at], precision[..., at, at] = self._block(name, row, draws)
        return RowSystem.of_prior(share, mean, precision)

    def _block(self, name: str, row: int, draws: slice) -> tuple[np.ndarray, np.ndarray]:
        population, pairs = self.predictor.populations[name], self.side.history_counts[row]
        count = self.side.counts[row] if population.slope is None else pairs
        trend = np.broadcast_to(population.trend(count), population.mean[:, 0].shape)
        mean = population.mean[draws] + trend[draws, None]
        apart = 0.0  # how far its features put the row from an average one
        for part, design in self._designs.get(name, []):
            own, weights = slice(*design.indptr[row : row + 2]), f"{name}_{part.kind}"
            rows = self.predictor.rows(weights, design.indices[own], draws)
            mean = mean + (shift := (design.data[own] @ np.atleast_3d(rows))[:, None])
            if isinstance(part, Features):
                rows = self.predictor.rows(weights, np.arange(design.shape[1]), draws)
                apart = shift - (design.mean(0) @ np.atleast_3d(rows))[:, None]
        scale = population.precision_scale(count)
        precision = population.precision[draws] * scale[draws, None, None, None]
        if not population.few_pairs or (trust := pairs / population.few_pairs) >= 1:
            return mean, precision
        # A short history is more likely the start of a usual one, so lean towards an unknown row.
        average, covariance = (x[draws, None] for x in self.predictor.moments[name])
        covariance = trust * np.linalg.inv(precision) + (1 - trust) * covariance
        return trust * mean + (1 - trust) * (average + apart), np.linalg.inv(covariance)

    @cached_property
    def _designs(self) -> dict[str, list[tuple[PriorMean, Any]]]:
        means = self.predictor.description.means
        return {
            name: [(x, x.design(self.side).matrix) for x in means.get(name, [])]
            for name in self.predictor.score.blocks(self.side.name)
        }
