"""What the probabilistic factor models can all do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pymc as pm
import xarray as xr

from bayesmf import options
from bayesmf.data import Ratings
from bayesmf.inference import report
from bayesmf.inference.adaptation import Adapt
from bayesmf.inference.map import Settings, fit_map
from bayesmf.inference.monitor import explain, hold_out, training_ratings
from bayesmf.parts.spec import Spec
from bayesmf.progress import fitting
from bayesmf.results.fit import Fit, announce
from bayesmf.results.record import Record


@dataclass(frozen=True, kw_only=True)
class FactorModel(ABC):
    """A model whose `build` is a PyMC model, and which is fitted from that model's ``logp``."""

    rank: int = 30

    _default_optimizer: ClassVar[str] = "lbfgs"

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)

    @abstractmethod
    def _spec(self, train: Ratings) -> Spec:
        """Compose the model's parts for these ratings."""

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
        """
        return self._spec(training_ratings(train)).build(extra_score)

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
        """Find the most probable factors (MAP). Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings or DataFrame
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
            optimum; SGD, when ten epochs move the training RMSE by less than ``tol`` percent of
            the ratings' sd.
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
            If the factors collapse, or the fit is interrupted or does not converge.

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
        train, rng = training_ratings(train), np.random.default_rng(seed)
        if validation is None and self._must_stop_early:
            validation = 0.1
        fitted, held_out = hold_out(train, validation, rng)
        spec = self._spec(fitted)
        with fitting:
            label = type(self).__name__
            outcome, error_sd = fit_map(spec, self._adapt, held_out, settings, rng, label)
        return announce(
            Record(
                predictor=outcome.value,
                train=train,
                model=repr(self),
                method="map",
                status=outcome.status,
                message=explain(outcome),
                error_sd=error_sd,
                history=outcome.history,
                groups={"constant_data": report.constant_data(spec)} if fitted is train else {},
            )
        )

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
        options.whole("draws", draws)
        spec = self._spec(training_ratings(train))
        entries = len(spec.layout.ratings) + sum(b.side.size * b.width for b in spec.blocks)
        options.room_for(16 * draws * entries, f"{draws:,} prior draws", "Ask for fewer draws.")
        with fitting, spec.build():
            return pm.sample_prior_predictive(draws, random_seed=seed)
