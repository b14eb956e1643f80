"""Models by name, with their options given as text."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import bayesmf as bmf
from bayesmf.cli import inputs
from bayesmf.errors import DataError

MODELS = {
    "pmf": "PMF",
    "adaptive": "AdaptivePMF",
    "constrained": "ConstrainedPMF",
    "hierarchical": "HierarchicalPMF",
    "wsnm": "WSNM",
    "recommender": "Recommender",
    **{
        name.lower(): f"baselines.{name}"
        for name in ("GlobalMean", "ItemMean", "Biases", "SVD", "SVT", "WNNM", "RBM")
    },
    **{name.lower(): f"baselines.{name}" for name in ("MaxMargin", "ConvMF", "MFMSR")},
    "popular": "baselines.Popular",
    "ease": "baselines.EASE",
}
FOR_LISTS = ("recommender", "ease", "popular")
_SAMPLING = ("draws", "tune", "chains", "thin", "sampler", "hyperparameters")
_FLAGS = ("rank", "validation", "seed", "progress", *_SAMPLING)
_WORDS = {"true": True, "false": False, "none": None}


def add_flags(parser: argparse.ArgumentParser, *, set_help: str) -> None:
    """Add the options of models, and of their ``fit`` and ``sample``."""
    add = parser.add_argument
    add("--rank", type=int, help="the number of factors")
    add("--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help=set_help)
    add("--validation", metavar="FILE|SHARE", help="ratings to stop on, or a share to set aside")
    add("--withheld", metavar="FILE", help="pairs known to be rated, whose values are unknown")
    add("--seed", type=int, help="the same seed gives the same result (default: 0)")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")
    add = parser.add_argument_group("sampling").add_argument
    add("--draws", type=int, help="iterations of each chain after the warm-up")
    add("--tune", type=int, help="iterations of warm-up")
    add("--chains", type=int, help="the number of chains")
    add("--thin", type=int, help="keep one iteration in this many")
    add("--sampler", choices=("gibbs", "nuts"), help="default: gibbs")
    add(
        "--hyperparameters",
        choices=("tuned", "sampled"),
        help="hold the priors' parameters after the warm-up, or keep drawing them (default: tuned)",
    )


def flagged(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that `add_flags` collected, with any validation file not yet read."""
    return dict(args.set) | inputs.given(args, _FLAGS)


def prepare(name: str, options: dict[str, Any], *, sample: bool = False) -> Callable[..., bmf.Fit]:
    """Return the model's ``fit`` or ``sample``, with each option bound where it belongs."""
    kind, method = _kind(name), "sample" if sample else "fit"
    known = option_names(name, options, sample=sample)
    if unknown := [key for key in options if key not in known]:
        cure = f"Its options are {', '.join(known)}."
        if unknown[0] in _keywords(getattr(kind, "sample", kind)):
            cure = "Add --sample."
        raise DataError(f"{name} has no option {unknown[0]!r} in a {method}. {cure}")
    if options.get("seed") is not None:
        from bayesmf.runtime.options import whole  # here, so that --help does not wait for NumPy

        whole("seed", options["seed"], 0)
    rest = {key: value for key, value in options.items() if not key.startswith("priors.")}
    if sizes := {key.removeprefix("priors."): options[key] for key in options.keys() - rest.keys()}:
        rest["priors"] = bmf.Priors(**sizes)
    own = _popped(rest, kind)
    if name == "recommender":
        inner = _kind(_rating_model(options))
        if (theirs := _popped(rest, inner)) or "rating_model" in own:
            # An option such as --rank changes the default rating model in that alone.
            default = {} if own.get("rating_model") else {"likelihood": "auto"}
            own["rating_model"] = inner(**default | theirs)
    return partial(getattr(kind(**own), method), **rest)


def option_names(name: str, options: dict[str, Any], *, sample: bool) -> list[str]:
    """Return the options that a model takes. A recommender also takes its rating model's."""
    kind, method = _kind(name), "sample" if sample else "fit"
    if not hasattr(kind, method):
        raise DataError(f"{name} has no posterior to sample. Leave out --sample.")
    names = _keywords(kind) + _keywords(getattr(kind, method))
    if "priors" in names:
        names.remove("priors")
        names += [f"priors.{size}" for size in _keywords(bmf.Priors)]
    if name == "recommender":
        names += option_names(_rating_model(options), {}, sample=sample)
    return list(dict.fromkeys(names))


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


def _kind(name: str) -> Any:
    return attrgetter(MODELS[name])(bmf)


def _rating_model(options: dict[str, Any]) -> str:
    name = options.get("rating_model") or "hierarchical"
    if name not in (names := [x for x in MODELS if x not in FOR_LISTS]):
        raise DataError(f"rating_model must be one of {', '.join(names)}, not {name!r}.")
    return name


def _popped(options: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {key: options.pop(key) for key in _keywords(kind) if key in options}


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
