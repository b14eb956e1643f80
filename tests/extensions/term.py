"""A whole new term: ratings drift with time, at one rate for even items and another for odd."""

from dataclasses import dataclass

import numpy as np

import bayesmf as bmf
from bayesmf.model.terms import Effect


@dataclass(frozen=True)
class Drift(Effect):
    kind = "drift"
    columns = ("item", "time")

    def design(self, pairs):
        return (pairs.columns["item"] % 2).astype(np.int32), pairs.columns["time"].astype(float)


@dataclass(frozen=True, kw_only=True)
class DriftingPMF(bmf.PMF):
    def _model(self, train):
        return super()._model(train).with_effect(Drift("drift", groups=2), sd=0.5)
