"""What a list is ranked by."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from bayesmf.data.levels import boundaries
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.choices.base import Choices
from bayesmf.fit.predict import estimates
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.distributions import Predictive
from bayesmf.runtime import options
from bayesmf.runtime.threads import blocks

type RankBy = Literal["mean", "lower", "thompson"]
type Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LEAST_CHANCE = 1e-6
"""Of being liked. Below it, a rating model's tail says nothing, and choices alone rank."""


class Rule(NamedTuple):
    """An item's score is its entry in the matrix of ``scorer``, times any ``discount``.

    A discount is from 0 to 1, and is costly, so only pairs that might make a list are given it.
    """

    scorer: Scorer
    discount: Callable[[Pairs], np.ndarray] | None = None


def check(record: Record, rank_by: RankBy, discovery: float) -> None:
    """Refuse a way of ranking that this fit does not have."""
    options.choice("rank_by", rank_by, ("mean", "lower", "thompson"))
    options.number("discovery", discovery, 0, 1)
    if rank_by != "mean" and not record.is_posterior:
        raise DataError(f"Ranking by {rank_by!r} needs a posterior. Sample the model for one.")
    if rank_by == "thompson":
        record.whole("Thompson sampling")
    if discovery and record.choices is None:
        raise DataError(
            f"{record.model} ranks by rating alone, and does not favour familiar items.",
            "Leave out {discovery}, or fit a Recommender.",
        )


def rule_of(
    record: Record,
    *,
    discovery: float = 0,
    rank_by: RankBy = "mean",
    ci_prob: float | None = None,
    include_noise: bool = True,
    seed: int | None = 0,
) -> Rule:
    """Return the rule that these options of `Fit.recommend` ask for."""
    tail = estimates.tails_of(ci_prob)[0] if rank_by == "lower" else None
    draws = None
    if rank_by == "thompson":
        # A user's draw depends on the seed alone, and not on who else is in the request.
        size = len(record.train.users) + 1
        draws = options.generator(seed).integers(record.predictor.draws, size=size)
    if (choices := record.choices) is not None:
        scorer, threshold = _chosen(record, choices, discovery), choices.liked_from
        return Rule(scorer, None if threshold is None else _liked(record, threshold, tail, draws))
    if tail is not None:
        return Rule(_lower_bound(record, tail, include_noise))
    return Rule(record.predictor.matrix if draws is None else _thompson(record, draws))


def _chosen(record: Record, choices: Choices, discovery: float) -> Scorer:
    interactions = record.interactions
    popularity = choices.popularity_among(interactions)
    boost = np.ones(len(popularity), np.float32)
    if discovery:
        # Items in the rarest tenth of the pairs count as equally rare, or flukes would lead.
        ordered = np.sort(popularity)
        rare = ordered[np.searchsorted(ordered.cumsum(), 0.1 * ordered.sum())]
        boost = (rare / np.maximum(popularity, rare)) ** discovery
    return lambda users, items: choices.scores(interactions, users).take(items, 1) * boost[items]


def _liked(
    record: Record, threshold: float, tail: float | None, draws: np.ndarray | None
) -> Callable[[Pairs], np.ndarray]:
    """Return the chance that a rating reaches the threshold.

    The predictive distribution is moved to a lower ``tail`` of the expected rating, or to its
    value in the user's entry of ``draws``, if either is given.
    """
    cut = threshold
    if (levels := record.levels) is not None:  # a level takes all that is nearest to it
        cut = np.r_[2 * levels[0] - levels[-1], boundaries(levels)][np.sum(levels < threshold)]

    def discount(pairs: Pairs) -> np.ndarray:
        def chance(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            centre = mean = predictive.mean()
            if tail is not None:
                centre = record.predictor.credible(pairs[at], predictive, tail)
            elif draws is not None:
                centre = predictive.expected[draws[pairs.users[at]], np.arange(len(at))]
            return {"liked": 1 - predictive.cdf(cut + mean - centre)}

        return estimates.over_predictive(record, pairs, chance)["liked"].clip(_LEAST_CHANCE, 1)

    return discount


def _lower_bound(record: Record, tail: float, include_noise: bool) -> Scorer:
    predictor = record.predictor

    def scorer(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        bounds = np.empty((len(users), len(items)))
        for some in blocks(len(items), estimates.BLOCK_ENTRIES // predictor.draws):
            for row, user in enumerate(users):
                pairs = Pairs(np.full_like(items[some], user), items[some])
                predictive = predictor.predictive(pairs)
                if include_noise:
                    bounds[row, some] = predictive.quantile(tail)
                else:
                    bounds[row, some] = predictor.credible(pairs, predictive, tail)
        return bounds

    return scorer


def _thompson(record: Record, draws: np.ndarray) -> Scorer:
    def scorer(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = np.empty((len(users), len(items)))
        for draw in np.unique(draws[users]):
            rows = draws[users] == draw
            scores[rows] = record.predictor.matrix_under(draw, users[rows], items)
        return scores

    return scorer
