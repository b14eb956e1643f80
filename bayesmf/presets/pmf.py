"""The PMF models: two whose penalties are set in advance, and two that learn their priors."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.inference.em import Adapt
from bayesmf.inference.selection import Form
from bayesmf.model.blocks import Block, Side
from bayesmf.model.likelihoods.location_scale import LINKS, LocationScale
from bayesmf.model.likelihoods.own import Likelihood
from bayesmf.model.means import History
from bayesmf.model.model import Model
from bayesmf.model.priors.activity import Activity
from bayesmf.model.priors.base import Prior
from bayesmf.model.priors.independent import Diagonal, Fixed
from bayesmf.model.priors.multivariate import Full, Mixture
from bayesmf.presets import FactorModel
from bayesmf.presets.base import BayesianModel, Sizes
from bayesmf.runtime import options

# Defaults, in units that follow the ratings' spread and the link. docs/models.md has the formulas.
BIAS_PENALTY = 2.5
SPARSITY = 15.0
CONSTRAINED_PENALTY = 1.12
SIMILARITY_PENALTY = 50.0
BIAS_SIMILARITY_PENALTY = 25.0


NEGLIGIBLE = 1e-9
"""Stands in for a penalty of zero, so that the prior stays a distribution."""


def _span(sizes: Sizes) -> float:
    """Penalties are stated for ratings that run from 0 to 1, or else in units of the score."""
    return sizes.likelihood.link.span if isinstance(sizes.likelihood, LocationScale) else sizes.unit


def _slope(sizes: Sizes) -> float:
    return sizes.likelihood.unit / _span(sizes)


def _typical_count(*sides: Side) -> float:
    """Return the geometric mean, over ratings, of how many ratings their rows have."""
    logs = [np.average(np.log(np.maximum(side.counts, 1)), weights=side.counts) for side in sides]
    return float(np.exp(np.mean(logs)))


@dataclass(frozen=True, kw_only=True)
class PMF(BayesianModel):
    """Probabilistic matrix factorization (Salakhutdinov and Mnih, NIPS 2007).

    With ratings mapped to ``y`` from 0 to 1, it predicts ``link(offset + b_i + c_j + u_i . v_j)``
    and minimises half the squared error in ``y``, plus ``lambda * count ** count_power / 2``
    times the squared length of each user's and item's factors. An unknown user or item has zero
    factors and bias. That is the posterior's mode (MAP), which `fit` finds.

    Parameters
    ----------
    rank : int
        The number of factors, at most 1,000.
    likelihood : str or Likelihood
        How a rating arises from its score. The default is ``"normal"``. ``"student"`` has heavy
        tails, and suits ratings with wild mistakes. ``"censored"`` takes a rating at an end of the
        scale as "this or beyond", and suits ratings that pile up there. ``"ordinal"`` learns the
        cut points between up to 41 levels. ``"lognormal"`` suits amounts with a heavy tail, such as
        hours. ``"poisson"`` and ``"negative_binomial"`` are for counts, and ``"bernoulli"`` is for
        zeros and ones. ``"auto"`` chooses among those from the training ratings: the fit's repr
        says what and why, and its ``model`` holds the choice. A `Likelihood` is your own.
    priors : Priors, optional
        The sizes to expect of the noise, the biases and the factors, in rating units.
    time : bool
        Whether to add effects of when each rating was given, at several scales. Any features and
        context that the ratings have are used without asking.
    link : {"identity", "logistic"}
        The paper's is logistic.
    biases : bool
        Whether to add the offset and the biases, which the paper does not.
    lambda_user, lambda_item : float, optional
        The penalties. By default they follow the spread and the sparsity of the ratings.
    count_power : float
        0 charges a row once, as in the paper, and 1 charges it once for each of its ratings.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate(seed=0).split()
    >>> bmf.PMF(rank=5).fit(train).status
    'converged'
    """

    link: Literal["identity", "logistic"] = "identity"
    biases: bool = True
    lambda_user: float | None = None
    lambda_item: float | None = None
    count_power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("link", self.link, LINKS)
        options.choice("biases", self.biases, (True, False))
        options.number("count_power", self.count_power, 0, 1)
        for name, value in vars(self).items():
            if name.startswith("lambda_") and value is not None:
                options.number(name, value)
                if self._is_given("interaction_sd"):
                    raise DataError(f"{name} and interaction_sd set the same prior. Give one.")

    def _priors(self, user: Side, sizes: Sizes) -> list[Prior]:
        return self._of_side(user, sizes) + self._of_side(user.other, sizes)

    def _of_side(self, side: Side, sizes: Sizes, share: float = 1.0) -> list[Prior]:
        """``share`` is how much of a given size's variance these priors are to have."""
        penalty, power = getattr(self, f"lambda_{side.name}"), self.count_power
        if penalty is None:
            penalty = self._default_penalty(side, sizes) * _typical_count(side) ** (0.5 - power)
        usual = [(sizes.factors(side), penalty, power)]
        usual += [(sizes.bias(side), BIAS_PENALTY * _slope(sizes) ** 2, 0.0)] * self.biases
        return [
            _fixed(sizes, self._penalty_for(sizes, block, -power, share) or penalty, block, power)
            for block, penalty, power in usual
        ]

    def _penalty_for(self, sizes: Sizes, block: Block, power: float, share: float) -> float | None:
        """Return the penalty that gives a block its share of a size in ``priors``, if one is there.

        A row's variance is ``noise * count ** power / penalty``, on a scale of 0 to 1.
        """
        if not self._is_given("interaction_sd" if block.column_dims else f"{block.axis.name}_sd"):
            return None
        counts, noise = block.axis.counts, (sizes.noise().sd / _span(sizes)) ** 2
        typical = np.average(np.maximum(counts, 1.0) ** power, weights=counts)
        return float(noise * typical / (share * block.hyperprior.sd**2))

    def _default_penalty(self, side: Side, sizes: Sizes) -> float:
        sparsity = 1 + SPARSITY / _typical_count(side, side.other)
        return sizes.likelihood.score_sd * _slope(sizes) ** 2 * sparsity


