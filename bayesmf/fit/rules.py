"""What a list is ranked by, and the best items that users have not rated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from bayesmf.choice.base import Choices
from bayesmf.data.distributed.parts import Part, joined
from bayesmf.data.levels import boundaries
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit import estimates
from bayesmf.fit.arrivals import Entries, merged
from bayesmf.fit.record import Record
from bayesmf.fit.top import Top, discounted, row_blocks, top
from bayesmf.model.likelihoods.predictive import Predictive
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


MOST_USERS_A_BATCH = 20_000
"""Sharded ratings are fetched for this many users at a time."""


def batches(
    record: Record, users: np.ndarray, items: int, at_least: int = 1
) -> Iterator[tuple[slice, list[Any]]]:
    """Yield runs of ``users``, each with futures of those of their ratings that a cluster holds.

    Runs are whole blocks of `top`, so no score depends on their number.
    """
    size = -(-len(users) // at_least)
    if record.totals is not None:
        size = min(size, MOST_USERS_A_BATCH)
    block = max(row_blocks((len(users), items))[0].stop, 1)
    for rows in blocks(len(users), -(-size // block) * block):
        if (futures := record.request(users[rows])) is None:
            raise DataError(
                "This fit cannot tell what its users rated, since that was on a cluster that it no "
                "longer reaches. Fold in all of a user's ratings first: "
                "fit.fold_in(their_ratings).recommend(user)."
            )
        yield rows, futures


def holding(record: Record, fetched: Sequence[Part]) -> Record:
    """Return the record with all the pairs of the users that a run of `batches` fetched."""
    if not fetched:
        return record
    train, theirs = record.train, Entries(*joined(fetched), {})
    own = theirs.ratings(train, train.users)
    return replace(record, train=replace(merged(train, np.unique(theirs.users), own)))


def is_rated(record: Record, pairs: Pairs) -> np.ndarray:
    """Return which pairs have a training rating, among those kept or on a cluster in reach."""
    found, users = np.zeros(len(pairs), bool), np.unique(pairs.users)
    for rows in blocks(len(users), MOST_USERS_A_BATCH if record.sharded else len(users)):
        own = holding(record, [part.result() for part in record.request(users[rows]) or ()])
        found |= own.rated[pairs.users, pairs.items] & ~pairs.cold
    return found


def best_items(
    record: Record,
    rule: Rule,
    users: np.ndarray,
    items: np.ndarray,
    n: int,
    barred: Sequence[sparse.csr_array],
    offers: sparse.csr_array | None,
) -> Top:
    """Rank ``items`` for each user, or their row of ``offers``, but not the ``barred`` pairs."""
    unrated = unrated_scores(record, rule, items, barred)

    def scores_of(rows: slice) -> np.ndarray:
        scores = unrated(users[rows])
        if offers is not None:
            scores[~offers[rows].toarray()] = -np.inf
        if (discount := rule.discount) is None:
            return scores
        return discounted(scores, lambda row, at: discount(Pairs(users[rows][row], items[at])), n)

    return top(scores_of, (len(users), len(items)), n)


def unrated_scores(
    record: Record,
    rule: Rule,
    items: np.ndarray,
    barred: Sequence[sparse.csr_array],
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from users to their scores of ``items``: minus infinity if left out."""
    column_of = np.full(len(record.train.items), -1)
    column_of[items] = np.arange(len(items))

    def scores_of(users: np.ndarray) -> np.ndarray:
        scores = rule.scorer(users, items)
        for pairs in barred:
            row, item = pairs[users].tocoo().coords
            listed = column_of[item] >= 0
            scores[row[listed], column_of[item[listed]]] = -np.inf
        return scores

    return scores_of
