"""The public models, each a choice of the shared parts, and what they can all do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from numbers import Real
from typing import Any, ClassVar, Literal

import pymc as pm
import xarray as xr

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.data.feedback import training_or_sharded, training_ratings
from bayesmf.distributed import cluster, refuse
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fit import Fit
from bayesmf.fit.record import Record
from bayesmf.inference import driver
from bayesmf.inference.em import Adapt
from bayesmf.inference.plan import Checkpoint, Plan, call_facts
from bayesmf.inference.point import Settings
from bayesmf.model import declaration
from bayesmf.model.model import Model
from bayesmf.runtime import memory, options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.progress import fitting


@dataclass(frozen=True, kw_only=True)
class FactorModel(Brief, ABC):
    """A model whose `build` is a PyMC model, and which is fitted from that model's ``logp``."""

    rank: int = 30

    _has_prior: ClassVar[bool] = True
    """One without is a baseline of the PMF paper, which is only any good if SGD stops early."""

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)

    @abstractmethod
    def _model(self, train: Ratings) -> Model:
        """State the model for these ratings."""

    @property
    def _adapt(self) -> Adapt:
        return None

    @property
    def _cures_of_collapse(self) -> list[str]:
        """How to undo each option that can force the factors to zero."""
        cures = [f"lower {x}" for x in ("lambda_user", "lambda_item") if getattr(self, x, None)]
        if getattr(getattr(self, "priors", None), "interaction_sd", None) is not None:
            cures.append("raise the interaction_sd in priors")
        return cures + ["use adapt='marginal'"] * (self._adapt == "joint")

    @property
    def _is_conjugate(self) -> bool:
        return False

    def _require_prior(self) -> None:
        if not self._has_prior:
            raise DataError(
                f"{type(self).__name__} has no prior, so it cannot be sampled. Use PMF."
            )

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
            Its repr lists every prior. Where items have their own units, it observes each item's
            values standardised.
        """
        if extra_score is not None and not callable(extra_score):
            raise DataError("extra_score must be a function of no arguments: lambda: term.")
        selected = driver.select(self, training_ratings(train))
        return declaration.build(selected.preset._model(selected.train), extra_score)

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
        sgd = {"batch_size": batch_size, "learning_rate": learning_rate, "momentum": momentum}
        ending = {"max_iter": max_iter, "tol": tol, "patience": patience}
        return self._fit(
            None, train, seed, validation, optimizer, progress=progress, **ending, **sgd
        )

    def _fit(
        self, last: Any, train: Any, seed: int | None, validation: Any, optimizer: Any, **rest: Any
    ) -> Fit:
        settings = Settings(optimizer=optimizer or ("lbfgs" if self._has_prior else "sgd"), **rest)
        if validation is None and (self._adapt == "joint" or not self._has_prior):
            validation = 0.1  # the optimum is useless, so a fit is only any good on its way there
        _warn_of_unused(settings, validation)
        if isinstance(train, ShardedRatings):
            if not self._has_prior:
                refuse(type(self).__name__, "Use one of the four PMF models.")
            if settings.optimizer != "lbfgs":
                refuse("SGD", "Pass optimizer='lbfgs'.")
            if isinstance(validation, Real):
                refuse("Setting a share aside", "Pass validation= with ratings that are in memory.")
        return driver.fit(self, training_or_sharded(train), last, seed, validation, settings)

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
        length = {"draws": draws, "tune": tune, "chains": chains, "thin": thin}
        how = {"hyperparameters": hyperparameters, "progress": progress}
        return self._sample(None, train, seed, sampler, client, checkpoint, **length, **how)

    def _sample(
        self,
        last: Any,
        train: Any,
        seed: int | None,
        sampler: str,
        client: Any,
        checkpoint: Any,
        **rest: Any,
    ) -> Fit:
        self._require_prior()
        if isinstance(train, ShardedRatings):
            if sampler != "gibbs":
                refuse("NUTS", "Leave out sampler=.")
            if not self._is_conjugate:
                cure = "Fit the model, or sample with link='identity' and a likelihood with noise."
                refuse("Sampling under this link or likelihood", cure)
            cluster.check(client)
            client = None  # the ratings know their cluster
        plan = Plan.asked(sampler=sampler, client=client, **rest)
        if client is not None and sampler != "gibbs":
            raise DataError(
                "Only the Gibbs sampler runs on a cluster. Leave sampler= or client= out."
            )
        if checkpoint is not None and (client is not None or sampler != "gibbs"):
            raise DataError("Only the Gibbs sampler writes checkpoints, and not with client=.")
        call = call_facts(plan, rest["draws"], rest["thin"], rest["hyperparameters"])
        file = Checkpoint.at(checkpoint)
        return driver.sample(
            self, training_or_sharded(train), last, seed, sampler, plan, file, call
        )

    def _warm(self, method: str, last: xr.Dataset | None, train: Ratings, **given: Any) -> Fit:
        """Call `fit` or `sample`, starting from the ``last`` values of an earlier fit's chains."""
        call = signature(getattr(self, method)).bind(train, **given)
        call.apply_defaults()
        return getattr(self, f"_{method}")(last, **call.arguments)

    def _resume(self, record: Record, draws: int, checkpoint: Any, progress: bool | None) -> Fit:
        return driver.resume(self, record, draws, Checkpoint.at(checkpoint), progress)

    def _log_prior(self, record: Record) -> xr.Dataset:
        return driver.log_prior(self, record)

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
        return driver.from_trace(self, training_ratings(train), trace)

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
        selected = driver.select(self, training_ratings(train))
        model = selected.preset._model(selected.train)
        entries = len(model.ratings) + model.entries
        memory.room_for(16 * draws * entries, f"{draws:,} prior draws", "Ask for fewer draws.")
        with fitting, declaration.build(model):
            prior = pm.sample_prior_predictive(draws, random_seed=options.generator(seed))
        if selected.units is not None:
            new, own = prior["prior_predictive"]["rating"], selected.units.at(model.item.index)
            new.data, prior["observed_data"]["rating"].data = (
                own.restored(new.data),
                selected.given.values,
            )
        return prior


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
