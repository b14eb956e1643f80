"""Run a solver with one penalty, or search for the penalty that predicts best."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesmf.completion.descent import Point, Solver, descend
from bayesmf.data.pairs import Pairs
from bayesmf.fit.record import Status
from bayesmf.inference.iterations import Iterate, Outcome, follow
from bayesmf.inference.validation import Validation
from bayesmf.kernels.products import sampled_dot

USUAL_PENALTY = 0.7

_RATIO = np.sqrt(2)
_LONGEST_WALK = 12
_WINDOW = 10
_WORTHWHILE = 1e-4  # the least relative gain in validation RMSE that is worth more work


class Run(NamedTuple):
    """A penalty, and where it led."""

    penalty: float
    outcome: Outcome[Point]

    @property
    def row(self) -> pd.Series:
        return self.outcome.history.iloc[self.outcome.iteration - 1]

    @property
    def error(self) -> float:
        return self.row["validation_rmse"]


@dataclass(frozen=True)
class Runner:
    """The settings that all runs of one fit share."""

    label: str
    accelerate: bool
    max_iter: int
    tol: float | None
    progress: bool | None

    def run(self, solver: Solver, penalty: float, validation: Validation | None = None) -> Run:
        outcome = follow(
            self._iterates(solver, penalty, validation),
            label=f"{self.label}, penalty {penalty:g}",
            max_iter=self.max_iter,
            progress=self.progress,
        )
        return Run(penalty, outcome)

    def search(self, solver: Solver, validation: Validation) -> tuple[Run, pd.DataFrame]:
        """Return the best run, and a table of all that were tried."""
        best = run = self.run(solver, USUAL_PENALTY, validation)
        errors, iterations = {}, {}
        while True:
            errors[run.penalty], iterations[run.penalty] = run.error, run.outcome.iteration
            if run.outcome.status == "interrupted":
                best = Run(best.penalty, best.outcome._replace(status="interrupted"))
                break
            if (penalty := _next_penalty(errors)) is None:
                break
            run = self.run(solver, penalty, validation)
            best = run if run.error < best.error else best
        trials = pd.DataFrame({"iterations": iterations, "validation_rmse": errors})
        return best, trials.rename_axis("penalty").sort_index()

    def _iterates(
        self, solver: Solver, penalty: float, validation: Validation | None
    ) -> Iterator[Iterate[Point]]:
        predict = None if validation is None else predictor_of(solver, validation.pairs)
        patience = 20 if self.accelerate else 200
        objectives = deque([np.inf], maxlen=_WINDOW + 1)
        to_beat, last_gain = np.inf, 0
        for iteration, (point, momentum) in enumerate(descend(solver, penalty, self.accelerate), 1):
            row = {
                "objective": point.objective,
                "train_rmse": point.train_rmse,
                "train_mae": point.train_mae,
                "user_lipschitz": point.lipschitz[0],
                "item_lipschitz": point.lipschitz[1],
                "momentum": momentum,
                "effective_rank": point.rank,
            }
            status: Status | None = None
            if validation is not None and predict is not None:
                row |= validation.errors(predict(point))
                if row["validation_rmse"] < to_beat:
                    to_beat, last_gain = row["validation_rmse"] * (1 - _WORTHWHILE), iteration
                elif iteration - last_gain >= patience:
                    status = "early_stopped"
            objectives.append(point.objective)
            if self.tol is None:
                status = "completed" if iteration == self.max_iter else status
            elif objectives[0] - point.objective <= self.tol * point.objective:
                status = "converged"
            yield Iterate(point, row, status)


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


def predictor_of(solver: Solver, pairs: Pairs) -> Callable[[Point], np.ndarray]:
    """Return a function that predicts as a fit does: an id with no rating takes the mean row."""
    asked = pairs.users, pairs.items
    rated = [counts > 0 for counts in solver.counts]
    rows = [
        np.where((index >= 0) & known[index], index, len(known))
        for index, known in zip(asked, rated, strict=True)
    ]

    def predict(point: Point) -> np.ndarray:
        left, right = (
            np.vstack([factors, known @ factors / known.sum()])
            for factors, known in zip((point.left, point.right), rated, strict=True)
        )
        return sampled_dot(left, right, *rows)

    return predict
