"""A model's ``logp`` and its gradient, as PyTensor compiles them."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, ancestors, graph_inputs
from pytensor.graph.replace import graph_replace

from bayesmf.inference.transforms import Transforms
from bayesmf.parts.layout import State
from bayesmf.parts.spec import Spec


class Evaluation(NamedTuple):
    """A loss in nats, its gradient, and the ratings' sum of squared errors."""

    loss: float
    gradient: np.ndarray
    squared_error: float


class Term:
    """Part of a model's log density with its gradient. Data is an argument, like the values."""

    def __init__(self, model: pm.Model, rvs: list[Any], moving: list[str], *more: Any) -> None:
        loss = -pm.pytensorf.rewrite_pregrad(model.logp(rvs, jacobian=False))
        leaves = {leaf.name: leaf for leaf in graph_inputs([loss, *more]) if _is_input(leaf)}
        self.inputs = sorted(leaves)
        self.moving = [name for name in moving if name in leaves]
        outputs = [loss, *pytensor.grad(loss, [leaves[name] for name in self.moving]), *more]
        fresh = {leaves[name]: leaves[name].type(name) for name in self.inputs}
        self._function = pm.pytensorf.compile(
            list(fresh.values()), graph_replace(outputs, fresh), trust_input=True
        )
        self._lock = threading.Lock()  # a compiled function keeps its arguments in itself

    def __call__(self, values: State) -> list[np.ndarray]:
        with self._lock:
            return self._function(*(values[name] for name in self.inputs))


def _is_input(leaf: Any) -> bool:
    return not isinstance(leaf, Constant)


_terms: dict[Hashable, Term] = {}
_compiling = threading.Lock()


def _cached(graphs: Sequence[Any], blockers: Sequence[Any], make: Callable[[], Term]) -> Term:
    """Compile once for each structure of graph, whatever data it is later given."""
    nodes = list(ancestors(graphs, blockers=blockers))
    position = {node: k for k, node in enumerate(nodes)}

    def describe(node: Any) -> Hashable:
        if isinstance(node, Constant):
            return repr(node.data) if node.data is None else np.asarray(node.data).tobytes()
        if node.owner is None or node in blockers:
            return node.name
        return node.name, str(node.owner.op), tuple(position[x] for x in node.owner.inputs)

    key = tuple((str(node.type), describe(node)) for node in nodes)
    with _compiling:
        if key not in _terms:
            _terms[key] = make()
        return _terms[key]


class Objective:
    """The negative log density as a function of one vector: all that gradient steps move.

    The likelihood and the prior are compiled apart, so that the first can be given a batch of
    ratings, and so that models share whichever half they have in common.
    """

    def __init__(self, spec: Spec) -> None:
        model = spec.build()
        self.shapes = {block.name: block.shape for block in spec.blocks}
        self.shapes |= {"offset": ()} if spec.has_biases else {}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        self._slices = dict(zip(self.shapes, map(slice, [0, *ends], ends), strict=False))
        self.size, self.ratings = int(ends[-1]), len(spec.layout.ratings)

        moving, observed = list(self.shapes), model["rating"]

        def likelihood() -> Term:
            (mean,) = model.replace_rvs_by_values(observed.owner.op.dist_params(observed.owner)[:1])
            return Term(model, [observed], moving, ((mean - model["rating_data"]) ** 2).sum())

        self._likelihood = _cached([observed], model.free_RVs, likelihood)
        self._prior = _cached(model.free_RVs, [], lambda: Term(model, model.free_RVs, moving))
        self._transforms = Transforms(
            model, [rv.name for rv in model.free_RVs if rv.name not in moving]
        )
        self._per_rating = [name for name, (dims, _) in spec.data.items() if dims == ("obs",)]
        self._values = {
            leaf.name: leaf.get_value(borrow=True)
            for leaf in (*model.data_vars, *model.dim_lengths.values())
            if isinstance(leaf, SharedVariable)
        }

    def hold(self, state: State) -> None:
        """Set the variables that gradient steps do not move."""
        self._values |= self._transforms.to_point(state)

    def flatten(self, arrays: State) -> np.ndarray:
        """Join the moving variables into a vector. Any that ``arrays`` lacks is zero."""
        vector = np.zeros(self.size)
        self._add(vector, arrays)
        return vector

    def unflatten(self, vector: np.ndarray) -> State:
        return {name: vector[at].reshape(self.shapes[name]) for name, at in self._slices.items()}

    def __call__(self, vector: np.ndarray, batch: np.ndarray | None = None) -> Evaluation:
        """Evaluate on all ratings, or estimate that from the ratings at the rows in ``batch``."""
        values = self._values | self.unflatten(vector)
        prior_loss, *prior_gradients = self._prior(values)
        if batch is not None:
            values |= {name: values[name][batch] for name in self._per_rating}
        loss, *gradients, squared_error = self._likelihood(values)
        gradient = self.flatten(dict(zip(self._likelihood.moving, gradients, strict=True)))
        if batch is not None:
            factor = self.ratings / len(batch)
            loss, gradient, squared_error = loss * factor, gradient * factor, squared_error * factor
        self._add(gradient, dict(zip(self._prior.moving, prior_gradients, strict=True)))
        return Evaluation(float(loss + prior_loss), gradient, float(squared_error))

    def _add(self, vector: np.ndarray, arrays: State) -> None:
        for name in arrays.keys() & self._slices.keys():
            vector[self._slices[name]] += np.ravel(arrays[name])
