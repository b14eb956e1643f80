"""K-fold cross-validation, as independent tasks."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesmf import evaluation
from bayesmf.data import Ratings, splits
from bayesmf.data.feedback import as_feedback
from bayesmf.distributed import cluster
from bayesmf.errors import DataError
from bayesmf.fit import scoring
from bayesmf.fit.estimates import locate
from bayesmf.fit.fit import Fit
from bayesmf.fit.scoring import ListProtocol
from bayesmf.runtime import options
from bayesmf.runtime.progress import progress_bar

type _Task = tuple[Hashable, Callable[..., Fit], int]
"""A model's name, its way of fitting, and a fold."""


def cross_validate(
    models: Mapping[Any, Any],
    ratings: Any,
    *,
    folds: int = 5,
    seed: int | None = 0,
    by: Literal["random", "time", "user_time"] = "random",
    k: int | None = None,
    threshold: float | None = None,
    candidates: Any = None,
    min_ratings: int | None = None,
    discovery: float | None = None,
    exclude: Any = None,
    repeats: bool | None = None,
    diversity: float | None = None,
    progress: bool | None = None,
    client: Any = None,
) -> pd.DataFrame:
    """Fit and score each model on the same folds. Variants of one model make a grid search.

    Parameters
    ----------
    models : dict
        From any names to models, whose ``fit`` is called. For anything else give a function
        that takes ``train, seed=, progress=`` and returns a `Fit`, such as ``model.sample`` or
        ``functools.partial(model.sample, draws=200)``.
    ratings : Ratings or DataFrame
        Or pairs alone, for the models that take those.
    folds : int
    seed : int or None
        It makes the folds, and is passed to each fit.
    by : {"random", "time", "user_time"}
        The last two cut all the ratings, or each user's, into ``folds + 1`` periods. Each fold
        tests on one period, and trains on those before it.
    k, threshold, candidates, exclude, min_ratings, discovery, repeats, diversity : optional
        Any of them adds the columns on lists of `compare`.
    progress : bool, optional
        Whether to show a bar; by default, only in a terminal or a notebook.
    client : dask.distributed.Client, optional
        Run the fits on this cluster. The table is the same as without.

    Returns
    -------
    DataFrame
        A row for each ``model`` and ``fold``, with ``rmse``, ``mae``, ``elpd`` as in `compare`,
        ``n``, ``n_cold`` and the fit's ``status``.

    Warns
    -----
    DataWarning
        If most test ratings have a user or an item that their fold's training ratings lack.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> grid = {x: bmf.baselines.Biases(lambda_user=x) for x in (3, 300)}
    >>> scores = bmf.cross_validate(grid, bmf.datasets.simulate())
    >>> int(scores.groupby("model")["rmse"].mean().idxmin())
    3
    """
    if not isinstance(models, Mapping) or not models:
        raise DataError("Give a dict from names to models, such as {'pmf': bmf.PMF()}.")
    fitters = {name: _fitter(name, model) for name, model in models.items()}
    cluster.check(client)
    ratings = as_feedback(ratings)
    options.whole("folds", folds, 2, max(len(ratings), 2))
    if seed is None:
        seed = np.random.default_rng().integers(1 << 62).item()
    options.whole("seed", seed, 0)
    _check_folds(ratings, folds, seed, by)
    rules = {"k": k, "threshold": threshold, "candidates": candidates, "min_ratings": min_ratings}
    rules |= {"exclude": exclude, "repeats": repeats, "diversity": diversity}
    protocol = evaluation.protocol_of(**rules, discovery=discovery)
    run = partial(_run, folds=folds, seed=seed, by=by, protocol=protocol)
    tasks = [(name, fit, fold) for name, fit in fitters.items() for fold in range(folds)]
    with progress_bar("cross-validation", len(tasks), progress) as bar:
        if client is not None:
            return pd.DataFrame(cluster.run(client, run, ratings, tasks, bar.update))
        rows = []
        for task in tasks:
            rows.append(run(ratings, task))
            bar.update()
    return pd.DataFrame(rows)


def _check_folds(ratings: Ratings, folds: int, seed: int, by: str) -> None:
    options.choice("by", by, ("random", "time", "user_time"))
    cold = tested = 0
    for fold in range(folds):
        train, test = splits.fold(ratings, fold, folds, seed, by)
        if not test.any():
            raise DataError(f"Fold {fold} would have no test ratings.", "Lower {folds}.")
        cold, tested = cold + splits.count_cold(ratings, train, test), tested + test.sum()
    splits.warn_if_cold(cold, tested, by)


def _run(
    ratings: Ratings, task: _Task, *, folds: int, seed: int, by: str, protocol: ListProtocol | None
) -> dict[str, Any]:
    """Return a task's row of the table. It depends on the arguments alone."""
    name, fitter, fold = task
    parts = splits.fold(ratings, fold, folds, seed, by)
    train, test = (splits.take(ratings, np.flatnonzero(rows)) for rows in parts)
    fit = fitter(train, seed=seed, progress=False)
    records = evaluation.records_of({name: fit})
    if fit.status == "interrupted":
        raise KeyboardInterrupt  # the fit took the Ctrl-C that was meant for the whole run
    record = records[name]
    pairs = locate(record, test)
    row = {"model": name, "fold": fold}
    if evaluation.predicting(records, test):
        levels = scoring.common_levels(records, test.values)
        scores = evaluation.score_ratings(record, pairs, test.values, levels)
        row |= scoring.average_errors(scores.error) | {"elpd": scores.log.sum()}
    else:
        protocol = protocol or ListProtocol()
    if protocol is not None:
        (lists,) = evaluation.list_table(records, test, protocol).to_dict("records")
        row |= {column: x for column, x in lists.items() if column not in ("ndcg_diff", "ndcg_dse")}
    return row | {"n": len(test), "n_cold": pairs.cold.sum(), "status": fit.status}


def _fitter(name: Hashable, model: Any) -> Callable[..., Fit]:
    fit = getattr(model, "fit", model)
    if isinstance(model, type) or not callable(fit):
        raise DataError(
            f"{name!r} must be a model that is not yet fitted, such as bmf.PMF(), or a function "
            "such as bmf.PMF().sample."
        )
    return fit
