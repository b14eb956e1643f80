"""Turn states of a `Spec` into the labelled groups that a `Fit` holds."""

import numpy as np
import xarray as xr

from bayesmf.fit.predictors.factors import FactorPredictor, population_group
from bayesmf.model.layout import State
from bayesmf.model.priors.population import Population
from bayesmf.model.spec import Spec

type Populations = dict[str, Population]


def populations(spec: Spec, state: State) -> Populations:
    """Return what each prior says about a new row, under the name of its block."""
    return {prior.block.name: prior.population(state) for prior in spec.priors}


def predictor(spec: Spec, draws: State, new_rows: list[list[Populations]]) -> FactorPredictor:
    """Return the predictor for arrays that start with a chain and a draw axis.

    ``new_rows`` holds the `populations` of each draw of each chain.
    """
    layout = spec.layout
    draws = draws | spec.likelihood.derived(draws)
    variables = {
        name: (("chain", "draw", *spec.dims.get(name, ())), x) for name, x in draws.items()
    }
    posterior = xr.Dataset(variables)
    coords = {dim: spec.coords.get(str(dim), np.arange(n)) for dim, n in posterior.sizes.items()}
    population = population_group(new_rows, link=layout.link.name, low=layout.low, span=layout.span)
    if "level" in spec.coords:
        population.attrs["levels"] = spec.coords["level"]
    return FactorPredictor(posterior.assign_coords(coords), population)


def constant_data(spec: Spec) -> xr.Dataset:
    """Return the model's ``pm.Data``. PyMC's predictive functions look for it beside the draws."""
    data = xr.Dataset({name: entry for name, entry in spec.data.items() if name != "rating_data"})
    return data.assign_coords({dim: spec.coords[dim] for dim in data.dims if dim in spec.coords})
