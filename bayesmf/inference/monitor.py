"""Follow any iterative fit: keep its history, stop it in time, and say how it ended."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesmf import options
from bayesmf.data import Ratings, as_new_ratings, as_ratings, ids, splits
from bayesmf.errors import DataError
from bayesmf.progress import deferred_interrupt, progress_bar
from bayesmf.results.record import Status
from bayesmf.results.scoring import average_errors, clipped_error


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


class Validation(NamedTuple):
    """Held-out ratings, numbered as in the training ratings with -1 for an unknown id."""

    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray
    scale: tuple[float, float]

    def errors(self, predictions: np.ndarray) -> dict[str, float]:
        """Return the columns that these ratings add to a row of history."""
        errors = average_errors(clipped_error(predictions, self.values, self.scale))
        return {f"validation_{name}": float(value) for name, value in errors.items()}


def hold_out(
    train: Ratings, validation: Any, rng: np.random.Generator
) -> tuple[Ratings, Validation | None]:
    """Return the ratings to fit, with the ids of ``train``, and those to stop on.

    ``validation`` is None, ratings, or the share of ``train`` to set aside.
    """
    if validation is None:
        return train, None
    if isinstance(validation, int | float | np.floating):
        options.number("validation, as a share,", validation, 0, 1, ends=False)
        held = np.zeros(len(train), dtype=bool)
        held[rng.permutation(len(train))[: max(1, round(validation * len(train)))]] = True
        if held.all() or np.ptp(train.values[~held]) == 0:
            raise DataError(
                f"{len(train)} ratings are too few to set a share of {validation} aside. "
                "Pass other ratings as validation=."
            )
        validation = splits.take(train, np.flatnonzero(held), compact=False)
        train = splits.take(train, np.flatnonzero(~held), compact=False)
    validation = as_new_ratings(validation)
    users = ids.locate(train.users, validation.users)[validation.user_index]
    items = ids.locate(train.items, validation.items)[validation.item_index]
    return train, Validation(users, items, validation.values, train.scale)


def training_ratings(train: Any) -> Ratings:
    """Return ``train`` as `Ratings` that a model can be fitted to."""
    train = as_ratings(train)
    check_varied(train.values)
    return train


def check_varied(values: np.ndarray) -> None:
    if np.ptp(values) == 0:
        raise DataError(
            f"Every training rating is {values[0]:g}, but ratings must vary. "
            "bayesmf does not model clicks or purchases."
        )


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
        "collapsed": (
            f"the factors collapsed within {steps}. The ratings may be too few to show "
            "any tastes. Otherwise lower any penalty that you set, or avoid adapt='joint'."
        ),
    }[outcome.status]
    if chosen < ran:
        reason += f" Iteration {chosen} did best on the validation ratings, and is the one kept."
    return reason
