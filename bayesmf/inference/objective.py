"""A model's ``logp`` and its gradient, as a function of one vector."""

from functools import partial
from typing import NamedTuple

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from bayesmf.inference.compiled import Term, cached
from bayesmf.inference.transforms import Transforms
from bayesmf.ops.shards import Shard, frozen
from bayesmf.parts.layout import State
from bayesmf.parts.spec import Spec
from bayesmf.threads import in_parallel


class Evaluation(NamedTuple):
    """A loss in nats, its gradient, and the ratings' sum of squared errors."""

    loss: float
    gradient: np.ndarray
    squared_error: float


class Objective:
    """The negative log density, in all the variables that gradient steps move.

    The likelihood and the prior are compiled apart. The likelihood can then be given any part of
    the ratings, be it a thread's shard or a batch, and models share the half they have in common.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec, model = spec, spec.outline()
        self.shapes = {block.name: block.shape for block in spec.blocks}
        self.shapes |= {"offset": ()} if spec.has_biases else {}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        self._slices = dict(zip(self.shapes, map(slice, [0, *ends], ends), strict=False))
        moving, observed = list(self.shapes), model["rating"]

        def likelihood() -> Term:
            (mean,) = model.replace_rvs_by_values(
                list(observed.owner.op.dist_params(observed.owner)[:1])
            )
            return Term(model, [observed], moving, ((mean - model["rating_data"]) ** 2).sum())

        self._likelihood = cached([observed], model.free_RVs, likelihood)
        self._prior = cached(model.free_RVs, [], lambda: Term(model, model.free_RVs, moving))
        held = [rv.name for rv in model.free_RVs if rv.name not in moving]
        self._transforms = Transforms(model, held)
        self._values = {name: frozen(value) for name, (_, value) in spec.data.items()}
        for name, length in model.dim_lengths.items():
            if isinstance(length, SharedVariable):
                self._values[name] = length.get_value()
        self._per_user = [
            self._transforms.value_names.get(name, name)
            for name, dims in spec.dims.items()
            if dims[:1] == ("user",)
        ]

    def hold(self, state: State) -> None:
        """Set the variables that gradient steps do not move."""
        self._values |= {name: frozen(x) for name, x in self._transforms.to_point(state).items()}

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
        values, layout = self._values | self.unflatten(vector), self._spec.layout
        shards, factor = layout.shards.each, 1.0
        if batch is not None:
            pairs = frozen(layout.user.index[batch]), frozen(layout.item.index[batch])
            shards, factor = [Shard(batch, slice(None), *pairs)], len(layout.ratings) / len(batch)
        tasks = [partial(self._prior, values)] + [partial(self._on, s, values) for s in shards]
        (loss, *gradients), *parts = in_parallel(
            lambda task: task(), tasks, worthwhile=len(shards) > 1
        )
        gradient = self.flatten(dict(zip(self._prior.moving, gradients, strict=True)))
        views, squared_error = self.unflatten(gradient), 0.0
        for shard, (own_loss, *gradients, own_error) in zip(shards, parts, strict=True):
            loss, squared_error = loss + factor * own_loss, squared_error + factor * own_error
            for name, part in zip(self._likelihood.moving, gradients, strict=True):
                views[name][shard.users if name in self._per_user else ...] += (
                    part if factor == 1 else factor * part
                )
        return Evaluation(float(loss), gradient, float(squared_error))

    def _on(self, shard: Shard, values: State) -> tuple[np.ndarray, ...]:
        own = {name: values[name][shard.users] for name in self._per_user}
        own["rating_data"] = frozen(values["rating_data"][shard.pairs])
        return self._likelihood(
            values | own | {"user_index": shard.user_index, "item_index": shard.item_index}
        )
