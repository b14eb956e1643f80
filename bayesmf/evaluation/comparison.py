"""Rank fits of any kind in ArviZ's comparison table."""

from collections.abc import Hashable
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDData

from bayesmf.data import Ratings
from bayesmf.errors import DataError, FitWarning, warn
from bayesmf.evaluation import held_out, lists
from bayesmf.evaluation.held_out import Fits, Scores
from bayesmf.evaluation.loo import MIN_DRAWS, Loo, loo
from bayesmf.evaluation.stacking import stacking_weights
from bayesmf.fit import ranking, scoring
from bayesmf.fit.effects import row_names
from bayesmf.fit.export import subsample
from bayesmf.fit.record import Record


def compare(
    fits: Fits,
    test: Any = None,
    *,
    size: int | None = 10_000,
    seed: int | None = 0,
    k: int | None = None,
    threshold: float | None = None,
    candidates: Any = None,
    min_ratings: int | None = None,
    discovery: float | None = None,
) -> pd.DataFrame:
    """Rank fits by the log probability that they give to ratings they have not seen, or by lists.

    Discrete ratings are scored by the probability of their level, so that normal and ordinal
    likelihoods compare fairly, and continuous ones by their density. A point fit is scored as a
    Gaussian around its prediction, whose sd is the error that it expects of itself, learned
    without test ratings. That is larger for a user or an item with few training ratings.

    Parameters
    ----------
    fits : dict of Fit
        By any names.
    test : Ratings or DataFrame, optional
        Without it, posteriors of the same ratings are compared by PSIS-LOO.
    size : int or None
        For PSIS-LOO, how many training ratings to score, chosen at random. None scores all.
    seed : int or None
        It makes that choice.
    k, threshold, candidates, min_ratings, discovery : optional
        As in `Fit.score_ranking`. Any of them asks for the fits' lists to be scored too, and so
        does a fit or a test of pairs alone.

    Returns
    -------
    DataFrame
        The table of ``az.compare``, unrounded and best first, for ``az.plot_compare``.
        ``elpd`` is a sum over ``n`` ratings, and ``dse`` is the standard error of ``elpd_diff``.
        ``rmse`` and ``mae`` are added, and ``n_cold``: how many of the ratings have a user or an
        item that the fit does not know or, for PSIS-LOO, that has no other rating.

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
    records = held_out.records_of(fits)
    protocol = lists.protocol_of(
        k=k,
        threshold=threshold,
        candidates=candidates,
        min_ratings=min_ratings,
        discovery=discovery,
    )
    if test is None:
        if protocol is not None:
            raise DataError("Lists are scored on ratings that the fits have not seen. Pass some.")
        return _rating_table(records, None, size, seed)
    test = ranking.feedback_for(records.values(), test)
    predicting = lists.predicting(records, test)
    if protocol is None and len(predicting) == len(records):
        return _rating_table(records, test, size, seed)
    table = lists.list_table(records, test, protocol or ranking.Protocol())
    table = table.set_axis(row_names(records))
    if predicting:
        table = _rating_table(predicting, test, size, seed).reindex(table.index).join(table)
    return table.sort_values("ndcg", ascending=False, kind="stable")


def _rating_table(
    records: dict[Hashable, Record], test: Ratings | None, size: int | None, seed: int | None
) -> pd.DataFrame:
    if test is None:
        results = _leave_one_out(records, size, seed)
        scores = [result.scores for result in results]
        extras: list[dict[str, Any]] = [
            {"p": x.p, "good_k": x.good_k, "pareto_k": xr.DataArray(x.pareto_k)} for x in results
        ]
    else:
        scores = _on_test(records, test)
        extras = [{"p": np.nan, "good_k": None}] * len(scores)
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
            **extra,
        )
        for k, (record, each, extra) in enumerate(
            zip(records.values(), scores, extras, strict=True)
        )
    }
    # ArviZ's own stacking optimises an unscaled sum, and can stall on many ratings. Its cheapest
    # method only holds the column's place.
    table = arviz_stats.compare(elpds, method="pseudo-BMA", round_to="none")
    weights = stacking_weights(np.column_stack([each.log for each in scores]))
    table["weight"] = pd.Series(weights).round(6)  # beyond that it is the optimiser's noise
    own = [scoring.average_errors(x.error) | {"n": n, "n_cold": x.n_cold} for x in scores]
    table = table.join(pd.DataFrame(own))
    return table.set_axis(row_names(records)[table.index])


def _on_test(records: dict[Hashable, Record], test: Ratings) -> list[Scores]:
    levels, scores = scoring.common_levels(records, test.values), []
    for name, record in records.items():
        pairs = scoring.locate_unseen(record, test, repr(name))
        scores.append(held_out.score(record, pairs, test.values, levels))
    return scores


def _leave_one_out(
    records: dict[Hashable, Record], size: int | None, seed: int | None
) -> list[Loo]:
    first, train = next((name, record.train) for name, record in records.items())
    for name, record in records.items():
        if not record.whole("Comparing without test ratings").is_posterior:
            raise DataError(
                f"{name!r} is a point fit. Leaving a rating out works by reweighting draws, and it "
                "has only one. Pass test ratings, or sample the model."
            )
        if record.predictor.draws < MIN_DRAWS:
            raise DataError(
                f"{name!r} has {record.predictor.draws} draws, and PSIS-LOO needs at least "
                f"{MIN_DRAWS}. Raise draws, or pass test ratings."
            )
        if not held_out.same_rows(train, record.train):
            raise DataError(
                f"{first!r} and {name!r} were not fitted to the same ratings in the same order, "
                "which PSIS-LOO needs. Pass test ratings."
            )
    rows = subsample(len(train), size, seed)
    levels = scoring.common_levels(records, train.values)
    results = [loo(record, rows, levels) for record in records.values()]
    for name, result in zip(records, results, strict=True):
        if high := np.sum(result.pareto_k > result.good_k):
            warn(
                f"{name!r}: Pareto k is above {result.good_k:.2f} for {high:,} of {len(rows):,} "
                "ratings, so PSIS-LOO may flatter it, in rmse and mae too. Raise draws, or pass "
                "test ratings.",
                FitWarning,
            )
    return results
