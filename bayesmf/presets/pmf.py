"""The models whose penalties are set in advance."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.model.blocks import Block, Side
from bayesmf.model.layout import Layout
from bayesmf.model.links import LINKS
from bayesmf.model.means import History
from bayesmf.model.priors.independent import FixedSpread
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.presets.bayesian import BayesianModel
from bayesmf.runtime import options

# Defaults, in units that follow the ratings' spread and the link. docs/models.md has the formulas.
BIAS_PENALTY = 2.5
SPARSITY = 15.0
CONSTRAINED_PENALTY = 1.12
SIMILARITY_PENALTY = 50.0
BIAS_SIMILARITY_PENALTY = 25.0


def _slope(layout: Layout) -> float:
    return layout.unit / layout.link.span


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
    likelihood : {"normal", "student", "censored", "ordinal", "lognormal", "auto"}
        How a rating arises from its score. Student-t has heavy tails, and suits ratings with wild
        mistakes. Censored takes a rating at an end of the scale as "this or beyond", and suits
        ratings that pile up there. Ordinal learns the cut points between up to 41 levels.
        Lognormal suits amounts with a heavy tail, such as hours or counts. Auto chooses from the
        training ratings: the fit's repr says what and why, and its ``model`` holds the choice.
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

    def _spec(self, train: Ratings) -> Spec:
        layout = self._layout(train, self.link)
        priors = self._priors(layout, layout.user) + self._priors(layout, layout.item)
        return self._joined(layout, priors)

    def _priors(self, layout: Layout, side: Side, share: float = 1.0) -> list[Prior]:
        """``share`` is how much of a given size's variance these priors are to have."""
        penalty = getattr(self, f"lambda_{side.name}")
        if penalty is None:
            penalty = self._default_penalty(layout) * _typical_count(side) ** (
                0.5 - self.count_power
            )
        usual = (penalty, self.count_power), (BIAS_PENALTY * _slope(layout) ** 2, 0.0)
        blocks = [layout.factors(side), layout.bias(side)][: 1 + self.biases]
        priors = []
        for block, (penalty, power) in zip(blocks, usual, strict=False):
            penalty = self._penalty_for(layout, block, -power, share) or penalty
            priors.append(Prior(FixedSpread.of(block, penalty, layout.link.span, power)))
        return priors

    def _penalty_for(
        self, layout: Layout, block: Block, power: float, share: float
    ) -> float | None:
        """Return the penalty that gives a block its share of a size in ``priors``, if one is there.

        A row's variance is ``noise * count ** power / penalty``, on a scale of 0 to 1.
        """
        if not self._is_given("interaction_sd" if block.column_dims else f"{block.axis.name}_sd"):
            return None
        counts, noise = block.axis.counts, (layout.noise().sd / layout.link.span) ** 2
        typical = np.average(np.maximum(counts, 1.0) ** power, weights=counts)
        return float(noise * typical / (share * block.expected.sd**2))

    def _default_penalty(self, layout: Layout) -> float:
        return (
            layout.score_sd * _slope(layout) ** 2 * (1 + SPARSITY / _typical_count(*layout.sides))
        )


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

    def _priors(self, layout: Layout, side: Side, share: float = 1.0) -> list[Prior]:
        if side is layout.item:
            return super()._priors(layout, side)
        priors, power = super()._priors(layout, side, share / 2), 1 - 2 * self.history_power
        # This keeps the prior's sd of a typical user's shift the same at any power.
        unit = _slope(layout) ** 2 * _typical_count(side) ** power
        similarity = self.lambda_similarity
        if similarity is None:
            similarity = SIMILARITY_PENALTY * layout.score_sd * unit
        history, fixed = History(self.history_power), partial(FixedSpread.of, span=layout.link.span)
        for k, usual in enumerate((similarity, BIAS_SIMILARITY_PENALTY * unit)[: len(priors)]):
            penalty = self._penalty_for(layout, priors[k].block, power, share / 2) or usual
            priors[k] = priors[k].with_mean(history, partial(fixed, penalty=penalty))
        return priors

    def _default_penalty(self, layout: Layout) -> float:
        return CONSTRAINED_PENALTY * super()._default_penalty(layout)
