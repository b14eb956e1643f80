"""Mini-batch gradient descent with momentum, as in the PMF paper."""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from bayesmf.inference.optimize.objective import Evaluation
from bayesmf.inference.optimize.problem import Problem

BATCHES_A_PRIOR_UPDATE = 10
BATCHES_A_NOISE_UPDATE = 100
PLATEAU_EPOCHS = 10


def sgd(
    problem: Problem,
    tol: float,
    rng: np.random.Generator,
    batch_size: int,
    learning_rate: float,
    momentum: float,
) -> Iterator[tuple[np.ndarray, Evaluation, bool]]:
    """Yield the point after each epoch, its evaluation and whether the fit has levelled off."""
    layout = problem.spec.layout
    ratings = len(layout.ratings)
    vector, velocity = problem.start, np.zeros_like(problem.start)
    errors: deque[float] = deque(maxlen=3 * PLATEAU_EPOCHS)
    steps, limits = count(1), _rate_limits(problem)
    while True:
        for batch in np.array_split(rng.permutation(ratings), -(-ratings // batch_size)):
            # The paper's rate is for half the batch's squared error on a scale of 0 to 1.
            rate = learning_rate / (problem.state(vector)["noise_precision"] * layout.link.span**2)
            rate *= len(batch) / ratings
            gradient = _carried(problem, problem(vector, np.sort(batch)).gradient)
            velocity = momentum * velocity - np.minimum(rate, limits) * gradient
            vector = vector + _followed(problem, velocity.copy())
            if (step := next(steps)) % BATCHES_A_PRIOR_UPDATE == 0:
                problem.refresh(vector, noise=step % BATCHES_A_NOISE_UPDATE == 0)
                limits = _rate_limits(problem)
        current = problem.finite(vector)
        errors.append(np.sqrt(current.squared_error / ratings))
        # Noise from the batches keeps the gradient from vanishing, so look for a plateau.
        # It takes three means, since two also agree on either side of a turning point.
        drift = np.inf
        if len(errors) == errors.maxlen:
            drift = np.ptp(np.reshape(errors, (3, -1)).mean(1))
        yield vector, current, bool(drift < tol / 100 * layout.ratings._sd)


def _carried(problem: Problem, gradient: np.ndarray) -> np.ndarray:
    """The paper steps in a row's distance from its prior mean, so history weights feel ratings."""
    views = problem.objective.unflatten(gradient)
    for prior in problem.spec.priors:
        for shift in prior.shifts:
            shift.weights(views)[...] += shift.design.transposed_times(prior.rows(views))
    return gradient


def _followed(problem: Problem, step: np.ndarray) -> np.ndarray:
    """Move the rows along with the weights that shift their mean."""
    views = problem.objective.unflatten(step)
    for prior in problem.spec.priors:
        prior.rows(views)[...] += prior.shift(views)
    return step


def _rate_limits(problem: Problem) -> np.ndarray:
    """One rate cannot suit both the offset, which every rating moves, and a rare item."""
    blocks = [shift.spread.block for prior in problem.spec.priors for shift in prior.shifts]
    is_shift = problem.objective.flatten({block.name: np.ones(block.shape) for block in blocks})
    together = _carried(problem, problem.curvature * _followed(problem, is_shift.copy()))
    return 0.5 / np.where(is_shift, together, problem.curvature)
