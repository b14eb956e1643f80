"""Parts of a model's ``logp`` with their gradients, compiled once for each structure of graph."""

import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.mode import NUMBA, Mode
from pytensor.graph import Constant, graph_inputs
from pytensor.graph.replace import graph_replace

from bayesmf.inference.signature import signature
from bayesmf.kernels.linker import LoopLinker
from bayesmf.kernels.shards import frozen
from bayesmf.model.parts import State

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
    with _compiling:
        function = _unpickle(graph)
    return function(values)


@cache
def _unpickle(graph: bytes) -> Function:
    return _compile(*pickle.loads(graph))


_densities: dict[Hashable, Density] = {}
_compiling = threading.Lock()


def cached(graphs: Sequence[Any], blockers: Sequence[Any], make: Callable[[], Density]) -> Density:
    """Return the density made for graphs that are like these down to ``blockers``, or make it."""
    key = signature(graphs, set(blockers), typed=True)
    with _compiling:
        if key not in _densities:
            _densities[key] = make()
        return _densities[key]
