"""A `Spec` as a PyMC model."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, ancestors

from bayesmf.kernels.graph import sampled_dot
from bayesmf.model.blocks import SIDES
from bayesmf.model.links import Link
from bayesmf.model.parts import Data
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec
from bayesmf.runtime.progress import double_precision

CHECKSUM = "structure_checksum"
"""Data that no variable reads. It reaches any trace, and tells which model that is of."""


class _Model(pm.Model):
    def __repr__(self) -> str:
        spec = spec_of(self)
        if spec is None:
            return super().__repr__()
        return listing(spec.with_data({x: self[x].get_value()[()] for x in spec.data}), self)


def checksum(spec: Spec, *, extra: bool) -> int:
    spreads = [type(spread).__name__ for prior in spec.priors for spread in prior.spreads]
    return zlib.crc32(f"{spec.description.to_dataset().attrs}{spreads}{extra}".encode()) >> 1


def build(spec: Spec, extra: Callable[[], Any] | None = None) -> pm.Model:
    """Return the PyMC model. ``extra`` is called inside it, for a term to add to the score."""
    data = spec.data | {CHECKSUM: ((), checksum(spec, extra=extra is not None))}
    model = _declare(spec, data, extra)
    del model._repr_latex_  # so that a notebook shows the repr, which has the numbers
    for variable in model.data_vars:
        variable.tag.bayesmf_spec = spec  # unlike the model's attributes, this survives a copy
    return model


def spec_of(model: pm.Model) -> Spec | None:
    """Return the spec from which this model, or the one that it was copied from, was built."""
    return next(
        (x.tag.bayesmf_spec for x in model.data_vars if "bayesmf_spec" in vars(x.tag)), None
    )


def outline(spec: Spec, extra: Callable[[], Any] | None = None) -> pm.Model:
    """Return the same model with only one rating in it, for those who pass data themselves."""
    long = (("obs",), ("pair",))
    data = {name: (dims, x[:1] if dims in long else x) for name, (dims, x) in spec.data.items()}
    return _declare(spec, data, extra)


def location(spec: Spec, model: pm.Model) -> Any:
    """Return the link of each rating's score."""
    halves = (spec.score.packed(side, model, pt) for side in SIDES)
    score = sampled_dot(*halves, model["user_index"], model["item_index"])
    for name in spec.effects:
        score += model[name][model[f"{name}_index"]] * model[f"{name}_value"]
    if "extra_score" in model:
        score += model["extra_score"]
    return Link(spec.layout.link.name, model["scale_low"], model["scale_span"])(score)


def _declare(spec: Spec, data: Data, extra: Callable[[], Any] | None = None) -> pm.Model:
    with double_precision, _Model(coords=spec.coords, model=None) as model:
        for name, (dims, value) in data.items():
            pm.Data(name, np.asarray(value), dims=dims or None)
        sd = spec.noise.declare(model)
        for prior in spec.priors:
            prior.declare(model)
        if spec.score.has_levels:
            pm.Normal("offset", model["offset_mean"], model["offset_sd"])
        if extra is not None:
            pm.Deterministic(
                "extra_score", extra() + pt.zeros_like(model["rating_data"]), dims="obs"
            )
        observed = {"observed": model["rating_data"], "dims": "obs"}
        spec.likelihood.declare(model, location(spec, model), sd, **observed)
    return model


def listing(spec: Spec, model: pm.Model) -> str:
    """Return the sizes that the priors expect, and a line for each random variable."""
    sizes = ", ".join(f"{name}={size:.3g}" for name, size in expected_sizes(spec).items())
    names = [
        f"{rv.name}[{', '.join(map(str, dims))}]" if dims else rv.name
        for rv in model.basic_RVs
        for dims in [model.named_vars_to_dims.get(rv.name)]
    ]
    width = max(map(len, names))
    lines = [
        f" {x:{width}} ~ {_line(rv, model)}" for x, rv in zip(names, model.basic_RVs, strict=True)
    ]
    head = (
        f"<PyMC model of {len(spec.layout.ratings):,} ratings. In rating units it expects\n {sizes}"
    )
    return "\n".join([head, *lines]) + ">"


def expected_sizes(spec: Spec) -> dict[str, float]:
    """Return each size of `Priors`, over the training ratings, when every precision is its mean."""
    state = spec.start(np.random.default_rng(0))

    def variance(prior: Prior) -> np.ndarray:
        each = {x.block.name: 1 / x.conditional(state).diagonal() for x in prior.spreads}
        return np.average(prior.variances(each), axis=0, weights=prior.block.axis.counts)

    sizes = {"noise_sd": spec.noise.expected.sd}
    users, items = (list(map(variance, spec.priors_of(side))) for side in spec.layout.sides)
    for name, biases in (("user_sd", users[1:]), ("item_sd", items[1:])):
        if biases:
            sizes[name] = spec.layout.unit * biases[0].item() ** 0.5
    return sizes | {"interaction_sd": spec.layout.unit * float(users[0] @ items[0]) ** 0.5}


def _line(rv: pm.pytensorf.Variable, model: pm.Model) -> str:
    """Name the distribution and what it depends on. A hyperprior's data is shown with its value."""
    kind = getattr(rv.owner.op, "_print_name", [str(rv.owner.op)])[0]
    if rv.name == "rating":
        return f"{kind}(link(score), noise)"
    named, parameters = set(model.named_vars.values()), rv.owner.inputs[2:]
    if hasattr(rv.owner.op, "dist_params"):
        parameters = rv.owner.op.dist_params(rv.owner)
    sources = list(ancestors(parameters, blockers=named))
    variables = [x for x in sources if x in named and not isinstance(x, SharedVariable)]
    numbers = (x for x in sources if x in named and x not in variables and not x.ndim)
    given = [x.name for x in variables]
    given += [f"{x.name.rpartition('_')[2]}={x.get_value():.3g}" for x in numbers]
    fixed = (np.unique(x.data) for x in reversed(sources) if isinstance(x, Constant))
    return (
        f"{kind}({', '.join(sorted(given) or (f'{x[0]:g}' for x in fixed if x.dtype != object))})"
    )
