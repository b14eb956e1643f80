"""Rank fits of any kind in ArviZ's comparison table, on test ratings or by PSIS-LOO."""

from collections.abc import Iterable, Mapping
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from arviz_stats.utils import ELPDData
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

from bayesmf import evaluation
from bayesmf.data import Ratings
from bayesmf.errors import DataError, FitWarning, warn
from bayesmf.evaluation import RatingScores, Records
from bayesmf.fit import estimates, scoring
from bayesmf.fit.effects import escaped
from bayesmf.fit.record import Record
from bayesmf.fit.report import subsample
from bayesmf.model.likelihoods.predictive import Levels, Predictive

_FEWEST_DRAWS = 50
_RATINGS_FOR_EFFICIENCY = 200

_EVEN = 0.1
"""Log weights within this of each other need no smoothing. Pareto k has no scale, and would
raise an alarm at the last digits of a censored rating that every draw is sure of."""


def compare(
    fits: Mapping[Any, Any],
    test: Any = None,
    *,
    size: int | None = 10_000,
    seed: int | None = 0,
    k: int | None = None,
    threshold: float | None = None,
    candidates: Any = None,
    min_ratings: int | None = None,
    discovery: float | None = None,
    exclude: Any = None,
    repeats: bool | None = None,
    diversity: float | None = None,
) -> pd.DataFrame:
    """Rank fits by the log probability that they give to ratings they have not seen, or by lists.

    Discrete ratings are scored by the probability of their level, so that normal and ordinal
    likelihoods compare fairly, and continuous ones by their density. A point fit is scored as a
    Gaussian around its prediction, whose sd is the error that it expects of itself, learned
    without test ratings. That is larger for a user or an item with few training ratings.

    Parameters
    ----------
    fits : dict of Fit or DataFrame
        By any names. A table holds lists that anyone made: a row for each ``user`` and ``item``,
        ordered by a column ``rank``, or else by a falling ``score``, or else as the rows are.
    test : Ratings or DataFrame, optional
        Without it, posteriors of the same ratings are compared by PSIS-LOO.
    size : int or None
        For PSIS-LOO, how many training ratings to score, chosen at random. None scores all.
    seed : int or None
        It makes that choice.
    k, threshold, candidates, exclude, min_ratings, discovery, repeats, diversity : optional
        As in `Fit.score_ranking`. Any of them asks for the fits' lists to be scored too, and so
        does a table, a fit that only ranks, or a test of pairs alone. A table loses the rows that
        a fit's list could not hold, and is not ranked again.

    Returns
    -------
    DataFrame
        The table of ``az.compare``, unrounded and best first, for ``az.plot_compare``.
        ``elpd`` is a sum over ``n`` ratings, and ``dse`` is the standard error of ``elpd_diff``.
        ``rmse`` and ``mae`` are added, and ``n_cold``: how many of the ratings have a user or an
        item that the fit does not know or, for PSIS-LOO, that has no other rating. These are NaN
        for `baselines.EASE`, `baselines.Popular` and fits of pairs alone, which only rank. A column
        that applies to no fit is left out.

        With lists, the best ``ndcg`` is first. ``ndcg``, ``recall``, ``catalogue``, the share of
        the items that are on some list, and ``popularity``, the share of the users who rated a
        listed item, each have a standard error over the ``n_users``, such as ``ndcg_se``.
        ``ndcg_dse`` is that of ``ndcg_diff``, the difference from the best.

    Warns
    -----
    DataWarning
        If a fit was trained or validated on the test ratings, or one is outside its scale.
    FitWarning
        If a Pareto k is too high to trust PSIS-LOO.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split()
    >>> models = {"mean": bmf.baselines.ItemMean(), "biases": bmf.baselines.Biases()}
    >>> bmf.compare({name: model.fit(train) for name, model in models.items()}, test).index[0]
    'biases'
    """
    given = fits.items() if isinstance(fits, Mapping) else ()
    lists = {name: x for name, x in given if hasattr(x, "columns")}
    others = {name: x for name, x in given if name not in lists} if lists else fits
    records = evaluation.records_of(others) if others or not lists else {}
    rules = {"k": k, "threshold": threshold, "candidates": candidates, "min_ratings": min_ratings}
    rules |= {"exclude": exclude, "repeats": repeats, "diversity": diversity}
    protocol = evaluation.protocol_of(**rules, discovery=discovery)
    if test is None:
        if protocol is not None or lists:
            raise DataError("Lists are scored on ratings that the fits have not seen. Pass some.")
        return _rating_table(records, _leave_one_out(records, size, seed))
    test = scoring.feedback_for(records.values(), test)
    rated = evaluation.predicting(records, test)
    if protocol is None and len(rated) == len(fits):
        return _rating_table(records, _on_test(records, test))
    each = {name: (lists | records)[name] for name in fits}
    table = evaluation.list_table(each, test, protocol or scoring.ListProtocol())
    table = table.set_axis(_row_names(each))
    if rated:
        table = _rating_table(rated, _on_test(rated, test)).reindex(table.index).join(table)
    return table.sort_values("ndcg", ascending=False, kind="stable")