def _fixed(sizes: Sizes, penalty: float, block: Block, power: float = 0.0) -> Prior:
    """A likelihood with no noise is taken to have the usual one."""
    tied, penalty = sizes.likelihood.noise is not None, max(penalty, NEGLIGIBLE) * _span(sizes) ** 2
    return Fixed(block, penalty if tied else penalty / sizes.noise().sd ** 2, power, tied)


@dataclass(frozen=True, kw_only=True)
class ConstrainedPMF(PMF):
    """PMF in which what a user has rated says something about their taste.

    Each item ``k`` has a vector ``w_k``, and a user's factors are drawn around
    ``count ** -history_power`` times the sum of ``w_k`` over the items that they rated, pairs
    from `Ratings.with_withheld` included. So is their bias. This helps most for users with few
    ratings (Salakhutdinov and Mnih, NIPS 2007).

    Parameters
    ----------
    rank, likelihood, priors, time, link, biases, lambda_user, lambda_item, count_power
        As in `PMF`. ``lambda_user`` penalises a user's distance from what their history implies.
    lambda_similarity : float, optional
        The penalty on ``w``. By default it follows the spread of the ratings.
    history_power : float
        1 averages over the history, as in the paper.
    """

    lambda_similarity: float | None = None
    history_power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        options.number("history_power", self.history_power, 0, 1)

    def _of_side(self, side: Side, sizes: Sizes, share: float = 1.0) -> list[Prior]:
        if side.name == "item":
            return super()._of_side(side, sizes)
        priors, power = super()._of_side(side, sizes, share / 2), 1 - 2 * self.history_power
        # This keeps the prior's sd of a typical user's mean the same at any power.
        unit = _slope(sizes) ** 2 * _typical_count(side) ** power
        similarity = self.lambda_similarity
        if similarity is None:
            similarity = SIMILARITY_PENALTY * sizes.likelihood.score_sd * unit
        for k, usual in enumerate((similarity, BIAS_SIMILARITY_PENALTY * unit)[: len(priors)]):
            penalty = self._penalty_for(sizes, priors[k].block, power, share / 2) or usual
            priors[k] = priors[k].with_mean(
                History(self.history_power), partial(_fixed, sizes, penalty)
            )
        return priors

    def _default_penalty(self, side: Side, sizes: Sizes) -> float:
        return CONSTRAINED_PENALTY * super()._default_penalty(side, sizes)


@dataclass(frozen=True, kw_only=True)
class SVD(FactorModel):
    """Least squares on the observed ratings: `PMF` with no penalty and no biases.

    Only stopping early keeps it from overfitting, so `fit` uses the paper's SGD and sets a tenth
    of the ratings aside unless it is given ``validation``. It has no prior to sample.

    Parameters
    ----------
    rank : int
    link : {"logistic", "identity"}
    """

    link: Literal["logistic", "identity"] = "logistic"

    _has_prior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._as_pmf()  # checks the options

    def _as_pmf(self) -> PMF:
        return PMF(rank=self.rank, link=self.link, biases=False, lambda_user=0, lambda_item=0)

    def _model(self, train: Ratings) -> Model:
        return self._as_pmf()._model(train)


_LEAST_HISTORY = 0.1
"""The variance of a history's weights, as a share of a row's own, on a full table."""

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
    rank, priors, time
        As in `PMF`.
    likelihood : str or Likelihood
        As in `PMF`, but ``"auto"`` by default.
    noise : {"individual", "shared"}, optional
        A noise level for each user and each item, or one for all ratings. It is individual,
        except that ``"auto"`` shares it where about half the ratings are at one end, and in a
        point fit under the normal. Counts, zeros and ones and a `Likelihood` of your own have none.
    """

    likelihood: str | Likelihood = "auto"
    noise: Literal["individual", "shared"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("noise", self.noise, (*_NOISES, None))

    def _form(self, likelihood: str, noise: str) -> Form:
        if likelihood not in self._likelihoods(conjugate=True):
            return {"likelihood": likelihood}
        return {"likelihood": likelihood, "noise": self.noise or noise}

    @property
    def _adapt(self) -> Adapt:
        return "marginal"

    @property
    def _has_individual_noise(self) -> bool:
        return self.noise != "shared"

    def _priors(self, user: Side, sizes: Sizes) -> list[Prior]:
        priors: list[Prior] = []
        for side in (user, user.other):
            # What all histories share only shifts every row, so overlapping ones get less.
            overlap = np.sum(History(0.5, side=side).design.average ** 2)
            share = max(1 - overlap, _LEAST_HISTORY)
            for block in (sizes.factors(side), sizes.bias(side)):
                own = Activity(block.scaled((1 + share * (1 - overlap)) ** -0.5))
                priors.append(own.with_mean(History(0.5), partial(_narrowed, share)))
        return priors


def _narrowed(share: float, block: Block) -> Prior:
    return Diagonal(block.scaled(share**0.5))
