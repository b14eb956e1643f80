"""Each user's best items and each item's best users, by one rule, and the whole matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import is_list_like
from scipy import sparse

from bayesmf.choice import Choices
from bayesmf.data import ids
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import boundaries
from bayesmf.data.pairs import Pairs
from bayesmf.distributed import cluster
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit import estimates
from bayesmf.fit.entries import map_batches
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, share_out

BLOCK_SCORES = 1 << 20
"""How many scores each thread holds at once."""

_MOST_ROWS = 1024
_BYTES_A_PICK = 160

type Exact = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From some entries' rows, columns and upper bounds to their scores."""


def look_up(known: pd.Index, wanted: Any, side: str) -> tuple[pd.Index, np.ndarray]:
    """Return one id, many, or all for None, without repeats, and their positions or -1."""
    if wanted is None:
        return known, np.arange(len(known))
    if getattr(wanted, "ndim", 1) > 1:
        raise DataError(f"Give one {side} or a list of them, not a table.")
    wanted = list(wanted) if is_list_like(wanted) else [wanted]
    if any(map(is_list_like, wanted)):
        raise DataError(f"Give one {side} or a flat list of them.")
    codes, distinct = ids.encode(wanted)
    if (codes < 0).any():
        raise DataError(f"The {side} at position {codes.argmin()} of the request is missing.")
    asked = distinct[pd.unique(codes)]
    positions = ids.locate(known, asked)
    # Where they can, ids come back as the fit writes them.
    return (known[positions] if np.all(positions >= 0) else asked), positions


def look_up_known(record: Record, wanted: Any, side: str) -> tuple[pd.Index, np.ndarray]:
    """Like `look_up` among a fit's users or items, and refuse an id that is not one."""
    options.choice("side", side, ("user", "item"))
    asked, positions = look_up(known := getattr(record.train, f"{side}s"), wanted, side)
    if len(unknown := asked[positions < 0]):
        raise DataError(
            f"The model has no {side} {show(unknown[0])}. Its ids look like {show(known[0])}."
        )
    return asked, positions


class Candidates:
    """What lists may hold: any id for None, those of a list, or each one's own in a dict.

    ``pool`` has the ids that are on offer to anyone, and ``own`` the dict, if there is one.
    """

    def __init__(self, given: Any, min_ratings: int = 0) -> None:
        options.whole("min_ratings", min_ratings, 0)
        self.min_ratings, self.own = min_ratings, None
        self.pool = list(given) if isinstance(given, Iterator) else given
        if isinstance(given, Mapping):
            self.own = {key: list(x) if is_list_like(x) else [x] for key, x in given.items()}
            self.pool = list(chain(*self.own.values()))

    def whose(self, wanted: Any, side: str) -> Any:
        """Return who gets a list: those of a dict unless others are wanted, who must be in it."""
        if self.own is None:
            return wanted
        asked, positions = look_up(look_up(pd.Index([]), self.own, side)[0], wanted, side)
        if len(lacking := asked[positions < 0]):
            who = f"the {side} {show(lacking[0])}"
            raise DataError(f"The dict of candidates has no entry for {who}.")
        return asked

    def eligible(self, record: Record, side: str) -> np.ndarray:
        """Return the sorted positions of those that the fit knows from enough ratings."""
        asked, positions = look_up(getattr(record.train, f"{side}s"), self.pool, side)
        if len(unknown := asked[positions < 0]):
            warn(
                f"{len(unknown):,} of the {len(asked):,} candidates, such as {show(unknown[0])}, "
                f"are not among the model's {side}s, and were left out.",
                DataWarning,
            )
        positions = np.sort(positions[positions >= 0])
        if not self.min_ratings or not len(positions):
            return positions
        counts = record.counts(side)[positions]
        if (most := counts.max()) < self.min_ratings:
            cause = f"No {side} on offer has over {most:,} ratings, so the lists are empty."
            warn(cause, DataWarning, "Lower {min_ratings}.")
        return positions[counts >= self.min_ratings]

    def offers(self, rows: pd.Index, columns: pd.Index) -> sparse.csr_array | None:
        """Return which ids of ``columns`` a dict offers to each of ``rows``. A list has None."""
        if self.own is None:
            return None
        row = ids.locate(rows, self.own).repeat([len(x) for x in self.own.values()])
        column = ids.locate(columns, self.pool)
        known, shape = (row >= 0) & (column >= 0), (len(rows), len(columns))
        return sparse.csr_array((known[known], (row[known], column[known])), shape)


