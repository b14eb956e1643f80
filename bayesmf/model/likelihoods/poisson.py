"""Counts whose variance, given the score, is their mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.general import General
from bayesmf.model.parts import pm, pt, stats


@dataclass(frozen=True, eq=False, kw_only=True)
class Poisson(General):
    """``rating ~ Poisson(exp(score))``."""

    kind, scale_name, is_discrete = "poisson", "log", True

    def distribution(self, score: Any, **_: Any) -> Any:
        return pm.Poisson.dist(pt.exp(score))

    def frozen(self, score: np.ndarray, **_: Any) -> Any:
        return stats.poisson(self.mean(score))

    def mean(self, score: np.ndarray, **_: Any) -> np.ndarray:
        return np.exp(score)

    def derivatives(self, ratings: np.ndarray, score: np.ndarray, **_: Any) -> Expansion:
        mean = self.mean(score)
        return Expansion(ratings * score - mean, ratings - mean, mean)
