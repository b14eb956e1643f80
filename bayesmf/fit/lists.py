"""Each user's best items and each item's best users, by one rule, and the whole matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesmf.choice import Choices
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import boundaries
from bayesmf.data.pairs import Pairs
from bayesmf.distributed import cluster
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit import estimates
from bayesmf.fit.entries import map_batches
from bayesmf.fit.record import Record
from bayesmf.fit.top import (
    BLOCK_SCORES,
    NO_PICKS,
    Candidates,
    Exact,
    Top,
    check_size,
    look_up,
    look_up_known,
    row_blocks,
    top,
)
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, share_out

_LEAST_CHANCE = 1e-6
"""Of being liked. Below it, a rating model's tail says nothing, and choices alone rank."""

_FEW_ITEMS = 20
"""Among the lists of more, nearly every user is a contender for one."""

_MOST_USERS = 1 << 14
"""Items' lists are picked from so many users at a time."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The options of `Fit.recommend` that say how pairs are ranked and described."""

    discovery: float = 0
    rank_by: Literal["mean", "lower", "thompson"] = "mean"
    ci_prob: float | None = None
    include_noise: bool = True
    seed: int | None = 0

    def check(self, record: Record) -> None:
        """Refuse a way of ranking that this fit does not have."""
        options.choice("rank_by", rank_by := self.rank_by, ("mean", "lower", "thompson"))
        options.number("discovery", self.discovery, 0, 1)
        if rank_by != "mean" and not record.is_posterior:
            raise DataError(f"Ranking by {rank_by!r} needs a posterior. Sample the model for one.")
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
        columns = {} if record.choices is None else {"score": score.astype(float)}
        if record.choices is None and not record.is_posterior:
            columns["mean"] = np.clip(score.astype(float), *record.bounds)
        elif has_values(record.train):
            columns |= estimates.estimates(record, pairs, self.ci_prob, self.include_noise)
        return columns


@dataclass(frozen=True)
class Grid:
    """Users by items, as positions. ``offers`` has the pairs that may be listed, if not all."""

    users: np.ndarray
    items: np.ndarray
    offers: sparse.csr_array | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)

    def __getitem__(self, rows: slice) -> "Grid":
        offers = None if self.offers is None else self.offers[rows]
        return Grid(self.users[rows], self.items, offers)

    def pairs(self, row: np.ndarray, column: np.ndarray) -> Pairs:
        return Pairs(self.users[row], self.items[column])

    def transposed_pairs(self, item: np.ndarray, user: np.ndarray) -> Pairs:
        return self.pairs(user, item)


