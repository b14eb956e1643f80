"""Fit a record's model again, to its ratings and more, starting from where it stands."""

from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

import xarray as xr

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.fit.fold_in.arrivals import arrivals
from bayesmf.fit.fold_in.merging import Entries, merged
from bayesmf.fit.recipe import model_from
from bayesmf.fit.record import Record

TUNE = 10
"""The sweeps of warm-up that a chain needs to take up new ratings."""

TOLERANCE = 0.05
"""A point fit's ``tol``. A warm start is so near the optimum that less would gain nothing."""

STATE = "sampler_state"
"""The group from which a Gibbs run can go on."""


class WarmStart(NamedTuple):
    """What a model's ``fit`` or ``sample`` is given in place of ratings, if it can start warm.

    ``last`` holds an earlier fit's variables, with one value for each of its chains.
    """

    train: Ratings
    last: xr.Dataset


def packed(model: Any, train: Ratings, last: xr.Dataset | None) -> Ratings | WarmStart:
    """Return what to give a model, so that it starts from ``last`` if it can."""
    return (
        WarmStart(train, last)
        if last is not None and getattr(model, "_starts_warm", False)
        else train
    )


def unpacked(given: Any) -> tuple[Any, xr.Dataset | None]:
    """Return the ratings that a model was given, and any values to start from."""
    return given if isinstance(given, WarmStart) else (given, None)


def without_state(record: Record) -> Record:
    """Return a record that cannot be resumed, since its draws will no longer be the sampler's."""
    return replace(record, groups={name: x for name, x in record.groups.items() if name != STATE})


def resume(record: Record, draws: int, checkpoint: Any, progress: bool | None) -> Any:
    if STATE not in record.groups:
        cure = "Update this fit" if record.totals is None else "Sample on the cluster again"
        raise DataError(
            "Only a posterior from the Gibbs sampler can be resumed, and only until ratings or ids "
            f"are added or taken out. {cure} instead."
        )
    return model_from(record.model)._resume(record, draws, checkpoint, progress)


def update(record: Record, ratings: Any, withheld: Any, options: dict[str, Any]) -> Any:
    if record.totals is not None:
        raise DataError("This fit keeps only a sample of its ratings. Fit them on a cluster again.")
    if record.method == "pm.sample":
        raise DataError("This fit is of your own PyMC model. Build and sample that again.")
    model, train, predictor = model_from(record.model), record.train, record.factor_model
    if ratings is not None or withheld is not None:
        users, items, new = arrivals(record, ratings, withheld, new_items=True)
        train = replace(train, items=items)
        train = merged(
            train, new.users, new.then(Entries.of(train, new.users)).ratings(train, users)
        )
    last = None if predictor is None else predictor.posterior.isel(draw=-1, drop=True)
    given = packed(model, replace(train), last)
    if not record.is_posterior or predictor is None:
        if unused := sorted(options.keys() & {"draws", "tune", "thin", "chains"}):
            raise DataError(f"This is a point fit, so {unused[0]} has no use. Leave it out.")
        is_optimised = record.method in ("map", "variational EM") and isinstance(given, WarmStart)
        _check_names(model.fit, options)
        return model.fit(given, **({"tol": TOLERANCE} if is_optimised else {}) | options)
    _check_names(model.sample, options)
    sizes = predictor.posterior.sizes
    return model.sample(
        given, **{"chains": sizes["chain"], "draws": sizes["draw"], "tune": TUNE} | options
    )


def _check_names(method: Any, options: dict[str, Any]) -> None:
    parameters = signature(method).parameters
    passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for name in sorted(options.keys() - parameters.keys()):
        if name.endswith("_features"):
            raise DataError(f"Give {name} to fold_in, and then update the fit that it returns.")
        if not passes_on:
            raise DataError(
                f"update takes the options of {method.__name__}, and {name} is not one. "
                "To change the model, fit a new one to this fit's ratings."
            )
