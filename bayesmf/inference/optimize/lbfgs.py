"""L-BFGS whose first guess at the Hessian is each parameter's own curvature.

Users with 20 ratings and with 2,000 differ in curvature a hundredfold. SciPy's L-BFGS cannot be
told so, and cannot keep its memory while the priors are adapted.
"""

from collections import deque
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from scipy.linalg.blas import saxpy

from bayesmf.inference.optimize.objective import Evaluation

MEMORY = 6
STEPS_A_REFRESH = 5

type Memory = deque[tuple[np.ndarray, np.ndarray, float]]


class Problem(Protocol):
    """What L-BFGS asks of a loss. `problem.Problem` explains each member."""

    start: np.ndarray
    adapts: bool

    def __call__(self, vector: np.ndarray) -> Evaluation: ...
    def finite(self, vector: np.ndarray) -> Evaluation: ...
    def refresh(self, vector: np.ndarray) -> None: ...
    def solve(self, gradient: np.ndarray) -> np.ndarray: ...
    def distance(self, gradient: np.ndarray) -> float: ...
    def pruned(self, vector: np.ndarray) -> np.ndarray | None: ...


def lbfgs(problem: Problem, tol: float) -> Iterator[tuple[np.ndarray, Evaluation, bool]]:
    """Yield each iteration's point, its evaluation and whether it has converged.

    Convergence is tested just after a refresh, so it means that the priors have settled too.
    """
    vector = problem.start
    current = problem.finite(vector)
    memory: Memory = deque(maxlen=MEMORY)
    while True:
        for step in range(1, STEPS_A_REFRESH + 1):
            direction = _direction(current.gradient, problem, memory)
            moved, new = _line_search(problem, vector, current, direction)
            # The memory only shapes a direction, so single precision will do.
            change = (moved - vector).astype(np.float32)
            gradient_change = (new.gradient - current.gradient).astype(np.float32)
            if (bend := change @ gradient_change) > 0:
                memory.append((change, gradient_change, bend))
            else:
                memory.clear()
            vector, current = moved, new
            if step < STEPS_A_REFRESH:
                yield vector, current, False
        problem.refresh(vector)
        if problem.adapts:
            current = problem.finite(vector)
        converged = problem.distance(current.gradient) < tol
        if converged and (smaller := problem.pruned(vector)) is not None:
            vector, converged = smaller, False
            memory.clear()
            problem.refresh(vector)
            current = problem.finite(vector)
        yield vector, current, converged


def _direction(gradient: np.ndarray, problem: Problem, memory: Memory) -> np.ndarray:
    """Return the quasi-Newton step, by the two-loop recursion."""
    direction, amounts = -gradient.astype(np.float32), []
    for change, gradient_change, bend in reversed(memory):
        amounts.append(change @ direction / bend)
        direction = saxpy(gradient_change, direction, a=-amounts[-1])
    direction = problem.solve(direction).astype(np.float32)
    if memory:
        _, gradient_change, bend = memory[-1]
        direction *= bend / (gradient_change @ problem.solve(gradient_change))
    else:
        direction /= 2  # users and items would each correct the whole error
    for (change, gradient_change, bend), amount in zip(memory, reversed(amounts), strict=True):
        direction = saxpy(change, direction, a=amount - gradient_change @ direction / bend)
    return direction.astype(float)


def _line_search(
    problem: Problem, vector: np.ndarray, current: Evaluation, direction: np.ndarray
) -> tuple[np.ndarray, Evaluation]:
    """Shorten the step until the loss falls enough. Stay put if it never does."""
    slope, length = current.gradient @ direction, 1.0
    for _ in range(20):
        moved = vector + length * direction
        new = problem(moved)
        if new.loss <= current.loss + 1e-4 * length * slope:
            return moved, new
        length *= 0.3
    return vector, current
