"""The context and the features of the training ratings, as a group of a saved fit."""

import io
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.choice import Choices, Interactions, PopularChoices
from bayesmf.choice.ease import DualEase, PrimalEase
from bayesmf.choice.logit import LogitChoices
from bayesmf.data import Ratings, features
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.compact import CompactPredictor
from bayesmf.fit.predictors import Predictor
from bayesmf.fit.record import Automatic, ErrorProfile, Recipe, Record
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


_TEXT = ("method", "status", "message")
_NUMBERS = ("error_sd", "excess_error", "threshold")
_AUTOMATIC = ("automatic_recipe", "automatic_until")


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
    if record.totals is not None:
        pairs = pairs.assign({f"{x}_total": (x, record.counts(x)) for x in record.totals})
    if record.fitted_item_counts is not None:
        pairs["item_fitted_count"] = "item", record.learned_item_counts()
    groups = record.groups | record.predictor.groups()
    if record.choices is not None:
        groups["choices"] = record.choices.group()
    if tables := tables_group(train):
        groups["tables"] = tables
    if not record.compact:
        groups["observed_data"] = xr.Dataset({"rating": ("obs", train.values)}, obs)
    groups["constant_data"] = groups.get("constant_data", xr.Dataset()).assign(pairs)
    groups["constant_data"] = groups["constant_data"].assign_coords(pairs.coords)
    tree = xr.DataTree.from_dict({name: read_only(group) for name, group in groups.items()})
    tree.attrs = {name: getattr(record, name) for name in _TEXT}
    tree.attrs |= {"model": repr(record.recipe), "recipe": record.recipe.to_json()}
    tree.attrs |= {"predictor": record.predictor.kind, "bayesmf_version": version("bayesmf")}
    tree.attrs["estimate"] = "posterior" if record.is_posterior else "point"
    tree.attrs |= {name: x for name in _NUMBERS if (x := getattr(record, name)) is not None}
    if record.automatic is not None:
        tree.attrs |= dict(
            zip(
                _AUTOMATIC, (record.automatic.recipe.to_json(), record.automatic.until), strict=True
            )
        )
    if record.error_profile is not None:
        tree.attrs["error_profile"] = np.array(record.error_profile)
    return tree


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


def from_tree(tree: xr.DataTree, history: pd.DataFrame) -> Record:
    """Undo `to_tree`. Groups that were added to the tree since are kept."""
    constant = tree["constant_data"].to_dataset()
    indexes: dict[str, Any] = {
        name: constant[name].to_numpy()
        for name in ("user_index", "item_index", "withheld_user_index", "withheld_item_index")
    }
    low, high = constant["scale"].to_numpy().tolist()
    if tree.attrs["predictor"] == CompactPredictor.kind and "observed_data" not in tree.children:
        values = np.full(len(indexes["user_index"]), np.nan)
    else:
        values = tree["observed_data"]["rating"].to_numpy()
    train = Ratings(
        users=_ids(constant["user"]),
        items=_ids(constant["item"]),
        values=values,
        scale=(low, high),
        times=_times(constant),
        **indexes,
        **(tables_in(tree["tables"].to_dataset()) if "tables" in tree.children else {}),
    )
    for name, index in indexes.items():
        known = train.users if "user" in name else train.items
        if index.dtype.kind != "i" or not np.all((index >= 0) & (index < len(known))):
            raise ValueError(f"{name} is out of range")
    predictor = Predictor.of(tree, train)
    # A missing array should show now, and not at the first prediction.
    if has_values(train):
        first = Pairs.of(train, predictor.columns)[:1]
        zeros = dict.fromkeys(set(predictor.columns) - predictor.averaged, np.zeros(1))
        predictor.mean(replace(first, columns=zeros | dict(first.columns)))
    groups = {node.path.strip("/"): node.to_dataset() for node in tree.descendants}
    numbers: dict[str, Any] = {x: float(tree.attrs[x]) for x in _NUMBERS if x in tree.attrs}
    levels = constant["rating_levels"].to_numpy()
    if not np.all(np.diff(levels) > 0):
        raise ValueError("its levels are out of order")
    totals = None
    if "user_total" in constant:
        totals = {side: constant[f"{side}_total"].to_numpy() for side in ("user", "item")}
    fitted = constant.get("item_fitted_count")
    asked, until = (tree.attrs.get(name, "") for name in _AUTOMATIC)
    return Record(
        predictor=predictor,
        train=train,
        recipe=Recipe.from_json(tree.attrs["recipe"]),
        automatic=Automatic(Recipe.from_json(asked), int(until)) if asked else None,
        is_posterior=tree.attrs["estimate"] == "posterior",
        error_profile=_error_profile(tree),
        fitted_item_counts=None if fitted is None else fitted.to_numpy(),
        history=history,
        groups=groups,
        totals=totals,
        choices=restore_choices(tree, train),
        levels=levels if len(levels) else None,
        **{name: tree.attrs[name] for name in _TEXT},
        **numbers,
    )


def _error_profile(tree: xr.DataTree) -> ErrorProfile | None:
    if "error_profile" not in tree.attrs:
        return None
    profile = ErrorProfile(*map(float, tree.attrs["error_profile"]))
    positive = profile.floor * profile.user_half * profile.item_half > 0
    if not (positive and all(0 <= x < np.inf for x in profile)):
        raise ValueError("its error profile is out of range")
    return profile


def _times(constant: xr.Dataset) -> np.ndarray | None:
    if "time" not in constant:
        return None
    return constant["time"].to_numpy().astype(constant["time"].attrs["numpy_type"], copy=False)


def _ids(coord: xr.DataArray) -> pd.Index:
    return pd.Index(coord.to_numpy(), dtype=np.int64 if coord.dtype.kind == "i" else str)


KINDS: dict[str, type[Choices]] = {
    kind.kind: kind for kind in (LogitChoices, PopularChoices, PrimalEase, DualEase)
}


def restore_choices(tree: xr.DataTree, train: Ratings) -> Choices | None:
    """Return the model of choices of a saved fit, if it has one."""
    if "choices" not in tree.children:
        return None
    if (kind := tree["choices"].attrs["kind"]) not in KINDS:
        raise DataError(f"This bayesmf cannot use choices of the kind {kind!r}. Upgrade bayesmf.")
    choices = KINDS[kind].restore(tree["choices"].to_dataset())
    # A missing or misshapen array should show now, and not in the first list.
    last = np.array([len(train.users) - 1])
    if choices.scores(Interactions.of(train), last).shape != (1, len(train.items)):
        raise ValueError("its choices are not among the items of its ratings")
    return choices
