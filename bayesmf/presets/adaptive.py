"""The model that learns its own penalties."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.model.blocks import Block
from bayesmf.model.links import LINKS
from bayesmf.model.priors.base import Spread
from bayesmf.model.priors.full import FullSpread
from bayesmf.model.priors.independent import DiagonalSpread
from bayesmf.model.priors.mixture import CONCENTRATION, MixtureSpread
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.presets.bayesian import BayesianModel
from bayesmf.runtime import options


@dataclass(frozen=True, kw_only=True)
class AdaptivePMF(BayesianModel):
    """PMF that learns the prior of its factors and the noise, so that nothing needs tuning.

    It predicts as `PMF` does. An unknown user or item takes the mean of the learned prior.
    Factors that the ratings do not support shrink away, so a generous rank does no harm
    (Salakhutdinov and Mnih, NIPS 2007).

    Parameters
    ----------
    rank, likelihood, priors, time, link, biases
        As in `PMF`.
    prior : {"diagonal", "spherical", "full", "mixture"}
        The covariance of the Gaussian prior, or a mixture of diagonal Gaussians over whole
        vectors. Sampling with ``"full"`` is Bayesian PMF (Salakhutdinov and Mnih, ICML 2008).
    components : int, optional
        The number of Gaussians in a mixture, 3 by default and at most 100.
    adapt : {"marginal", "joint"}
        What `fit` maximises. Marginal is variational EM: a lower bound on the evidence, in which
        the factors are integrated out approximately. It is not a MAP fit. Joint is the paper's
        MAP fit: it ends in a collapse, so it is stopped on validation ratings.
    """

    link: Literal["identity", "logistic"] = "identity"
    biases: bool = True
    prior: Literal["diagonal", "spherical", "full", "mixture"] = "diagonal"
    components: int | None = None
    adapt: Literal["marginal", "joint"] = "marginal"

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("link", self.link, LINKS)
        options.choice("biases", self.biases, (True, False))
        options.choice("prior", self.prior, ("diagonal", "spherical", "full", "mixture"))
        options.choice("adapt", self.adapt, ("marginal", "joint"))
        if self.components is not None:
            options.whole("components", self.components, 2, 100)
            if self.prior != "mixture":
                raise DataError("components applies only to prior='mixture'.")

    @property
    def _adapt(self) -> Adapt:
        return self.adapt

    def _spec(self, train: Ratings) -> Spec:
        layout = self._layout(train, self.link)
        spreads = [self._spread(layout.factors(side)) for side in layout.sides]
        if self.biases:
            spreads += [DiagonalSpread(layout.bias(side), has_mean=False) for side in layout.sides]
        return self._joined(layout, list(map(Prior, spreads)))

    def _spread(self, block: Block) -> Spread:
        if self.prior == "mixture":
            return MixtureSpread(block, np.full(self.components or 3, CONCENTRATION))
        if self.prior == "full":
            return FullSpread(block)
        return DiagonalSpread(block, spherical=self.prior == "spherical")
