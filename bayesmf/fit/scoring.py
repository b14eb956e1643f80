"""The rules by which any fit is scored on test ratings: its predictions, and then its lists."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings, as_new_ratings, ids, splits
from bayesmf.data.feedback import as_feedback, has_values, liking_threshold, refuse_threshold
from bayesmf.data.ids import pair_keys
from bayesmf.data.levels import MAX_LEVELS, in_words
from bayesmf.data.pairs import Pairs, count_seen, resembles, sketch
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import estimates
from bayesmf.fit.entries import is_rated, map_batches
from bayesmf.fit.lists import Ranker, Rule, choice_scores
from bayesmf.fit.predictors import NoRatings
from bayesmf.fit.record import Record
from bayesmf.fit.top import Candidates, Grid, Top
from bayesmf.model.likelihoods.predictive import Levels, Predictive
from bayesmf.runtime import options


def score(record: Record, test: Any, ci_prob: float | None) -> pd.Series:
    if not has_values(record.train):
        NoRatings.refuse()
    estimates.warn_if_no_interval(record, ci_prob)
    test, scale = ratings_for([record], test), record.bounds
    pairs = locate_unseen(record, test)
    more = {}
    if record.is_posterior:
        tails = estimates.tails_of(ci_prob)
        levels = common_levels({record.recipe.name: record}, test.values)

        def measure(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
            values = test.values[at]
            inside = covered(predictive.cdf(values), values, scale, tails)
            density = predictive.log_score(values, levels)
            return {"mean": predictive.mean(), "inside": inside, "density": density}

        columns = estimates.over_predictive(record, pairs, measure)
        mean = columns["mean"]
        more = {"elpd": columns["density"].sum(), "coverage": columns["inside"].mean()}
    else:
        mean = estimates.means(record, pairs)
    counts = {"n": len(test), "n_cold": pairs.cold.sum()}
    return pd.Series(average_errors(clipped_error(mean, test.values, scale)) | counts | more)


def clipped_error(means: np.ndarray, values: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """Return the error of each prediction as a user sees it: within the scale."""
    return np.clip(means, *scale) - values


def average_errors(error: np.ndarray) -> dict[str, float]:
    return {"rmse": np.sqrt(np.mean(error**2)), "mae": np.mean(np.abs(error))}


def covered(
    below: np.ndarray, values: np.ndarray, scale: tuple[float, float], tails: tuple[float, float]
) -> np.ndarray:
    """Return whether each rating is inside its interval, given the probability below it."""
    low, high = scale
    # Intervals are clipped to the scale, so one that reaches an end covers that end.
    inside = ((below >= tails[0]) | (values == high)) & ((below <= tails[1]) | (values == low))
    return inside & (values >= low) & (values <= high)


def ratings_for(records: Collection[Record], ratings: Any) -> Ratings:
    """Return ratings to score on, with a warning if any is outside a fit's scale."""
    ratings = as_new_ratings(ratings, context_of(records))
    values = ratings.values
    for model in filter(None, (record.predictor.model for record in records)):
        model.likelihood.check(ratings)
    for low, high in dict.fromkeys(record.bounds for record in records):
        if len(outside := values[(values < low) | (values > high)]):
            warn(
                f"{len(outside):,} of the {len(values):,} ratings, such as {outside[0]:.15g}, are "
                f"outside the model's scale, {in_words(low, high)}. They count, but no "
                "prediction reaches them.",
                DataWarning,
                "If they are right, refit with {scale:(low, high)}.",
            )
    return ratings


def context_of(records: Collection[Record]) -> list[str]:
    """Return the names of the context, and any weight, that any of the fits was trained with."""
    return list(
        dict.fromkeys(
            name for record in records for name in record.train._columns if name != "time"
        )
    )


def locate_unseen(record: Record, test: Ratings, name: str = "The model") -> Pairs:
    """Return the test pairs, with a warning if the fit was trained or tuned on them."""
    pairs = estimates.locate(record, test)
    if seen := count_seen(record.train, pairs.users, pairs.items):
        warn(
            f"{name} was trained on {seen:,} of the {len(test):,} test pairs, so its scores "
            "flatter it. Split the ratings before you fit.",
            DataWarning,
        )
    elif any(resembles(pairs, x.to_numpy()) for x in record.groups.get("validation", {}).values()):
        warn(
            f"{name} had some or all of the test pairs as validation ratings, so its scores "
            "flatter it. Test it on others.",
            DataWarning,
        )
    return pairs


