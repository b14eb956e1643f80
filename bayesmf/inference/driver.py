"""The steps of any fit of a PMF model: select its form, run an engine, and check the result.

A ``preset`` is one of the public models. Its ``_model`` states it for some ratings.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import Units, standardised
from bayesmf.distributed import refuse
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import components, newcomers
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.record import STATE, Automatic, Recipe, Record, Status
from bayesmf.fit.report import how_sampled, needs_more
from bayesmf.inference import baseline, selection, traces
from bayesmf.inference.baseline import FittedBiases
from bayesmf.inference.em import Adapt
from bayesmf.inference.expected_error import LeftOut, with_expected_error
from bayesmf.inference.gibbs.chains import run_gibbs
from bayesmf.inference.holdout import FEWEST_RATINGS, MARGIN, Excess, Residuals, Trial, set_aside
from bayesmf.inference.plan import Checkpoint, Draws, Plan, run_digest
from bayesmf.inference.point import Settings, fit_point, lacks_factors
from bayesmf.inference.start import resumed
from bayesmf.inference.training import Outcome, explain
from bayesmf.kernels.groups import group
from bayesmf.model.model import Model
from bayesmf.model.priors.base import Prior
from bayesmf.runtime import options
from bayesmf.runtime.progress import fitting
from bayesmf.runtime.threads import blocks

GROWTH = 1.25
"""An update chooses the likelihood again once there are so many times the ratings."""

_SELECTING = Plan(draws=30, tune=30, chains=1, thin=1, progress=None)
_CHECKING = Plan(draws=24, tune=16, chains=1, thin=1, progress=None, tuning=0)
_RANKING = Plan(draws=8, tune=12, chains=1, thin=1, progress=None)
_USUAL_RANK = 30
_METROPOLIS_THIN = 4
"""Rows move slowly by Metropolis steps. Unthinned, a check's two halves would share their error."""

_CAUTION = {False: 0.1, True: 0.25}
"""How much of what leaving out adds to the training error may have been missed, given factors.
It is more if the priors adapt, since they too have seen the rating that is left out."""

_MOST_INFLATION = 1.4
"""If leaving out multiplies the training RMSE by more, one Newton step is too short to trust."""

_MOST_FOR_A_POSTERIOR = 20_000
_FEWEST_DRAWS = 100
"""A run with fewer is a rehearsal, and has too few for `Fit.diagnose` to pass it."""


class Selected(NamedTuple):
    """A preset with nothing left to choose, what to say of that, and how to choose again.

    The engines fit ``train``, which is the ``given`` ratings standardised from any ``units``.
    """

    preset: Any
    given: Ratings
    train: Ratings
    units: Units | None
    choice: str = ""
    automatic: Automatic | None = None

    @classmethod
    def of(cls, preset: Any, given: Ratings, units: Units | None) -> Self:
        return cls(preset, given, standardised(given, units), units)

    def restored(self, record: Record) -> Record:
        return record.in_units(self.units, self.given)


def select(
    preset: Any, given: Ratings, settings: Settings | None = None, progress: bool | None = None
) -> Selected:
    """Settle the units and any ``"auto"``, for a point fit with these settings or a posterior."""
    likelihood = getattr(preset, "likelihood", "normal")
    units = Units.of(given) if likelihood in ("auto", "normal", "student") else None
    if units is not None and isinstance(given, ShardedRatings):
        refuse("Giving each item its own units", "Standardise each item's values first.")
    if likelihood != "auto":
        return Selected.of(preset, given, units)
    selected, label = Selected.of(preset, given, units), "Choosing a likelihood"
    train, is_sampled_on_shards = selected.train, not settings and isinstance(given, ShardedRatings)
    allowed = preset._likelihoods(conjugate=is_sampled_on_shards or given.weights is not None)
    names, fact = selection.shortlist(train, allowed, posterior=not settings)
    forms = [preset._form(x, selection.noise_for(train, x, posterior=not settings)) for x in names]

    def trial_of(form: selection.Form, rng: np.random.Generator) -> Trial:
        small = replace(preset, rank=min(preset.rank, selection.RANK), **form)
        if settings is None:
            plan = replace(_SELECTING, progress=progress)
            return lambda kept, x: _short_chain(small, plan, None, rng, label, kept).predictive(x)
        # Joint adaptation is no good without validation ratings, and these are for judging.
        rough = replace(settings, optimizer="lbfgs", max_iter=60, tol=0.03)
        return partial(_point_trial, small, preset._adapt and "marginal", rough, rng, label)

    with fitting:
        form, trials = selection.select(train, forms, trial_of)
    return selected._replace(
        preset=replace(preset, **form),
        choice=f"It chose {selection.named(form)}: {fact}{trials}.",
        automatic=Automatic(Recipe.of(preset), int(GROWTH * len(train))),
    )


