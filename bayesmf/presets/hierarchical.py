"""The most accurate model."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from bayesmf.data import Ratings
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.model.layout import Block, Layout
from bayesmf.model.likelihoods.normal import NormalLikelihood
from bayesmf.model.likelihoods.ordinal import OrdinalLikelihood
from bayesmf.model.links import IDENTITY
from bayesmf.model.noise import RowNoise
from bayesmf.model.priors.means.history import HistoryPrior, weights_block
from bayesmf.model.priors.spreads.activity import ActivityPrior
from bayesmf.model.priors.spreads.diagonal import DiagonalPrior
from bayesmf.model.spec import Spec
from bayesmf.presets.base import FactorModel
from bayesmf.runtime import options

_LIKELIHOODS = {"normal": NormalLikelihood, "ordinal": OrdinalLikelihood}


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
        options.choice("likelihood", self.likelihood, _LIKELIHOODS)

    @property
    def _adapt(self) -> Adapt:
        return "marginal"

    def _spec(self, train: Ratings) -> Spec:
        layout = Layout(train, self.rank, IDENTITY)
        blocks = [block(side) for side in layout.sides for block in (layout.factors, layout.bias)]
        likelihood = _LIKELIHOODS[self.likelihood](layout, tuple(map(RowNoise, layout.sides)))
        return Spec(layout, tuple(_prior(layout, block) for block in blocks), likelihood)


def _prior(layout: Layout, block: Block) -> HistoryPrior:
    # The row's own part and its history's part share the variance expected of it.
    part = replace(block, spread=block.spread * 0.5**0.5)
    return HistoryPrior(
        block,
        base=ActivityPrior(part),
        weights=DiagonalPrior(weights_block(part, layout.facing(block.side)), has_mean=False),
        power=0.5,
    )
