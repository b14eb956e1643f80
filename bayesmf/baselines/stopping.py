"""Choose the number of iterations on validation ratings, then run as many on all the ratings."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.fit.fit import Fit, announce
from bayesmf.fit.predictors import Predictor
from bayesmf.fit.record import Record
from bayesmf.inference.expected_error import Misses, with_expected_error
from bayesmf.inference.iterations import Iterate, Outcome, explain, follow
from bayesmf.inference.validation import Validation, hold_out
from bayesmf.runtime import options
from bayesmf.runtime.progress import fitting

_FEWEST_TO_TUNE = 100


class Stopped[T](NamedTuple):
    """How the last run ended, and the RMSE to expect of it on new ratings."""

    outcome: Outcome[T]
    message: str
    error_sd: float
    misses: Misses | None
    held_out: Validation | None

    def fit(self, predictor: Predictor, train: Ratings, model: object, method: str) -> Fit:
        record = Record(
            predictor=predictor,
            train=train,
            model=repr(model),
            method=method,
            status=self.outcome.status,
            message=self.message,
            error_sd=self.error_sd,
            history=self.outcome.history,
            groups=self.held_out.groups if self.held_out else {},
        )
        if self.misses is not None:
            record = with_expected_error(record, self.misses, self.error_sd)
        return announce(record)


def stop_early[T](
    iterates: Callable[[Ratings, Validation | None], Iterator[Iterate[T]]],
    predictor_of: Callable[[T], Predictor],
    train: Ratings,
    validation: Any,
    rng: np.random.Generator,
    *,
    label: str,
    max_iter: int,
    patience: int | None,
    progress: bool | None,
) -> Stopped[T]:
    """Run a method for which reaching ``max_iter`` is a normal end.

    By default a tenth of the ratings is set aside. A share is put back for a second run.
    """
    options.whole("max_iter", max_iter)
    if patience is not None:
        options.whole("patience", patience)
    if validation is None and len(train) >= _FEWEST_TO_TUNE:
        validation = 0.1
    fitted, held_out = hold_out(train, validation, rng)

    def run(steps: Iterator[Iterate[T]], most: int) -> Outcome[T]:
        end = follow(steps, label=label, max_iter=most, patience=patience, progress=progress)
        return end._replace(status="completed") if end.status == "max_iter" else end

    with fitting:
        outcome = trial = run(iterates(fitted, held_out), max_iter)
        message, misses = explain(trial), None
        if held_out is not None:
            means = predictor_of(trial.value).mean(held_out.pairs)
            misses = Misses.held_out(fitted, held_out, means)
        if fitted is not train and trial.status != "interrupted":
            outcome = run(iterates(train, None), trial.iteration)
            message += f" Then {outcome.iteration} iterations ran on all the ratings."
            history = outcome.history.join(trial.history.filter(like="validation"))
            status = outcome.status if outcome.status == "interrupted" else trial.status
            outcome = outcome._replace(history=history, status=status)
    # The training error of so flexible a model says nothing of new ratings.
    spread = train.values.std()
    error = trial.history.iloc[trial.iteration - 1].get("validation_rmse", spread)
    message = explain(outcome) if outcome.status == "interrupted" else message
    return Stopped(outcome, message, float(max(error, 0.01 * spread)), misses, held_out)
