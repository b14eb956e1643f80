"""Saved models: one NetCDF file of plain arrays, described in docs/reference/file-format.md."""

import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import pandas as pd
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit.record import Record
from bayesmf.fit.tree import from_tree
from bayesmf.model.blocks import SIDES
from bayesmf.model.description import Description
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.links import Link
from bayesmf.model.means import History
from bayesmf.model.terms import Bias, Interaction, Offset, Score, Term
from bayesmf.runtime import memory
from bayesmf.runtime.atomic import check_target, replacing
from bayesmf.runtime.threads import blocks

FORMAT_VERSION = 3

_SEAL = b"\nbayesmf crc32 "
_SEAL_SIZE = len(_SEAL) + 8
_CHUNK = 1 << 20
_FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def check_replaceable(path: Path) -> None:
    """Refuse a path that cannot be written, or whose file is neither empty nor a model."""
    check_target(path)
    if not (found := path.expanduser()).exists() or not found.stat().st_size:
        return
    with found.open("rb") as file, suppress(*_FAULTS):
        if _last_seal(file)[1].startswith(_SEAL):
            return
        with h5netcdf.File(file, "r") as opened:
            if opened.attrs.get("format") == "bayesmf":
                return
    raise DataError(
        f"Saving would overwrite {path}, which is not a model. Choose another name, or delete it."
    )


def write(idata: xr.DataTree, record: Record, path: Path) -> None:
    check_replaceable(path)
    tree = idata.copy()
    tree["history"] = xr.Dataset(
        {name: ("row", x.to_numpy()) for name, x in record.history.items()}
    )
    tree.attrs = tree.attrs | {"format": "bayesmf", "format_version": FORMAT_VERSION}
    memory.room_for(tree.nbytes, f"Saving {path}", "Free some memory, and save again.")
    with replacing(path) as file:
        # Built in memory, since HDF5 crashes the process when a write fails, as on a full disk.
        buffer = io.BytesIO()
        with h5netcdf.File(buffer, "w", decode_vlen_strings=True) as opened:
            for node in tree.subtree:
                group = opened if node is tree else opened.create_group(node.path)
                _write_group(node.to_dataset(inherit=False), group)
        contents = buffer.getvalue()
        file.write(contents)
        file.write(_seal([contents]))


def _write_group(dataset: xr.Dataset, group: h5netcdf.Group) -> None:
    # These checksums still guard the numbers when the seal has been lost.
    encoding = {
        name: {"fletcher32": True}
        for name, variable in dataset.variables.items()
        if variable.ndim and variable.size and variable.dtype.kind in "iuf"
    }
    # Not `to_netcdf`, which imports Dask, and asks any running cluster to lock the buffer.
    dataset.dump_to_store(xr.backends.H5NetCDFStore(group, mode="w"), encoding=encoding)


def read(path: Path) -> Record:
    """Read a whole file into memory, and leave it closed."""
    damaged = DataError(
        f"{path} is damaged, or is not a saved bayesmf model. Use a file that Fit.save or "
        "`bayesmf fit` wrote."
    )
    with path.expanduser().open("rb") as file:
        if _seal_is_broken(file):
            raise damaged
        try:
            with h5netcdf.File(file, "r", decode_vlen_strings=True) as opened:
                tree = xr.DataTree.from_dict(dict(_groups(opened)))
                _check_format(tree, path)
                memory.room_for(tree.nbytes, f"Loading {path}", "Free some memory.")
                tree.load()
            if tree.attrs["format_version"] == 1:
                from_format_1(tree)
            columns = {name: x.to_numpy() for name, x in tree["history"].data_vars.items()}
            return from_tree(tree.drop_nodes("history"), pd.DataFrame(columns))
        except DataError:
            raise
        except _FAULTS as error:
            raise damaged from error


class _Store(xr.backends.H5NetCDFStore):
    """Leaves text as objects. xarray would pad every id to the length of the longest."""

    __slots__ = ()

    def open_store_variable(self, name: Any, var: Any) -> xr.Variable:
        variable = super().open_store_variable(name, var)
        if variable.encoding.get("dtype") is str:
            del variable.encoding["dtype"]
        return variable


def _groups(group: h5netcdf.Group) -> Iterator[tuple[str, xr.Dataset]]:
    yield group.name, xr.open_dataset(_Store(group, mode="r"), engine="store")
    for child in group.groups.values():
        yield from _groups(child)


def _check_format(tree: xr.DataTree, path: Path) -> None:
    if tree.attrs.get("format") != "bayesmf":
        raise DataError(f"{path} is a NetCDF file, but not a model that bayesmf saved.")
    if (found := tree.attrs["format_version"]) > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {found}, and this bayesmf reads up to version "
            f"{FORMAT_VERSION}. Upgrade bayesmf."
        )


def _seal(chunks: Iterable[bytes]) -> bytes:
    """Return a checksum of the whole file, to go after it, where NetCDF readers ignore it.

    HDF5's own checksums leave out text, such as ids.
    """
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return _SEAL + b"%08x" % checksum


def _last_seal(file: BinaryIO) -> tuple[int, bytes]:
    """Return where a seal would start, and the bytes from there on."""
    size = file.seek(max(file.seek(0, os.SEEK_END) - _SEAL_SIZE, 0))
    found = file.read()
    file.seek(0)
    return size, found


def _seal_is_broken(file: BinaryIO) -> bool:
    """A file that another tool wrote again has no seal, and is judged by its contents."""
    size, found = _last_seal(file)
    chunks = (file.read(part.stop - part.start) for part in blocks(size, _CHUNK))
    broken = found.startswith(_SEAL) and found != _seal(chunks)
    file.seek(0)
    return broken


def from_format_1(tree: xr.DataTree) -> None:
    """Describe each factor model by the variables and attributes that it has, in place."""
    tree.attrs["estimate"] = "point" if "error_sd" in tree.attrs else "posterior"
    for node in tree.subtree:
        if "population" in node.children:
            description = implied(node["posterior"].to_dataset(), node["population"].attrs)
            node["population"].attrs |= description.to_dataset().attrs


def implied(posterior: xr.Dataset, attrs: dict) -> Description:
    terms: list[Term] = (
        [Interaction(posterior.sizes["factor"])] if "factor" in posterior.sizes else []
    )
    terms += [Bias(side) for side in SIDES if f"{side}_bias" in posterior]
    terms += [Offset()] if "offset" in posterior else []
    return Description(
        Score(tuple(terms)),
        Link(attrs["link"], float(attrs["low"]), float(attrs["span"])),
        Ordinal(levels=tuple(attrs["levels"])) if "cutpoints" in posterior else Normal(),
        {
            name.removesuffix("_history_power"): [History(power)]
            for name, power in attrs.items()
            if name.endswith("_history_power")
        },
    )