def _rating_table(records: Records, scores: list[RatingScores]) -> pd.DataFrame:
    n = len(scores[0].log)
    elpds = {
        k: ELPDData(
            elpd=each.log.sum(),
            se=np.sqrt(n * each.log.var()),
            elpd_i=xr.DataArray(each.log),
            n_samples=record.predictor.draws,
            n_data_points=n,
            scale="log",
            warning=False,
            p=each.p,
            good_k=each.good_k,
            pareto_k=each.pareto_k,
        )
        for k, (record, each) in enumerate(zip(records.values(), scores, strict=True))
    }
    # ArviZ's own stacking optimises an unscaled sum, and can stall on many ratings. Its cheapest
    # method only holds the column's place.
    table = arviz_stats.compare(elpds, method="pseudo-BMA", round_to="none")
    weights = stacking_weights(np.column_stack([each.log for each in scores]))
    table["weight"] = pd.Series(weights).round(6)  # beyond that it is the optimiser's noise
    own = [scoring.average_errors(x.error) | {"n": n, "n_cold": x.n_cold} for x in scores]
    # Under PSIS-LOO a blank ``diag_elpd`` is the finding that no Pareto k was too high.
    blank = [x for x in table if (table[x].isna() | table[x].eq("")).all()]
    unused = [x for x in blank if x != "diag_elpd" or scores[0].pareto_k is None]
    table = table.drop(columns=unused).join(pd.DataFrame(own))
    return table.set_axis(_row_names(records)[table.index])


