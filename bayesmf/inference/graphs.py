"""The PyTensor graphs of a PyMC model: their signatures, transforms and compiled densities."""

import pickle
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.compile.mode import NUMBA, Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant, graph_inputs
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort

from bayesmf.kernels.linker import LoopLinker
from bayesmf.kernels.simd import frozen
from bayesmf.model.parts import State
from bayesmf.runtime.threads import compiling

# These graphs are tiny: interpreting them is far quicker than compiling them.
INTERPRETED = Mode(linker="py", optimizer="minimum_compile")


class Transforms:
    """The model's own transforms for some of its free variables, on arrays."""

    def __init__(self, model: pm.Model, names: Iterable[str]) -> None:
        self.value_names = {name: model.rvs_to_values[model[name]].name for name in names}
        self._forward: dict[str, Callable[..., Any]] = {}
        self._backward: dict[str, Callable[..., Any]] = {}
        for name in self.value_names:
            rv = model[name]
            if (transform := model.rvs_to_transforms[rv]) is not None:
                natural, free = rv.type(), model.rvs_to_values[rv].type()
                self._forward[name] = _interpret(natural, transform.forward, rv)
                self._backward[name] = _interpret(free, transform.backward, rv)

    def to_point(self, state: State) -> State:
        """Return the unconstrained values of those variables that ``state`` holds."""
        return {
            value_name: self._forward.get(name, np.asarray)(state[name])
            for name, value_name in self.value_names.items()
            if name in state
        }

    def to_state(self, point: State) -> State:
        return {
            name: self._backward.get(name, np.asarray)(point[value_name])
            for name, value_name in self.value_names.items()
        }


def _interpret(value: Any, direction: Callable[..., Any], rv: Any) -> Callable[..., Any]:
    with compiling:
        return pytensor.function([value], direction(value, *rv.owner.inputs), mode=INTERPRETED)


def signature(graphs: Sequence[Any], leaves: Collection[Any], *, typed: bool = False) -> str:
    """Return a digest of the operations and constants above ``leaves``, which count by name."""
    digests: dict[Any, str] = {}

    def digest(variable: Any) -> str:
        own = digests.get(variable, variable.name)
        if isinstance(variable, Constant) and variable not in leaves and variable.data is not None:
            own = np.asarray(variable.data).tobytes()
        return sha256(
            repr((own, typed and (variable.name, str(variable.type)))).encode()
        ).hexdigest()

    def visit(graphs: Sequence[Any]) -> str:
        for node in toposort(graphs, blockers=[*leaves, *digests]):
            if isinstance(node.op, ViewOp):  # it only names a variable, and a copied model drops it
                digests[node.out] = digests.get(node.inputs[0], digest(node.inputs[0]))
                continue
            text = f"{node.op}{list(map(digest, node.inputs))}"
            digests.update({x: f"{k}{text}" for k, x in enumerate(node.outputs) if x not in leaves})
            # Such an Op prints alike whatever its density, which is kept outside the graph.
            if isinstance(node.op, CustomDistRV | CustomSymbolicDistRV):
                variable = node.default_output()
                digests[variable] += visit([pm.logp(variable, variable.type("value"))])
        return "".join(map(digest, graphs))

    return visit(graphs)


type Function = Callable[[State], tuple[np.ndarray, ...]]


class Density:
    """The negative log density of some variables. Data is an argument, like the values.

    A call returns that, its gradient in each of `moving`, and then any ``more`` outputs. Any
    number of threads may call at once.
    """

    def __init__(self, model: pm.Model, rvs: list[Any], moving: list[str], *more: Any) -> None:
        loss = -pm.pytensorf.rewrite_pregrad(model.logp(rvs, jacobian=False))
        leaves = {x.name: x for x in graph_inputs([loss, *more]) if not isinstance(x, Constant)}
        self.inputs = sorted(leaves)
        self.moving = [name for name in moving if name in leaves]
        outputs = [loss, *pytensor.grad(loss, [leaves[name] for name in self.moving]), *more]
        fresh = {leaves[name]: leaves[name].type(name) for name in self.inputs}
        self._graph = list(fresh.values()), graph_replace(outputs, fresh)
        self._function = _compile(*self._graph)

    def __call__(self, values: State) -> tuple[np.ndarray, ...]:
        return self._function(values)

    @cached_property
    def portable(self) -> Function:
        """The same function, for another process to compile when it is first called there."""
        return partial(_call_pickled, pickle.dumps(self._graph))


def _compile(inputs: list[Any], outputs: list[Any]) -> Function:
    mode = Mode(LoopLinker(), NUMBA.provided_optimizer)
    with pm.Model(check_bounds=False, model=None):  # the engines keep parameters valid
        # The wrapper keeps its arguments in itself, so threads could not share it.
        function = pm.pytensorf.compile(inputs, outputs, mode=mode).vm.jit_fn
    return lambda values: function(*(frozen(values[x.name]) for x in inputs))


def _call_pickled(graph: bytes, values: State) -> tuple[np.ndarray, ...]:
    with compiling:
        function = _unpickle(graph)
    return function(values)


@cache
def _unpickle(graph: bytes) -> Function:
    return _compile(*pickle.loads(graph))


_densities: dict[Hashable, Density] = {}


def cached(graphs: Sequence[Any], blockers: Sequence[Any], make: Callable[[], Density]) -> Density:
    """Return the density made for graphs that are like these down to ``blockers``, or make it."""
    key = signature(graphs, set(blockers), typed=True)
    with compiling:
        if key not in _densities:
            _densities[key] = make()
        return _densities[key]
