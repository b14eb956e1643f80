"""The Gibbs sampler as a PyMC step method, for a model that the user may have changed."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import ancestors

from bayesmf.errors import DataError
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.gibbs.translation import offset_shifts
from bayesmf.inference.objective import Transforms, signature
from bayesmf.inference.plan import TUNE
from bayesmf.inference.start import dispersed, start
from bayesmf.model.declaration import model_of, outline
from bayesmf.model.model import Model
from bayesmf.model.parts import State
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
        if (ours := model_of(model)) is None:
            raise DataError("Gibbs needs a model from a bayesmf model's build(), or a copy of one.")
        self.rng, self.sweeps, self.warm_up = np.random.default_rng(rng), 0, 0
        self._ours, self._usual = ours, ours.start()
        self._drawn = _drawable(ours, _unwanted(model, vars) | invalidated(ours, model))
        if not self._drawn:
            raise DataError(
                "Gibbs has nothing to draw: every variable is left out of vars, or has a "
                "conditional that your changes to the model have altered. Sample without Gibbs."
            )
        self.vars = [model.rvs_to_values[model[name]] for name in sorted(self._drawn)]
        free = {rv.name for rv in model.free_RVs} & self._usual.keys()
        self._transforms = Transforms(model, sorted(free))
        names = [
            x for x in (*ours.data, *self._usual, "extra_score") if x in model and x not in free
        ]
        if "sigma" in model and "noise_precision" in self._usual.keys() - self._drawn:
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
        if "sigma" in given.keys() - self._usual.keys():
            state["noise_precision"] = given["sigma"] ** -2.0
        with fitting:
            if self.sweeps == 0 and self.warm_up:
                state |= self._own(dispersed(self._ours, start(self._ours, self.rng), self.rng))
            at = ChainState(self._ours, state, given.get("extra_score", 0))
            exact = gibbs.is_exact(self.sweeps, self.warm_up)
            due = gibbs.due(self._moves, self.sweeps)
            at = gibbs.sweep(due, at, self.rng, exact=exact)
        self.sweeps += 1
        # The trace reads a point by position, so its order has to stay.
        new = point | self._transforms.to_point(self._own(at.values))
        return new, [{"row_acceptance_rate": at.accepted}]

    def _shared_values(self) -> State:
        return {name: x.get_value(borrow=True) for name, x in self._shared.items()}

    def _follow(self, given: State) -> None:
        """Take up the model's present data. ``set_data`` always stores a new array."""
        data: Any = {name: given.get(name, value) for name, (_, value) in self._ours.data.items()}
        if any(value is not self._data.get(name) for name, value in data.items()):
            self._ours, self._data = with_data(self._ours, data), data
            self._moves = [move for move in _moves(self._ours) if move.names <= self._drawn]

    def _own(self, state: State) -> State:
        return {name: state[name] for name in self._drawn}


def _unwanted(model: pm.Model, wanted: Any) -> set[str]:
    if wanted is None:
        return set()
    wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
    return set(model.named_vars) - {model.values_to_rvs.get(x, x).name for x in wanted}


def _moves(ours: Model) -> list[gibbs.Move]:
    """With its shifts the offset is still drawn when NUTS takes what a translation would move."""
    return [*map(gibbs.shift_move, offset_shifts(ours)), *gibbs.moves(ours)]


def _drawable(ours: Model, taken: set[str]) -> set[str]:
    moves = _moves(ours)
    taken = taken.union(*(x.names for x in moves if x.names & taken and not x.is_extra))
    return set().union(*(move.names for move in moves if move.names.isdisjoint(taken)))


def _evaluator(model: pm.Model, names: list[str]) -> Callable[[State], list[np.ndarray]]:
    """Return a function from a point to the values of these variables."""
    if not names:
        return lambda _: []
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")


def invalidated(ours: Model, model: pm.Model) -> set[str]:
    """Return the built-in variables whose conditionals are no longer those of our model.

    A variable's conditional comes from its own distribution and its children's. So a distribution
    that was added, replaced or cut out by ``pm.do`` takes the variable and its parents with it.
    """
    usual = outline(ours, (lambda: 0.0) if "extra_score" in model else None)
    kept = [x for x in usual.basic_RVs + usual.deterministics if x.name != "extra_score"]
    altered = {
        x.name for x in kept if _signature(model, x.name, usual) != _signature(usual, x.name, usual)
    }
    observed = model.rvs_to_values.get(model.named_vars.get("rating"))
    leaves = {model.named_vars.get("rating_data"), usual["rating_data"]}
    if observed is None or signature([observed], leaves) != signature(
        [usual.rvs_to_values[usual["rating"]]], leaves
    ):
        altered.add("rating")
    same = {x.name for x in kept} - altered
    theirs = [x for x in model.basic_RVs + model.potentials if x.name not in same]
    # A deterministic matters if the built-in model reads it.
    theirs += [x for x in model.deterministics if x.name in usual and x.name not in same]
    parents = _parents(model, theirs) | _parents(usual, (usual[name] for name in altered))
    free = {rv.name for rv in model.free_RVs}
    return {rv.name for rv in usual.free_RVs if rv.name in altered | parents or rv.name not in free}


def with_data(ours: Model, data: State) -> Model:
    """Return our model for PyMC's present data, or refuse if Gibbs cannot follow that."""
    new = ours.after_set_data({name: np.asarray(x)[()] for name, x in data.items()})
    for name, (_, value) in new.data.items():
        if not np.array_equal(data[name], value):
            raise DataError(
                f"{name} was changed with set_data or pm.do. Gibbs follows the data of the "
                "hyperpriors, but its other conditionals were worked out for the ratings that the "
                "model was built on. Call build() again, or sample without Gibbs."
            )
    return new


def _signature(model: pm.Model, name: str, usual: pm.Model) -> str | None:
    if name not in model:
        return None
    leaves = {x for other, x in model.named_vars.items() if other != name and other in usual}
    return signature([model[name]], leaves)


def _parents(model: pm.Model, variables: Iterable[Any]) -> set[str]:
    inputs = [x for variable in variables if variable.owner for x in variable.owner.inputs]
    return {x.name for x in ancestors(inputs, blockers=model.basic_RVs)}
