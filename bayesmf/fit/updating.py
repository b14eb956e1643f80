"""Fit a record's model again: with more ratings, without some ids, or for more draws."""

from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings, ids, splits
from bayesmf.data.feedback import check_varied, has_values
from bayesmf.data.levels import bounds_of
from bayesmf.errors import DataError
from bayesmf.fit.entries import with_entries
from bayesmf.fit.fold_in import new_entries
from bayesmf.fit.predictors import BlendPredictor
from bayesmf.fit.record import STATE, Record
from bayesmf.fit.top import look_up_known
from bayesmf.model.blocks import SIDES, Side

TUNE = {0.05: 10, 0.5: 150}
"""A posterior's ``tune``, by the share of its ratings that are new. After many, its priors need
tuning as a first fit's do."""

TOLERANCE = {0.05: 0.05, 0.1: 0.025, 0.25: 0.01}
"""A point fit's ``tol``, by the share of its ratings that are new. After a few, a warm start is so
near the optimum that less would gain nothing. After many, weak factors need a first fit's."""

AFTER_A_CHOICE = 0.03
"""The most ``tol`` when ``"auto"`` chooses again, since another likelihood moves the optimum."""

type Options = dict[str, Any]


def warm(model: Any, method: str, last: xr.Dataset | None, train: Ratings, **options: Any) -> Any:
    """Call a model's ``fit`` or ``sample``, from an earlier fit's ``last`` values if it can."""
    if hasattr(model, "_warm"):
        return model._warm(method, last, train, **options)
    return getattr(model, method)(train, **options)


def without_state(record: Record) -> Record:
    """Return a record that cannot be resumed, since its draws will no longer be the sampler's."""
    return replace(record, groups={name: x for name, x in record.groups.items() if name != STATE})


def resume(record: Record, draws: int, checkpoint: Any, progress: bool | None) -> Any:
    if STATE not in record.groups:
        cure = "Update this fit" if record.totals is None else "Sample on the cluster again"
        raise DataError(
            "Only a posterior from the Gibbs sampler can be resumed, and only until ratings or ids "
            f"are added. {cure} instead."
        )
    return record.recipe.make()._resume(record, draws, checkpoint, progress)


def update(record: Record, ratings: Any, withheld: Any, options: Options) -> Record:
    model = _model_to_refit(record, "with the new ratings")
    train, predictor = record.train, record.factor_model
    automatic, is_outgrown = record.automatic, False
    unlearned = len(train) - record.learned_item_counts().sum()  # those that were folded in
    if ratings is not None or withheld is not None:
        users, items, new = new_entries(record, ratings, withheld, True, may_change=bool(automatic))
        train, unlearned = replace(train, items=items), unlearned + len(new.values)
        train = with_entries(train, users, new)
        if automatic and predictor is not None:
            is_outgrown = (
                len(predictor.likelihood.impossible(new.values[~np.isnan(new.values)])) > 0
            )
    tol, tune = (
        float(np.interp(unlearned / len(train), [*x], [*x.values()])) for x in (TOLERANCE, TUNE)
    )
    if automatic and (is_outgrown or len(train) >= automatic.until):
        model, automatic, tol = automatic.recipe.make(), None, min(tol, AFTER_A_CHOICE)
    last = None if predictor is None else predictor.posterior.isel(draw=-1, drop=True)
    if predictor is not None and not predictor.likelihood.is_conjugate:
        tune *= 2  # Metropolis steps are short, and a new row may have far to go
    usual: Options = {"tune": round(tune)} if record.is_posterior else {}
    if record.method in ("map", "variational EM") and hasattr(model, "_warm"):
        usual = {"tol": tol}
    fresh = _refitted(record, model, replace(train), last, usual, options)
    return replace(fresh, automatic=automatic or fresh.automatic)


def _model_to_refit(record: Record, change: str, *, as_asked: bool = False) -> Any:
    """Return the model to fit again, or say how to make the change to a fit that cannot be."""
    if record.totals is not None:
        raise DataError(
            f"This fit keeps only a sample of its ratings. Fit them on a cluster again, {change}."
        )
    if record.method == "pm.sample":
        raise DataError(f"This fit is of your own PyMC model. Build and sample it again, {change}.")
    if isinstance(record.predictor, BlendPredictor):
        raise DataError(
            "A blend keeps neither its members' models nor its validation ratings. "
            f"Fit and blend the members again, {change}."
        )
    return (record.automatic if as_asked and record.automatic else record).recipe.make()


