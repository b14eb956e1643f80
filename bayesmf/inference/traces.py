"""Draws from PyMC's own samplers, be it our run of NUTS or the user's, and their log prior."""

from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from threading import Event
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, FitError, warn
from bayesmf.fit.factors import FactorPredictor
from bayesmf.inference.holdout import some_rows
from bayesmf.inference.objective import INTERPRETED, Transforms
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import dispersed, start
from bayesmf.model.blocks import SIDES
from bayesmf.model.declaration import CHECKSUM, build, checksum
from bayesmf.model.likelihoods.noise import Noise
from bayesmf.model.model import Model
from bayesmf.model.terms import ExtraScore
from bayesmf.runtime import memory
from bayesmf.runtime.progress import deferred_interrupt

_SWAPPED = "A fit predicts with its model's likelihood, so choose that with likelihood=."
_ROWS_TO_CHECK = 2000


def run_nuts(model: Model, plan: Plan, rng: np.random.Generator, label: str) -> Draws:
    """Sample through nutpie if it is installed, and otherwise through PyMC."""
    # Both hold every iteration in double precision until the end, and then copy them.
    memory.room_for(
        20 * model.entries * plan.chains * (plan.tune + plan.draws),
        "NUTS, which thins only once it has finished,",
        "Use sampler='gibbs', or fewer draws.",
    )
    rough = start(model, rng)
    nutpie = find_spec("nutpie") is not None
    # nutpie takes one start, and scatters the chains around it itself.
    starts = rough if nutpie else [dispersed(model, rough, rng) for _ in range(plan.chains)]
    with nullcontext(Event()) if nutpie else deferred_interrupt() as pressed:

        def stop(**_: object) -> None:
            if pressed.is_set():  # PyMC ends only the chain under way, so each one must be told
                raise KeyboardInterrupt

        try:
            trace = pm.sample(
                plan.draws,
                tune=plan.tune,
                chains=plan.chains,
                cores=None if nutpie else 1,  # PyMC would fork, which is unsafe beside threads
                initvals=starts,
                nuts_sampler="nutpie" if nutpie else "pymc",
                random_seed=rng,
                model=build(model),
                callback=None if nutpie else stop,
                compute_convergence_checks=False,
                quiet=plan.progress is False,
            )
        except ValueError:
            if not pressed.is_set():
                raise
            trace = None
    if trace is None or not (made := trace["posterior"].sizes["draw"]):
        raise FitError("NUTS was interrupted in its warm-up, so there are no draws.")
    kept = trace.isel(draw=slice(min(plan.thin, made) - 1, None, plan.thin), missing_dims="ignore")
    finished = made == plan.draws and trace["posterior"].sizes["chain"] == plan.chains
    return as_draws(model, kept)._replace(finished=finished)


def as_sampled(model: Model, trace: Any) -> Model:
    """Return the model with any hyperprior data and extra term that the trace was sampled with."""
    if not isinstance(trace, xr.DataTree) or "posterior" not in trace.children:
        raise DataError(
            f"Give what pm.sample returned, with a posterior, not this {type(trace).__name__}."
        )
    data = _arrays(trace, "constant_data") | _arrays(trace, "observed_data")
    own = {name: np.asarray(value) for name, (_, value) in model.data.items()}
    own["rating"] = own["rating_data"]
    for name in {"rating", "user_index", "item_index"} & data.keys():
        if not np.array_equal(data[name], own[name]):
            raise DataError("The trace was sampled on other ratings. Give those that build() had.")
    observed = _arrays(trace, "observed_data")
    if data and (
        "rating" not in observed
        or (observed["rating"].dtype.kind != "f") != model.likelihood.is_discrete
    ):
        raise DataError(f"The trace does not observe the rating that build() declared. {_SWAPPED}")
    found = data[CHECKSUM].item() if CHECKSUM in data else None
    if found not in (None, checksum(model, extra=False), checksum(model, extra=True)):
        raise DataError(
            "The trace is of a model with another rank, link, likelihood or prior. Call from_trace "
            "on the model whose build() was sampled."
        )
    if found is None:
        cause = "The trace has no constant_data from build(), so any added term may be left out."
        warn(cause, DataWarning, "Give the whole of what pm.sample returned.")
    model = model.after_set_data({x: data.get(x, own[x]).reshape(own[x].shape)[()] for x in own})
    if found == checksum(model, extra=True) or "extra_score" in trace["posterior"]:
        return replace(model, terms=(*model.terms, ExtraScore()))
    return model


