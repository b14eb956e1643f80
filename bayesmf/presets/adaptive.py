"""The models that learn their own priors."""

from dataclasses import dataclass
from typing import Literal

from bayesmf.errors import DataError
from bayesmf.inference.em import Adapt
from bayesmf.model.blocks import Block, Side
from bayesmf.model.likelihoods.location_scale import LINKS
from bayesmf.model.means import History
from bayesmf.model.priors.activity import Activity
from bayesmf.model.priors.base import Prior
from bayesmf.model.priors.independent import Diagonal
from bayesmf.model.priors.multivariate import Full, Mixture
from bayesmf.presets.base import BayesianModel, Sizes
from bayesmf.runtime import options

_NOISES = ("individual", "shared")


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

    def _priors(self, user: Side, sizes: Sizes) -> list[Prior]:
        factors = [self._prior(sizes.factors(side)) for side in (user, user.other)]
        return factors + [Diagonal(sizes.bias(side)) for side in (user, user.other) if self.biases]

    def _prior(self, block: Block) -> Prior:
        if self.prior == "mixture":
            return Mixture(block, self.components or 3)
        if self.prior == "full":
            return Full(block)
        return Diagonal(block, spherical=self.prior == "spherical", has_mean=True)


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
        individual, except that ``likelihood="auto"`` chooses. Counts, zeros and ones and a
        `Likelihood` of your own have no such noise.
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

    @property
    def _has_individual_noise(self) -> bool:
        return self.noise != "shared"

    def _priors(self, user: Side, sizes: Sizes) -> list[Prior]:
        blocks = (
            block(side) for side in (user, user.other) for block in (sizes.factors, sizes.bias)
        )
        # The row's own part and its history's part share the variance expected of it.
        return [Activity(x.scaled(0.5**0.5)).with_mean(History(0.5), Diagonal) for x in blocks]
