"""Mini-batch gradient descent with momentum, as in the PMF paper."""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from bayesmf.inference.objective import Evaluation
from bayesmf.inference.problem import Problem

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
    errors: deque[float] = deque(maxlen=PLATEAU_EPOCHS)
    steps = count(1)
    while True:
        for batch in np.array_split(rng.permutation(ratings), -(-ratings // batch_size)):
            # The paper's rate is for half the batch's squared error on a scale of 0 to 1.
            rate = learning_rate / (problem.state(vector)["noise_precision"] * layout.span**2)
            rate *= len(batch) / ratings
            # One rate cannot suit the offset, which every rating moves, and a rare item too.
            rates = np.minimum(rate, 0.5 / problem.curvature)
            velocity = momentum * velocity - rates * problem(vector, np.sort(batch)).gradient
            vector = vector + velocity
            if (step := next(steps)) % BATCHES_A_PRIOR_UPDATE == 0:
                problem.refresh(vector, noise=step % BATCHES_A_NOISE_UPDATE == 0)
        current = problem.finite(vector)
        errors.append(np.sqrt(current.squared_error / ratings))
        # Noise from the batches keeps the gradient from vanishing, so look for a plateau.
        level = len(errors) == PLATEAU_EPOCHS and np.ptp(errors) < tol / 100 * layout.rating_sd
        yield vector, current, bool(level)