def validation_group(pairs: Pairs, members: Collection[Record] = ()) -> dict[str, xr.Dataset]:
    """Return the group by which a fit knows its validation pairs again, and its members'."""
    theirs = (x.to_numpy() for one in members for x in one.groups.get("validation", {}).values())
    each = {f"sketch_{k}": (f"sum_{k}", x) for k, x in enumerate([sketch(pairs), *theirs])}
    return {"validation": xr.Dataset(each)}


def common_levels(records: Mapping[Hashable, Record], values: np.ndarray) -> Levels:
    """Return the levels on which all the fits can be scored, or None for densities.

    A value between two levels becomes a level. One beyond every scale belongs to the end level,
    which is open-ended. If continuous ratings are censored in one fit, all fits give those at the
    ends a probability, which could not be compared with a density.
    """
    each = [record.levels for record in records.values() if record.levels is not None]
    levels = None
    if len(each) == len(records):
        known = np.concatenate(each)
        union = np.union1d(known, pd.unique(values).clip(known.min(), known.max()))
        levels = union if len(union) <= MAX_LEVELS else None
    models = {name: record.predictor.model for name, record in records.items()}
    likelihoods = {name: model.likelihood for name, model in models.items() if model}
    for name, support in ((name, x.support) for name, x in likelihoods.items()):
        if support is not None and (levels is None or not np.array_equal(levels, support)):
            raise DataError(
                f"{name!r} is ordinal, and gives no probability to some values in the test "
                "ratings or in another fit's. Fit every model to ratings with all the levels, "
                'or with likelihood="censored".'
            )
    ends = (x.ends for x in likelihoods.values() if x.ends)
    return next(ends, None) if levels is None else levels


