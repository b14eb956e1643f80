"""A model's priors, as text."""

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, ancestors

from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec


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