class Ranker:
    """Ranks pairs by a rule, for users whose ratings the record has at hand.

    Pairs that are rated or withheld are left out, unless other ``barred`` ones are given.
    """

    def __init__(
        self, record: Record, rule: Rule, barred: Sequence[sparse.csr_array] | None = None
    ) -> None:
        self.record, self.rule, self.choices = record, rule, record.choices
        self.barred = barred or (record.rated, record.withheld)
        self.threshold = None if self.choices is None else self.choices.liked_from
        self._boost = None
        if self.choices is not None and rule.discovery:
            self._boost = _rarity(record, self.choices) ** rule.discovery
        if rule.rank_by == "lower":
            self._tail = estimates.tails_of(rule.ci_prob)[0]
        elif rule.rank_by == "thompson":
            # A user's draw depends on the seed alone, and not on who else is in the request.
            size = len(record.train.users) + 1
            self._draws = options.generator(rule.seed).integers(record.predictor.draws, size=size)

    def best_items(self, grid: Grid, n: int) -> Top:
        """Return picks whose rows are the grid's users, and whose columns are its items."""
        exact = self._times_liked(grid.pairs)
        return top(lambda rows: self._scores(grid[rows]), grid.shape, n, exact)

    def best_users(self, grid: Grid, n: int) -> Top:
        """Return picks whose rows are the grid's items, and whose columns are users' positions."""
        best, (users, items) = NO_PICKS, grid.shape
        for rows in blocks(users, min(BLOCK_SCORES // items, _MOST_USERS)) if users * items else ():
            some = grid[rows]
            if self.choices is not None and items <= min(_FEW_ITEMS, len(some.users) // (12 * n)):
                scores, exact = self._ceilings(self.choices, some)
            else:
                scores = self._scores(some).T
                exact = self._times_liked(some.transposed_pairs)
            picks = top(scores.__getitem__, scores.shape, n, exact)
            best = best.merged(picks._replace(column=some.users[picks.column]), n)
        return best

    def _scores(self, grid: Grid) -> np.ndarray:
        """Return the grid's scores, before any chance of being liked."""
        users, items, record, choices = grid.users, grid.items, self.record, self.choices
        if choices is not None:
            scores = np.vstack([x.take(items, 1) for _, x in _catalogues(record, choices, users)])
            if self._boost is not None:
                scores = scores * self._boost[items]
        elif self.rule.rank_by == "lower":
            scores = np.stack([self._lower(Pairs(np.full_like(items, x), items)) for x in users])
        elif self.rule.rank_by == "thompson" and (predictor := record.factor_model):
            scores, draws = np.empty(grid.shape), self._draws[users]
            for draw in np.unique(draws):
                scores[draws == draw] = predictor.matrix_under(draw, users[draws == draw], items)
        else:
            scores = record.predictor.matrix(users, items)
        return self._allowed(grid, scores)

    def _ceilings(self, choices: Choices, grid: Grid) -> tuple[np.ndarray, Exact | None]:
        """Return bounds on the scores of items by users, which spare most users' catalogues."""
        record = self.record
        runs = (grid.users[rows] for rows in row_blocks((len(grid.users), len(record.train.items))))
        ceilings = np.vstack([choices.ceilings(record.interactions, x, grid.items) for x in runs])
        liked = np.ones(grid.shape)
        if self.threshold is not None:
            liked.flat = self._liked(grid.pairs(*liked.nonzero()))

        def exact(item: np.ndarray, user: np.ndarray, _: np.ndarray) -> np.ndarray:
            return choice_scores(record, choices, grid.pairs(user, item)) * liked[user, item]

        return self._allowed(grid, ceilings * liked).T, exact

    def _allowed(self, grid: Grid, scores: np.ndarray) -> np.ndarray:
        """Set the scores of the pairs that are left out to minus infinity."""
        column_of = np.full(len(self.record.train.items), -1)  # quicker than SciPy's indexing
        column_of[grid.items] = np.arange(len(grid.items))
        for own in (pairs[grid.users] for pairs in self.barred if pairs.nnz):
            row, column = np.arange(len(scores)).repeat(np.diff(own.indptr)), column_of[own.indices]
            scores[row[column >= 0], column[column >= 0]] = -np.inf
        if grid.offers is not None:
            scores[~grid.offers.toarray()] = -np.inf
        return scores

    def _times_liked(self, pairs_at: Callable[[np.ndarray, np.ndarray], Pairs]) -> Exact | None:
        """The chance of being liked is costly, so only pairs that might make a list get it."""
        if self.threshold is None:
            return None
        return lambda row, column, chosen: chosen * self._liked(pairs_at(row, column))

    def _liked(self, pairs: Pairs) -> np.ndarray:
        """Return the chance of reaching the threshold, with the rating centred as the rule says."""
        record, cut = self.record, self.threshold
        if (levels := record.levels) is not None:  # a level takes all that is nearest to it
            cut = np.r_[2 * levels[0] - levels[-1], boundaries(levels)][np.sum(levels < cut)]

        def chance(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            centre = mean = predictive.mean()
            if self.rule.rank_by == "lower":
                centre = record.predictor.credible(pairs[at], predictive, self._tail)
            elif self.rule.rank_by == "thompson":
                centre = predictive.expected[self._draws[pairs.users[at]], np.arange(len(at))]
            return {"liked": 1 - predictive.cdf(cut + mean - centre)}

        return estimates.over_predictive(record, pairs, chance)["liked"].clip(_LEAST_CHANCE, 1)

    def _lower(self, pairs: Pairs) -> np.ndarray:
        def bound(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            if self.rule.include_noise:
                return {"lower": predictive.quantile(self._tail)}
            return {"lower": self.record.predictor.credible(pairs[at], predictive, self._tail)}

        return estimates.over_predictive(self.record, pairs, bound)["lower"]


def _rarity(record: Record, choices: Choices) -> np.ndarray:
    """Return a number up to 1 for each item, which falls in proportion to its popularity."""
    popularity = choices.popularity_among(record.interactions)
    # Items in the rarest tenth of the pairs count as equally rare, or flukes would lead.
    ordered = np.sort(popularity)
    rare = ordered[np.searchsorted(ordered.cumsum(), 0.1 * ordered.sum())]
    return rare / np.maximum(popularity, rare)


def _catalogues(
    record: Record, choices: Choices, users: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield runs of users, and their scores as choices, which take every item at once."""
    for rows in row_blocks((len(users), len(record.train.items))):
        yield rows, choices.scores(record.interactions, users[rows])


def choice_scores(record: Record, choices: Choices, pairs: Pairs) -> np.ndarray:
    """Return each pair's score as a choice, which is minus infinity for an unknown item."""
    users, slot = np.unique(pairs.users, return_inverse=True)
    found = np.full(len(pairs), -np.inf)
    for rows, scores in _catalogues(record, choices, users):
        at = (slot >= rows.start) & (slot < rows.stop) & (pairs.items >= 0)
        found[at] = scores[slot[at] - rows.start, pairs.items[at]]
    return found


def recommend(
    record: Record, wanted: Any, n: int, candidates: Candidates, rule: Rule, client: Any
) -> pd.DataFrame:
    cluster.check(client)
    rule.check(record)
    if record.is_posterior:  # a worker's default may be another
        rule = replace(rule, ci_prob=estimates.probability(rule.ci_prob))
    train = record.train
    asked, users = look_up(train.users, candidates.whose(wanted, "user"), "user")
    if len(users) and users.max() < 0:
        warn(
            f"No user asked for, such as {show(asked[0])}, is in the training ratings, whose ids "
            f"look like {show(train.users[0])}. Every list is the prior's. Is the id written "
            "another way? If the user is new, fold their ratings in.",
            DataWarning,
        )
    items = candidates.eligible(record, "item")
    grid = Grid(users, items, candidates.offers(asked, train.items[items]))
    check_size(grid.shape, n)
    task = partial(_lists, asked, grid, rule, n)
    return pd.concat(map_batches(task, record, users, len(items), client), ignore_index=True)


def _lists(
    asked: pd.Index, grid: Grid, rule: Rule, n: int, record: Record, batch: slice
) -> pd.DataFrame:
    picks = Ranker(record, rule).best_items(grid[batch], n)
    row = batch.start + picks.row
    pairs = grid.pairs(row, picks.column)
    head = {"user": asked[row], "rank": picks.rank, "item": record.train.items[pairs.items]}
    described = rule.describe(record, pairs, picks.score)
    return pd.DataFrame(head | described | {"known_user": pairs.users >= 0})


def recommend_users(
    record: Record, wanted: Any, n: int, candidates: Candidates, rule: Rule
) -> pd.DataFrame:
    rule.check(record)
    asked, items = look_up_known(record, candidates.whose(wanted, "item"), "item")
    users = candidates.eligible(record, "user")
    check_size((len(items), len(users)), n)
    offers = candidates.offers(asked, record.train.users[users])
    grid = Grid(users, items, None if offers is None else offers.T.tocsr())

    def best_of(own: Record, batch: slice) -> Top:
        return Ranker(own, rule).best_users(grid[batch], n)

    best = reduce(partial(Top.merged, n=n), map_batches(best_of, record, users, len(items)))
    head = {"item": asked[best.row], "rank": best.rank, "user": record.train.users[best.column]}
    pairs = Pairs(best.column, items[best.row])
    return pd.DataFrame(head | rule.describe(record, pairs, best.score))


def to_dense(record: Record) -> xr.DataArray:
    train = record.train
    shape = len(train.users), len(train.items)
    what = f"A matrix of {shape[0]:,} users by {shape[1]:,} items"
    memory.room_for(8 * shape[0] * shape[1], what, "Use recommend or predict instead.")
    users, items, dense = np.arange(shape[0]), np.arange(shape[1]), np.empty(shape)

    def fill(rows: slice) -> None:
        dense[rows] = record.predictor.matrix(users[rows], items)
        dense[rows].clip(*record.bounds, out=dense[rows])

    share_out(fill, row_blocks(shape))
    return xr.DataArray(dense, {"user": train.users, "item": train.items}, ("user", "item"), "mean")
