"""How a PyMC model differs from the one that ``build`` returned, and what Gibbs may still draw."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import ancestors

from bayesmf.errors import DataError
from bayesmf.inference.signature import signature
from bayesmf.model.declaration import outline
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec


def invalidated(spec: Spec, model: pm.Model) -> set[str]:
    """Return the built-in variables whose conditionals are no longer those of the spec.

    A variable's conditional comes from its own distribution and its children's. So a distribution
    that was added, replaced or cut out by ``pm.do`` takes the variable and its parents with it.
    """
    usual = outline(spec, (lambda: 0.0) if "extra_score" in model else None)
    kept = [x for x in usual.basic_RVs + usual.deterministics if x.name != "extra_score"]
    altered = {
        x.name for x in kept if _signature(model, x.name, usual) != _signature(usual, x.name, usual)
    }
    if "rating" in model and model.rvs_to_values.get(model["rating"]) is not _get(
        model, "rating_data"
    ):
        altered.add("rating")
    same = {x.name for x in kept} - altered
    theirs = [x for x in model.basic_RVs + model.potentials if x.name not in same]
    # A deterministic matters if the built-in model reads it.
    theirs += [x for x in model.deterministics if x.name in usual and x.name not in same]
    parents = _parents(model, theirs) | _parents(usual, (usual[name] for name in altered))
    free = {rv.name for rv in model.free_RVs}
    return {rv.name for rv in usual.free_RVs if rv.name in altered | parents or rv.name not in free}


def with_data(spec: Spec, data: State) -> Spec:
    """Return the spec for the model's present data, or refuse if Gibbs cannot follow that."""
    new = spec.with_data({name: np.asarray(x)[()] for name, x in data.items()})
    for name, (_, value) in new.data.items():
        if not np.array_equal(data[name], value):
            raise DataError(
                f"{name} was changed with set_data or pm.do. Gibbs follows the data of the "
                "hyperpriors, but its other conditionals were worked out for the ratings that the "
                "model was built on. Call build() again, or sample without Gibbs."
            )
    return new


def _get(model: pm.Model, name: str) -> Any:
    return model.named_vars.get(name)


def _signature(model: pm.Model, name: str, usual: pm.Model) -> str | None:
    if name not in model:
        return None
    leaves = {x for other, x in model.named_vars.items() if other != name and other in usual}
    return signature([model[name]], leaves)


def _parents(model: pm.Model, variables: Iterable[Any]) -> set[str]:
    inputs = [x for variable in variables if variable.owner for x in variable.owner.inputs]
    return {x.name for x in ancestors(inputs, blockers=model.basic_RVs)}
