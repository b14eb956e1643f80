"""Each user's best items and each item's best users, by one rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.choice import Search
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import boundaries
from bayesmf.data.pairs import Pairs
from bayesmf.distributed import cluster
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit import estimates
from bayesmf.fit.entries import map_batches
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.similarity import tastes_of, varied
from bayesmf.fit.top import (
    BLOCK_SCORES,
    NO_PICKS,
    Candidates,
    Exact,
    Grid,
    Top,
    check_size,
    look_up,
    look_up_known,
    row_blocks,
    top,
)
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.runtime import options
from bayesmf.runtime.threads import blocks, share_out

_LEAST_CHANCE = 1e-6
"""Of being liked. Below it, a rating model's tail says nothing, and choices alone rank."""

_DEPTH, _POOL = 10, (90, 500)
"""A model of choices judges at least so many items for each place. A varied list is picked from as
many, within these numbers of spare items."""

_SHORTLIST, _DRAWS_AT_ONCE = 100, 16
"""An ordinal posterior judges `_DEPTH` items for each place too, and at least so many. On two sets
of real ratings, each user's best 10 were among the 44 with the highest mean scores."""

_MOST_USERS = 1 << 14
"""Items' lists are picked from so many users at a time."""

RankBy = Literal["mean", "lower", "upper", "sd", "thompson"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The options of `Fit.recommend` that say how pairs are ranked and described."""

    discovery: float = 0
    diversity: float = 0
    repeats: bool = False
    rank_by: RankBy = "mean"
    lowest: bool = False
    ci_prob: float | None = None
    include_noise: bool = True
    seed: int | None = 0

    def check(self, record: Record) -> None:
        """Refuse a way of ranking that this fit does not have."""
        options.choice("rank_by", rank_by := self.rank_by, get_args(RankBy))
        for name in ("discovery", "diversity"):
            options.number(name, getattr(self, name), 0, 1)
        for name in ("repeats", "lowest"):
            options.choice(name, getattr(self, name), (True, False))
        if rank_by != "mean" and not record.is_posterior:
            raise DataError(f"Ranking by {rank_by!r} needs a posterior. Sample the model for one.")
        if self.discovery and rank_by == "sd":
            raise DataError("An sd does not favour familiar items.", "Leave out {discovery}.")
        if rank_by == "thompson":
            record.whole("Thompson sampling")
        if self.discovery and record.choices is None:
            raise DataError(
                f"{record.recipe} ranks by rating alone, and does not favour familiar items.",
                "Leave out {discovery}, or fit a Recommender.",
            )
        estimates.warn_if_no_interval(record, self.ci_prob)

    def describe(self, record: Record, pairs: Pairs, score: np.ndarray) -> estimates.Columns:
        """Return what a list says of its pairs, which were ranked by ``score``."""
        score = -score if self.lowest else score
        columns = {} if record.choices is None else {"score": score.astype(float)}
        if record.choices is None and not record.is_posterior:
            columns["mean"] = np.clip(score.astype(float), *record.bounds)
        elif has_values(record.train):
            columns |= estimates.estimates(record, pairs, self.ci_prob, self.include_noise)
        return columns


class Ranker:
    """Ranks pairs by a rule, for users whose ratings the record has at hand.

    Pairs that are rated or withheld are left out, unless other ``barred`` ones are given, or the
    rule allows repeats. If it puts the lowest first, scores are negated.
    """

    def __init__(
        self, record: Record, rule: Rule, barred: Sequence[sparse.csr_array] | None = None
    ) -> None:
        self.record, self.rule = record, rule
        self.barred = () if rule.repeats else barred or (record.rated, record.withheld)
        self.choices = None if record.choices is None or rule.rank_by == "sd" else record.serving[0]
        self.threshold = None if self.choices is None else self.choices.liked_from
        self._boost = None
        if self.choices is not None and rule.discovery:
            self._boost = _rarity(self.choices.popularity) ** rule.discovery
        if rule.rank_by in ("lower", "upper"):
            self._tail = estimates.tails_of(rule.ci_prob)[rule.rank_by == "upper"]
        elif rule.rank_by == "thompson":
            # A user's draw depends on the seed alone, and not on who else is in the request.
            size = len(record.train.users) + 1
            self._draws = options.generator(rule.seed).integers(record.predictor.draws, size=size)

    def best_items(self, grid: Grid, n: int) -> Top:
        """Return picks whose rows are the grid's users, and whose columns are its items."""
        pool = n + int(np.clip((_DEPTH - 1) * n, *_POOL)) if self.rule.diversity else n
        depth = len(grid.items) if self.rule.lowest else _DEPTH * n
        exact = self._times_liked(grid.pairs)
        picks = top(lambda rows: self._scores(grid.part(rows), depth), grid.shape, pool, exact)
        if not self.rule.diversity:
            return picks
        return varied(picks, tastes_of(self.record), grid.items, n, self.rule.diversity)

    def best_users(self, grid: Grid, n: int) -> Top:
        """Return picks whose rows are the grid's items, and whose columns are users' positions."""
        best, (users, items) = NO_PICKS, grid.shape
        for rows in blocks(users, min(BLOCK_SCORES // items, _MOST_USERS)) if users * items else ():
            scores = self._scores(some := grid.part(rows), items).T
            exact = self._times_liked(some.transposed_pairs)
            picks = top(scores.__getitem__, scores.shape, n, exact)
            best = best.merged(picks._replace(column=some.users[picks.column]), n)
        return best

    def _scores(self, grid: Grid, depth: int) -> np.ndarray:
        """Return the grid's scores, before any chance of being liked that `top` can wait for."""
        users, items, record = grid.users, grid.items, self.record
        if self.choices is not None:
            runs = row_blocks((len(users), len(record.train.items)))
            each = share_out(lambda rows: self._chosen(grid.part(rows), depth), runs)
            scores = each[0] if len(each) == 1 else np.vstack(each)
            if self.rule.lowest and self.threshold is not None:
                row, column = np.indices(grid.shape).reshape(2, -1)
                scores[row, column] *= self._liked(grid.pairs(row, column))
        elif self.rule.rank_by in ("lower", "upper", "sd"):
            scores = np.stack([self._spread(Pairs(np.full_like(items, x), items)) for x in users])
        elif self.rule.rank_by == "thompson" and (predictor := record.factor_model):
            scores, draws = np.empty(grid.shape), self._draws[users]
            for draw in np.unique(draws):
                scores[draws == draw] = predictor.matrix_under(draw, users[draws == draw], items)
            scores = record.restored(scores, items)
        elif (size := max(depth, _SHORTLIST)) < len(items) and (costly := _ordinal_draws(record)):
            return self._shortlisted(costly, grid, size)
        else:
            scores = record.restored(record.predictor.matrix(users, items), items)
        return self._allowed(grid, -scores if self.rule.lowest else scores, -np.inf)

    def _shortlisted(self, predictor: FactorPredictor, grid: Grid, size: int) -> np.ndarray:
        """Return the expected ratings of only each user's items with the highest mean scores."""
        totals, axes = np.zeros(grid.shape), (0, 2)
        for draws in blocks(predictor.draws, _DRAWS_AT_ONCE):
            users = predictor.packed("user", grid.users, draws)
            totals += np.tensordot(users, predictor.packed("item", grid.items, draws), (axes, axes))
        row, _, column, _ = top(self._allowed(grid, totals, -np.inf).__getitem__, grid.shape, size)
        scores = np.full(grid.shape, -np.inf)
        scores[row, column] = estimates.means(self.record, grid.pairs(row, column))
        return scores

    def _chosen(self, grid: Grid, depth: int) -> np.ndarray:
        """Return the scores as choices. The search is told of any rules, so that lists fill up."""
        choices, interactions = self.record.serving
        weights, size = self._boost, len(choices.popularity)
        if len(grid.items) < size or grid.offers is not None or grid.vetoes is not None:
            weights = np.zeros((len(grid.users), size), np.float32)
            weights[:, grid.items] = self._allowed(grid, np.ones(grid.shape, np.float32), 0)
            weights *= 1 if self._boost is None else self._boost
        scores = choices.scores(interactions[grid.users], Search(depth, weights, self.rule.repeats))
        if self._boost is not None:
            scores *= self._boost
        return scores if np.array_equal(grid.items, np.arange(size)) else scores.take(grid.items, 1)

    def _allowed(self, grid: Grid, scores: np.ndarray, other: float) -> np.ndarray:
        """Give the pairs that are left out an ``other`` score."""
        column_of = np.full(len(self.record.train.items), -1)  # quicker than SciPy's indexing
        column_of[grid.items] = np.arange(len(grid.items))
        for own in (pairs[grid.users] for pairs in self.barred if pairs.nnz):
            row, column = np.arange(len(scores)).repeat(np.diff(own.indptr)), column_of[own.indices]
            scores[row[column >= 0], column[column >= 0]] = other
        if grid.offers is not None:
            scores[~grid.offers.toarray()] = other
        if grid.vetoes is not None:
            scores[grid.vetoes.nonzero()] = other
        return scores

    def _times_liked(self, pairs_at: Callable[[np.ndarray, np.ndarray], Pairs]) -> Exact | None:
        """The chance of being liked is costly, so only pairs that might make a list get it."""
        if self.threshold is None or self.rule.lowest:
            return None
        return lambda row, column, chosen: chosen * self._liked(pairs_at(row, column))

    def _liked(self, pairs: Pairs) -> np.ndarray:
        """Return the chance of reaching the threshold, with the rating centred as the rule says."""
        record, cut = self.record, self.threshold
        if (levels := record.levels) is not None:  # a level takes all that is nearest to it
            cut = np.r_[2 * levels[0] - levels[-1], boundaries(levels)][np.sum(levels < cut)]

        def chance(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            centre = mean = predictive.mean()
            if self.rule.rank_by in ("lower", "upper"):
                centre = estimates.credible(record, pairs[at], predictive, self._tail)
            elif self.rule.rank_by == "thompson":
                centre = predictive.expected[self._draws[pairs.users[at]], np.arange(len(at))]
            return {"liked": 1 - predictive.cdf(cut + mean - centre)}

        return estimates.over_predictive(record, pairs, chance)["liked"].clip(_LEAST_CHANCE, 1)

    def _spread(self, pairs: Pairs) -> np.ndarray:
        """Return an end of each pair's interval, or its sd."""
        noise = self.rule.include_noise

        def measure(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            if self.rule.rank_by == "sd":
                return {"": predictive.sd() if noise else predictive.expected.std(0, dtype=float)}
            if noise:
                return {"": predictive.quantile(self._tail)}
            return {"": estimates.credible(self.record, pairs[at], predictive, self._tail)}

        return estimates.over_predictive(self.record, pairs, measure)[""]


def _ordinal_draws(record: Record) -> FactorPredictor | None:
    """Return an ordinal posterior's predictor, whose expected ratings cost far more than scores.

    It may have no term that could order a user's items otherwise than its rows do.
    """
    predictor = record.factor_model
    if predictor is None or predictor.draws == 1 or not isinstance(predictor.likelihood, Ordinal):
        return None
    return predictor if len(predictor.averages) == len(predictor.score.others) else None


def _rarity(popularity: np.ndarray) -> np.ndarray:
    """Return a number up to 1 for each item, which falls in proportion to its popularity."""
    # Items in the rarest tenth of the pairs count as equally rare, or flukes would lead.
    ordered = np.sort(popularity)
    rare = ordered[np.searchsorted(ordered.cumsum(), 0.1 * ordered.sum())]
    return rare / np.maximum(popularity, rare)


def choice_scores(record: Record, pairs: Pairs) -> np.ndarray:
    """Return each pair's score as a choice, which is minus infinity for an unknown item."""
    (choices, interactions), found = record.serving, np.full(len(pairs), -np.inf)
    users, slot = np.unique(pairs.users, return_inverse=True)
    for rows in row_blocks((len(users), size := len(record.train.items))):
        at = (slot >= rows.start) & (slot < rows.stop) & (pairs.items >= 0)
        wanted, cells = (
            np.zeros((len(users[rows]), size), bool),
            (slot[at] - rows.start, pairs.items[at]),
        )
        wanted[cells] = True
        found[at] = choices.scores(interactions[users[rows]], Search(size, wanted))[cells]
    return found


def recommend(
    record: Record, wanted: Any, n: int, candidates: Candidates, rule: Rule, client: Any
) -> pd.DataFrame:
    cluster.check(client)
    rule.check(record)
    if record.is_posterior:  # a worker's default may be another
        rule = replace(rule, ci_prob=estimates.probability(rule.ci_prob))
    train = record.train
    asked, users = look_up(train.users, candidates.whose(wanted), "user")
    if len(users) and users.max() < 0:
        warn(
            f"No user asked for, such as {show(asked[0])}, is in the training ratings, whose ids "
            f"look like {show(train.users[0])}. Every list is the prior's. Is the id written "
            "another way? If the user is new, fold their ratings in.",
            DataWarning,
        )
    grid = candidates.grid(record, asked, users)
    check_size(grid.shape, n)
    task = partial(_lists, asked, grid, rule, n)
    return pd.concat(map_batches(task, record, users, len(grid.items), client), ignore_index=True)


def _lists(
    asked: pd.Index, grid: Grid, rule: Rule, n: int, record: Record, batch: slice
) -> pd.DataFrame:
    picks = Ranker(record, rule).best_items(grid.part(batch), n)
    row = batch.start + picks.row
    pairs = grid.pairs(row, picks.column)
    head = {"user": asked[row], "rank": picks.rank, "item": record.train.items[pairs.items]}
    described = rule.describe(record, pairs, picks.score)
    return pd.DataFrame(head | described | {"known_user": pairs.users >= 0})


def recommend_users(
    record: Record, wanted: Any, n: int, candidates: Candidates, rule: Rule
) -> pd.DataFrame:
    rule.check(record)
    asked, items = look_up_known(record, candidates.whose(wanted), "item")
    grid = candidates.grid(record, asked, items)
    check_size(grid.shape[::-1], n)

    def best_of(own: Record, batch: slice) -> Top:
        return Ranker(own, rule).best_users(grid.part(batch), n)

    best = reduce(partial(Top.merged, n=n), map_batches(best_of, record, grid.users, len(items)))
    head = {"item": asked[best.row], "rank": best.rank, "user": record.train.users[best.column]}
    pairs = Pairs(best.column, items[best.row])
    return pd.DataFrame(head | rule.describe(record, pairs, best.score))
