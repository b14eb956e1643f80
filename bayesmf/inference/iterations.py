"""Follow any iterative fit: keep its history, stop it in time, and say how it ended."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesmf.fit.record import Status
from bayesmf.runtime.progress import deferred_interrupt, progress_bar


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
