"""The log density of each draw under the priors that a user could have chosen otherwise."""

import numpy as np
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.inference.transforms import INTERPRETED, Transforms
from bayesmf.model.declaration import build
from bayesmf.model.spec import Spec


def log_prior(spec: Spec, posterior: xr.Dataset) -> xr.Dataset:
    """Return a sum for each top-level variable.

    Rows whose prior is learned are left out, as power-scaling wants: theirs is part of the model's
    structure, and scaling it would only be undone by its own parameters.
    """
    model, rng = build(spec), np.random.default_rng(0)
    variances = {f"{block.name}_variance" for block in spec.blocks}
    if added := sorted(map(str, posterior.keys() - model.named_vars.keys() - variances)):
        raise DataError(
            f"The fit does not know the prior of {added[0]}. Call pm.stats.compute_log_prior on "
            "the trace before from_trace."
        )
    learned = {x.block.name for prior in spec.priors for x in prior.spreads if x.start(rng)}
    top = [rv for rv in model.free_RVs if rv.name not in learned | spec.noise.dims().keys()]
    sums = [each.sum() for each in model.logp(top, jacobian=False, sum=False)]
    density = model.compile_fn(
        sums, inputs=model.value_vars, on_unused_input="ignore", mode=INTERPRETED
    )
    transforms = Transforms(model, [rv.name for rv in model.free_RVs])
    arrays = {name: posterior[name].to_numpy() for name in transforms.value_names}
    values = np.empty((posterior.sizes["chain"], posterior.sizes["draw"], len(top)))
    for at in np.ndindex(values.shape[:2]):
        state = {name: np.array(x[at], float) for name, x in arrays.items()}
        values[at] = density(transforms.to_point(state))
    variables = {rv.name: (("chain", "draw"), values[..., k]) for k, rv in enumerate(top)}
    return xr.Dataset(variables, {dim: posterior[dim] for dim in ("chain", "draw")})
