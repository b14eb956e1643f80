"""A fit as a DataTree, and that as one NetCDF file, described in docs/reference/file-format.md."""

import ast
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.choice import Choices, PopularChoices, Search
from bayesmf.choice.earlier import EarlierLogit
from bayesmf.choice.ease import DualEase, PrimalEase
from bayesmf.choice.logit import LogitChoices
from bayesmf.data import Ratings, features
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import Units
from bayesmf.errors import DataError
from bayesmf.fit.predictors import CompactPredictor, Predictor
from bayesmf.fit.record import Automatic, ErrorProfile, Recipe, Record
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.likelihoods.own import FUNCTION, GIVEN, Likelihood
from bayesmf.runtime import check_target, memory, replacing
from bayesmf.runtime.threads import blocks

FORMAT_VERSION = 3

_SEAL = b"\nbayesmf crc32 "
_SEAL_SIZE = len(_SEAL) + 8
_CHUNK = 1 << 20
_FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)
_TEXT = ("method", "status", "message")
_NUMBERS = ("error_sd", "excess_error", "threshold")
_CHOICES = {x.kind: x for x in (LogitChoices, EarlierLogit, PopularChoices, PrimalEase, DualEase)}


def to_tree(record: Record) -> xr.DataTree:
    """Return the standard groups, and those that the predictor adds."""
    train = record.train
    obs = {"obs": np.arange(len(train))}
    pairs = xr.Dataset(
        {
            "user_index": ("obs", train.user_index),
            "item_index": ("obs", train.item_index),
            "withheld_user_index": ("withheld", train.withheld_user_index),
            "withheld_item_index": ("withheld", train.withheld_item_index),
            "scale": ("bound", np.array(train.scale, dtype=float)),
            "rating_levels": ("rating_level", [] if record.levels is None else record.levels),
        },
        coords={"user": train.users, "item": train.items},
    )
    if (times := train.times) is not None:
        plain = times.view(np.int64) if times.dtype.kind == "M" else times
        pairs["time"] = "obs", plain, {"numpy_type": times.dtype.name}
    if train.weights is not None:
        pairs["weight"] = "obs", train.weights
    if record.totals is not None:
        pairs = pairs.assign({f"{x}_total": (x, record.counts(x)) for x in record.totals})
    if train.bounds != train.scale:
        pairs["bounds"] = "bound", np.array(train.bounds, dtype=float)
    if record.units is not None:
        pairs = pairs.assign({f"item_{x}": ("unit", y) for x, y in record.units._asdict().items()})
    if record.fitted_item_counts is not None:
        pairs["item_fitted_count"] = "item", record.learned_item_counts()
    groups = record.groups | record.predictor.groups()
    if record.choices is not None:
        groups["choices"] = record.choices.group()
    if tables := _tables_group(train):
        groups["tables"] = tables
    if not np.isnan(train.values).all():
        groups["observed_data"] = xr.Dataset({"rating": ("obs", train.values)}, obs)
    constant = groups.get("constant_data", xr.Dataset())
    groups["constant_data"] = constant.assign(pairs).assign_coords(pairs.coords)
    tree = xr.DataTree.from_dict({name: read_only(group) for name, group in groups.items()})
    tree.attrs = {name: getattr(record, name) for name in _TEXT}
    tree.attrs |= {"model": repr(record.recipe), "recipe": record.recipe.to_json()}
    tree.attrs |= {"predictor": record.predictor.kind, "bayesmf_version": version("bayesmf")}
    tree.attrs["estimate"] = "posterior" if record.is_posterior else "point"
    tree.attrs |= {name: x for name in _NUMBERS if (x := getattr(record, name)) is not None}
    if record.automatic is not None:
        recipe, until = record.automatic
        tree.attrs |= {"automatic_recipe": recipe.to_json(), "automatic_until": until}
    if record.error_profile is not None:
        tree.attrs["error_profile"] = np.array(record.error_profile)
    return tree


def _tables_group(train: Ratings) -> xr.Dataset:
    """Return each table as the bytes of a Parquet file, since NetCDF has no lists of text."""
    tables = {f"{side}_features": train._features(side) for side in SIDES}
    tables["context"] = pd.DataFrame(train.context) if train.context else None
    files = {name: table.to_parquet() for name, table in tables.items() if table is not None}
    return xr.Dataset({x: (f"{x}_byte", np.frombuffer(files[x], np.uint8)) for x in files})


def read_only(group: xr.Dataset) -> xr.Dataset:
    """Return a group that shares its arrays with this one, but through which none can change."""
    group = group.copy()
    for name, variable in group.variables.items():
        if name not in group.xindexes:
            variable.data = _locked(variable.to_numpy())
    group.attrs = {
        name: _locked(x) if isinstance(x, np.ndarray) else x for name, x in group.attrs.items()
    }
    return group


