"""Fit the most probable factors, and adapt the priors if the model asks for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayesmf.data import ShardedRatings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.inference import labelling
from bayesmf.inference.iterations import Iterate, Outcome, follow
from bayesmf.inference.optimize.adaptation import Adapt, update_noise
from bayesmf.inference.optimize.lbfgs import lbfgs
from bayesmf.inference.optimize.left_out import LeftOut
from bayesmf.inference.optimize.problem import Problem
from bayesmf.inference.optimize.sgd import sgd
from bayesmf.inference.validation import Validation
from bayesmf.kernels.products import sampled_dot
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec
from bayesmf.runtime import memory, options

COLLAPSED = 0.01
"""Factors have collapsed when they add less than this fraction of the ratings' sd."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `FactorModel.fit` that steer the optimiser."""

    optimizer: str
    max_iter: int
    tol: float
    patience: int | None
    batch_size: int
    learning_rate: float
    momentum: float
    progress: bool | None
    factors: bool = True

    def __post_init__(self) -> None:
        options.choice("optimizer", self.optimizer, ("lbfgs", "sgd"))
        options.whole("max_iter", self.max_iter)
        options.number("tol", self.tol)
        if self.patience is not None:
            options.whole("patience", self.patience)
        options.whole("batch_size", self.batch_size)
        options.number("learning_rate", self.learning_rate, ends=False)
        options.number("momentum", self.momentum, 0, 0.999)


def fit_point(
    spec: Spec,
    adapt: Adapt,
    validation: Validation | None,
    settings: Settings,
    rng: np.random.Generator,
    label: str,
    warm: State | None = None,
) -> tuple[Outcome[FactorPredictor], LeftOut]:
    """Return how the fit went, and a way to estimate its errors without new ratings."""
    # L-BFGS holds about 30 vectors of parameters, and the rest about 4 of ratings.
    size = 240 * spec.entries + 32 * len(spec.layout.local)
    if isinstance(ratings := spec.layout.ratings, ShardedRatings):
        # Each shard is sent every item's rows, and returns their gradient.
        size += 16 * len(ratings.runs) * len(ratings.items) * spec.layout.rank
    memory.room_for(size, f"A fit at rank {spec.layout.rank}", "Use a lower rank.")
    problem = Problem(spec, adapt, rng, factors=settings.factors, warm=warm)
    outcome = follow(
        _iterates(problem, validation, settings, rng),
        label=label,
        max_iter=settings.max_iter,
        patience=settings.patience,
        progress=settings.progress,
    )
    state = outcome.value
    left_out = LeftOut(spec, state, problem.geometry)
    if not problem.adapts:
        state = state | update_noise(spec, state, problem.geometry, adapt)
    return Outcome(_predictor(spec, state), *outcome[1:]), left_out


def _iterates(
    problem: Problem, validation: Validation | None, settings: Settings, rng: np.random.Generator
) -> Iterator[Iterate[State]]:
    spec = problem.spec
    if settings.optimizer == "sgd":
        rates = settings.batch_size, settings.learning_rate, settings.momentum
        steps = sgd(problem, settings.tol, rng, *rates)
    else:
        steps = lbfgs(problem, settings.tol)
    for vector, evaluation, converged in steps:
        state = problem.state(vector)
        if problem.adapt == "marginal":  # a fold-in needs these, to climb the same bound
            for block in (prior.block for x in spec.layout.sides for prior in spec.priors_of(x)):
                state[f"{block.name}_variance"] = block.unrows(
                    problem.geometry.variances[block.name]
                )
        row = {
            "objective": evaluation.loss,
            "gradient_size": problem.distance(evaluation.gradient),
            "train_rmse": np.sqrt(evaluation.squared_error / len(spec.layout.ratings)),
        }
        if validation is not None:
            row |= validation.errors(_predict(spec, state, validation.pairs))
        if problem.adapt == "joint" and _variances_vanished(spec, state):
            yield Iterate(state, row, "collapsed")  # the joint objective only improves from here
        yield Iterate(state, row, "converged" if converged else None)


def _predict(spec: Spec, state: State, pairs: Pairs) -> np.ndarray:
    """Predict with the compiled kernel, after giving unknown ids a last row: the prior's mean."""
    if spec.effects or spec.likelihood.is_bounded:
        return _predictor(spec, state).mean(pairs)
    halves, positions = [], []
    for side, index in zip(spec.layout.sides, (pairs.users, pairs.items), strict=True):
        padded, needed = dict(state), (index < 0).any()  # the mean may cost a pass
        for prior in spec.priors_of(side):
            last = prior.population(state).moments()[0] if needed else np.zeros(prior.block.width)
            padded[prior.block.name] = prior.block.unrows(np.vstack([prior.rows(state), last]))
        halves.append(spec.score.packed(side.name, padded))
        positions.append(index % (side.size + 1))
    return spec.layout.link(sampled_dot(*halves, *positions))


def _predictor(spec: Spec, state: State) -> FactorPredictor:
    return labelling.predictor(spec, {x: np.asarray(state[x])[None, None] for x in state})


def lacks_factors(spec: Spec, values: State) -> bool:
    """Return whether the factors of a point fit add next to nothing to its predictions."""
    layout = spec.layout
    users, items = (values[f"{side.name}_factors"].reshape(side.size, -1) for side in layout.sides)
    if spec.score.has_levels:  # a factor that all rows share is only another bias
        users, items = users - users.mean(0), items - items.mean(0)
    mean, square = layout.shards.product_sums(users, items) / len(layout.ratings)
    return bool(square - mean**2 < (COLLAPSED * layout.score_sd) ** 2)


def _variances_vanished(spec: Spec, state: State) -> bool:
    """Joint adaptation can also shrink one side of each factor while the other side grows."""
    layout = spec.layout
    smaller = np.minimum(state["user_factors"].var(0), state["item_factors"].var(0))
    # The hyperprior's own floor under a variance is higher when there are few rows.
    floor = np.clip(10 / min(layout.user.size, layout.item.size), COLLAPSED, 0.05)
    return bool(smaller.max() < floor * layout.factors(layout.user).expected.sd ** 2)
