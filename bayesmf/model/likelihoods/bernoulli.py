"""Zeros and ones, such as wrong and right answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.general import General
from bayesmf.model.parts import pm, stats


@dataclass(frozen=True, eq=False, kw_only=True)
class Bernoulli(General):
    """``rating ~ Bernoulli(logistic(score))``."""

    kind, scale_name, is_discrete = "bernoulli", "logit", True

    def distribution(self, score: Any, **_: Any) -> Any:
        return pm.Bernoulli.dist(logit_p=score)

    def frozen(self, score: np.ndarray, **_: Any) -> Any:
        return stats.bernoulli(self.mean(np.clip(score, -36, 36)))  # beyond, it rounds to 1

    def mean(self, score: np.ndarray, **_: Any) -> np.ndarray:
        return expit(score)

    def derivatives(self, ratings: np.ndarray, score: np.ndarray, **_: Any) -> Expansion:
        total = 1 + (odds := np.exp(score))
        mean = odds / total
        return Expansion(ratings * score - np.log(total), ratings - mean, mean / total)