def _locked(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _from_tree(tree: xr.DataTree) -> Record:
    """Undo `to_tree`. Groups that were added to the tree since are kept."""
    attrs, constant, train = tree.attrs, tree["constant_data"].to_dataset(), _ratings_in(tree)
    predictor = Predictor.of(tree, train)
    # A missing array should show now, and not at the first prediction.
    if has_values(train):
        first = Pairs.of(train, predictor.columns)[:1]
        zeros = dict.fromkeys(set(predictor.columns) - predictor.averaged, np.zeros(1))
        predictor.mean(replace(first, columns=zeros | dict(first.columns)))
    levels = constant["rating_levels"].to_numpy()
    if not np.all(np.diff(levels) > 0):
        raise ValueError("its levels are out of order")
    found: dict[str, Any] = {name: attrs[name] for name in _TEXT}
    found |= {name: float(attrs[name]) for name in _NUMBERS if name in attrs}
    if "user_total" in constant:
        found["totals"] = {side: constant[f"{side}_total"].to_numpy() for side in SIDES}
    if "item_fitted_count" in constant:
        found["fitted_item_counts"] = constant["item_fitted_count"].to_numpy()
    if "unit" in constant.dims:
        found["units"] = Units(*(constant[f"item_{x}"].to_numpy() for x in Units._fields))
    if asked := attrs.get("automatic_recipe"):
        found["automatic"] = Automatic(Recipe.from_json(asked), int(attrs["automatic_until"]))
    if "error_profile" in attrs:
        found["error_profile"] = _error_profile(attrs["error_profile"])
    if "choices" in tree.children:
        found["choices"] = _choices_in(tree["choices"].to_dataset(), train)
    groups = {node.path.strip("/"): node.to_dataset() for node in tree.descendants}
    history = {name: x.to_numpy() for name, x in groups.pop("history").data_vars.items()}
    return Record(
        predictor=predictor,
        train=train,
        recipe=Recipe.from_json(attrs["recipe"]),
        is_posterior=attrs["estimate"] == "posterior",
        history=pd.DataFrame(history),
        groups=groups,
        levels=levels if len(levels) else None,
        **found,
    )


def _ratings_in(tree: xr.DataTree) -> Ratings:
    constant = tree["constant_data"].to_dataset()
    found: dict[str, Any] = {"scale": tuple(constant["scale"].to_numpy().reshape(2).tolist())}
    if "bounds" in constant:
        found["_bounds"] = tuple(constant["bounds"].to_numpy().reshape(2).tolist())
    for side in SIDES:
        ids = constant[side].to_numpy()
        found[f"{side}s"] = pd.Index(ids, dtype=np.int64 if ids.dtype.kind == "i" else str)
        for name in (f"{side}_index", f"withheld_{side}_index"):
            found[name] = index = constant[name].to_numpy()
            if index.dtype.kind != "i" or not np.all((index >= 0) & (index < len(ids))):
                raise ValueError(f"{name} is out of range")
    if "weight" in constant:
        found["weights"] = constant["weight"].to_numpy()
    if (times := constant.get("time")) is not None:
        found["times"] = times.to_numpy().astype(times.attrs["numpy_type"], copy=False)
    for table_name, contents in tree["tables"].data_vars.items() if "tables" in tree else ():
        table = pd.read_parquet(io.BytesIO(contents.to_numpy().tobytes()))
        if table_name == "context":
            found["context"] = {
                column: x.to_numpy() if x.dtype.kind == "f" else x.to_numpy(object, na_value=None)
                for column, x in table.items()
            }
        else:
            found[str(table_name)] = features.checked(table, table.index.name, table.index)
    is_compact = "threshold" in tree.attrs or tree.attrs["predictor"] == CompactPredictor.kind
    if is_compact and "observed_data" not in tree.children:
        return Ratings(values=np.full(len(found["user_index"]), np.nan), **found)
    return Ratings(values=tree["observed_data"]["rating"].to_numpy(), **found)


def _error_profile(numbers: np.ndarray) -> ErrorProfile:
    profile = ErrorProfile(*map(float, numbers))
    positive = profile.floor * profile.user_half * profile.item_half > 0
    if not (positive and all(0 <= x < np.inf for x in profile)):
        raise ValueError("its error profile is out of range")
    return profile


def _choices_in(group: xr.Dataset, train: Ratings) -> Choices:
    if (kind := group.attrs["kind"]) not in _CHOICES:
        raise DataError(f"This bayesmf cannot use choices of the kind {kind!r}. Upgrade bayesmf.")
    choices = _CHOICES[kind].restore(group)
    # A missing or misshapen array should show now, and not in the first list.
    model, interactions = choices.serving(train, complete=False)
    if model.scores(interactions[np.array([-2])], Search(1)).shape != (1, len(train.items)):
        raise ValueError("its choices are not among the items of its ratings")
    return choices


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
    tree["history"] = xr.Dataset({x: ("row", y.to_numpy()) for x, y in record.history.items()})
    tree.attrs = tree.attrs | {"format": "bayesmf", "format_version": FORMAT_VERSION}
    memory.room_for(tree.nbytes, f"Saving {path}", "Free some memory, and save again.")
    with replacing(path) as file:
        # Built in memory, since HDF5 crashes the process when a write fails, as on a full disk.
        buffer = io.BytesIO()
        with h5netcdf.File(buffer, "w", decode_vlen_strings=True) as opened:
            for node in tree.subtree:
                group = opened if node is tree else opened.create_group(node.path)
                _write_group(node.to_dataset(inherit=False), group, record.is_compact)
        contents = buffer.getvalue()
        file.write(contents)
        file.write(_seal([contents]))


def _write_group(dataset: xr.Dataset, group: h5netcdf.Group, compress: bool) -> None:
    # These checksums still guard the numbers when the seal has been lost.
    encoding = {
        name: {"fletcher32": True} | ({"zlib": True, "shuffle": True} if compress else {})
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
            models = (node.attrs.get("model", "") for node in tree.descendants)
            if likelihood and not any(FUNCTION in model for model in models):
                raise DataError(f"{path} has no likelihood of your own. Leave out likelihood=.")
            (context := copy_context()).run(GIVEN.set, likelihood)
            return context.run(_from_tree, tree)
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
