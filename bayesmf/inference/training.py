"""Follow any iterative fit to its end, and so fit a model that brings its own algorithm.

Such a model, like WSNM or a baseline, only yields its iterates. A `Trainer` holds ratings out,
scores and stops the iterates on them, repeats the run on all the ratings, and records it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import Units, standardised
from bayesmf.errors import DataError
from bayesmf.fit.factors import FactorPredictor, NewRows, population_group
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.predictors import Predictor
from bayesmf.fit.record import Recipe, Record, Status
from bayesmf.inference.expected_error import with_expected_error
from bayesmf.inference.holdout import Residuals, set_aside
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.terms import Bias, Interaction, Offset, Term
from bayesmf.runtime import options
from bayesmf.runtime.progress import deferred_interrupt, fitting, progress_bar


class Iterate[T](NamedTuple):
    """A snapshot that later iterations leave alone, its row of history, and any verdict."""

    value: T
    row: dict[str, float]
    status: Status | None = None


class Outcome[T](NamedTuple):
    """The chosen iteration, which is the last or else the best on the validation ratings."""

    value: T
    iteration: int
    history: pd.DataFrame
    status: Status


def follow[T](
    iterates: Iterator[Iterate[T]],
    *,
    label: str,
    max_iter: int,
    patience: int | None = None,
    progress: bool | None = None,
) -> Outcome[T]:
    """Consume iterates until one has a status, ``max_iter`` is reached or Ctrl-C is pressed.

    If rows hold ``validation_rmse``, the best is chosen, and ``patience`` iterations without a
    better one end the run.
    """
    rows: list[dict[str, float]] = []
    best, chosen = np.inf, 0
    first = next(iterates)  # until there is one, Ctrl-C has nothing to save
    status: Status | None = None
    with progress_bar(label, None, progress) as bar, deferred_interrupt() as interrupt:
        try:
            for iterate in chain([first], iterates):
                rows.append({"iteration": len(rows) + 1, **iterate.row})
                error = iterate.row.get("validation_rmse")
                if error is None or error < best:
                    value, chosen, best = iterate.value, len(rows), error or 0.0
                shown = {name: f"{x:.4f}" for name, x in iterate.row.items() if "rmse" in name}
                bar.set_postfix(shown, refresh=False)
                bar.update()
                status = iterate.status
                if interrupt.is_set():
                    status = "interrupted"
                elif not status and patience is not None and len(rows) - chosen >= patience:
                    status = "early_stopped"
                if status or len(rows) >= max_iter:
                    break
        except KeyboardInterrupt:
            status = "interrupted"
    return Outcome(value, chosen, pd.DataFrame(rows), status or "max_iter")


def explain(outcome: Outcome[Any]) -> str:
    """Say why a fit stopped, and what to do if that is a problem."""
    ran, chosen = len(outcome.history), outcome.iteration
    steps = f"{ran} iteration{'s' * (ran != 1)}"
    reason = {
        "converged": f"converged after {steps}.",
        "completed": f"ran all {steps}.",
        "early_stopped": f"the validation error stopped improving, after {steps}.",
        "max_iter": f"not converged after {steps}. Raise max_iter.",
        "interrupted": f"interrupted after {steps}, so the fit is unfinished.",
        "collapsed": f"the factors collapsed within {steps}.",
    }[outcome.status]
    if chosen < ran:
        reason += f" Iteration {chosen} did best on the validation ratings, and is the one kept."
    return reason


_FEWEST_TO_TUNE = 100
_TUNING_SHARE = 0.1


@dataclass(frozen=True)
class Run[T]:
    """The ``iteration`` that a run kept, how the run ended, and its errors on unseen ratings."""

    value: T
    iteration: int
    history: pd.DataFrame
    status: Status
    message: str
    residuals: Residuals | None = None


class Trainer:
    """One fit of ``model``. Runs learn from ``fitted``, which is ``train`` less any share held out.

    A model that ``tunes`` something on validation ratings gets a share by default. Where items have
    their own units, all the ratings that it hands out are standardised.
    """

    def __init__(
        self,
        model: object,
        train: Ratings,
        validation: Any,
        rng: np.random.Generator,
        progress: bool | None,
        *,
        tunes: bool = False,
    ) -> None:
        if tunes and validation is None and len(train) >= _FEWEST_TO_TUNE:
            validation = _TUNING_SHARE
        self.model, self._given, self._progress = model, train, progress
        self._units = Units.of(train)
        self.train = standardised(train, self._units)
        self.fitted, self.held_out = set_aside(self.train, validation, rng, self._units)
        self.holds_a_share = self.fitted is not self.train

    def run[T](
        self,
        iterates: Iterator[Iterate[T]],
        means: Callable[[T, Pairs], np.ndarray],
        max_iter: int,
        *,
        converges: bool = True,
        patience: int | None = None,
        least_gain: float = 0,
        detail: str = "",
    ) -> Run[T]:
        """Follow the iterates, and keep the best on the held-out ratings or else the last.

        The run stops when ``patience`` iterations have not lowered the held-out RMSE by the share
        ``least_gain``. Unless the method ``converges``, reaching ``max_iter`` is a normal end.
        """
        if (held_out := self.held_out) is None:
            return self._follow(iterates, max_iter, converges, detail)

        def scored() -> Iterator[Iterate[T]]:
            to_beat, last_gain = np.inf, 0
            for count, (value, row, status) in enumerate(iterates):
                row = row | held_out.errors(means(value, held_out.pairs))
                if row["validation_rmse"] < to_beat:
                    to_beat, last_gain = row["validation_rmse"] * (1 - least_gain), count
                elif patience is not None and count - last_gain >= patience:
                    status = status or "early_stopped"
                yield Iterate(value, row, status)

        run = self._follow(scored(), max_iter, converges, detail)
        predicted = means(run.value, held_out.pairs)
        return replace(run, residuals=held_out.residuals(self.fitted, [predicted]))

    def put_back(self) -> Ratings:
        """Return all the ratings, and free the copy of most of them that the trials ran on."""
        self.fitted = self.train
        return self.train

    def repeat[T](self, trial: Run[T], iterates: Iterator[Iterate[T]]) -> Run[T]:
        """Run as many iterates as a trial kept. Its validation errors and its status carry over."""
        run = self._follow(iterates, trial.iteration, converges=False)
        history = run.history.join(trial.history.filter(like="validation"))
        run = replace(run, history=history, residuals=trial.residuals)
        if run.status == "interrupted":
            return run
        message = f"{trial.message} Then {run.iteration} iterations ran on all the ratings."
        return replace(run, status=trial.status, message=message)

    def record(self, run: Run[Any], predictor: Predictor, method: str, error_sd: float) -> Record:
        return Record(
            predictor=predictor,
            train=self.train,
            recipe=Recipe.of(self.model),
            method=method,
            status=run.status,
            message=run.message,
            error_sd=error_sd,
            history=run.history,
            groups=self.held_out.groups if self.held_out else {},
        )

    def finish(self, run: Run[Any], predictor: Predictor, method: str) -> Fit:
        """Return the fit, which expects errors like the run's, and warn if it did not end well."""
        record = self.record(run, predictor, method, self.error_sd(run))
        return self.fit_of(with_expected_error(record, run.residuals) if run.residuals else record)

    def fit_of(self, record: Record) -> Fit:
        """Return a `record` as a fit in the user's units, and warn if it did not end well."""
        return announce(record.in_units(self._units, self._given))

    def error_sd(self, run: Run[Any]) -> float:
        """Return the RMSE to expect. A flexible model's training error says nothing of it."""
        sd = float(self.train.values.std())
        return max(run.residuals.rmse, 0.01 * sd) if run.residuals else sd

    def _follow[T](
        self, iterates: Iterator[Iterate[T]], max_iter: int, converges: bool, detail: str = ""
    ) -> Run[T]:
        label = type(self.model).__name__ + detail
        outcome = follow(iterates, label=label, max_iter=max_iter, progress=self._progress)
        if outcome.status == "max_iter" and not converges:
            outcome = outcome._replace(status="completed")
        return Run(*outcome, explain(outcome))


