"""The state of a MAP fit, which either optimiser drives."""

from collections.abc import Callable

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.optimize import adaptation
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.objective import Evaluation, Objective
from bayesmf.inference.start import start
from bayesmf.model.layout import State
from bayesmf.model.spec import Spec


class Problem:
    """A loss over one vector, whose priors, noise and curvature are refreshed now and then."""

    def __init__(self, spec: Spec, adapt: Adapt, rng: np.random.Generator) -> None:
        self.spec, self.adapt = spec, adapt
        self.objective = Objective(spec)
        self._held = start(spec, rng, tapered=True)
        self.start = self.objective.flatten(self._held)
        self.geometry, self._has_pruned = adaptation.flat(spec), False
        self.refresh(self.start, priors=False, noise=False)

    def state(self, vector: np.ndarray) -> State:
        return self._held | self.objective.unflatten(vector)

    def refresh(self, vector: np.ndarray, *, priors: bool = True, noise: bool = True) -> None:
        """Adapt what the model lets adapt, and measure the curvature at ``vector``."""
        state = self.state(vector)
        if self.adapt and priors:
            state |= adaptation.update_priors(self.spec, state, self.geometry)
        if self.adapt and noise:
            state |= adaptation.update_noise(self.spec, state, self.geometry)
        self._held = state
        self.objective.hold(state)
        self.geometry = adaptation.measure(self.spec, state, self.geometry, self.adapt)
        self.curvature = self.objective.flatten(self.geometry.curvature)
        self._penalty = self.objective.flatten(self.geometry.penalty)
        self._couplings = {
            name: _woodbury(directions, strength, self.geometry.curvature[name])
            for prior in self.spec.priors
            for name, (directions, strength) in prior.couplings(state).items()
        }

    def pruned(self, vector: np.ndarray) -> np.ndarray | None:
        """Return a converged ``vector`` without factors if it is better so, and otherwise None."""
        if self.adapt != "marginal" or self._has_pruned or not self.spec.has_biases:
            return None
        self._has_pruned, state = True, self.state(vector)
        if adaptation.supports_factors(self.spec, state, self.geometry):
            return None
        factors = {block.name for block in self.spec.blocks if block.rank}
        return self.objective.flatten({name: state[name] for name in state.keys() - factors})

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Divide a gradient by the curvature."""
        step = gradient / self.curvature
        views = self.objective.unflatten(step)
        for name, correction in self._couplings.items():
            rows = views[name].reshape(len(views[name]), -1)
            rows -= correction(rows)
        return step

    def __call__(self, vector: np.ndarray, batch: np.ndarray | None = None) -> Evaluation:
        loss, gradient, squared_error = self.objective(vector, batch)
        if self.geometry.penalty:
            pull = self._penalty * vector
            loss, gradient = loss + pull @ vector / 2, gradient + pull
        return Evaluation(loss, gradient, squared_error)

    def finite(self, vector: np.ndarray) -> Evaluation:
        """Evaluate at a point that the fit has moved to, and so cannot step back from."""
        evaluation = self(vector)
        if not np.isfinite(evaluation.loss + evaluation.gradient.sum()):
            raise FitError(
                "The objective is no longer finite. Use a larger penalty, a smaller "
                "learning_rate, or the default optimizer."
            )
        return evaluation

    def distance(self, gradient: np.ndarray) -> float:
        """Return how many posterior sds the fit is from the optimum, for each fitted parameter.

        Dividing by the effective number of parameters keeps unused factors from diluting it.
        """
        return float(np.sqrt(abs(gradient @ self.solve(gradient)) / max(self.geometry.freedom, 1)))


def _woodbury(
    directions: np.ndarray, strength: np.ndarray, diagonal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return what a low-rank coupling takes off a step that was divided by the diagonal."""
    inner = np.stack([directions.T @ (directions / column[:, None]) for column in diagonal.T])
    inverse = np.linalg.inv(inner + np.eye(directions.shape[1]) / strength[:, None, None])
    return lambda step: (
        directions @ np.einsum("tab,bt->at", inverse, directions.T @ step) / diagonal
    )
