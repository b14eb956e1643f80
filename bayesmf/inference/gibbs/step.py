"""The Gibbs sampler as a PyMC step method."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pytensor.graph import ancestors

from bayesmf.errors import DataError
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.start import dispersed, start
from bayesmf.inference.transforms import Transforms
from bayesmf.model.declaration import spec_of
from bayesmf.model.part import State
from bayesmf.model.spec import Spec
from bayesmf.runtime.progress import fitting


@dataclass_state
class _Progress(StepMethodState):
    sweeps: int
    warm_up: int


class Gibbs(BlockedStep):
    """The blocked Gibbs sampler behind ``sample``, for ``pm.sample(step=...)``.

    It draws the variables of a model from ``build``, and PyMC gives NUTS any that you have added.
    If something that you added depends on a built-in variable, Gibbs's conditionals no longer
    hold for it, so NUTS takes that variable too, with those that are drawn together with it.
    Unless ``tune`` is 0, each chain starts near a rough fit and not at PyMC's initial point.

    Parameters
    ----------
    vars : list of variables, optional
        The built-in variables to draw; by default, all that Gibbs can.
    model : pymc.Model, optional
        By default, the one in context.
    rng : numpy.random.Generator or int, optional
    blocked : bool
        PyMC passes this. Only True is supported.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> with bmf.PMF(rank=5, biases=False).build(bmf.datasets.simulate()):
    ...     step = bmf.Gibbs()  # for pm.sample(step=step, compute_convergence_checks=False)
    >>> [value.name for value in step.vars]
    ['item_factors', 'noise_precision_log__', 'user_factors']
    """

    name = "gibbs"
    default_tune_steps = sweeps.TUNE
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"row_acceptance_rate": (np.float64, [])}
    _state_class = _Progress

    def __init__(
        self, vars: Any = None, *, model: Any = None, rng: Any = None, blocked: bool = True
    ) -> None:
        model = pm.modelcontext(model)
        self._spec = spec = _checked_spec(model)
        moves = sweeps.moves(spec)
        own = sorted({name for move in moves for name in move.names})
        taken = _taken_by_others(model, own, vars)
        # The offset's move cannot stand in for the draw of a side's rows.
        self._held = taken.union(
            *(m.names for m in moves if m.names & taken and "offset" not in m.names)
        )
        self._moves = [move for move in moves if move.names.isdisjoint(self._held)]
        self._held |= set(own).difference(*(move.names for move in self._moves))
        self._transforms = Transforms(model, own)
        self.vars = [model.rvs_to_values[model[name]] for name in own if name not in self._held]
        self.rng, self.sweeps, self.warm_up = np.random.default_rng(rng), 0, 0
        self._extra = None
        if "extra_score" in model.named_vars:
            (extra,) = model.replace_rvs_by_values([model["extra_score"]])
            self._extra = model.compile_fn(extra, inputs=model.value_vars, on_unused_input="ignore")

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.sweeps, self.warm_up = 0, tune

    def step(self, point: State) -> tuple[State, list[dict[str, float]]]:
        state = self._transforms.to_state(point)
        with fitting:
            if self.sweeps == 0 and self.warm_up:
                state |= self._own(dispersed(self._spec, start(self._spec, self.rng), self.rng))
            at = Position(state, 0 if self._extra is None else self._extra(point))
            settled = sweeps.is_settled(self.sweeps, self.warm_up)
            at = sweeps.sweep(self._spec, self._moves, at, self.rng, settled=settled)
        self.sweeps += 1
        # The trace reads a point by position, so its order has to stay.
        new = point | self._transforms.to_point(self._own(at.values))
        return new, [{"row_acceptance_rate": at.stats["row_acceptance_rate"]}]

    def _own(self, state: State) -> State:
        return {name: value for name, value in state.items() if name not in self._held}


def _checked_spec(model: pm.Model) -> Spec:
    if (spec := spec_of(model)) is None:
        raise DataError("Gibbs needs a model that a bayesmf model's build() returned.")
    for name, (_, value) in spec.data.items():
        if not np.array_equal(model[name].get_value(borrow=True), value):
            raise DataError(
                f"{name} was changed with set_data, and Gibbs draws from the ratings that the "
                "model was built for. Call build() on the new ratings."
            )
    return spec


def _taken_by_others(model: pm.Model, own: list[str], wanted: Any) -> set[str]:
    """Return the built-in variables that Gibbs must leave to another step method."""
    added = [rv for rv in model.basic_RVs if rv.name not in (*own, "rating")] + model.potentials
    added += [model["extra_score"]] if "extra_score" in model.named_vars else []
    inputs = [x for variable in added for x in variable.owner.inputs]
    held = {x.name for x in ancestors(inputs, blockers=model.basic_RVs)} & set(own)
    if wanted is not None:
        wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
        held |= set(own) - {model.values_to_rvs.get(x, x).name for x in wanted}
    return held
