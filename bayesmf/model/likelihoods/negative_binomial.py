"""Counts that vary more than Poisson ones do."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.general import General
from bayesmf.model.parts import pm, pt, stats


@dataclass(frozen=True, eq=False, kw_only=True)
class NegativeBinomial(General):
    """Counts with the mean ``m = exp(score)``, and the variance ``m + m**2 / alpha``."""

    kind, scale_name, is_discrete = "negative_binomial", "log", True
    parameters = ("alpha",)
    log_alpha: tuple[float, float] = (1.0, 2.0)
    """The mean and the sd of its Gaussian prior."""

    def parameter_priors(self) -> dict[str, Any]:
        return {"alpha": pm.LogNormal.dist(*self.log_alpha)}

    def distribution(self, score: Any, **own: Any) -> Any:
        return pm.NegativeBinomial.dist(mu=pt.exp(score), **own)

    def frozen(self, score: np.ndarray, **own: Any) -> Any:
        return stats.nbinom(own["alpha"], 1 / (1 + self.mean(score) / own["alpha"]))

    def mean(self, score: np.ndarray, **_: Any) -> np.ndarray:
        return np.exp(score)

    def derivatives(self, ratings: np.ndarray, score: np.ndarray, **own: Any) -> Expansion:
        total, trials = 1 + (odds := self.mean(score) / own["alpha"]), ratings + own["alpha"]
        expected = trials * odds / total
        return Expansion(
            ratings * score - trials * np.log(total), ratings - expected, expected / total
        )
