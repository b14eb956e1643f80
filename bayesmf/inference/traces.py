"""The draws in a trace from ``pm.sample``, in the form that a fit holds."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.factors import FactorPredictor
from bayesmf.inference import labelling
from bayesmf.inference.plan import Draws
from bayesmf.inference.validation import some_rows
from bayesmf.model.declaration import CHECKSUM, checksum
from bayesmf.model.spec import Spec
from bayesmf.model.terms import ExtraScore, Score

_SWAPPED = "A fit predicts with its model's likelihood, so choose that with likelihood=."
_ROWS_TO_CHECK = 2000


def as_sampled(spec: Spec, trace: Any) -> Spec:
    """Return the spec with any hyperprior data and extra term that the trace was sampled with."""
    if not isinstance(trace, xr.DataTree) or "posterior" not in trace.children:
        raise DataError(
            f"Give what pm.sample returned, with a posterior, not this {type(trace).__name__}."
        )
    data = _arrays(trace, "constant_data") | _arrays(trace, "observed_data")
    own = {name: np.asarray(value) for name, (_, value) in spec.data.items()}
    own["rating"] = own["rating_data"]
    for name in {"rating", "user_index", "item_index"} & data.keys():
        if not np.array_equal(data[name], own[name]):
            raise DataError("The trace was sampled on other ratings. Give those that build() had.")
    observed = _arrays(trace, "observed_data")
    if data and observed.get("rating", np.empty(0, int)).dtype.kind != "f":
        raise DataError(f"The trace does not observe the rating that build() declared. {_SWAPPED}")
    found = data[CHECKSUM].item() if CHECKSUM in data else None
    if found not in (None, checksum(spec, extra=False), checksum(spec, extra=True)):
        raise DataError(
            "The trace is of a model with another rank, link, likelihood or prior. Call from_trace "
            "on the model whose build() was sampled."
        )
    if found is None:
        cause = "The trace has no constant_data from build(), so any added term may be left out."
        warn(cause, DataWarning, "Give the whole of what pm.sample returned.")
    spec = spec.with_data({x: data.get(x, own[x]).reshape(own[x].shape)[()] for x in own})
    if found == checksum(spec, extra=True) or "extra_score" in trace["posterior"]:
        return replace(spec, score=Score((*spec.score.terms, ExtraScore())))
    return spec


def draws_in(spec: Spec, trace: xr.DataTree) -> Draws:
    """Like `as_draws`, for a trace of the user's own, which does not name its likelihood."""
    draws, ratings = as_draws(spec, trace), spec.layout.ratings
    lacks_a_term = ExtraScore() in spec.score.terms and "extra_score" not in trace["posterior"]
    if lacks_a_term or not spec.score.has_levels:
        return draws
    rows = some_rows(ratings, _ROWS_TO_CHECK)
    pairs = Pairs.of(ratings, draws.predictor.columns)[rows]
    predicted = draws.predictor.mean(replace(pairs, columns={**pairs.columns, "obs": rows})).mean()
    # Under the model's own likelihood, its offset and biases take up any such gap.
    if abs(predicted - ratings.values[rows].mean()) > ratings._sd / 2:
        raise DataError(
            f"These draws predict a mean of {predicted:.3g} for ratings whose mean is "
            f"{ratings._mean:.3g}. Their chains have not settled, or had another likelihood. "
            f"{_SWAPPED}"
        )
    return draws


def as_draws(spec: Spec, trace: xr.DataTree) -> Draws:
    """Return the built-in variables in single precision, beside any others as they are."""
    posterior = trace["posterior"].to_dataset().drop_attrs()
    if (
        not all({"chain", "draw"} <= set(x.dims) for x in posterior.values())
        or not posterior.sizes["draw"]
    ):
        raise DataError("Every variable of the trace's posterior needs a chain and a draw.")
    posterior = posterior.transpose("chain", "draw", ...)
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    samples = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    fixed = _arrays(trace, "constant_data") | _arrays(
        trace, "observed_data"
    )  # by pm.do or pm.observe
    usual, draws = spec.start(np.random.default_rng(0)), {}
    for name, value in (usual | {"sigma": np.zeros(())}).items():
        if name in fixed:
            draws[name] = np.broadcast_to(fixed[name].reshape(value.shape), (*shape, *value.shape))
        elif name in posterior and posterior[name].shape[2:] == value.shape:
            draws[name] = posterior[name].to_numpy()
    if "sigma" in draws:  # it is what the ratings depend on, if the two differ
        draws["noise_precision"] = draws.pop("sigma") ** -2.0
    if missing := sorted(usual.keys() - draws.keys()):
        raise DataError(
            f"The trace lacks {', '.join(missing)}, or has them in other shapes. A fit needs every "
            "variable of the model, so leave var_names out of pm.sample."
        )
    single = {name: values.astype(np.float32) for name, values in draws.items()}
    built_in = labelling.predictor(spec, single)
    known = [name for name in posterior if name in built_in.posterior or str(name).endswith("__")]
    added = posterior.drop_vars(known).drop_vars(built_in.posterior.coords, errors="ignore")
    scalars = tuple(str(name) for name, x in added.items() if x.ndim == 2)
    description = replace(spec.description, reported=spec.description.reported + scalars)
    predictor = FactorPredictor(
        built_in.posterior.assign(added.data_vars),
        built_in.population.assign_attrs(description.to_dataset().attrs),
    )
    stats = (
        trace["sample_stats"].to_dataset().drop_attrs() if "sample_stats" in trace else xr.Dataset()
    )
    stats = stats.rename({"logp": "lp"} if "logp" in stats and "lp" not in stats else {})
    kept = [name for name, x in stats.items() if x.ndim == 2 and x.dtype.kind in "biuf"]
    return Draws(predictor, stats[kept].assign_coords(samples), finished=True)


def _arrays(trace: xr.DataTree, group: str) -> dict[str, np.ndarray]:
    variables = trace[group].data_vars if group in trace.children else {}
    return {str(name): x.to_numpy() for name, x in variables.items()}
