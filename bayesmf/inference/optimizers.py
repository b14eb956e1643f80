"""L-BFGS and SGD."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, Protocol

import numpy as np
from scipy.linalg.blas import saxpy

from bayesmf.inference.objective import Evaluation

BATCHES_A_PRIOR_UPDATE = 10
BATCHES_A_NOISE_UPDATE = 100
PLATEAU_EPOCHS = 10
MEMORY = 6
STEPS_A_REFRESH = 5

type Memory = deque[tuple[np.ndarray, np.ndarray, float]]


class Surface(Protocol):
    """What L-BFGS asks of a loss. `point.Loss` explains each member."""

    start: np.ndarray
    adapts: bool

    def __call__(self, vector: np.ndarray) -> Evaluation: ...
    def finite(self, vector: np.ndarray) -> Evaluation: ...
    def refresh(self, vector: np.ndarray) -> None: ...
    def solve(self, gradient: np.ndarray) -> np.ndarray: ...
    def distance(self, gradient: np.ndarray) -> float: ...
    def pruned(self, vector: np.ndarray) -> np.ndarray | None: ...


def lbfgs(loss: Surface, tol: float) -> Iterator[tuple[np.ndarray, Evaluation, bool]]:
    """Yield each iteration's point, its evaluation and whether it has converged.

    The first guess at the Hessian is each parameter's own curvature. Users with 20 ratings and with
    2,000 differ in that a hundredfold. SciPy's L-BFGS cannot be told so, and cannot keep its memory
    while the priors are adapted.

    Convergence is tested just after a refresh, so it means that the priors have settled too.
    """
    vector = loss.start
    current = loss.finite(vector)
    memory: Memory = deque(maxlen=MEMORY)
    while True:
        for step in range(1, STEPS_A_REFRESH + 1):
            direction = _direction(current.gradient, loss, memory)
            moved, new = _line_search(loss, vector, current, direction)
            # The memory only shapes a direction, so single precision will do.
            change = (moved - vector).astype(np.float32)
            gradient_change = (new.gradient - current.gradient).astype(np.float32)
            if (curvature := change @ gradient_change) > 0:
                memory.append((change, gradient_change, curvature))
            else:
                memory.clear()
            vector, current = moved, new
            if step < STEPS_A_REFRESH:
                yield vector, current, False
        loss.refresh(vector)
        if loss.adapts:
            current = loss.finite(vector)
        converged = loss.distance(current.gradient) < tol
        if converged and (smaller := loss.pruned(vector)) is not None:
            vector, converged = smaller, False
            memory.clear()
            loss.refresh(vector)
            current = loss.finite(vector)
        yield vector, current, converged


def _direction(gradient: np.ndarray, loss: Surface, memory: Memory) -> np.ndarray:
    """Return the quasi-Newton step, by the two-loop recursion."""
    direction, amounts = -gradient.astype(np.float32), []
    for change, gradient_change, curvature in reversed(memory):
        amounts.append(change @ direction / curvature)
        direction = saxpy(gradient_change, direction, a=-amounts[-1])
    direction = loss.solve(direction).astype(np.float32)
    if memory:
        _, gradient_change, curvature = memory[-1]
        direction *= curvature / (gradient_change @ loss.solve(gradient_change))
    else:
        direction /= 2  # users and items would each correct the whole error
    for (change, gradient_change, curvature), amount in zip(memory, reversed(amounts), strict=True):
        direction = saxpy(change, direction, a=amount - gradient_change @ direction / curvature)
    return direction.astype(float)


def _line_search(
    loss: Surface, vector: np.ndarray, current: Evaluation, direction: np.ndarray
) -> tuple[np.ndarray, Evaluation]:
    """Shorten the step until the loss falls enough. Stay put if it never does."""
    slope, length = current.gradient @ direction, 1.0
    for _ in range(20):
        moved = vector + length * direction
        new = loss(moved)
        if new.loss <= current.loss + 1e-4 * length * slope:
            return moved, new
        length *= 0.3
    return vector, current


def sgd(
    loss: Any,
    tol: float,
    rng: np.random.Generator,
    batch_size: int,
    learning_rate: float,
    momentum: float,
) -> Iterator[tuple[np.ndarray, Evaluation, bool]]:
    """Like `lbfgs`, for each epoch of the PMF paper's mini-batch descent with momentum."""
    model, ratings = loss.model, len(loss.model.ratings)
    vector, velocity = loss.start, np.zeros_like(loss.start)
    errors: deque[float] = deque(maxlen=3 * PLATEAU_EPOCHS)
    steps, limits = count(1), _rate_limits(loss)
    while True:
        for batch in np.array_split(rng.permutation(ratings), -(-ratings // batch_size)):
            # The paper's rate is for half the batch's squared error on a scale of 0 to 1.
            rate = learning_rate / model.likelihood.precision(loss.state(vector))
            rate *= len(batch) / ratings
            gradient = _carried(loss, loss(vector, np.sort(batch)).gradient)
            velocity = momentum * velocity - np.minimum(rate, limits) * gradient
            vector = vector + _followed(loss, velocity.copy())
            if (step := next(steps)) % BATCHES_A_PRIOR_UPDATE == 0:
                loss.refresh(vector, noise=step % BATCHES_A_NOISE_UPDATE == 0)
                limits = _rate_limits(loss)
        current = loss.finite(vector)
        errors.append(np.sqrt(current.squared_error / ratings))
        # Noise from the batches keeps the gradient from vanishing, so look for a plateau.
        # It takes three means, since two also agree on either side of a turning point.
        drift = np.inf
        if len(errors) == errors.maxlen:
            drift = np.ptp(np.reshape(errors, (3, -1)).mean(1))
        yield vector, current, bool(drift < tol / 100 * model.ratings._sd)


def _carried(loss: Any, gradient: np.ndarray) -> np.ndarray:
    """The paper steps in a row's distance from its prior mean, so history weights feel ratings."""
    views = loss.objective.unflatten(gradient)
    for prior in loss.model.priors:
        for mean in prior.means:
            mean.weights(views)[...] += mean.design.transposed_times(prior.rows(views))
    return gradient


def _followed(loss: Any, step: np.ndarray) -> np.ndarray:
    """Move the rows along with the weights that shift their mean."""
    views = loss.objective.unflatten(step)
    for prior in loss.model.priors:
        prior.rows(views)[...] += prior.mean_term(views)
    return step


def _rate_limits(loss: Any) -> np.ndarray:
    """One rate cannot suit both the offset, which every rating moves, and a rare item."""
    blocks = [mean.prior.block for prior in loss.model.priors for mean in prior.means]
    is_weight = loss.objective.flatten({block.name: np.ones(block.shape) for block in blocks})
    together = _carried(loss, loss.curvature * _followed(loss, is_weight.copy()))
    return 0.5 / np.where(is_weight, together, loss.curvature)
