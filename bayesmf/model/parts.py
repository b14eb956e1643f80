"""What all parts of a model share.

A part keeps its declaration beside its NumPy half, in one file. A loaded fit calls only the
NumPy half, and so waits for neither PyMC nor a compiler.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

type State = dict[str, np.ndarray]
"""The value of each random variable, under its name in the PyMC model."""

type Data = dict[str, tuple[tuple[str, ...], Any]]
"""The dims and value of each ``pm.Data``. Nothing that varies with the ratings is a constant in
the graph, so new ratings or options reuse compiled code."""

type Dims = dict[str, tuple[str, ...]]

type Symbols = Mapping[str, Any]
"""Variables by name: a PyMC model's, or arrays."""


@dataclass(frozen=True)
class Part:
    """A term, prior mean or likelihood. It is saved as its `kind` and its fields, in JSON."""

    kind: ClassVar[str]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and doctest probe for these
            raise AttributeError(name)
        return getattr(import_module(self._module), name)


pm, pt = _Deferred("pymc"), _Deferred("pytensor.tensor")
