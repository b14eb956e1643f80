"""What all parts of a model share: each is plain data, which is saved as JSON and arrays."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from bayesmf.errors import DataError

type State = dict[str, np.ndarray]
"""The value of each random variable, under its name in the PyMC model."""

type Data = dict[str, tuple[tuple[str, ...], Any]]
"""The dims and value of each ``pm.Data``. Nothing that varies with the ratings is a constant in
the graph, so new ratings or options reuse compiled code."""

type Dims = dict[str, tuple[str, ...]]

type Symbols = Mapping[str, Any]
"""Variables by name: a PyMC model's, or arrays."""

KINDS: dict[str, Callable[..., Any]] = {}
"""Every class of part, by its `Part.kind`. Defining one lists it here."""


class Deferred:
    """A module that is imported when first used.

    A part keeps its PyMC declaration beside its NumPy half. A loaded fit calls only the NumPy half,
    and so never waits for PyMC.
    """

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and doctest probe for these
            raise AttributeError(name)
        return getattr(import_module(self._module), name)


pm, pt, stats = map(Deferred, ("pymc", "pytensor.tensor", "scipy.stats"))


@dataclass(frozen=True, eq=False)
class Part:
    """A model, or a piece of one. Its fields are numbers, text, arrays, parts or tuples of them."""

    kind: ClassVar[str]
    """The name under which it is saved."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def with_data(self, data: Symbols) -> Self:
        """Return the part that the PyMC model has after ``pm.set_data``."""
        return self

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """Return a copy in which each part, from the innermost out, has been through ``change``."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return value.mapped(change) if isinstance(value, Part) else value

        return change(
            replace(self, **{x.name: changed(getattr(self, x.name)) for x in fields(self)})
        )

    def saved(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def to_dataset(self) -> xr.Dataset:
        """Return a group with the JSON attribute ``model``, and any arrays as coordinates."""
        arrays: dict[int, tuple[str, np.ndarray]] = {}

        def written(value: Any) -> Any:
            if isinstance(value, Part):
                return {"kind": value.kind} | value.saved()
            if not np.ndim(value):
                return value.item()  # a NumPy number
            name, _ = arrays.setdefault(id(value), (f"description_{len(arrays)}", value))
            return {"kind": "array", "name": name}

        text = json.dumps(self, default=written)
        coords = {name: ([f"{name}_{k}" for k in range(x.ndim)], x) for name, x in arrays.values()}
        return xr.Dataset(coords=coords, attrs={"model": text})

    @classmethod
    def from_dataset(cls, group: xr.Dataset) -> Self:
        """Undo `to_dataset`."""

        def read(given: dict[str, Any]) -> Any:
            if (kind := given.pop("kind")) == "array":
                return group[given["name"]].to_numpy()
            if kind not in KINDS:
                raise DataError(
                    f"This bayesmf cannot use a model with a {kind!r} part. Upgrade bayesmf, or "
                    "import the module of your own that defines it."
                )
            return KINDS[kind](**{x: tuple(y) if type(y) is list else y for x, y in given.items()})

        return json.loads(group.attrs["model"], object_hook=read)
