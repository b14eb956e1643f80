"""Score any fit on held-out ratings or lists, for comparing, blending and plotting."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.data.levels import nearest
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.evaluation import tables
from bayesmf.fit import estimates, scoring
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import IMPERSONAL
from bayesmf.fit.record import Record
from bayesmf.fit.scoring import ListProtocol
from bayesmf.model.likelihoods.predictive import Ends, Levels, Predictive

type Fits = Mapping[Any, Fit]
type Records = dict[Hashable, Record]


class RatingScores(NamedTuple):
    """Each rating's log score, and the error of its clipped prediction, and how many are cold.

    PSIS-LOO adds ``p``, the effective number of parameters, and its check: a ``pareto_k`` above
    ``good_k`` is trouble.
    """

    log: np.ndarray
    error: np.ndarray
    n_cold: int
    p: float = np.nan
    pareto_k: Any = None
    good_k: Any = None


def records_of(fits: Fits) -> Records:
    """Check a dict of fits, and open them."""
    if not isinstance(fits, Mapping) or not fits:
        raise DataError("Give a dict from names to fits, such as {'pmf': fit}, with at least one.")
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise DataError(
                f"{name!r} is a {type(fit).__name__}, not a Fit. Pass what a model's fit or "
                "sample returns."
            )
    return {name: fit._record for name, fit in fits.items()}


def same_rows(a: Ratings, b: Ratings) -> bool:
    """Return whether both hold the same ratings in the same order."""
    if not np.array_equal(a.values, b.values):
        return False
    pairs = Pairs.locate(a, b)
    return np.array_equal(pairs.users, a.user_index) and np.array_equal(pairs.items, a.item_index)


def score_ratings(record: Record, pairs: Pairs, values: np.ndarray, levels: Levels) -> RatingScores:
    """Score any fit on these ratings."""

    def judge(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        return {"log": predictive.log_score(values[at], levels), "mean": predictive.mean()}

    columns = estimates.over_predictive(record, pairs, judge)
    error = scoring.clipped_error(columns["mean"], values, record.bounds)
    return RatingScores(columns["log"].astype(float), error, int(pairs.cold.sum()))


def inside(
    record: Record, test: Ratings, probabilities: Iterable[float], name: str = "The model"
) -> np.ndarray:
    """Return how much of each rating is in each central interval, with shape (interval, rating).

    A level, a count or an end of the scale stands for a stretch of the predictive distribution, and
    counts by the share of it that the interval covers. This is the non-randomised PIT (Czado,
    Gneiting and Held, Biometrics 2009), by which a right forecast has just the coverage it claims.
    """
    pairs = scoring.locate_unseen(record, test, name)
    levels = scoring.common_levels({name: record}, test.values)

    def stretch(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        values = test.values[at]
        if isinstance(levels, np.ndarray):
            each, own = predictive.level_probabilities(levels), nearest(levels, values)
            high, mass = (x[np.arange(len(at)), own] for x in (each.cumsum(1), each))
            return {"low": high - mass, "high": high}
        if (model := record.predictor.model) and model.likelihood.is_discrete:
            return {"low": predictive.cdf(values - 0.5), "high": predictive.cdf(values + 0.5)}
        bottom, top = levels or Ends(*record.bounds)
        below = predictive.cdf(values.clip(bottom, top))
        low, high = np.where(values <= bottom, 0, below), np.where(values >= top, 1, below)
        return {"low": low, "high": high}

    columns = estimates.over_predictive(record, pairs, stretch)
    low, width = columns["low"], np.maximum(columns["high"] - columns["low"], 1e-12)
    tails = np.array([estimates.tails_of(x) for x in probabilities])
    lower, upper = (np.clip((x[:, None] - low) / width, 0, 1) for x in tails.T)
    return upper - lower


def protocol_of(**given: Any) -> ListProtocol | None:
    """Return the rules for scoring lists, or None if no option asks for that."""
    given = {name: value for name, value in given.items() if value is not None}
    return ListProtocol(**given) if given else None


def predicting(records: Records, test: Ratings) -> Records:
    """Return the fits of ratings, if the test has any. A baseline for lists only ranks."""
    rating = {name: x for name, x in records.items() if not isinstance(x.predictor, IMPERSONAL)}
    return rating if has_values(test) else {}


def list_table(
    lists: Mapping[Hashable, Record | pd.DataFrame], test: Ratings, protocol: ListProtocol
) -> pd.DataFrame:
    """Return how good and how varied each fit's or table's lists are, on the same users.

    A table's items are counted in the training ratings of the first fit.
    """
    records = [x for x in lists.values() if isinstance(x, Record)]
    test, liked = scoring.listable(records, test, protocol)
    rows, ndcgs = [], []
    for name, own in lists.items():
        record = own if isinstance(own, Record) else next(iter(records), None)
        if isinstance(own, Record):
            judged = scoring.judge(own, test, liked, protocol, repr(name))
        else:
            judged = tables.judge(own, record, test, liked, protocol, repr(name))
        row: dict[str, float] = {}
        for measure in ("ndcg", "recall"):
            row[measure], row[f"{measure}_se"] = mean_and_se(judged.by_user[measure].to_numpy())
        if record is not None:
            row["catalogue"], row["catalogue_se"] = _catalogue(judged, len(record.train.items))
            row["popularity"], row["popularity_se"] = _popularity(judged, record)
        rows.append(row)
        ndcgs.append(judged.by_user["ndcg"].to_numpy())
    best = max(ndcgs, key=np.mean)
    table = pd.DataFrame(rows)
    table[["ndcg_diff", "ndcg_dse"]] = [mean_and_se(each - best) for each in ndcgs]
    return table.assign(n_users=len(best))


def mean_and_se(values: np.ndarray, users: np.ndarray | None = None) -> tuple[float, float]:
    """Return a mean, and its standard error over users, since one user's values err together.

    By default each value is another user's. With one user alone, the error is NaN.
    """
    users = np.arange(len(values)) if users is None else users
    if (size := np.count_nonzero(np.bincount(users))) < 2:
        return (values.mean() if size else np.nan), np.nan
    totals = np.bincount(users, values - values.mean())
    return values.mean(), np.sqrt(totals @ totals * size / (size - 1)) / len(values)


def _catalogue(judged: scoring.Judged, size: int) -> tuple[float, float]:
    """Return the share of the items that are on some list, and its jackknife standard error."""
    row, item = judged.row[judged.item >= 0], judged.item[judged.item >= 0]
    users, lists = len(judged.by_user), np.bincount(item, minlength=size)
    # Leaving a user out loses the items that only they were given.
    lost = np.bincount(row, lists[item] == 1, users)
    return np.count_nonzero(lists) / size, (users - 1) * mean_and_se(lost)[1] / size


def _popularity(judged: scoring.Judged, record: Record) -> tuple[float, float]:
    """Return the share of the training users who rated a listed item, on average."""
    counts = record.counts("item") if has_values(record.train) else record.interactions.counts
    shares = np.append(counts, 0)[judged.item] / len(record.train.users)
    lengths = np.bincount(judged.row)
    return mean_and_se(np.bincount(judged.row, shares)[lengths > 0] / lengths[lengths > 0])