def by_user(ratings: Ratings) -> Ratings:
    """Return the ratings in order of user, in which every pass over them is quickest."""
    users = ratings._local.user_index
    if np.all(users[1:] >= users[:-1]):
        return ratings
    order = group(users, ratings.item_index, len(ratings.users)).positions
    return splits.take(ratings, order, compact=False)


def _model_of_part(preset: Any, ratings: Ratings) -> Model:
    """Any warning has been given for the whole."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return preset._model(by_user(ratings))


def _point_trial(
    preset: Any, adapt: Adapt, settings: Settings, rng: Any, label: str, kept: Ratings, pairs: Pairs
) -> list[np.ndarray]:
    outcome, _ = fit_point(_model_of_part(preset, kept), adapt, None, settings, rng, label)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    return [outcome.value.mean(pairs)]


def _short_chain(preset: Any, plan: Plan, last: Any, rng: Any, label: str, kept: Ratings) -> Any:
    draws = run_gibbs(_model_of_part(preset, kept), plan, rng, label, last=last)
    if not draws.finished:
        raise KeyboardInterrupt
    return draws.predictor


def _chain_trial(chain: Callable[[Ratings], Any], kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
    predictor = chain(kept)
    each = (predictor.predictive(pairs[at]).expected for at in blocks(len(pairs), 1 << 14))
    return list(
        np.hstack([[half.mean(0, dtype=float) for half in np.array_split(x, 2)] for x in each])
    )


def fit(
    given: Any,
    train: Ratings,
    last: xr.Dataset | None,
    seed: int | None,
    validation: Any,
    settings: Settings,
) -> Fit:
    """Find a point estimate, starting from any ``last`` values of an earlier fit."""
    rng, selected = options.generator(seed), select(given, train, settings)
    preset, train = selected.preset, selected.train
    whole, label, adapt = preset._model(train), type(preset).__name__, preset._adapt
    fitted, held = set_aside(train, validation, rng, selected.units, whole.score.columns)
    model = whole.on(by_user(train)) if fitted is train else _model_of_part(preset, fitted)
    newcomers.check_room(train, preset.rank + 2)
    groups = _constant_groups(whole) | (held.groups if held else {})

    def attempt(settings: Settings, reason: str) -> tuple[Record, bool]:
        # An earlier fit has seen any ratings set aside.
        warm = None if last is None or held else resumed(model, last, 0, rng)
        outcome, left_out = fit_point(model, adapt, held, settings, rng, label, warm)
        has_factors = not lacks_factors(model, outcome.value.values)
        status, message = _ending(outcome, has_factors, reason, preset._cures_of_collapse)
        record = Record(
            predictor=outcome.value,
            train=train,
            recipe=Recipe.of(preset),
            automatic=selected.automatic,
            method="variational EM" if adapt == "marginal" else "map",
            status=status,
            message=f"{message} {selected.choice}".strip(),
            history=outcome.history,
            groups=groups,
        )
        if held is None:
            trial = partial(_point_trial, preset, adapt, settings, rng, f"Checking {label}")
            return _checked_point(
                record, left_out, has_factors, bool(adapt), trial, rng
            ), has_factors
        residuals = held.residuals(fitted, [record.predictor.mean(held.pairs)])
        record = with_expected_error(record, residuals)
        if preset._has_prior and baseline.applies(record):  # one without is itself a baseline
            record = baseline.judged(record, baseline.excess_on(held, fitted, residuals))
        return record, has_factors

    # Only a model that learns the size of its factors may decide to have none.
    may_drop = adapt == "marginal" and model.score.has_intercepts and not preset._cures_of_collapse
    with fitting:
        record, has_factors = attempt(settings, "it found no tastes beyond the averages")
        # Under a wrong likelihood, the bound prefers factors that fit a few extreme ratings.
        if (loss := record.excess_error) and has_factors and may_drop:
            reason = "with them it predicted held-out ratings worse than the averages do"
            bare, _ = attempt(replace(settings, factors=False), reason)
            if bare.status == "interrupted":
                note = "The fit is whole, but a second one without factors was interrupted."
                record = replace(record, status=bare.status, message=f"{record.message} {note}")
            elif (bare.excess_error or 0) < loss:
                record = bare
    return _finished(selected.restored(record))


def _ending(
    outcome: Outcome[Any], has_factors: bool, reason: str, cures: list[str]
) -> tuple[Status, str]:
    """Say how a fit ended. To have no factors is a fault only if an option forced that."""
    if outcome.status == "interrupted" or (has_factors and outcome.status != "collapsed"):
        return outcome.status, explain(outcome)
    if cures:
        collapsed = explain(outcome._replace(status="collapsed"))
        return "collapsed", f"{collapsed} To keep them, {' or '.join(cures)}."
    if outcome.status == "max_iter":
        return outcome.status, explain(outcome)
    return outcome.status, f"{explain(outcome)} It has no factors, since {reason}."


def _checked_point(
    record: Record, left_out: LeftOut, has_factors: bool, adapts: bool, trial: Trial, rng: Any
) -> Record:
    """Judge a point fit by its leave-one-out errors or, if those leave a doubt, by trials."""
    assert record.factor_model is not None
    ratings, sample = left_out.model.ratings, left_out.sample(record.factor_model)
    residuals = Residuals.of(ratings, sample.pairs, [sample.errors], less=1)
    if isinstance(ratings, ShardedRatings) and not left_out.model.likelihood.is_bounded:
        # The training error of all shards shows how typical the client's sample of them is.
        own = ratings._local.values[sample.rows] - record.predictor.mean(sample.pairs)
        correction = record.history["train_rmse"].iloc[-1] / np.sqrt(np.mean(own**2))
        return with_expected_error(record, residuals, correction * residuals.rmse)
    if isinstance(ratings, ShardedRatings) or len(ratings) < FEWEST_RATINGS:
        return with_expected_error(record, residuals)
    biases = FittedBiases.of(ratings)
    theirs = biases.left_out(sample.rows) ** 2
    excess, in_sample = (Excess.of(x**2, theirs) for x in (sample.errors, sample.fitted))
    doubt = _CAUTION[adapts] * (excess.share - in_sample.share) * has_factors
    if has_factors and 1 + excess.share > _MOST_INFLATION * (1 + in_sample.share):
        doubt = np.inf
    if baseline.applies(record) and excess.share + excess.se + doubt > MARGIN:
        record, found = baseline.checked(record, trial, rng)
        excess, residuals = found or (excess, residuals)
    return with_expected_error(record, residuals, biases.rmse_at(excess))


def sample(
    given: Any,
    train: Ratings,
    last: xr.Dataset | None,
    seed: int | None,
    sampler: str,
    plan: Plan,
    file: Checkpoint | None,
    call: tuple[object, ...],
) -> Fit:
    """Sample the posterior. ``call`` stands for the options in a checkpoint's `run_digest`."""
    rng, selected = options.generator(seed), select(given, train, progress=plan.progress)
    run = run_digest(train, repr(Recipe.of(selected.preset)), seed, *call)
    earlier = file.earlier(run, given.likelihood) if file else None
    if plan.tuning and plan.growth > 1 and last is None:
        selected = _without_idle_factors(selected, given, plan, earlier)
    if earlier:
        plan = Plan.of(earlier, plan.progress)
    whole = _model_in(earlier, selected.preset, selected.train)
    return _sampled(selected, whole, plan, rng, sampler, run, file, last=last, earlier=earlier)