class Algorithm[T](Protocol):
    """A model's algorithm, set up on some ratings."""

    def iterates(self) -> Iterator[Iterate[T]]: ...
    def means(self, value: T, pairs: Pairs, /) -> np.ndarray: ...
    def predictor(self, value: T, error_sd: float, /) -> Predictor: ...


def stop_early[T](
    trainer: Trainer,
    algorithm_on: Callable[[Ratings], Algorithm[T]],
    method: str,
    max_iter: int,
    patience: int | None,
) -> Fit:
    """Choose the number of iterations on validation ratings, then run as many on all of them."""
    options.whole("max_iter", max_iter)
    if trainer.train.weights is not None:
        raise DataError(
            f"{type(trainer.model).__name__} cannot weigh ratings.", "Leave out {weight}."
        )
    if patience is not None:
        options.whole("patience", patience)
    with fitting:
        algorithm = algorithm_on(trainer.fitted)
        iterates, means = algorithm.iterates(), algorithm.means
        run = trainer.run(iterates, means, max_iter, converges=False, patience=patience)
        if trainer.holds_a_share and run.status != "interrupted":
            del algorithm, iterates, means  # to free their memory first
            algorithm = algorithm_on(trainer.put_back())
            run = trainer.repeat(run, algorithm.iterates())
    return trainer.finish(run, algorithm.predictor(run.value, trainer.error_sd(run)), method)


def one_draw(variables: dict[str, tuple[tuple[str, ...], Any]], **labels: Any) -> xr.Dataset:
    """Return (dims, array) pairs as a posterior group. Dims without labels are numbered."""
    arrays, numbers = {}, {"chain": np.arange(1), "draw": np.arange(1)}
    for name, (dims, values) in variables.items():
        arrays[name] = ("chain", "draw", *dims), np.asarray(values)[None, None]
        numbers |= zip(dims, map(np.arange, np.shape(values)), strict=True)
    return xr.Dataset(arrays, numbers | labels)


def factor_predictor(
    train: Ratings, state: State, new_rows: NewRows, link: Link | None = None
) -> FactorPredictor:
    """Return the predictor that adds up whichever of an offset, biases and factors it is given.

    Any other array in ``state`` is one number, or has one for each factor.
    """
    dims: dict[str, tuple[str, ...]] = {f"{side}_bias": (side,) for side in SIDES}
    dims |= {f"{side}_factors": (side, "factor") for side in SIDES}
    variables = {name: (dims.get(name, ("factor",) * x.ndim), x) for name, x in state.items()}
    terms: list[Term] = [Offset()] if "offset" in state else []
    terms += [Interaction(state["user_factors"].shape[1])] if "user_factors" in state else []
    terms += [Bias(side) for side in SIDES if f"{side}_bias" in state]
    link = link or Link()
    model = Model(tuple(terms), Normal(link=link, unit=link.span, usual_weight=train._usual_weight))
    posterior = one_draw(variables, user=train.users, item=train.items)
    return FactorPredictor(model, posterior, population_group([[new_rows]]))