def stacking_weights(log_scores: np.ndarray) -> np.ndarray:
    """Return the mixture of fits with the best log scores, given those as (rating, fit).

    It maximises ``mean(log(chances @ w)) - sum(w)`` over ``w > 0``, at whose peak the weights sum
    to one. Being a mean, it is as well scaled for a million ratings as for ten.
    """
    # A shift of each rating's scores changes no weight, and keeps a surprise from underflowing.
    scores = np.maximum(log_scores, np.finfo(float).min)
    chances = np.exp(scores - scores.max(1, keepdims=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = chances @ weights
        return weights.sum() - np.log(mixed).mean(), 1 - (1 / mixed) @ chances / len(mixed)

    even = np.full(chances.shape[1], 1 / chances.shape[1])
    bounds, until = [(1e-12, None)] * len(even), {"ftol": 1e-16, "maxiter": 500}
    weights = minimize(loss, even, method="SLSQP", jac=True, bounds=bounds, options=until).x
    return weights / weights.sum()


def _on_test(records: Records, test: Ratings) -> list[RatingScores]:
    levels, scores = scoring.common_levels(records, test.values), []
    for name, record in records.items():
        pairs = scoring.locate_unseen(record, test, repr(name))
        scores.append(evaluation.score_ratings(record, pairs, test.values, levels))
    return scores


def _leave_one_out(records: Records, size: int | None, seed: int | None) -> list[RatingScores]:
    first, train = next((name, record.train) for name, record in records.items())
    for name, record in records.items():
        if not record.whole("Comparing without test ratings").is_posterior:
            raise DataError(
                f"{name!r} is a point fit. Leaving a rating out works by reweighting draws, and it "
                "has only one. Pass test ratings, or sample the model."
            )
        if record.predictor.draws < _FEWEST_DRAWS:
            raise DataError(
                f"{name!r} has {record.predictor.draws} draws, and PSIS-LOO needs at least "
                f"{_FEWEST_DRAWS}. Raise draws, or pass test ratings."
            )
        if not evaluation.same_rows(train, record.train):
            raise DataError(
                f"{first!r} and {name!r} were not fitted to the same ratings in the same order, "
                "which PSIS-LOO needs. Pass test ratings."
            )
    rows = subsample(len(train), size, seed)
    levels = scoring.common_levels(records, train.values)
    return [_psis(name, record, rows, levels) for name, record in records.items()]


def _psis(name: Any, record: Record, rows: np.ndarray, levels: Levels) -> RatingScores:
    """Score these training ratings as if each were left out, by Pareto smoothed reweighting."""
    train, draws = record.train, record.predictor.draws
    pairs, values = record.training_pairs[rows], train.values[rows]
    efficiency = _efficiency(record, rows[:: -(-len(rows) // _RATINGS_FOR_EFFICIENCY)])

    # The first call loads JAX if ArviZ has found it, which fails if two threads do so at once.
    logsumexp([0.0])

    def judge(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        # Leaving a rating out undoes the model's own likelihood, whatever it is then scored by.
        own = predictive.log_likelihood(values[at], None).astype(float)
        weights, k = log_softmax(-own.T, axis=1), np.zeros(len(at))
        if (uneven := np.ptp(own, axis=0) > _EVEN).any():
            smoothed = array_stats.psislw(own.T[uneven], r_eff=efficiency, axis=-1)
            weights[uneven], k[uneven] = smoothed
        return {
            "log": logsumexp(weights + predictive.log_likelihood(values[at], levels).T, axis=1),
            "mean": np.sum(np.exp(weights) * predictive.expected.T, axis=1),
            "fitted": predictive.log_score(values[at], levels),
            "k": k,
        }

    columns = estimates.over_predictive(record, pairs, judge)
    alone = np.minimum(*record.counts_of(pairs)) == 1
    error = scoring.clipped_error(columns["mean"], values, record.bounds)
    good_k = min(1 - 1 / np.log10(draws), 0.7)
    if high := np.sum(columns["k"] > good_k):
        warn(
            f"{name!r}: Pareto k is above {good_k:.2f} for {high:,} of {len(rows):,} ratings, so "
            "PSIS-LOO may flatter it, in rmse and mae too. Raise draws, or pass test ratings.",
            FitWarning,
        )
    p, pareto_k = np.sum(columns["fitted"] - columns["log"]), xr.DataArray(columns["k"])
    return RatingScores(columns["log"], error, int(alone.sum()), p, pareto_k, good_k)


def _efficiency(record: Record, rows: np.ndarray) -> float:
    """Return the effective share of the draws. ArviZ would ask the factors, which rotate."""
    chains = record.predictor.groups()["posterior"].sizes["chain"]
    expected = record.predictor.predictive(record.training_pairs[rows]).expected
    by_chain = expected.T.astype(float).reshape(len(rows), chains, -1)
    share = np.mean(array_stats.ess(by_chain, method="mean")) / len(expected)
    return float(np.fmin(share, 1))


class _Name(str):
    """It equals the user's text, so it can be looked up. Matplotlib draws its ``str``."""

    def __str__(self) -> str:
        return escaped(self)


def _row_names(names: Iterable[Any]) -> pd.Index:
    """Return an index of the names, for a table that is both read and plotted."""
    names = [x if escaped(x) is x else _Name(x) for x in names]
    kind = object if _Name in map(type, names) else None
    return pd.Index(names, dtype=kind, tupleize_cols=False)