def _refitted(
    record: Record, model: Any, train: Ratings, last: Any, usual: Options, options: Options
) -> Record:
    """Return a point fit for a point fit, and for a posterior one of the same size."""
    method = "fit"
    if record.is_posterior and (predictor := record.factor_model):
        method, sizes = "sample", predictor.posterior.sizes
        size: Options = {"chains": sizes["chain"], "draws": sizes["draw"]}
        if STATE in record.groups:  # a run that was interrupted is smaller than was asked
            plan = record.groups[STATE].attrs
            size = {"chains": int(plan["chains"]), "draws": int(plan["draws"] // plan["thin"])}
        if record.hyperparameters == "sampled":
            size["hyperparameters"] = "sampled"
        usual = size | usual
    elif unused := sorted(options.keys() & {"draws", "tune", "thin", "chains", "hyperparameters"}):
        raise DataError(f"This is a point fit, so {unused[0]} has no use. Leave it out.")
    _check_names(getattr(model, method), options)
    return warm(model, method, last, train, **usual | options)._record


def _check_names(method: Any, options: Options) -> None:
    parameters = signature(method).parameters
    passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for name in sorted(options.keys() - parameters.keys()):
        if name.endswith("_features"):
            raise DataError(f"Give {name} to fold_in, and then update the fit that it returns.")
        if not passes_on:
            raise DataError(
                f"The options are those of {method.__name__}, and {name} is not one. "
                "To change the model, fit a new one to this fit's ratings."
            )


def without(record: Record, users: Any, items: Any, options: Options) -> Record:
    """Fit afresh to what is left.

    Cutting rows out would not do. Totals and associations would still count them, and the other
    rows' distance from their optimum would give their ratings away. So would a warm start.
    """
    if users is None and items is None:
        raise DataError("Give the users or the items to take out.")
    model = _model_to_refit(record, "without those ids", as_asked=True)
    train, gone = replace(record.train), {}
    for side, given in zip(SIDES, (users, items), strict=True):
        known = getattr(train, f"{side}s")
        gone[side] = np.zeros(len(known), bool)
        gone[side][look_up_known(record, [] if given is None else given, side)[1]] = True
    return _refitted(record, model, _rest(train, gone), None, _run_of(record, options), options)


def _run_of(record: Record, options: Options) -> Options:
    """Return the options of a run as long as the record's. A cold start needs the whole warm-up."""
    if record.method == "nuts":
        return {"sampler": "nuts"}
    if STATE not in record.groups or "draws" in options:
        return {}
    facts = record.groups[STATE].attrs
    return {"draws": int(facts["draws"]), "thin": int(facts["thin"])}


def _rest(train: Ratings, gone: dict[str, np.ndarray]) -> Ratings:
    """Return the ratings as they would have been read, had these ids never been there."""
    rated = ~(gone["user"][train.user_index] | gone["item"][train.item_index])
    held = ~(gone["user"][train.withheld_user_index] | gone["item"][train.withheld_item_index])
    if not rated.any():
        raise DataError("That would leave the model with no ratings.")
    rest = replace(
        splits.take(train, np.flatnonzero(rated), compact=False),
        withheld_user_index=train.withheld_user_index[held],
        withheld_item_index=train.withheld_item_index[held],
    )
    changes: dict[str, Any] = {
        "context": {name: x for name, x in rest.context.items() if pd.notna(x).any()}
    }
    if has_values(train):
        check_varied(rest.values)
        if tuple(train.scale) == _ends(train):  # as it is when it was inferred
            ends = _ends(rest)
            changes |= {"scale": ends, "_bounds": train._bounds and bounds_of(rest.values, ends)}
    numbering: list[Any] = []
    for side in SIDES:
        before, after = Side(side, train), Side(side, rest)
        # An id that only their pairs made known goes too. One that never had a pair stays.
        idle = (before.history_counts == 0) & ~gone[side]
        if (table := train._features(side)) is not None:
            table = table[ids.locate(before.ids[gone[side]], table.index) < 0]
            table = table.dropna(axis=1, how="all")
            changes[f"{side}_features"] = table if len(table.columns) else None
            idle &= ids.locate(table.index, before.ids) < 0  # the fit adds these from the table
        stays = idle | (after.history_counts > 0)
        numbering += before.ids[stays], np.cumsum(stays, dtype=np.int32) - 1
    return splits.renumber(replace(rest, **changes), *numbering)


def _ends(ratings: Ratings) -> tuple[float, float]:
    return float(ratings.values.min()), float(ratings.values.max())
