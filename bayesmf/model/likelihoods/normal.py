"""Gaussian noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.location_scale import LocationScale
from bayesmf.model.likelihoods.predictive import NormalPredictive
from bayesmf.model.parts import State, Symbols, pm


def jittered_logp(value: Any, location: Any, sd: Any, jitter: Any) -> Any:
    """The Gaussian's log density, averaged over a jitter of the value."""
    return pm.logp(pm.Normal.dist(location, sd), value) - (jitter / sd) ** 2 / 2


def _simulate(location: Any, sd: Any, jitter: Any, size: Any) -> Any:
    return pm.Normal.dist(location, sd, size=size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Normal(LocationScale):
    """``rating ~ Normal(location, sd**2)``."""

    kind = "normal"
    has_latents = False

    def observe(self, model: Symbols, location: Any, sd: Any, **observed: Any) -> None:
        if self.jitter:
            jittered = {"dist": _simulate, "logp": jittered_logp, "class_name": "JitteredNormal"}
            pm.CustomDist("rating", location, sd, model["jitter"], **jittered, **observed)
        else:
            pm.Normal("rating", location, sd, **observed)

    def augment(
        self, state: State, ratings: np.ndarray, location: Any, sd: Any, rng: Any
    ) -> Working:
        return Working(ratings, variance=self.jitter**2)

    def around(self, state: State, location: np.ndarray, sd: np.ndarray) -> NormalPredictive:
        return NormalPredictive(location, sd)
