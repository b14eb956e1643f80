"""The group that holds a model's description, and each block's population under each draw."""

from typing import Any

import numpy as np
import xarray as xr

from bayesmf.model.description import Description
from bayesmf.model.priors.population import Population

type Populations = dict[str, Population]

_AXES = {
    "share": ("component",),
    "mean": ("component", "row"),
    "precision": ("component", "row", "column"),
    "count_power": (),
    "slope": ("row",),
    "average_mean": ("row",),
    "average_covariance": ("row", "column"),
}


def population_group(chains: list[list[Populations]], description: Description) -> xr.Dataset:
    group = description.to_dataset()
    for name, first in chains[0][0].items():
        for field, axes in _AXES.items():
            if getattr(first, field) is not None:
                values = [[getattr(draw[name], field) for draw in chain] for chain in chains]
                dims = "chain", "draw", *(f"{name}_{axis}" for axis in axes)
                group[f"{name}_{field}"] = dims, np.array(values, dtype=float)
        if first.few_pairs is not None:
            group.attrs[f"{name}_few_pairs"] = first.few_pairs
    return group


def populations_in(group: xr.Dataset) -> Populations:
    """Undo `population_group`, with chains and draws on one axis."""
    arrays: Any = by_draw(group)
    return {
        name: Population(
            **{field: arrays.get(f"{name}_{field}") for field in _AXES},
            few_pairs=group.attrs.get(f"{name}_few_pairs"),
        )
        for name in (x.removesuffix("_share") for x in arrays if x.endswith("_share"))
    }


def by_draw(group: xr.Dataset) -> dict[str, np.ndarray]:
    """Return views of a group's arrays, with chains and draws on one axis."""
    return {
        str(name): x.to_numpy().reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        for name, x in group.data_vars.items()
    }
