"""The Gibbs sampler as a PyMC step method."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pytensor.compile.sharedvalue import SharedVariable

from bayesmf.errors import DataError
from bayesmf.inference.gibbs import sweeps, trades
from bayesmf.inference.gibbs.alterations import invalidated, with_data
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.plan import TUNE
from bayesmf.inference.start import dispersed, start
from bayesmf.inference.transforms import Transforms
from bayesmf.model.declaration import spec_of
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec
from bayesmf.runtime.progress import fitting


@dataclass_state
class _Progress(StepMethodState):
    sweeps: int
    warm_up: int


class Gibbs(BlockedStep):
    """The blocked Gibbs sampler behind ``sample``, for ``pm.sample(step=...)``.

    It draws the variables of a model from ``build``, also after ``model.copy()``, ``pm.do``,
    ``pm.observe`` or ``pm.set_data`` on a hyperprior. PyMC gives NUTS any variables that you have
    added. It also gets the built-in ones whose conditionals your changes have altered, with those
    that are drawn together with them. Unless ``tune`` is 0, each chain starts near a rough fit and
    not at PyMC's initial point.

    Parameters
    ----------
    vars : list of variables, optional
        The built-in variables to draw; by default, all that Gibbs can.
    model : pymc.Model, optional
        By default, the one in context.
    rng : numpy.random.Generator or int, optional
    blocked : bool
        PyMC passes this. Only True is supported.

    Raises
    ------
    DataError
        If the ratings were changed after ``build``, or if nothing is left for it to draw.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> with bmf.PMF(rank=5, biases=False).build(bmf.datasets.simulate()):
    ...     step = bmf.Gibbs()  # for pm.sample(step=step, compute_convergence_checks=False)
    >>> [value.name for value in step.vars]
    ['item_factors', 'noise_precision_log__', 'user_factors']
    """

    name = "gibbs"
    default_tune_steps = TUNE["gibbs"]
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"row_acceptance_rate": (np.float64, [])}
    _state_class = _Progress

    def __init__(
        self, vars: Any = None, *, model: Any = None, rng: Any = None, blocked: bool = True
    ) -> None:
        model = pm.modelcontext(model)
        if (spec := spec_of(model)) is None:
            raise DataError("Gibbs needs a model from a bayesmf model's build(), or a copy of one.")
        self.rng, self.sweeps, self.warm_up = np.random.default_rng(rng), 0, 0
        self._spec, self._usual = spec, spec.start(np.random.default_rng(0))
        self._drawn = _drawable(spec, _unwanted(model, vars) | invalidated(spec, model))
        if not self._drawn:
            raise DataError(
                "Gibbs has nothing to draw: every variable is left out of vars, or has a "
                "conditional that your changes to the model have altered. Sample without Gibbs."
            )
        self.vars = [model.rvs_to_values[model[name]] for name in sorted(self._drawn)]
        free = {rv.name for rv in model.free_RVs} & self._usual.keys()
        self._transforms = Transforms(model, sorted(free))
        names = [
            x for x in (*spec.data, *self._usual, "extra_score") if x in model and x not in free
        ]
        if "sigma" in model and "noise_precision" not in self._drawn:
            names.append("sigma")  # pm.do may have cut it off from the precision
        self._shared = {x: model[x] for x in names if isinstance(model[x], SharedVariable)}
        self._computed = [name for name in names if name not in self._shared]
        self._compute = _evaluator(model, self._computed)
        self._data: State = {}
        self._follow(self._shared_values())

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.sweeps, self.warm_up = 0, tune

    def step(self, point: State) -> tuple[State, list[dict[str, float]]]:
        given = self._shared_values() | dict(zip(self._computed, self._compute(point), strict=True))
        self._follow(given)
        state = self._usual | self._transforms.to_state(point)
        state |= {name: given[name] for name in state.keys() & given.keys()}
        if "sigma" in given:
            state["noise_precision"] = given["sigma"] ** -2.0
        with fitting:
            if self.sweeps == 0 and self.warm_up:
                state |= self._own(dispersed(self._spec, start(self._spec, self.rng), self.rng))
            at = Position(state, given.get("extra_score", 0))
            settled = sweeps.is_settled(self.sweeps, self.warm_up)
            due = sweeps.due(self._moves, self.sweeps)
            at = sweeps.sweep(self._spec, due, at, self.rng, settled=settled)
        self.sweeps += 1
        # The trace reads a point by position, so its order has to stay.
        new = point | self._transforms.to_point(self._own(at.values))
        return new, [{"row_acceptance_rate": at.stats["row_acceptance_rate"]}]

    def _shared_values(self) -> State:
        return {name: x.get_value(borrow=True) for name, x in self._shared.items()}

    def _follow(self, given: State) -> None:
        """Take up the model's present data. ``set_data`` always stores a new array."""
        data: Any = {name: given.get(name, value) for name, (_, value) in self._spec.data.items()}
        if any(value is not self._data.get(name) for name, value in data.items()):
            self._spec, self._data = with_data(self._spec, data), data
            self._moves = [move for move in _moves(self._spec) if move.names <= self._drawn]

    def _own(self, state: State) -> State:
        return {name: state[name] for name in self._drawn}


def _unwanted(model: pm.Model, wanted: Any) -> set[str]:
    if wanted is None:
        return set()
    wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
    return set(model.named_vars) - {model.values_to_rvs.get(x, x).name for x in wanted}


def _moves(spec: Spec) -> list[sweeps.Move]:
    """With its trades the offset is still drawn when NUTS takes what a translation would move."""
    return [sweeps.trade_move(spec, x) for x in trades.of_offset(spec)] + sweeps.moves(spec)


def _drawable(spec: Spec, taken: set[str]) -> set[str]:
    moves = _moves(spec)
    taken = taken.union(*(x.names for x in moves if x.names & taken and not x.is_extra))
    return set().union(*(move.names for move in moves if move.names.isdisjoint(taken)))


def _evaluator(model: pm.Model, names: list[str]) -> Callable[[State], list[np.ndarray]]:
    """Return a function from a point to the values of these variables."""
    if not names:
        return lambda _: []
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")
