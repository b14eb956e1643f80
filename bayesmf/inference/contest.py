"""Choose among forms of a model, by quick fits to slices of the training ratings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.inference.audit import means_of_halves
from bayesmf.inference.gibbs.chains import run_gibbs
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.estimate import Settings, fit_point
from bayesmf.inference.plan import Plan
from bayesmf.inference.trials import corner, slices
from bayesmf.inference.validation import Validation
from bayesmf.inference.yardstick import Excess
from bayesmf.model.spec import Spec

RANK = 8
"""The most factors in a trial. Further ones cost time, and barely change which form is best."""

_FOLDS = 4
_RATINGS = 40_000
_SHARE = 0.04
"""Trials see `_RATINGS`, or this share of the ratings if that is more."""

_JUDGED = 8000
_CLEAR = 1.5
"""The standard errors by which a form must lose to be passed over. A gap that is all due to one
wild rating has one."""

_SURE = 3.0
"""The standard errors from which further slices would not change a verdict."""

_SLIGHT = 0.01
"""The trials end once no form can have an RMSE this far below the winner's, as a share of it."""

type Engine = Callable[[Spec, Pairs, np.random.Generator], Sequence[np.ndarray]]
"""Fits a spec and predicts the pairs: once, or from each half of a chain."""


class Verdict(NamedTuple):
    """The winner's position, and each form's RMSE as a share above its, on so many ratings."""

    winner: int
    excess: list[float]
    judged: int


def short_chain(progress: bool | None) -> Engine:
    """Return the engine whose trials stand in for a posterior."""
    plan = Plan(draws=30, tune=30, chains=1, thin=1, progress=progress)

    def engine(spec: Spec, pairs: Pairs, rng: np.random.Generator) -> list[np.ndarray]:
        draws = run_gibbs(spec, plan, rng, "Choosing a likelihood")
        if not draws.finished:
            raise KeyboardInterrupt
        return means_of_halves(draws.predictor, pairs)

    return engine


def rough_fit(adapt: Adapt, settings: Settings) -> Engine:
    """Return the engine whose trials stand in for a point fit."""
    rough = replace(settings, optimizer="lbfgs", max_iter=60, tol=0.03)
    # Joint adaptation is no good without validation ratings, and these are for judging.
    adapt = adapt and "marginal"

    def engine(spec: Spec, pairs: Pairs, rng: np.random.Generator) -> list[np.ndarray]:
        outcome, _ = fit_point(spec, adapt, None, rough, rng, "Choosing a likelihood")
        if outcome.status == "interrupted":
            raise KeyboardInterrupt
        return [outcome.value.mean(pairs)]

    return engine


def contest(train: Ratings, forms: Sequence[Callable[[Ratings], Spec]], engine: Engine) -> Verdict:
    """Return the first of the forms whose held-out RMSE is not clearly above the lowest.

    The seed is fixed, so that the same ratings always get the same model.
    """
    rng = np.random.default_rng(0)
    some = corner(train, max(_RATINGS, int(_SHARE * len(train))), rng)
    squares = [np.empty(0) for _ in forms]
    running, judged = list(range(len(forms))), 0
    for kept, rest in slices(some, _JUDGED, rng, _FOLDS):
        for k in running:
            spec = forms[k](kept)
            held = Validation.of(kept, rest, spec.score.columns)
            errors = [held.missed_by(means) for means in engine(spec, held.pairs, rng)]
            # Each half of a chain has its own Monte Carlo error, which drops out of this.
            squares[k] = np.r_[squares[k], errors[0] * errors[-1]]
        judged += len(rest)
        best = min(running, key=lambda k: squares[k].mean())
        gaps = {k: Excess.of(squares[k], squares[best]) for k in running}
        winner = next(k for k, gap in gaps.items() if gap.share <= _CLEAR * gap.se)
        running = [k for k, gap in gaps.items() if gap.share <= _SURE * gap.se]
        regrets = (Excess.of(squares[winner], squares[k]) for k in running)
        if all(regret.share + _SURE * regret.se < _SLIGHT for regret in regrets):
            break
    if not judged:
        raise DataError("Nearly all the ratings are equal.")
    excess = [Excess.of(x, squares[winner][: len(x)]).share for x in squares]
    return Verdict(winner, excess, judged)
