"""The context and the features of the training ratings, as a group of a saved fit."""

import io
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings, features
from bayesmf.model.blocks import SIDES


def tables_group(train: Ratings) -> xr.Dataset:
    """Return each table as the bytes of a Parquet file, since NetCDF has no lists of text."""
    tables = {f"{side}_features": train._features(side) for side in SIDES}
    tables["context"] = pd.DataFrame(train.context) if train.context else None
    return xr.Dataset(
        {
            name: (f"{name}_byte", np.frombuffer(table.to_parquet(), np.uint8))
            for name, table in tables.items()
            if table is not None
        }
    )


def tables_in(group: xr.Dataset) -> dict[str, Any]:
    """Undo `tables_group`, and return those fields of `Ratings`."""
    fields: dict[str, Any] = {}
    for name, contents in group.data_vars.items():
        table = pd.read_parquet(io.BytesIO(contents.to_numpy().tobytes()))
        if name == "context":
            fields["context"] = {
                column: x.to_numpy() if x.dtype.kind == "f" else x.to_numpy(object, na_value=None)
                for column, x in table.items()
            }
        else:
            fields[str(name)] = features.checked(table, table.index.name, table.index)
    return fields