def draws_in(model: Model, trace: xr.DataTree) -> Draws:
    """Like `as_draws`, for a trace of the user's own, which does not name its likelihood."""
    draws, ratings = as_draws(model, trace), model.ratings
    lacks_a_term = "extra_score" in model.score.columns and "extra_score" not in trace["posterior"]
    if lacks_a_term or not model.score.has_intercepts:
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


def as_draws(model: Model, trace: xr.DataTree) -> Draws:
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
    usual, draws = model.start(), {}
    for name, value in (
        usual | {"sigma": np.zeros(())} if model.likelihood.noise else usual
    ).items():
        if name in fixed:
            draws[name] = np.broadcast_to(fixed[name].reshape(value.shape), (*shape, *value.shape))
        elif name in posterior and posterior[name].shape[2:] == value.shape:
            draws[name] = posterior[name].to_numpy()
    if (
        "sigma" in draws.keys() - usual.keys()
    ):  # it is what the ratings depend on, if the two differ
        draws["noise_precision"] = draws.pop("sigma") ** -2.0
    if missing := sorted(usual.keys() - draws.keys()):
        raise DataError(
            f"The trace lacks {', '.join(missing)}, or has them in other shapes. A fit needs every "
            "variable of the model, so leave var_names out of pm.sample."
        )
    single = {name: values.astype(np.float32) for name, values in draws.items()}
    built_in = FactorPredictor.from_draws(model, single)
    known = [name for name in posterior if name in built_in.posterior or str(name).endswith("__")]
    added = posterior.drop_vars(known).drop_vars(built_in.posterior.coords, errors="ignore")
    scalars = tuple(str(name) for name, x in added.items() if x.ndim == 2)
    predictor = FactorPredictor(
        replace(built_in.model, reported=scalars),
        built_in.posterior.assign(added.data_vars),
        built_in.population,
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


def log_prior(model: Model, posterior: xr.Dataset) -> xr.Dataset:
    """Return each draw's log density under each prior that a user could have chosen otherwise.

    Rows whose prior is learned are left out, as power-scaling wants: theirs is part of the model's
    structure, and scaling it would only be undone by its own parameters.
    """
    declared = build(model)
    variances = {f"{block.name}_variance" for block in model.blocks}
    if added := sorted(map(str, posterior.keys() - declared.named_vars.keys() - variances)):
        raise DataError(
            f"The fit does not know the prior of {added[0]}. Call pm.stats.compute_log_prior on "
            "the trace before from_trace."
        )
    learned = {name for name, prior in model.prior_of.items() if prior.variables}
    top = [rv for rv in declared.free_RVs if rv.name not in learned | set(map(Noise.weight, SIDES))]
    sums = [each.sum() for each in declared.logp(top, jacobian=False, sum=False)]
    density = declared.compile_fn(
        sums, inputs=declared.value_vars, on_unused_input="ignore", mode=INTERPRETED
    )
    transforms = Transforms(declared, [rv.name for rv in declared.free_RVs])
    arrays = {name: posterior[name].to_numpy() for name in transforms.value_names}
    values = np.empty((posterior.sizes["chain"], posterior.sizes["draw"], len(top)))
    for at in np.ndindex(values.shape[:2]):
        state = {name: np.array(x[at], float) for name, x in arrays.items()}
        values[at] = density(transforms.to_point(state))
    variables = {rv.name: (("chain", "draw"), values[..., k]) for k, rv in enumerate(top)}
    return xr.Dataset(variables, {dim: posterior[dim] for dim in ("chain", "draw")})
