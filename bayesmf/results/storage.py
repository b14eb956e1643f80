"""Saved models: one NetCDF file of plain arrays, described in docs/file-format.md."""

import os
import uuid
from pathlib import Path

import pandas as pd
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.results.record import Record
from bayesmf.results.tree import from_tree

FORMAT_VERSION = 1


def write(idata: xr.DataTree, record: Record, path: Path) -> None:
    """Write beside ``path`` and then rename, so that a failure leaves an earlier file whole."""
    tree = idata.copy()
    tree["history"] = xr.Dataset(
        {name: ("row", x.to_numpy()) for name, x in record.history.items()}
    )
    tree.attrs |= {"format": "bayesmf", "format_version": FORMAT_VERSION}
    # A checksum on each array turns silent damage into an error.
    encoding = {
        node.path: {
            name: {"fletcher32": True}
            for name, variable in node.dataset.variables.items()
            if variable.ndim and variable.size and variable.dtype.kind in "iuf"
        }
        for node in tree.descendants
    }
    path = path.expanduser().resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("x+b") as file:
            tree.to_netcdf(file, engine="h5netcdf", encoding=encoding)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> Record:
    """Read a whole file into memory, and leave it closed."""
    with path.expanduser().open("rb") as file:
        try:
            tree = xr.load_datatree(file, engine="h5netcdf")
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise DataError(
                f"{path} is damaged, or is not a saved bayesmf model. Use a file that "
                "Fit.save or `bayesmf fit` wrote."
            ) from error
    if tree.attrs.pop("format", None) != "bayesmf":
        raise DataError(f"{path} is a NetCDF file, but not a model that bayesmf saved.")
    try:
        if (found := tree.attrs.pop("format_version")) > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {found}, and this bayesmf reads up to version "
                f"{FORMAT_VERSION}. Upgrade bayesmf."
            )
        history = pd.DataFrame(
            {name: x.to_numpy() for name, x in tree["history"].data_vars.items()}
        )
        return from_tree(tree.drop_nodes("history"), history)
    except KeyError as error:
        raise DataError(f"{path} is damaged: {error} is missing. Save the model again.") from error