class ListProtocol:
    """The options of `Fit.score_ranking`."""

    def __init__(
        self,
        *,
        k: int = 10,
        threshold: float | None = None,
        among: Literal["unrated", "test"] = "unrated",
        candidates: Any = None,
        min_ratings: int = 0,
        exclude: Any = None,
        **rule: Any,
    ) -> None:
        options.whole("k", k)
        options.choice("among", among, ("unrated", "test"))
        if among == "test" and (unused := [name for name, x in rule.items() if x]):
            raise DataError("Test items were all chosen already.", f"Leave out {{{unused[0]}}}.")
        self.k, self.threshold, self.among = k, threshold, among
        self.candidates, self.rule = Candidates(candidates, min_ratings, exclude), Rule(**rule)

    def offered(self, test: Ratings) -> np.ndarray:
        """Return which test pairs were on offer. One whose item a fit does not know still is."""
        return self.candidates.offered.holds(test) & ~self.candidates.excluded.holds(test)

    def wanted(self, test: Ratings, liked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the test users who could have a hit, and how many each."""
        wanted = np.bincount(test.user_index[liked & self.offered(test)])
        if not len(judged := np.flatnonzero(wanted)):
            raise DataError("No test item that a user liked is among the candidates.")
        return judged, wanted[judged]

    def measures(
        self, row: np.ndarray, rank: np.ndarray, hit: np.ndarray, wanted: np.ndarray
    ) -> pd.DataFrame:
        """Return a row for each user, from their picks and how many hits they could have."""
        hits = np.bincount(row, hit, len(wanted))
        gain = np.bincount(row, hit / np.log2(rank + 1), len(wanted))
        possible = np.minimum(wanted, min(self.k, wanted.max().item()))
        ideal = np.cumsum(1 / np.log2(np.arange(possible.max()) + 2))[possible - 1]
        each = {"precision": hits / self.k, "recall": hits / wanted, "ndcg": gain / ideal}
        return pd.DataFrame(each)


class Judged(NamedTuple):
    """``by_user`` has a row for each user who liked a test item, and the others an entry a pick.

    A pick has its user's row, and its item's position among the fit's, or -1.
    """

    by_user: pd.DataFrame
    row: np.ndarray
    item: np.ndarray


def score_lists(record: Record, test: Any, protocol: ListProtocol) -> pd.Series:
    test, liked = listable([record], feedback_for([record], test), protocol)
    by_user = judge(record, test, liked, protocol).by_user
    return pd.Series(by_user.mean().to_dict() | {"n_users": len(by_user)})


def feedback_for(records: Collection[Record], test: Any) -> Ratings:
    """Return the ratings, or the pairs alone, to score lists on."""
    test = as_feedback(test, new=True, context=context_of(records))
    rated = [record for record in records if has_values(record.train)]
    return ratings_for(rated, test) if has_values(test) else test


def listable(
    records: Collection[Record], test: Ratings, protocol: ListProtocol
) -> tuple[Ratings, np.ndarray]:
    """Return the test pairs but those that every fit leaves out as rated, and which are hits."""
    once = ~pd.Index(pair_keys(test.user_index, test.item_index)).duplicated()
    test = splits.take(test, np.flatnonzero(once), compact=False)
    liked = _liked_in(test, records, protocol.threshold)
    if protocol.among == "test" or protocol.rule.repeats or not records:
        return test, liked
    repeated = np.all([is_rated(x, Pairs.locate(x.train, test)) for x in records], axis=0)
    if repeated[liked].all():
        raise DataError(
            "Every test pair that could be a hit is a training pair too, and lists leave those "
            "out.",
            "Split the ratings before you fit, or allow {repeats}.",
        )
    return splits.take(test, np.flatnonzero(~repeated), compact=False), liked[~repeated]


def _liked_in(test: Ratings, records: Collection[Record], threshold: float | None) -> np.ndarray:
    """Return which test pairs reach the threshold, or all if they have no ratings."""
    if not has_values(test):
        refuse_threshold(threshold)
        return np.ones(len(test), bool)
    rated = [record.train for record in records if has_values(record.train)]
    rated = rated or [replace(test, scale=(test.values.min(), test.values.max()))]
    if threshold is None:
        kept = [record.threshold for record in records if record.threshold is not None]
        threshold = min(kept + [liking_threshold(ratings, None) for ratings in rated])
    options.number("threshold", threshold, *rated[0].scale)
    if not (liked := test.values >= threshold).any():
        raise DataError(f"No test rating reaches {threshold:g}. Lower the threshold.")
    return liked


def judge(
    record: Record,
    test: Ratings,
    liked: np.ndarray,
    protocol: ListProtocol,
    name: str = "The model",
) -> Judged:
    """Make the lists of the users who liked a test item, and count their hits."""
    protocol.rule.check(record)
    k, candidates = protocol.k, protocol.candidates
    judged, wanted = protocol.wanted(test, liked)
    asked = test.users[judged]
    grid = candidates.grid(record, asked, ids.locate(record.train.users, asked))
    # A pair that is chosen again is no leak.
    pairs = (
        estimates.locate(record, test)
        if protocol.rule.repeats
        else locate_unseen(record, test, name)
    )
    if protocol.among == "test":
        allowed = protocol.offered(test)
        allowed &= np.isin(pairs.items, grid.items) | (not candidates.min_ratings)
        at = np.flatnonzero(allowed & np.isin(test.user_index, judged))
        # Ties go by id, since the order of the file could give the ratings away.
        at = at[np.argsort(test.item_index[at], kind="stable")]
        owners = np.searchsorted(judged, test.user_index[at])
        row, rank, column, _ = Top.of(owners, np.arange(len(at)), _merit(record, pairs[at]), k)
        item, hit = pairs.items[at[column]], liked[at[column]]
    else:
        row, rank, item = _top_unrated(record, grid, pairs, protocol, name)
        reachable = liked & (pairs.items >= 0)
        good = pair_keys(test.user_index[reachable], pairs.items[reachable])
        hit = np.isin(pair_keys(judged[row], item), good)
    return Judged(protocol.measures(row, rank, hit, wanted), row, item)


def _top_unrated(
    record: Record, grid: Grid, test: Pairs, protocol: ListProtocol, name: str
) -> np.ndarray:
    """Return each pick's row of the grid, its rank and its item."""
    given: list[int] = []

    def picks_of(own: Record, batch: slice) -> tuple[np.ndarray, ...]:
        # Withheld pairs stay in the running, since they may be the test pairs themselves.
        barred = [own.rated]
        if own.choices is not None and own.withheld.nnz:
            # A model of choices puts them all first, so the others would crowd out every hit.
            tested = own.pairs(test.users[~test.cold], test.items[~test.cold])
            barred.append(own.withheld > tested)
            whose = slice(None) if record.totals is None else grid.users[batch]
            given.append(own.withheld.multiply(tested)[whose].nnz)
        picks = Ranker(own, protocol.rule, barred).best_items(grid.part(batch), protocol.k)
        return batch.start + picks.row, picks.rank, grid.items[picks.column]

    found = list(map_batches(picks_of, record, grid.users, len(grid.items)))
    if known := sum(given):
        warn(
            f"{name} was given {known:,} of the {len(test):,} test pairs as withheld, so it "
            "knows that they were chosen, and its lists' scores flatter it.",
            DataWarning,
        )
    return np.hstack(found)


def _merit(record: Record, pairs: Pairs) -> np.ndarray:
    """Test items are known to be chosen, so ratings rank them, unless a fit's lists don't."""
    if record.choices is None or record.choices.liked_from is not None:
        return estimates.means(record, pairs)
    return choice_scores(record, pairs)
