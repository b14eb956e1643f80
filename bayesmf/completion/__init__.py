"""Matrix completion by WSNM, SVT and WNNM, which differ only in their `Solver`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from bayesmf.completion.solvers import Base, Palm, Point, Solver, WholeMatrix
from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings, warn_of_unread
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.fit import Fit
from bayesmf.fit.record import Record
from bayesmf.inference import baseline
from bayesmf.inference.baseline import FittedBiases
from bayesmf.inference.expected_error import with_expected_error
from bayesmf.inference.holdout import MARGIN, Excess, Residuals, Trial
from bayesmf.inference.training import Run, Trainer
from bayesmf.runtime import memory, options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.progress import fitting

USUAL_PENALTY = 0.7

_RATIO = np.sqrt(2)  # between the penalties that are tried
_LONGEST_WALK = 12
_WORTHWHILE = 1e-4  # the least relative gain in validation RMSE that is worth more work
_FARTHEST_MEAN = 5  # in sds from zero


@dataclass(frozen=True, kw_only=True)
class Completion(Brief, ABC):
    """A low-rank matrix that is close to the ratings, with a penalty on its singular values."""

    rank: int = 50
    penalty: float | Literal["auto"] = "auto"

    _is_baseline: ClassVar[bool] = True

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)
        if self.penalty != "auto":
            options.number("penalty, unless 'auto',", self.penalty, 0, 10**12)

    @abstractmethod
    def _solver(self, ratings: Ratings, base: Base) -> Solver:
        """Set the objective up for these ratings, less the base."""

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
        train, rng = training_ratings(train), options.generator(seed)
        warn_of_unread(train, type(self).__name__)
        sides = len(train.users), len(train.items)
        size = 8 * (14 * sum(sides) * min(self.rank, *sides) + 2 * len(train))
        memory.room_for(size, f"A fit of rank {self.rank}", "Lower the rank.")
        trainer = Trainer(self, train, validation, rng, progress, tunes=self.penalty == "auto")
        with fitting:
            record = self._complete(trainer, max_iter, tol, rng)
        return trainer.fit_of(record)

    def _complete(
        self, trainer: Trainer, max_iter: int, tol: float | None, rng: np.random.Generator
    ) -> Record:
        """Run with the given penalty or the best one, and find out how well that predicts."""
        offset, groups, validated = _excess_mean(trainer.train), {}, None
        biases = getattr(self, "biases", False)

        def solver_of(ratings: Ratings) -> Solver:
            return self._solver(ratings, FittedBiases.of(ratings) if biases is True else offset)

        solver = solver_of(trainer.fitted)
        if is_search := self.penalty == "auto" and trainer.held_out is not None:
            run = self._run(trainer, solver, max_iter, tol, USUAL_PENALTY)
            if biases == "auto" and _needs_biases(trainer, run):
                biases = True
                solver = solver_of(trainer.fitted)
                run = self._run(trainer, solver, max_iter, tol, USUAL_PENALTY)
            penalty, run, tried = _search(run, partial(self._run, trainer, solver, max_iter, tol))
            groups["penalty_search"] = tried.to_xarray()
        else:
            penalty = USUAL_PENALTY if self.penalty == "auto" else float(self.penalty)
            run = self._run(trainer, solver, max_iter, tol, penalty)
        if trainer.held_out and run.residuals:
            excess = baseline.excess_on(trainer.held_out, trainer.fitted, run.residuals)
            validated = excess, run.residuals
        if is_search and trainer.holds_a_share and run.status != "interrupted":
            del solver  # it holds a copy of most of the ratings
            solver = solver_of(trainer.put_back())
            run = trainer.repeat(run, solver.iterates(penalty, self._accelerated))
        predictor, error_sd = solver.predictor(penalty, run)
        ended = _flag_collapse(run, penalty)
        if biases is True and is_search:  # then biases alone may be right
            ended = replace(run, message=f"{run.message} It completes what Biases leaves over.")
        record = trainer.record(ended, predictor, solver.method, error_sd)
        record = replace(record, groups=record.groups | groups)

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            solver = solver_of(kept)
            again = trainer.repeat(run, solver.iterates(penalty, self._accelerated))
            if again.status == "interrupted":
                raise KeyboardInterrupt
            return [solver.means(again.value, pairs)]

        # A run of a set length repeats or times another, so it is to cost only what was asked.
        is_checked = not self._is_baseline and (tol is not None or validated is not None)
        check = trial if is_checked else None
        return _audited(record, validated, trainer.holds_a_share, check, rng)

    def _run(
        self, trainer: Trainer, solver: Solver, max_iter: int, tol: float | None, penalty: float
    ) -> Run[Point]:
        return trainer.run(
            solver.iterates(penalty, self._accelerated, tol),
            solver.means,
            max_iter,
            converges=tol is not None,
            patience=20 if self._accelerated else 200,
            least_gain=_WORTHWHILE,
            detail=f", penalty {penalty:g}",
        )


@dataclass(frozen=True, kw_only=True)
class WSNM(Completion):
    """Weighted Schatten-p norm minimisation, by proximal alternating linearised minimisation.

    Predicts ``A[user] . B[item]``, plus any ``biases``. An unknown id takes the mean row. With
    ``f`` half the squared error on the ratings and ``|A|_w`` a weighted sum of singular values, the
    objective is ``f + lambda/2 (|A|_w + |B|_w)`` for p = 1/2, and
    ``f + lambda/3 (2 |A|_w + |B|_F^2)`` for p = 2/3. The method is Pan and Hu's WSNM-PALM; these
    equations are reconstructed from its outline.

    Parameters
    ----------
    rank : int
        The most factors. The penalty removes those that the ratings do not support.
    penalty : float or "auto"
        Lambda, in a unit that follows the ratings' number and spread: 0.5 to 1 is usual.
        ``"auto"`` chooses it and the number of iterations on a slice of the training ratings,
        then fits all of them. It takes 0.7 if there are fewer than 100.
    p : {1/2, 2/3}
    accelerate : bool
        Whether to extrapolate and take longer steps, falling back on a plain step whenever the
        objective would rise. False is the paper's algorithm.
    biases : bool or "auto"
        Whether to complete only what `baselines.Biases` leaves over, which the paper does not.
        ``"auto"`` does so if the search for a penalty does not clearly beat that, as on sparse
        ratings.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split(0.2, seed=0)
    >>> bool(bmf.WSNM().fit(train).score(test)["rmse"] < 0.8)
    True
    """

    p: float = 1 / 2
    accelerate: bool = True
    biases: bool | Literal["auto"] = "auto"

    _is_baseline: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("accelerate", self.accelerate, (True, False))
        options.choice("biases", self.biases, (True, False, "auto"))
        if self.p not in (1 / 2, 2 / 3):
            raise DataError(
                f"p must be 1/2 or 2/3, written as that fraction, not {self.p!r}. The factored "
                "objective is defined for those two. For p = 1 use baselines.WNNM."
            )

    def _solver(self, ratings: Ratings, base: Base) -> Solver:
        return Palm(ratings, self.rank, self.p, base)

    @property
    def _accelerated(self) -> bool:
        return self.accelerate


@dataclass(frozen=True, kw_only=True)
class SVT(Completion):
    """Singular value thresholding: every singular value shrinks by the same amount.

    Minimises half the squared error plus lambda times the nuclear norm. This is the penalised
    form for noisy ratings, also known as Soft-Impute; Cai, Candès and Shen's own iteration aims
    to match the ratings exactly. An unknown id takes the mean row.

    Parameters
    ----------
    rank, penalty
        As in `WSNM`.
    """

    def _solver(self, ratings: Ratings, base: Base) -> Solver:
        return WholeMatrix(ratings, self.rank, weighted=False, base=base)


@dataclass(frozen=True, kw_only=True)
class WNNM(Completion):
    """Weighted nuclear norm minimisation: large singular values shrink least.

    Minimises half the squared error plus lambda times a weighted sum of the singular values, with
    the weights of `WSNM`. An unknown id takes the mean row.

    Parameters
    ----------
    rank, penalty
        As in `WSNM`.
    """

    def _solver(self, ratings: Ratings, base: Base) -> Solver:
        return WholeMatrix(ratings, self.rank, weighted=True, base=base)


def _excess_mean(ratings: Ratings) -> float:
    """Return what to take off ratings that lie far from zero, such as 90 to 100.

    The mean sets the largest singular value and so the step size, which would be minute.
    """
    mean, limit = ratings.values.mean(), _FARTHEST_MEAN * ratings.values.std()
    return float(mean - np.clip(mean, -limit, limit))


def _needs_biases(trainer: Trainer, run: Run[Point]) -> bool:
    """Return whether a run left a doubt that it beats `Biases`, as when rows have few ratings."""
    assert trainer.held_out is not None
    assert run.residuals is not None
    excess = baseline.excess_on(trainer.held_out, trainer.fitted, run.residuals)
    return run.status != "interrupted" and excess.share > -max(MARGIN, 2 * excess.se)


def _search(
    run: Run[Point], run_with: Callable[[float], Run[Point]]
) -> tuple[float, Run[Point], pd.DataFrame]:
    """Go on from the usual penalty's run. Return the best penalty, its run, and all those tried."""
    errors: dict[float, float] = {}
    iterations = {}
    penalty: float | None = USUAL_PENALTY
    while penalty is not None:
        run = run_with(penalty) if errors else run
        errors[penalty], iterations[penalty] = run.history["validation_rmse"].min(), run.iteration
        if penalty == min(errors, key=errors.__getitem__):
            chosen, best = penalty, run
        penalty = None if run.status == "interrupted" else _next_penalty(errors)
    if run.status == "interrupted":
        best = replace(best, status=run.status, message="interrupted, so the fit is unfinished.")
    best = replace(best, message=f"{best.message} Of {len(errors)} penalties, {chosen:g} did best.")
    tried = pd.DataFrame({"iterations": iterations, "validation_rmse": errors})
    return chosen, best, tried.rename_axis("penalty").sort_index()


