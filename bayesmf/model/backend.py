"""PyMC and the compiled kernels, imported when first used.

A part keeps its declaration beside its NumPy half, in one file. A loaded fit calls only the
NumPy half, and so waits for neither PyMC nor a compiler.
"""

from importlib import import_module
from typing import Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and doctest probe for these
            raise AttributeError(name)
        return getattr(import_module(self._module), name)


pm, pt = _Deferred("pymc"), _Deferred("pytensor.tensor")
graph, groups, kernels = (_Deferred(f"bayesmf.ops.{x}") for x in ("graph", "groups", "kernels"))
