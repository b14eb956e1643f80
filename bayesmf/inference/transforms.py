"""Between a state's natural values and the unconstrained ones that a PyMC model works in."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.mode import Mode

from bayesmf.model.parts import State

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
    return pytensor.function([value], direction(value, *rv.owner.inputs), mode=INTERPRETED)
