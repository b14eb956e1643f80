"""The most accurate model."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from bayesmf.data import Ratings
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.model.means import History
from bayesmf.model.priors.activity import ActivitySpread
from bayesmf.model.priors.independent import DiagonalSpread
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.presets.bayesian import BayesianModel
from bayesmf.runtime import options

_NOISES = ("individual", "shared")
_zero_mean = partial(DiagonalSpread, has_mean=False)


@dataclass(frozen=True, kw_only=True)
class HierarchicalPMF(BayesianModel):
    """History on both sides, learned priors, and a noise level for each user and each item.

    It predicts ``offset + b_i + c_j + u_i . v_j``. A user's factors and bias are drawn around
    what their history implies, as in `ConstrainedPMF`, and an item's around what its raters
    imply, as in Rendle's "SVD++ flipped". Both priors also follow the number of ratings. An
    unknown user or item is integrated over its prior. It is at its best through `sample`.

    Its `fit` is variational EM, as in `AdaptivePMF`, and not a MAP fit.

    Parameters
    ----------
    rank, likelihood, priors, time
        As in `PMF`.
    noise : {"individual", "shared"}, optional
        A noise level for each user and each item, or one for all ratings. By default it is
        individual, except that ``likelihood="auto"`` chooses.
    """

    noise: Literal["individual", "shared"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("noise", self.noise, (*_NOISES, None))

    def _forms(self, likelihood: str) -> list[dict[str, str]]:
        noises = [self.noise] if self.noise else _NOISES
        return [{"likelihood": likelihood, "noise": noise} for noise in noises]

    @property
    def _adapt(self) -> Adapt:
        return "marginal"

    def _spec(self, train: Ratings) -> Spec:
        layout = self._layout(train, "identity")
        blocks = [block(side) for side in layout.sides for block in (layout.factors, layout.bias)]
        # The row's own part and its history's part share the variance expected of it.
        priors = [
            Prior(ActivitySpread(block.scaled(0.5**0.5))).with_mean(History(0.5), _zero_mean)
            for block in blocks
        ]
        return self._joined(layout, priors, row_noise=self.noise != "shared")
