"""Turn states of a `Spec` into the labelled groups that a `Fit` holds."""

import numpy as np
import xarray as xr

from bayesmf.fit.factors import FactorPredictor, Populations, population_group
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec


def populations(spec: Spec, state: State, shifts: State | None = None) -> Populations:
    """Return what each prior says about a new row. ``shifts`` holds any that are known."""
    known = shifts or {}
    return {x.block.name: x.population(state, known.get(x.block.name)) for x in spec.priors}


def predictor(
    spec: Spec, draws: State, new_rows: list[list[Populations]] | None = None
) -> FactorPredictor:
    """Return the predictor for arrays that start with a chain and a draw axis.

    ``new_rows`` holds the `populations` of each draw of each chain, if they are known.
    """
    chains, count = draws["noise_precision"].shape
    new_rows = new_rows or [
        [populations(spec, {name: x[c, d] for name, x in draws.items()}) for d in range(count)]
        for c in range(chains)
    ]
    draws = draws | {"sigma": draws["noise_precision"] ** -0.5} | spec.likelihood.derived(draws)
    dims = spec.dims | {f"{block.name}_variance": block.dims for block in spec.blocks}
    posterior = xr.Dataset({x: (("chain", "draw", *dims.get(x, ())), draws[x]) for x in draws})
    coords = {dim: spec.coords.get(str(dim), np.arange(n)) for dim, n in posterior.sizes.items()}
    group = population_group(new_rows, spec.description)
    return FactorPredictor(posterior.assign_coords(coords), group)


def constant_groups(spec: Spec) -> dict[str, xr.Dataset]:
    """Return the model's ``pm.Data``. PyMC's predictive functions look for it beside the draws."""
    if spec.layout.is_sharded:
        return {}
    data = xr.Dataset({name: entry for name, entry in spec.data.items() if name != "rating_data"})
    coords = {dim: spec.coords[dim] for dim in data.dims if dim in spec.coords}
    return {"constant_data": data.assign_coords(coords)}
