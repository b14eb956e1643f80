"""The state of a point fit, which either optimiser drives."""

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.optimize import adaptation, coupling
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.objective import Evaluation, Objective
from bayesmf.inference.optimize.revival import revived
from bayesmf.inference.start import start
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec


class Problem:
    """A loss over one vector, whose priors, noise and curvature are refreshed now and then.

    Without ``factors`` they start at zero, where no gradient moves them. ``warm`` is a state to
    start from.
    """

    def __init__(
        self,
        spec: Spec,
        adapt: Adapt,
        rng: np.random.Generator,
        *,
        factors: bool = True,
        warm: State | None = None,
    ) -> None:
        self.spec, self.adapt = spec, adapt
        # Under fixed priors and Gaussian noise, the noise has no say in the optimum.
        self.adapts = bool(adapt or spec.integrated) or not spec.likelihood.is_gaussian
        self.objective = Objective(spec)
        self._held = revived(spec, warm, rng) if warm else start(spec, rng, tapered=True)
        self.start = self.objective.flatten(self._held) if factors else self._bare(self._held)
        self.geometry, self._has_pruned = adaptation.flat(spec), not factors
        self._coupled = [
            (prior, shift, scale, coupling.directions(shift.design, scale))
            for prior in spec.priors
            for shift in prior.shifts
            for scale in [prior.spread.conditional(self._held).scale[:, None]]
        ]
        # Each side's variances depend on the other's, so a warm start needs a few rounds.
        for _ in range(3 if warm and adapt == "marginal" else 1):
            self.refresh(self.start, priors=False, noise=False)

    def state(self, vector: np.ndarray) -> State:
        return self._held | self.objective.unflatten(vector)

    def refresh(self, vector: np.ndarray, *, priors: bool = True, noise: bool = True) -> None:
        """Adapt what the model lets adapt, and measure the curvature at ``vector``."""
        state = self.state(vector)
        if (self.adapt or self.spec.integrated) and priors:
            state |= adaptation.update_priors(self.spec, state, self.geometry)
        if self.adapts and noise:
            state |= adaptation.update_noise(self.spec, state, self.geometry, self.adapt)
        self._held = state
        self.objective.hold(state)
        self.geometry = adaptation.measure(self.spec, state, self.geometry, self.adapt)
        self.curvature = self.objective.flatten(self.geometry.curvature)
        self._penalty = self.objective.flatten(self.geometry.penalty)
        self._couplings = {}
        for prior, shift, scale, basis in self._coupled:
            name, precision = shift.spread.block.name, prior.spread.conditional(state).diagonal()
            mean = np.mean(precision / scale, axis=0)
            self._couplings[name] = coupling.woodbury(basis, mean, self.geometry.curvature[name])

    def pruned(self, vector: np.ndarray) -> np.ndarray | None:
        """Return a converged ``vector`` without factors if it is better so, and otherwise None."""
        if self.adapt != "marginal" or self._has_pruned or not self.spec.score.has_levels:
            return None
        self._has_pruned, state = True, self.state(vector)
        supported = adaptation.supports_factors(self.spec, state, self.geometry)
        return None if supported else self._bare(state)

    def _bare(self, state: State) -> np.ndarray:
        """Return the vector of ``state`` with every factor at zero."""
        factors = {block.name for block in self.spec.blocks if block.column_dims}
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
            slope = self._penalty * vector
            loss, gradient = loss + slope @ vector / 2, gradient + slope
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
        effective = max(self.geometry.effective_parameters, 1)
        return float(np.sqrt(abs(gradient @ self.solve(gradient)) / effective))
