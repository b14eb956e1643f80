"""How WSNM, SVT and WNNM are fitted. They differ only in their `Solver`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from bayesmf.completion import result
from bayesmf.completion.audit import Validated, audited
from bayesmf.completion.descent import Solver
from bayesmf.completion.runs import USUAL_PENALTY, Run, Runner, predictor_of
from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings, warn_of_unread
from bayesmf.data.pairs import Pairs
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.record import Record
from bayesmf.inference.iterations import explain
from bayesmf.inference.validation import Validation, hold_out
from bayesmf.runtime import memory, options
from bayesmf.runtime.progress import fitting

_FEWEST_TO_TUNE = 100
_FARTHEST_MEAN = 5  # in sds from zero


@dataclass(frozen=True, kw_only=True)
class Completion(ABC):
    """A low-rank matrix that is close to the ratings, with a penalty on its singular values."""

    rank: int = 50
    penalty: float | Literal["auto"] = "auto"

    _is_baseline: ClassVar[bool] = True

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)
        if self.penalty != "auto":
            options.number("penalty, unless 'auto',", self.penalty, 0, 10**12)

    @abstractmethod
    def _solver(self, ratings: Ratings) -> Solver:
        """Set the objective up for these ratings."""

    @property
    def _accelerated(self) -> bool:
        return True

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        max_iter: int = 5000,
        tol: float | None = 1e-5,
    ) -> Fit:
        """Complete the matrix of ratings. Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed : int or None
            It chooses the validation slice. Nothing else is random.
        validation : Ratings, DataFrame or float, optional
            Ratings to stop on, or the share of ``train`` to set aside for that.
            ``penalty="auto"`` chooses on them too. It sets a tenth aside by default, and puts
            any share back for a last run.
        progress : bool, optional
            Whether to show a bar; by default, only in a terminal or a notebook.
        max_iter : int
            The most iterations of one run.
        tol : float or None
            A run has converged when ten iterations lower the objective by less than this share.
            With None, reaching ``max_iter`` is the normal end.

        Returns
        -------
        Fit

        Warns
        -----
        FitWarning
            If the matrix shrinks to zero, or the fit is interrupted or does not converge, or if
            `WSNM` predicts held-out ratings worse than `baselines.Biases`. To find that out it may
            be refitted to slices of ``train``, but not if ``tol`` is None and nothing is held out.
        """
        options.whole("max_iter", max_iter)
        if tol is not None:
            options.number("tol", tol)
        train = training_ratings(train)
        warn_of_unread(train, type(self).__name__)
        _check_room(train, self.rank)
        if self.penalty == "auto" and validation is None and len(train) >= _FEWEST_TO_TUNE:
            validation = 0.1
        runner = Runner(type(self).__name__, self._accelerated, max_iter, tol, progress)
        offset = _excess_mean(train)
        fitted, held_out = hold_out(train, validation, rng := options.generator(seed))
        groups, validated = dict(held_out.groups if held_out else {}), None
        with fitting:
            solver, held_out = self._solver(_lowered(fitted, offset)), _lowered(held_out, offset)
            if self.penalty == "auto" and held_out is not None:
                run, trials = runner.search(solver, held_out)
                validated = Validated.of(solver, run, held_out, fitted is not train)
                groups["penalty_search"] = trials.to_xarray()
                message = (
                    f"{explain(run.outcome)} Of {len(trials)} penalties, {run.penalty:g} did best."
                )
                if fitted is not train and run.outcome.status != "interrupted":
                    del solver, fitted  # they hold a copy of most of the ratings
                    solver = self._solver(_lowered(train, offset))
                    run = _repeat(run, runner, solver)
                    message += f" Then {run.outcome.iteration} iterations ran on all the ratings."
            else:
                penalty = USUAL_PENALTY if self.penalty == "auto" else float(self.penalty)
                run = runner.run(solver, penalty, held_out)
                if held_out is not None:
                    validated = Validated.of(solver, run, held_out, fitted is not train)
                message = explain(run.outcome)
            predictor, error_sd = result.predictor(solver, run, offset)
        status = run.outcome.status
        if status == "interrupted":
            message = explain(run.outcome)
        elif run.outcome.value.rank == 0:
            status = "collapsed"
            message = (
                f"a penalty of {run.penalty:g} shrank the whole matrix to zero. It is too strong, "
                f"or the ratings show no pattern. A usual one is near {USUAL_PENALTY}."
            )
        record = Record(
            predictor=predictor,
            train=train,
            model=repr(self),
            method=solver.method,
            status=status,
            message=message,
            error_sd=error_sd,
            history=run.outcome.history,
            groups=groups,
        )

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            solver = self._solver(_lowered(kept, offset))
            outcome = _repeat(run, runner, solver).outcome
            if outcome.status == "interrupted":
                raise KeyboardInterrupt
            return [offset + predictor_of(solver, pairs)(outcome.value)]

        # A run of a set length repeats or times another, so it is to cost only what was asked.
        is_checked = not self._is_baseline and (tol is not None or validated is not None)
        with fitting:
            record = audited(record, validated, trial if is_checked else None, rng)
        return announce(record)


def _repeat(trial: Run, runner: Runner, solver: Solver) -> Run:
    """Repeat a trial on all the ratings, keeping its validation errors and its status."""
    rerun = replace(runner, max_iter=trial.outcome.iteration, tol=None).run(solver, trial.penalty)
    outcome = rerun.outcome
    history = outcome.history.join(trial.outcome.history.filter(like="validation"))
    status = trial.outcome.status if outcome.status == "completed" else outcome.status
    return Run(trial.penalty, outcome._replace(history=history, status=status))


def _excess_mean(ratings: Ratings) -> float:
    """Return what to take off ratings that lie far from zero, such as 90 to 100.

    The mean sets the largest singular value and so the step size, which would be minute.
    """
    mean, limit = ratings.values.mean(), _FARTHEST_MEAN * ratings.values.std()
    return float(mean - np.clip(mean, -limit, limit))


def _lowered[T: (Ratings, Validation | None)](ratings: T, offset: float) -> T:
    if ratings is None or not offset:
        return ratings
    values, scale = ratings.values - offset, (ratings.scale[0] - offset, ratings.scale[1] - offset)
    if isinstance(ratings, Ratings):
        return replace(ratings, values=values, scale=scale)
    return ratings._replace(values=values, scale=scale)


def _check_room(train: Ratings, rank: int) -> None:
    sides = len(train.users), len(train.items)
    size = 8 * (14 * sum(sides) * min(rank, *sides) + 2 * len(train))
    memory.room_for(size, f"A fit of rank {rank}", "Lower the rank.")
