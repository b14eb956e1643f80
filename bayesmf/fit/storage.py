"""Saved models: one NetCDF file of plain arrays, described in docs/reference/file-format.md."""

import ast
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit.record import Recipe, Record
from bayesmf.fit.tree import from_tree
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.likelihoods.own import GIVEN, Likelihood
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


def read(path: Path, likelihood: Likelihood | None = None) -> Record:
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
            if "recipe" not in tree.attrs:
                _migrate(tree)
            columns = {name: x.to_numpy() for name, x in tree["history"].data_vars.items()}
            if likelihood and not any(
                Likelihood.kind in x.attrs.get("model", "") for x in tree.descendants
            ):
                raise DataError(f"{path} has no likelihood of your own. Leave out likelihood=.")
            (context := copy_context()).run(GIVEN.set, likelihood)
            return context.run(from_tree, tree.drop_nodes("history"), pd.DataFrame(columns))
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


def _migrate(tree: xr.DataTree) -> None:
    """Bring a tree in format 1 or 2 up to date, in place. They kept calls as text, and no prior."""
    tree.attrs.setdefault("estimate", "point" if "error_sd" in tree.attrs else "posterior")
    for old, new in (("model", "recipe"), ("automatic_model", "automatic_recipe")):
        if old in tree.attrs:
            tree.attrs[new] = _parsed(tree.attrs[old]).to_json()
    mean = tree["observed_data"]["rating"].mean().item() if "observed_data" in tree else np.nan
    for node in tree.subtree:
        if "room" in node.attrs:
            node.attrs["growth"] = node.attrs.pop("room")
        if node.name in ("population", "compact") and node.parent is not None:
            posterior = node.parent.children.get("posterior", node).to_dataset()
            text = node.attrs.pop("description", None)
            description = json.loads(text) if text else _implied(posterior, node.attrs)
            node.attrs["model"] = json.dumps(_restated(description, posterior, mean))


def _parsed(text: str) -> Recipe:
    """The text, such as ``"PMF(rank=30, link='identity')"``, is never run."""

    def value(node: Any) -> Any:
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if isinstance(node.func, ast.Attribute):  # a NumPy number, such as np.int64(3)
            return ast.literal_eval(node.args[0])
        return Recipe(ast.unparse(node.func), {str(x.arg): value(x.value) for x in node.keywords})

    with suppress(SyntaxError, *_FAULTS):
        if isinstance(found := value(ast.parse(text, mode="eval").body), Recipe):
            return found
    return Recipe(text)


def _implied(posterior: xr.Dataset, attrs: dict[Any, Any]) -> dict[str, Any]:
    """Return format 2's description, from the variables and attributes that format 1 has."""
    terms: list[Any] = [{"kind": "bias", "side": x} for x in SIDES if f"{x}_bias" in posterior]
    terms += [{"kind": "offset"}] * ("offset" in posterior)
    if "factor" in posterior.sizes:
        terms.insert(0, {"kind": "interaction", "rank": posterior.sizes["factor"]})
    likelihood: dict[str, Any] = {"kind": "normal"}
    if "cutpoints" in posterior:
        likelihood = {"kind": "ordinal", "levels": list(map(float, attrs["levels"]))}
    means = {
        name.removesuffix("_history_power"): [{"kind": "history", "power": float(power)}]
        for name, power in attrs.items()
        if name.endswith("_history_power")
    }
    link = {"name": attrs["link"], "low": float(attrs["low"]), "span": float(attrs["span"])}
    return {"terms": terms, "likelihood": likelihood, "link": link, "means": means, "reported": []}


def _restated(old: dict[str, Any], posterior: xr.Dataset, mean: float) -> dict[str, Any]:
    """Return the saved form of the `Model` that a description tells of."""
    link, likelihood = Link(**old["link"]), old["likelihood"]
    likelihood.pop("span", None)
    likelihood |= {
        "jitter": likelihood.pop("blur", 0.0),
        "link": {"kind": "link"} | old["link"],
        "unit": link.span * link.slope(0.5 if np.isnan(mean) else link.to_unit(mean)),
        "noise": {"kind": "noise", "sides": [x for x in SIDES if f"{x}_noise_shape" in posterior]},
    }
    block = {"kind": "block", "axis": None}
    priors = [
        {
            "kind": "unstated",
            "block": block | {"hyperprior": {"kind": "hyperprior", "name": x}},
            "means": means,
        }
        for x, means in old["means"].items()
    ]
    own = {name: old[name] for name in ("terms", "likelihood", "reported")}
    return {"kind": "model", "priors": priors} | own
