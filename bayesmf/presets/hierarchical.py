"""The most accurate model."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.levels import rating_levels
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.model.description import likelihoods
from bayesmf.model.layout import Layout
from bayesmf.model.noise import Noise, RowNoise
from bayesmf.model.priors.means.history import History
from bayesmf.model.priors.prior import Prior
from bayesmf.model.priors.spreads.activity import ActivitySpread
from bayesmf.model.priors.spreads.diagonal import DiagonalSpread
from bayesmf.model.spec import Spec
from bayesmf.presets.base import FactorModel
from bayesmf.runtime import options

BLUR = 0.15
"""The `Likelihood.blur`, in steps between levels."""

_zero_mean = partial(DiagonalSpread, has_mean=False)


@dataclass(frozen=True, kw_only=True)
class HierarchicalPMF(FactorModel):
    """History on both sides, learned priors, and a noise level for each user and each item.

    It predicts ``offset + b_i + c_j + u_i . v_j``. A user's factors and bias are drawn around
    what their history implies, as in `ConstrainedPMF`, and an item's around what its raters
    imply, as in Rendle's "SVD++ flipped". Both priors also follow the number of ratings. An
    unknown user or item is integrated over its prior. It is at its best through `sample`.

    Parameters
    ----------
    rank : int
        The number of factors, at most 1,000.
    likelihood : {"normal", "ordinal"}
        Ordinal is an ordered probit with learned cut points, which models the probability of
        each rating level (`Fit.predict_proba`). It can be sampled, but has no MAP fit.
    """

    likelihood: Literal["normal", "ordinal"] = "normal"

    _fits_sharded: ClassVar[bool] = False  # an item's prior sums over users in every shard

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("likelihood", self.likelihood, likelihoods())

    @property
    def _adapt(self) -> Adapt:
        return "marginal"

    def _spec(self, train: Ratings) -> Spec:
        layout, levels = Layout(train, self.rank, "identity"), rating_levels(train)
        blocks = [block(side) for side in layout.sides for block in (layout.factors, layout.bias)]
        # The row's own part and its history's part share the variance expected of it.
        priors = [
            Prior(ActivitySpread(block.scaled(0.5**0.5))).with_mean(History(0.5), _zero_mean)
            for block in blocks
        ]
        blur = BLUR * (0.1 * train._sd if levels is None else float(np.diff(levels).min()))
        likelihood = likelihoods()[self.likelihood].of(train.scale, levels, blur)
        noise = Noise(layout.noise(), tuple(map(RowNoise, layout.sides)))
        return Spec.of(layout, priors, noise, likelihood)
