"""A PyMC model's ``logp`` and its gradient: compiled once, and as a function of one vector."""

import pickle
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.compile.mode import NUMBA, Mode
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, graph_inputs
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort

from bayesmf.kernels.linker import LoopLinker
from bayesmf.kernels.simd import frozen
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.declaration import outline, scores
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.shards import ByUser, Shards
from bayesmf.runtime.threads import call_all, compiling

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


_HISTORY = "history_user_index", "history_item_index"
_IN_A_SHARD = "rating_data", "user_index", "item_index", *_HISTORY
"""The model's data that each shard supplies for itself."""


class Evaluation(NamedTuple):
    """A loss in nats, its gradient, and the ratings' sum of squared errors."""

    loss: float
    gradient: np.ndarray
    squared_error: float


class Objective:
    """The negative log density, in all the variables that gradient steps move.

    The likelihood and the prior are compiled apart. The likelihood can then be given any part of
    the ratings, be it a shard or a batch, and models share the half they have in common. A prior
    that sums over each user's history is evaluated with the likelihood if the ratings are sharded.
    One that sums over each item's raters needs every shard, and is given those sums.
    """

    def __init__(self, model: Model) -> None:
        self._model, declared = model, outline(model)
        self.shapes = {block.name: block.shape for block in model.blocks}
        self.shapes |= {"offset": ()} if model.score.has_intercepts else {}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        self._slices = dict(zip(self.shapes, map(slice, [0, *ends], ends), strict=False))
        moving, observed = list(self.shapes), declared["rating"]
        remote = model.is_sharded
        of_users, of_items = (_with_history(model, declared, x) * remote for x in SIDES)
        on_shards = [observed, *declared.potentials, *of_users]
        others = [rv for rv in declared.free_RVs if rv not in on_shards + of_items]

        def likelihood() -> Density:
            fitted = model.likelihood.fitted(declared, scores(model, declared))
            (mean,) = declared.replace_rvs_by_values([fitted])
            return Density(
                declared, on_shards, moving, ((mean - declared["rating_data"]) ** 2).sum()
            )

        self._likelihood = cached(on_shards, others + of_items, likelihood)
        self._on_shard = self._likelihood.portable if remote else self._likelihood
        self._prior = cached(others, [], lambda: Density(declared, others, moving))
        self._pooled = None
        if of_items:
            self._pooled = cached(of_items, others, lambda: Density(declared, of_items, moving))
        held = [rv.name for rv in declared.free_RVs if rv.name not in moving]
        self._transforms = Transforms(declared, held)
        self._values = {name: value for name, (_, value) in model.data.items()}
        for name, length in declared.dim_lengths.items():
            if isinstance(length, SharedVariable):
                self._values[name] = length.get_value()
        dims = model.dims | {name: own for name, (own, _) in model.data.items()}
        self._per_pair = {name for name, own in dims.items() if own == ("obs",)}
        self._per_user = {
            self._transforms.value_names.get(name, name)
            for name, own in dims.items()
            if own[:1] == ("user",)
        }

    def hold(self, state: State) -> None:
        """Set the variables that gradient steps do not move."""
        self._values |= self._transforms.to_point(state)

    def flatten(self, arrays: State) -> np.ndarray:
        """Join the moving variables into a vector. Any that ``arrays`` lacks is zero."""
        vector = np.zeros(sum(at.stop - at.start for at in self._slices.values()))
        for name in arrays.keys() & self._slices.keys():
            vector[self._slices[name]] = np.ravel(arrays[name])
        return vector

    def unflatten(self, vector: np.ndarray) -> State:
        return {name: vector[at].reshape(self.shapes[name]) for name, at in self._slices.items()}

    def __call__(self, vector: np.ndarray, batch: np.ndarray | None = None) -> Evaluation:
        """Evaluate on all ratings, or estimate that from the ratings at the rows in ``batch``."""
        values, users = self._values | self.unflatten(vector), self._model.user
        shards, factor = users.shards, 1.0
        if batch is not None:
            shards = Shards([slice(None)], [users.shard(batch)])
            factor = len(users.ratings) / len(batch)
        sent = {
            name: ByUser(values[name]) if name in self._per_user else values[name]
            for name in self._likelihood.inputs
            if name not in _IN_A_SHARD
        }
        calls = [
            partial(self._prior, values),
            *shards.calls(_on, self._on_shard, self._per_pair, sent),
        ]
        (loss, *gradients), *parts = call_all(calls, worthwhile=len(shards.runs) > 1)
        gradient = self.flatten(dict(zip(self._prior.moving, gradients, strict=True)))
        views, squared_error = self.unflatten(gradient), 0.0
        for run, (own_loss, *gradients, own_error) in zip(shards.runs, parts, strict=True):
            loss, squared_error = loss + factor * own_loss, squared_error + factor * own_error
            for name, part in zip(self._likelihood.moving, gradients, strict=True):
                views[name][run if name in self._per_user else ...] += (
                    part if factor == 1 else factor * part
                )
        if self._pooled is not None:
            loss += self._add_pooled(self._pooled, values, views)
        return Evaluation(float(loss), gradient, float(squared_error))

    def _add_pooled(self, density: Density, values: State, gradients: State) -> float:
        """Return the loss of the items' priors, and add its gradient.

        Each item is given a single rater, whose weights are the sum of those of all its raters.
        """
        side = self._model.item
        weights = {x.key("history") for x in self._model.priors_of(side)}
        sums = {name: _summed(side, values[name]) for name in weights}
        pairs = dict.fromkeys(_HISTORY, np.arange(side.size, dtype=side.index.dtype))
        loss, *parts = density(values | sums | pairs)
        for name, part in zip(density.moving, parts, strict=True):
            gradients[name] += _summed(side.other, part) if name in weights else part
        return float(loss)


def _summed(side: Side, rows: np.ndarray) -> np.ndarray:
    return side.history_sums(rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])


def _with_history(model: Model, declared: pm.Model, side: str) -> list[Any]:
    """Return a side's variables whose own prior reads the rated pairs."""
    priors = model.priors_of(model.user.named(side))
    return [declared[x.block.name] for x in priors if any(y.kind == "history" for y in x.means)]


def _on(side: Side, term: Function, per_pair: set[str], values: State) -> tuple[np.ndarray, ...]:
    values = {name: x[side.positions] if name in per_pair else x for name, x in values.items()}
    own = side.ratings.values, side.index, side.other.index, side.history, side.other.history
    return term(values | dict(zip(_IN_A_SHARD, own, strict=True)) | {"user": np.array(side.size)})