def _next_penalty(errors: dict[float, float]) -> float | None:
    """Walk downhill in steps of `_RATIO`, then try the lowest point of a parabola, then stop."""
    tried = sorted(errors)
    heights = [errors[penalty] for penalty in tried]
    at = int(np.argmin(heights))
    if at in (0, len(tried) - 1):
        level = len(tried) > 2 and heights[at] >= sorted(heights)[1] * (1 - _WORTHWHILE)
        if level or len(tried) > _LONGEST_WALK:
            return None
        return _rounded(tried[at] * (_RATIO if at == len(tried) - 1 else 1 / _RATIO))
    if np.diff(np.log(tried)).min() < 0.9 * np.log(_RATIO):  # the parabola has had its turn
        return None
    near = slice(at - 1, at + 2)
    curve, slope, _ = np.polyfit(np.log(tried[near]), heights[near], 2)
    lowest = _rounded(np.exp(-slope / (2 * curve)))
    return lowest if abs(lowest / tried[at] - 1) > 0.03 else None


def _rounded(penalty: float) -> float:
    """Keep three digits, so that the penalty a fit prints is the one it used."""
    return float(f"{penalty:.3g}")


def _flag_collapse(run: Run[Point], penalty: float) -> Run[Point]:
    if run.status == "interrupted" or run.history["effective_rank"][run.iteration - 1]:
        return run
    message = (
        f"a penalty of {penalty:g} shrank the whole matrix to zero. It is too strong, "
        f"or the ratings show no pattern. A usual one is near {USUAL_PENALTY}."
    )
    return replace(run, status="collapsed", message=message)


def _audited(
    record: Record,
    validated: tuple[Excess, Residuals] | None,
    is_share: bool,
    trial: Trial | None,
    rng: np.random.Generator,
) -> Record:
    """Return the record with its expected error and, if there is a ``trial``, its verdict.

    Trials run unless the validation ratings leave no doubt. Leaving out is no short cut here: on
    sparse ratings these models all but interpolate, and it finds as little as half the error.
    """
    found = None
    if trial is not None and baseline.applies(record):
        if validated is not None and validated[0].is_clear:
            record = baseline.judged(record, validated[0])
        else:
            record, found = baseline.checked(record, trial, rng)
    if validated is not None and not is_share:  # they are what the user expects to meet
        return with_expected_error(record, validated[1])
    if (evidence := found or validated) is None:
        return record
    excess, residuals = evidence
    return with_expected_error(record, residuals, FittedBiases.of(record.train).rmse_at(excess))