def _without_idle_factors(
    selected: Selected, given: Any, plan: Plan, earlier: Record | None
) -> Selected:
    """Lower a high rank to what a few sweeps show that the ratings can use."""
    preset, rng = selected.preset, np.random.default_rng(0)
    if preset.rank <= _USUAL_RANK or not preset._adapt:
        return selected
    if earlier is not None and earlier.factor_model is not None:
        rank = earlier.factor_model.rank
    else:
        model, label = _model_of_part(preset, selected.train), "Choosing a rank"
        with fitting:
            draws = run_gibbs(model, replace(_RANKING, progress=plan.progress), rng, label)
            if not draws.finished:
                raise KeyboardInterrupt
            used = components.in_use(_posterior(selected, model, draws, "gibbs", {}))
        rank = _USUAL_RANK + 16 * max(-((_USUAL_RANK - used) // 16), 0)  # kernels take 16 at once
    if rank >= preset.rank:
        return selected
    automatic, said = selected.automatic, f"It kept {rank} of {preset.rank} factors."
    return selected._replace(
        preset=replace(preset, rank=rank),
        choice=f"{selected.choice} {said} The ratings say nothing of the others.".strip(),
        automatic=automatic and automatic._replace(recipe=Recipe.of(replace(given, rank=rank))),
    )


def resume(
    preset: Any, record: Record, draws: int, file: Checkpoint | None, progress: bool | None
) -> Fit:
    facts, plan = record.groups[STATE].attrs, Plan.of(record, progress).extended(draws)
    if not draws and plan.growth == 1 and facts["sweeps"] == plan.sweeps:
        warn("This run has ended, so it is unchanged.", DataWarning, "Pass {draws} for more.")
        return Fit(record)
    if file:
        file.earlier(facts["run"], preset.likelihood)
    if record.totals is not None and record.sharded is None:
        raise DataError(
            "This run's ratings were on a cluster, and a saved fit does not reach them. To go "
            "on from a checkpoint, make the same call of sample again."
        )
    train = record.train  # less the ids that only have features, which were added after the run
    train = record.sharded or replace(
        train, users=train.users[: facts["users"]], items=train.items[: facts["items"]]
    )
    selected = Selected.of(preset, train, record.units)
    selected = selected._replace(choice=facts["choice"], automatic=record.automatic)
    model, rng = _model_in(record, preset, selected.train), np.random.default_rng(0)
    return _sampled(selected, model, plan, rng, "gibbs", facts["run"], file, earlier=record)


def _model_in(record: Record | None, preset: Any, train: Ratings) -> Model:
    """Return any fit's model on its ratings. Formats 1 and 2 left the priors to their preset."""
    if record is None or record.factor_model is None:
        return preset._model(train)
    saved = record.factor_model.model
    if any(prior.kind != "unstated" for prior in saved.priors):
        return saved.on(train)
    model, data = preset._model(train), record.groups.get("constant_data", xr.Dataset())
    noise = replace(model.likelihood.noise, least_shape=1.5)
    sized = {"sd": model.likelihood.sd, "centre": model.likelihood.centre, "noise": noise}
    model = replace(model, likelihood=replace(saved.likelihood, **sized))
    model = model.mapped(lambda x: replace(x, mean_weight=2.0) if isinstance(x, Prior) else x)
    return model.after_set_data({str(name): x.to_numpy()[()] for name, x in data.items()})


def _sampled(
    selected: Selected,
    whole: Model,
    plan: Plan,
    rng: np.random.Generator,
    sampler: str,
    run: str,
    file: Checkpoint | None,
    **start: Any,
) -> Fit:
    model, label = whole.on(by_user(whole.ratings)), type(selected.preset).__name__
    if plan.tuning and not model.hyperparameters:
        plan = replace(plan, tuning=0)  # each chain may as well have its own warm-up
    newcomers.check_room(whole.ratings, (model.score.rank + 2) * plan.chains * plan.kept)

    def recorded(draws: Draws) -> Record:
        state = draws.state and draws.state.assign_attrs(choice=selected.choice, run=run)
        return _posterior(selected, whole, draws, sampler, {STATE: state} if state else {})

    def watch(so_far: Callable[[], Draws]) -> None:
        if file:
            file.save_if_due(lambda: selected.restored(recorded(so_far())))

    with fitting:
        if sampler == "nuts":
            draws = traces.run_nuts(model, plan, rng, label)
        else:
            draws = run_gibbs(
                model,
                plan,
                rng,
                label,
                needs_more=lambda x: needs_more(recorded(x)),
                watcher=watch,
                **start,
            )
        record = _checked_posterior(recorded(draws), selected, model, plan, rng)
    return _finished(selected.restored(record), file)


def _checked_posterior(
    record: Record, selected: Selected, model: Model, plan: Plan, rng: Any
) -> Record:
    """Judge a posterior by short chains, which have at most a fifth of its sweeps between them.

    Each holds the posterior's priors, so it needs little warm-up. Its rows start from zero, since
    the posterior's have seen the ratings that it is judged on.
    """
    if not baseline.applies(record) or plan.chains * plan.kept < _FEWEST_DRAWS:
        return record
    assert record.factor_model is not None
    last = record.factor_model.posterior.isel(draw=-1, drop=True)
    label = f"Checking {type(selected.preset).__name__}"
    last = last[[name for name, x in last.items() if name in model.hyperparameters or x.ndim == 1]]
    short = replace(_CHECKING, progress=plan.progress, client=plan.client)
    if not model.likelihood.is_conjugate:
        short = replace(short, draws=short.draws * _METROPOLIS_THIN, thin=_METROPOLIS_THIN)
    trial = partial(_chain_trial, partial(_short_chain, selected.preset, short, last, rng, label))
    plan = Plan.of(record, None) if STATE in record.groups else plan
    made = plan.chains * plan.sweeps - (plan.chains - 1) * (plan.tuning or 0)
    most = min(
        _MOST_FOR_A_POSTERIOR,
        max(made // 5 // short.sweeps, 1) * (len(record.train) // baseline.FOLDS),
    )
    # The cure is never the call that has just been made.
    is_the_cure = selected.choice and type(selected.preset).__name__ in baseline.CURE
    return baseline.checked(
        record, trial, rng, "Use baselines.Biases()." if is_the_cure else baseline.CURE, most
    )[0]


def from_trace(given: Any, train: Ratings, trace: xr.DataTree) -> Fit:
    selected = select(given, train)._replace(automatic=None)
    model = traces.as_sampled(selected.preset._model(selected.train), trace)
    with fitting:
        draws = traces.draws_in(model, trace)
    theirs = {x: trace[x].to_dataset().drop_attrs() for x in {"log_prior"} & set(trace.children)}
    return _finished(selected.restored(_posterior(selected, model, draws, "pm.sample", theirs)))


def log_prior(preset: Any, record: Record) -> xr.Dataset:
    assert record.factor_model is not None
    train, posterior = record.train, record.factor_model.posterior
    if train.user_features is not None or train.item_features is not None:
        train = splits.take(train, slice(None))  # rows from features alone were not sampled
        posterior = posterior.sel(user=train.users, item=train.items)
    return traces.log_prior(_model_in(record, preset, standardised(train, record.units)), posterior)


def _posterior(
    selected: Selected, model: Model, draws: Draws, method: str, groups: dict[str, Any]
) -> Record:
    kept = f"{draws.stats.sizes['chain']} x {draws.stats.sizes['draw']:,} draws"
    message = f"kept {kept}." if draws.finished else f"interrupted with only {kept}."
    return Record(
        predictor=draws.predictor,
        train=model.ratings,
        recipe=Recipe.of(selected.preset),
        automatic=selected.automatic,
        method=method,
        status="completed" if draws.finished else "interrupted",
        message=" ".join(filter(None, (message, how_sampled(draws.stats), selected.choice))),
        is_posterior=True,
        history=draws.stats.to_dataframe(("chain", "draw")).reset_index(),
        groups=groups | _constant_groups(model) | {"sample_stats": draws.stats},
    )


def _constant_groups(model: Model) -> dict[str, xr.Dataset]:
    """Return the model's ``pm.Data``. PyMC's predictive functions look for it beside the draws."""
    if model.is_sharded:
        return {}
    data = xr.Dataset({name: entry for name, entry in model.data.items() if name != "rating_data"})
    coords = {dim: model.coords[dim] for dim in data.dims if dim in model.coords}
    return {"constant_data": data.assign_coords(coords)}


def _finished(record: Record, file: Checkpoint | None = None) -> Fit:
    with fitting:
        record = newcomers.with_catalogues(record, np.random.default_rng(0))
    if file:
        file.save(record)
    return announce(record)
