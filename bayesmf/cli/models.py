"""Models by name, with their options given as text."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import bayesmf as bmf
from bayesmf.errors import DataError

MODELS = {
    "pmf": "PMF",
    "adaptive": "AdaptivePMF",
    "constrained": "ConstrainedPMF",
    "hierarchical": "HierarchicalPMF",
    "wsnm": "WSNM",
    **{
        name.lower(): f"baselines.{name}"
        for name in ("GlobalMean", "ItemMean", "Biases", "SVD", "SVT", "WNNM", "RBM")
    },
}
_WORDS = {"true": True, "false": False, "none": None}


def prepare(name: str, options: dict[str, Any], *, sample: bool = False) -> Callable[..., bmf.Fit]:
    """Return the model's ``fit`` or ``sample``, with each option bound where it belongs."""
    kind, method = attrgetter(MODELS[name])(bmf), "sample" if sample else "fit"
    if not hasattr(kind, method):
        raise DataError(f"{name} has no posterior to sample. Leave out --sample.")
    own, others = _keywords(kind), _keywords(getattr(kind, method))
    if unknown := [key for key in options if key not in own + others]:
        cure = f"Its options are {', '.join(own + others)}."
        if unknown[0] in _keywords(getattr(kind, "sample", kind)):
            cure = "Add --sample."
        raise DataError(f"{name} has no option {unknown[0]!r} in a {method}. {cure}")
    if options.get("seed") is not None:
        from bayesmf.runtime.options import whole  # here, so that --help does not wait for NumPy

        whole("seed", options["seed"], 0)
    model = kind(**{key: options[key] for key in options if key in own})
    return partial(getattr(model, method), **{k: options[k] for k in options if k not in own})


def setting(text: str) -> tuple[str, Any]:
    """Parse ``NAME=VALUE``."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"give NAME=VALUE, not {text!r}")
    return name.strip().replace("-", "_"), parse_value(value.strip())


def parse_value(text: str) -> Any:
    """Parse a number, a fraction such as 2/3, true, false or none. Anything else is text."""
    for parse in (int, float, _fraction):
        try:
            return parse(text)
        except (ValueError, ZeroDivisionError):
            continue
    return _WORDS.get(text.lower(), text)


def _fraction(text: str) -> float:
    above, below = text.split("/")
    return float(above) / float(below)


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