class Top(NamedTuple):
    """An entry for each pick, in order of row and then of rank, which counts from 1."""

    row: np.ndarray
    rank: np.ndarray
    column: np.ndarray
    score: np.ndarray

    @staticmethod
    def of(row: np.ndarray, column: np.ndarray, score: np.ndarray, n: int) -> "Top":
        """Pick the ``n`` highest of these entries in each row. Ties go to the earlier entry."""
        order = np.lexsort((-score, row))
        rank = 1 + np.arange(len(row)) - np.searchsorted(row[order], row[order])
        kept = order[rank <= n]
        return Top(row[kept], rank[rank <= n], column[kept], score[kept])

    def merged(self, later: "Top", n: int) -> "Top":
        """Return the best of these picks and of those from later columns."""
        row, _, column, score = map(np.concatenate, zip(self, later, strict=True))
        return Top.of(row, column, score, n)


NO_PICKS = Top(np.arange(0), np.arange(0), np.arange(0), np.empty(0))


def top(
    scores_of: Callable[[slice], np.ndarray],
    shape: tuple[int, int],
    n: int,
    exact: Exact | None = None,
) -> Top:
    """Pick each row's ``n`` highest scores above minus infinity, a block of rows at a time.

    Ties go to the earlier column. Where scores are costly, ``scores_of`` gives upper bounds and
    ``exact`` the scores themselves. An entry whose bound is below the ``n``-th best score so far
    cannot win, and is never scored.
    """
    check_size(shape, n)
    width, n = shape[1], min(n, shape[1])

    def pick(rows: slice) -> Top:
        scores = scores_of(rows)
        if exact is not None:
            bounds, scores = scores, np.full(scores.shape, -np.inf)
            waiting = np.ones(scores.shape, bool)
            for depth in (3 * n, 12 * n, width):
                bar = np.maximum(_nth(scores, n), _nth(bounds, depth))
                row, column = at = np.nonzero(waiting & (bounds >= bar))
                if len(row):
                    scores[at], waiting[at] = exact(rows.start + row, column, bounds[at]), False
        row, column = np.divmod(np.flatnonzero(scores >= _nth(scores, n)), width)
        return Top.of(rows.start + row, column, scores[row, column], n)

    if not shape[0] * n:
        return NO_PICKS
    return Top(*map(np.concatenate, zip(*share_out(pick, row_blocks(shape)), strict=True)))


def _nth(scores: np.ndarray, n: int) -> np.ndarray:
    """Return a finite bar for each row, which its ``n`` highest scores reach."""
    found = np.partition(scores, -n, axis=1)[:, -n, None] if n < scores.shape[1] else -np.inf
    return np.maximum(found, np.finfo(scores.dtype).min)


def check_size(shape: tuple[int, int], n: int) -> None:
    """Refuse lists that would not fit in memory."""
    options.whole("n", n)
    n = min(n, shape[1])
    # Asking the system takes a fifth of the time of one user's list.
    if (size := _BYTES_A_PICK * shape[0] * n) > BLOCK_SCORES:
        memory.room_for(size, f"{shape[0]:,} lists of {n:,}", "Ask for fewer at a time.")


def row_blocks(shape: tuple[int, int]) -> list[slice]:
    # With few columns, the rows are still cut finely enough to be shared out.
    return blocks(shape[0], min(BLOCK_SCORES // max(shape[1], 1), _MOST_ROWS))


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
