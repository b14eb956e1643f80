"""Gaussian noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesmf.model.likelihoods.base import Likelihood, Working
from bayesmf.model.likelihoods.predictive import NormalPredictive
from bayesmf.model.parts import State, Symbols, pm


def blurred_logp(value: Any, location: Any, sd: Any, blur: Any) -> Any:
    """The Gaussian's log density, averaged over a blur of the value."""
    return pm.logp(pm.Normal.dist(location, sd), value) - (blur / sd) ** 2 / 2


def _simulate(location: Any, sd: Any, blur: Any, size: Any) -> Any:
    return pm.Normal.dist(location, sd, size=size)


@dataclass(frozen=True, kw_only=True)
class Normal(Likelihood):
    """``rating ~ Normal(location, sd**2)``."""

    kind = "normal"
    is_gaussian = True

    def declare(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        if self.blur:
            blurred = {"dist": _simulate, "logp": blurred_logp, "class_name": "BlurredNormal"}
            pm.CustomDist("rating", location, sd, model["jitter"], **blurred, **observed)
        else:
            pm.Normal("rating", location, sd, **observed)

    def working(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any = None
    ) -> Working:
        return Working(ratings, variance=self.blur**2)

    def predictive(self, state: State, location: np.ndarray, sd: np.ndarray) -> NormalPredictive:
        return NormalPredictive(location, sd)
