"""A `Model` as a PyMC model."""

import json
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
from bayesmf.model.model import Model
from bayesmf.model.parts import Data
from bayesmf.model.priors.base import Prior
from bayesmf.runtime.progress import double_precision

CHECKSUM = "model_checksum"
"""Data that no variable reads. It reaches any trace, and tells which model that is of."""

type Extra = Callable[[], Any] | None
"""Called inside the PyMC model, for a term to add to the score."""


class _Listed(pm.Model):
    def __repr__(self) -> str:
        if (model := model_of(self)) is None:
            return super().__repr__()
        return _listing(
            model.after_set_data({x: self[x].get_value()[()] for x in model.data}), self
        )


def checksum(model: Model, *, extra: bool) -> int:
    """Numbers are rounded, since their last digits may be another machine's."""
    text = model.detached().to_dataset().attrs["model"]
    rounded = json.loads(text, parse_float=lambda x: f"{float(x):.4g}")
    return zlib.crc32(f"{rounded}{extra}".encode()) >> 1


def build(model: Model, extra: Extra = None) -> pm.Model:
    data = model.data | {CHECKSUM: ((), checksum(model, extra=extra is not None))}
    declared = _declare(model, data, extra)
    del declared._repr_latex_  # so that a notebook shows the repr, which has the numbers
    for variable in declared.data_vars:
        variable.tag.bayesmf_model = model  # unlike the PyMC model's attributes, this is copied
    return declared


def model_of(declared: pm.Model) -> Model | None:
    """Return the model from which this one, or the one that it was copied from, was built."""
    tags = (vars(x.tag) for x in declared.data_vars)
    return next((tag["bayesmf_model"] for tag in tags if "bayesmf_model" in tag), None)


def outline(model: Model, extra: Extra = None) -> pm.Model:
    """Return the same model with only one rating in it, for those who pass data themselves."""
    long = (("obs",), ("pair",))
    data = {name: (dims, x[:1] if dims in long else x) for name, (dims, x) in model.data.items()}
    return _declare(model, data, extra)


def scores(model: Model, declared: pm.Model) -> Any:
    halves = (model.score.packed(side, declared, pt) for side in SIDES)
    total = sampled_dot(*halves, declared["user_index"], declared["item_index"])
    for name in model.effects:
        total += declared[name][declared[f"{name}_index"]] * declared[f"{name}_value"]
    return total + declared["extra_score"] if "extra_score" in declared else total


def _declare(model: Model, data: Data, extra: Extra) -> pm.Model:
    with double_precision, _Listed(coords=model.coords, model=None) as declared:
        for name, (dims, value) in data.items():
            pm.Data(name, np.asarray(value), dims=dims or None)
        if noise := model.likelihood.noise:
            noise.declare(declared)
        for prior in model.priors:
            block, mean_term = prior.block, 0.0
            for mean in prior.means:
                weights = block.rows(mean.prior.declare(declared))
                mean_term += block.unrows(mean.design.declare(declared, weights))
            prior.declare(declared, mean_term)
        if model.score.has_intercepts:
            pm.Normal("offset", declared["offset_mean"], declared["offset_sd"])
        ratings = declared["rating_data"]
        if extra is not None:
            pm.Deterministic("extra_score", extra() + pt.zeros_like(ratings), dims="obs")
        model.likelihood.declare(declared, scores(model, declared), observed=ratings, dims=("obs",))
    return declared


def _listing(model: Model, declared: pm.Model) -> str:
    """Return the sizes that the priors expect, and a line for each random variable."""
    sizes = ", ".join(f"{name}={size:.3g}" for name, size in expected_sizes(model).items())
    lines = {
        f"{rv.name}[{', '.join(map(str, dims))}]" if dims else rv.name: _line(rv, declared)
        for rv in declared.basic_RVs
        for dims in [declared.named_vars_to_dims.get(rv.name)]
    }
    width = max(map(len, lines))
    head = f"<PyMC model of {len(model.ratings):,} ratings. In rating units it expects\n {sizes}"
    return "\n".join([head, *(f" {name:{width}} ~ {line}" for name, line in lines.items())]) + ">"


def expected_sizes(model: Model) -> dict[str, float]:
    """Return each size of `Priors`, over the training ratings."""
    state, noise, stretch = model.start(), model.likelihood.noise, model.likelihood.stretch
    unit = model.likelihood.unit / stretch
    each = {name: 1 / prior.of_rows(state).diagonal() for name, prior in model.prior_of.items()}
    for name, prior in model.prior_of.items():
        if prior.block.column_dims and prior.variables:
            each[name] *= prior.block.hyperprior.inflation

    def variance(prior: Prior) -> np.ndarray:
        whole = np.average(prior.variances(each), axis=0, weights=prior.block.axis.counts)
        # A size that is learned is about the mean, and so without what all rows share.
        means = prior.means if prior.variables else ()
        return whole - sum(x.design.average**2 @ each[x.name] for x in means)

    sizes = (
        {"noise_sd": noise.hyperprior.sd / (1 if model.likelihood.ends else stretch)}
        if noise
        else {}
    )
    users, items = (list(map(variance, model.priors_of(side))) for side in model.sides)
    for name, biases in (("user_sd", users[1:]), ("item_sd", items[1:])):
        if biases:
            sizes[name] = unit * biases[0].item() ** 0.5
    return sizes | {"interaction_sd": unit * float(users[0] @ items[0]) ** 0.5}


def _line(rv: pm.pytensorf.Variable, declared: pm.Model) -> str:
    """Name the distribution and what it depends on. A hyperprior's data is shown with its value."""
    kind = getattr(rv.owner.op, "_print_name", [str(rv.owner.op)])[0]
    if rv.name == "rating":
        return f"{kind}(link(score){', noise' * ('noise_precision' in declared)})"
    named, parameters = set(declared.named_vars.values()), rv.owner.inputs[2:]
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
