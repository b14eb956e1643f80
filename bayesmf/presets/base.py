"""What the probabilistic factor models can all do."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import signature
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pymc as pm
import xarray as xr

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.data.distributed.parts import refuse
from bayesmf.data.feedback import training_or_sharded, training_ratings
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import newcomers
from bayesmf.fit.diagnosis import how_sampled, needs_more
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.record import Automatic, Record, Status
from bayesmf.fit.updating import STATE, unpacked
from bayesmf.inference import labelling, traces, yardstick
from bayesmf.inference.audit import Audit
from bayesmf.inference.checkpoint import Checkpoint, call_facts, run_digest
from bayesmf.inference.gibbs import state
from bayesmf.inference.gibbs.chains import run_gibbs
from bayesmf.inference.iterations import Outcome, explain
from bayesmf.inference.log_prior import log_prior
from bayesmf.inference.nuts import run_nuts
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.estimate import Settings, fit_point, lacks_factors
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import resumed
from bayesmf.inference.validation import hold_out
from bayesmf.model import declaration
from bayesmf.model.layout import by_user
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster, memory, options
from bayesmf.runtime.progress import fitting


@dataclass(frozen=True, kw_only=True)
class FactorModel(ABC):
    """A model whose `build` is a PyMC model, and which is fitted from that model's ``logp``."""

    rank: int = 30

    _default_optimizer: ClassVar[str] = "lbfgs"
    _starts_warm: ClassVar[bool] = True
    _fits_sharded: ClassVar[bool] = True
    _has_prior: ClassVar[bool] = True

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)

    @abstractmethod
    def _spec(self, train: Ratings) -> Spec:
        """Compose the model's parts for these ratings."""

    def _resolved(self, train: Ratings, how: Settings | Plan | None = None) -> tuple[Self, str]:
        """Return the model with every automatic option settled, and what to say of the choice."""
        return self, ""

    def _automatic(self, resolved: Self, train: Ratings, *, posterior: bool) -> Automatic | None:
        """Return what an update needs to settle the automatic options again."""
        return None

    def _working_spec(self, train: Ratings) -> Spec:
        """Return the spec that the engines run on. Any warning has been given for the whole."""
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return self._spec(by_user(train))

    @property
    def _adapt(self) -> Adapt:
        return None

    @property
    def _must_stop_early(self) -> bool:
        """Whether the optimum is useless, so that a fit is only any good on its way there."""
        return self._adapt == "joint"

    def build(self, train: Any, *, extra_score: Callable[[], Any] | None = None) -> pm.Model:
        """Return the model as a plain ``pm.Model``, with dims user, item, factor and obs.

        Parameters
        ----------
        train : Ratings or DataFrame
        extra_score : callable, optional
            Called inside the model, where it may declare variables. It returns a term to add
            to each rating's score, in the row order of ``train``. The score is the argument of
            the link, whose result runs from 0 to 1 over the rating scale.

        Returns
        -------
        pymc.Model
            Its repr lists every prior.
        """
        if extra_score is not None and not callable(extra_score):
            raise DataError("extra_score must be a function of no arguments: lambda: term.")
        model, _ = self._resolved(train := training_ratings(train))
        return declaration.build(model._spec(train), extra_score)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        optimizer: Literal["lbfgs", "sgd"] | None = None,
        max_iter: int = 1000,
        tol: float = 0.01,
        patience: int | None = 25,
        batch_size: int = 100_000,
        learning_rate: float = 0.005,
        momentum: float = 0.9,
    ) -> Fit:
        """Find a point estimate. Ctrl-C returns the fit so far.

        For `PMF` and `ConstrainedPMF` it is the posterior's mode (MAP). `AdaptivePMF` and
        `HierarchicalPMF` maximise a variational bound instead, with learned priors at their mode
        and each factor at the mean of a Gaussian, since their own mode has no factors left. If
        their factors make them predict worse than `baselines.Biases`, they do without, and say so.

        Parameters
        ----------
        train : Ratings or DataFrame
            Those from `Ratings.from_dask` are fitted on their cluster.
        seed : int or None
            The same seed gives the same fit.
        validation : Ratings, DataFrame or float, optional
            Ratings to stop on, or the share of ``train`` to set aside for that. The iteration
            with the lowest RMSE on them is returned. ``adapt="joint"`` and `baselines.SVD`
            cannot do without, and set a tenth aside by default.
        progress : bool, optional
            Whether to show a bar; by default, only in a terminal or a notebook.
        optimizer : {"lbfgs", "sgd"}, optional
            L-BFGS scaled by each parameter's curvature, or the paper's mini-batch method with
            momentum. The default is L-BFGS, except for `baselines.SVD`.
        max_iter : int
            The most iterations, or epochs.
        tol : float
            L-BFGS has converged when a typical parameter is within ``tol`` posterior sds of its
            optimum; SGD, when its training RMSE has drifted by less than ``tol`` percent of the
            ratings' sd in thirty epochs.
        patience : int or None
            Stop after this many iterations without a better validation RMSE, or never.
        batch_size, learning_rate, momentum
            For SGD. The defaults are the paper's.

        Returns
        -------
        Fit

        Warns
        -----
        FitWarning
            If the fit predicts worse than `baselines.Biases`, is interrupted or does not converge,
            or if an option makes the factors collapse. Where leave-one-out errors leave the first
            in doubt, the model is refitted to slices of ``train`` to find out.
        DataWarning
            If an option does not apply, such as ``momentum`` with L-BFGS.

        Raises
        ------
        FitError
            If the objective stops being finite.
        """
        settings = Settings(
            optimizer=optimizer or self._default_optimizer,
            max_iter=max_iter,
            tol=tol,
            patience=patience,
            batch_size=batch_size,
            learning_rate=learning_rate,
            momentum=momentum,
            progress=progress,
        )
        if validation is None and self._must_stop_early:
            validation = 0.1
        _warn_of_unused(settings, validation)
        train, last = unpacked(train)
        if isinstance(train, ShardedRatings):
            self._check_sharded_fit(settings, validation)
        train, rng = training_or_sharded(train), options.generator(seed)
        model, choice = self._resolved(train, settings)
        whole = model._spec(train)
        fitted, held_out = hold_out(train, validation, rng, whole.score.columns)
        spec = model._working_spec(fitted)
        newcomers.check_room(train, self.rank + 2)
        audit = model._audit(rng)
        groups = labelling.constant_groups(whole)

        def attempt(settings: Settings, reason: str) -> tuple[Record, bool]:
            # An earlier fit has seen any ratings set aside.
            warm = None if last is None or held_out is not None else resumed(spec, last, 0, rng)
            outcome, left_out = fit_point(
                spec, self._adapt, held_out, settings, rng, audit.label, warm
            )
            has_factors = not lacks_factors(spec, outcome.value.values)
            status, message = self._ending(outcome, has_factors, reason)
            record = Record(
                predictor=outcome.value,
                train=train,
                model=repr(model),
                automatic=self._automatic(model, train, posterior=False),
                method="variational EM" if self._adapt == "marginal" else "map",
                status=status,
                message=f"{message} {choice}".strip(),
                history=outcome.history,
                groups=groups,
            )
            if held_out is not None:
                return audit.validated(record, fitted, held_out), has_factors
            return audit.point(record, left_out, has_factors, self._adapt, settings), has_factors

        with fitting:
            record, has_factors = attempt(settings, "it found no tastes beyond the averages")
            # Under a wrong likelihood, the bound prefers factors that fit a few extreme ratings.
            if (loss := record.excess_error) and has_factors and self._may_drop_factors(spec):
                reason = "with them it predicted held-out ratings worse than the averages do"
                bare, _ = attempt(replace(settings, factors=False), reason)
                if bare.status == "interrupted":
                    note = "The fit is whole, but a second one without factors was interrupted."
                    record = replace(record, status=bare.status, message=f"{record.message} {note}")
                elif (bare.excess_error or 0) < loss:
                    record = bare
        return _finished(record)

    def _may_drop_factors(self, spec: Spec) -> bool:
        """Only a model that learns the size of its factors may decide to have none."""
        return self._adapt == "marginal" and spec.score.has_levels and not self._cures_of_collapse

    @property
    def _cures_of_collapse(self) -> list[str]:
        """How to undo each option that can force the factors to zero."""
        cures = [f"lower {x}" for x in ("lambda_user", "lambda_item") if getattr(self, x, None)]
        if getattr(getattr(self, "priors", None), "interaction_sd", None) is not None:
            cures.append("raise the interaction_sd in priors")
        return cures + ["use adapt='marginal'"] * (self._adapt == "joint")

    def _ending(self, outcome: Outcome[Any], has_factors: bool, reason: str) -> tuple[Status, str]:
        """Say how a fit ended. To have no factors is a fault only if an option forced that."""
        if outcome.status == "interrupted" or (has_factors and outcome.status != "collapsed"):
            return outcome.status, explain(outcome)
        if cures := self._cures_of_collapse:
            collapsed = explain(outcome._replace(status="collapsed"))
            return "collapsed", f"{collapsed} To keep them, {' or '.join(cures)}."
        if outcome.status == "max_iter":
            return outcome.status, explain(outcome)
        return outcome.status, f"{explain(outcome)} It has no factors, since {reason}."

    def _audit(self, rng: np.random.Generator, *, auto_posterior: bool = False) -> Audit:
        """Return a resolved model's audit, whose cure is never the call that has just been made."""
        name, cure = type(self).__name__, yardstick.CURE
        if not self._has_prior:  # such a model is itself a baseline
            cure = ""
        elif auto_posterior and cure.startswith(f"Use {name}("):
            cure = "Use baselines.Biases()."
        return Audit(self._working_spec, name, cure, rng)

    def _check_sharded_fit(self, settings: Settings, validation: Any) -> None:
        if not self._fits_sharded:
            refuse(type(self).__name__, "Use one of the four PMF models.")
        if settings.optimizer != "lbfgs":
            refuse("SGD", "Pass optimizer='lbfgs'.")
        if isinstance(validation, Real):
            refuse("Setting a share aside", "Pass validation= with ratings that are in memory.")

    def _check_sharded_sample(self, sampler: str) -> None:
        if sampler != "gibbs":
            refuse("NUTS", "Leave out sampler=.")
        if getattr(self, "link", "identity") != "identity":
            refuse("Sampling under the logistic link", "Use link='identity', or fit the model.")

    def _require_prior(self) -> None:
        if not self._has_prior:
            raise DataError(
                f"{type(self).__name__} has no prior, so it cannot be sampled. Use PMF."
            )

    def sample(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 2,
        thin: int | None = None,
        sampler: Literal["gibbs", "nuts"] = "gibbs",
        hyperparameters: Literal["tuned", "sampled"] | None = None,
        progress: bool | None = None,
        client: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Fit:
        """Sample the posterior. Ctrl-C keeps the draws made so far.

        Parameters
        ----------
        train : Ratings or DataFrame
            Those from `Ratings.from_dask` are sampled on their cluster, with or without ``client``.
        seed : int or None
            The same seed gives the same draws, whatever the number of threads.
        draws : int, optional
            Each chain's iterations after the warm-up. By default Gibbs chains make 250, and
            double until they pass `Fit.diagnose` or have made 1,000. They are thinned to 250
            draws. With ``thin`` they make 600. NUTS makes 600, and keeps every third.
        tune : int, optional
            Each chain's iterations of warm-up, none of which is kept. By default 150, or 500
            for NUTS.
        chains : int
        thin : int, optional
            Keep one in this many of the ``draws``. If you give ``draws``, the default keeps all.
        sampler : {"gibbs", "nuts"}
            The blocked Gibbs sampler of `Gibbs`, or NUTS, which is far slower here. NUTS runs
            through nutpie if that is installed.
        hyperparameters : {"tuned", "sampled"}, optional
            By default Gibbs tunes the priors' parameters in four fifths of the warm-up, and then
            holds them (empirical Bayes). ``"sampled"`` draws them throughout, as NUTS does, and as
            a run with no warm-up must. They then need thousands of ``draws`` to converge.
        progress : bool, optional
            As in `fit`.
        client : dask.distributed.Client, optional
            Run each Gibbs chain on a worker of this cluster. The draws are the same as without.
        checkpoint : path, optional
            A file to save the fit to, at most once a minute and at the end. After a kill, the same
            call goes on from it, as does `Fit.resume` after `load`.

        Returns
        -------
        Fit
            Call its `Fit.diagnose` before you rely on its intervals.

        Warns
        -----
        FitWarning
            If the run is interrupted, or if a short trial chain on a slice of ``train`` predicts
            worse than `baselines.Biases`. A run that keeps fewer than 100 draws has no such trial.

        Raises
        ------
        DataError
            If the draws would not fit in memory. The message names a ``thin`` that would do.
            Also if ``checkpoint`` holds anything but this run.
        """
        self._require_prior()
        if isinstance(train, ShardedRatings):
            self._check_sharded_sample(sampler)
            cluster.check(client)
            client = None  # the ratings know their cluster
        plan = Plan.asked(sampler, hyperparameters, draws, tune, thin, chains, progress, client)
        if client is not None and sampler != "gibbs":
            raise DataError(
                "Only the Gibbs sampler runs on a cluster. Leave sampler= or client= out."
            )
        if checkpoint is not None and (client is not None or sampler != "gibbs"):
            raise DataError("Only the Gibbs sampler writes checkpoints, and not with client=.")
        file, rng = Checkpoint.at(checkpoint), options.generator(seed)
        train, last = unpacked(train)
        model, choice = self._resolved(train := training_or_sharded(train), plan)
        run = run_digest(train, repr(model), seed, *call_facts(plan, draws, thin, hyperparameters))
        if earlier := file and file.earlier(run):
            plan = state.plan_in(earlier, progress)
        notes = {"choice": choice, "run": run}
        automatic = self._automatic(model, train, posterior=True)
        start = {"last": last, "earlier": earlier}
        return model._sampled(train, plan, rng, sampler, notes, automatic, file, **start)

    def _resume(self, record: Record, draws: int, checkpoint: Any, progress: bool | None) -> Fit:
        plan, file = state.plan_in(record, progress).extended(draws), Checkpoint.at(checkpoint)
        if not draws and state.is_done(record):
            warn("This run has ended, so it is unchanged.", DataWarning, "Pass {draws} for more.")
            return Fit(record)
        notes = {name: record.groups[STATE].attrs[name] for name in ("choice", "run")}
        if file:
            file.earlier(notes["run"])
        train, rng = state.ratings_in(record), np.random.default_rng(0)
        return self._sampled(
            train, plan, rng, "gibbs", notes, record.automatic, file, earlier=record
        )

    def _sampled(
        self,
        train: Ratings,
        plan: Plan,
        rng: np.random.Generator,
        sampler: str,
        notes: dict[str, str],
        automatic: Automatic | None,
        file: Checkpoint | None,
        **start: Any,
    ) -> Fit:
        """Sample a resolved model. The ``notes`` are kept with the sampler's state."""
        whole, spec, label = self._spec(train), self._working_spec(train), type(self).__name__
        if plan.tuning and not spec.hyperparameters:
            plan = replace(plan, tuning=0)  # each chain may as well have its own warm-up
        newcomers.check_room(train, (self.rank + 2) * plan.chains * plan.kept)

        def recorded(draws: Draws) -> Record:
            groups = {} if draws.state is None else {STATE: draws.state.assign_attrs(notes)}
            record = self._posterior(whole, draws, sampler, notes["choice"], **groups)
            return replace(record, automatic=automatic)

        def watch(so_far: Callable[[], Draws]) -> None:
            if file:
                file.save_if_due(lambda: recorded(so_far()))

        def unmixed(draws: Draws) -> bool:
            return needs_more(recorded(draws))

        with fitting:
            if sampler == "nuts":
                draws = run_nuts(spec, plan, rng, label)
            else:
                draws = run_gibbs(
                    spec, plan, rng, label, needs_more=unmixed, watcher=watch, **start
                )
            audit = self._audit(rng, auto_posterior=bool(notes["choice"]))
            record = recorded(draws)
            made = state.plan_in(record, plan.progress) if STATE in record.groups else plan
            record = audit.posterior(record, replace(made, client=plan.client))
        return _finished(record, file)

    def from_trace(self, train: Any, trace: xr.DataTree) -> Fit:
        """Make a fit from your own ``pm.sample`` run on ``build(train)``.

        Variables that you added stay in `Fit.idata`, and scalars appear in `Fit.summary`. The fit
        has no formula for an ``extra_score``. It uses the trace's values for the training ratings,
        and a column ``"extra_score"`` in the table that you give `Fit.predict`. Any result that
        lacks the term comes with a `DataWarning`.

        Parameters
        ----------
        train : Ratings or DataFrame
            The ratings that `build` was given.
        trace : xarray.DataTree
            With every variable of the model, from any sampler.

        Returns
        -------
        Fit

        Raises
        ------
        DataError
            If the trace lacks a variable, or is of other ratings or of another model.
        """
        self._require_prior()
        model, choice = self._resolved(train := training_ratings(train))
        spec = traces.as_sampled(model._spec(train), trace)
        with fitting:
            draws = traces.draws_in(spec, trace)
        theirs = {
            x: trace[x].to_dataset().drop_attrs() for x in {"log_prior"} & set(trace.children)
        }
        return _finished(model._posterior(spec, draws, "pm.sample", choice, **theirs))

    def _posterior(
        self, spec: Spec, draws: Draws, method: str, choice: str, **groups: xr.Dataset
    ) -> Record:
        kept = f"{draws.stats.sizes['chain']} x {draws.stats.sizes['draw']:,} draws"
        message = f"kept {kept}." if draws.finished else f"interrupted with only {kept}."
        groups |= labelling.constant_groups(spec) | {"sample_stats": draws.stats}
        return Record(
            predictor=draws.predictor,
            train=spec.layout.ratings,
            model=repr(self),
            method=method,
            status="completed" if draws.finished else "interrupted",
            message=" ".join(filter(None, (message, how_sampled(draws.stats), choice))),
            is_posterior=True,
            history=draws.stats.to_dataframe(("chain", "draw")).reset_index(),
            groups=groups,
        )

    def _log_prior(self, train: Ratings, posterior: xr.Dataset, data: xr.Dataset) -> xr.Dataset:
        if train.user_features is not None or train.item_features is not None:
            train = splits.take(train, slice(None))  # rows from features alone were not sampled
            posterior = posterior.sel(user=train.users, item=train.items)
        spec = self._spec(train)
        given = {
            x: data[x].to_numpy()[()] if x in data else own for x, (_, own) in spec.data.items()
        }
        return log_prior(spec.with_data(given), posterior)

    def sample_prior(self, train: Any, *, seed: int | None = 0, draws: int = 100) -> xr.DataTree:
        """Draw from the prior, and simulate the training pairs' ratings from each draw.

        Parameters
        ----------
        train : Ratings or DataFrame
            It gives the users, the items and the scale that the priors are sized for.
        seed : int or None
        draws : int

        Returns
        -------
        xarray.DataTree
            With the groups ``prior`` and ``prior_predictive``, the latter in rating units.
        """
        self._require_prior()
        options.whole("draws", draws)
        model, _ = self._resolved(train := training_ratings(train))
        spec = model._spec(train)
        entries = len(spec.layout.ratings) + spec.entries
        memory.room_for(16 * draws * entries, f"{draws:,} prior draws", "Ask for fewer draws.")
        with fitting, declaration.build(spec):
            return pm.sample_prior_predictive(draws, random_seed=options.generator(seed))


def _finished(record: Record, file: Checkpoint | None = None) -> Fit:
    with fitting:
        record = newcomers.with_catalogues(record, np.random.default_rng(0))
    if file:
        file.save(record)
    return announce(record)


def _warn_of_unused(settings: Settings, validation: Any) -> None:
    """Warn of each option that was changed from its default, and that this fit does not read."""
    unused = {"patience": "there are no validation ratings"} if validation is None else {}
    if settings.optimizer != "sgd":
        unused |= dict.fromkeys(
            ("batch_size", "learning_rate", "momentum"), "it is for optimizer='sgd'"
        )
    for name, reason in unused.items():
        if getattr(settings, name) not in (
            None,
            signature(FactorModel.fit).parameters[name].default,
        ):
            warn(f"{name} is ignored, since {reason}.", DataWarning)
