"""Compile a model's code now, as for a container image, so that later fits need not."""

import argparse
import warnings

import bayesmf as bmf
from bayesmf.cli import models, output
from bayesmf.errors import DataError
from bayesmf.runtime import caches

_SHORT_RUN = {"draws": 10}
"""The warm-up keeps its usual length, so that every move is made."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        choices=models.MODELS,
        default="adaptive",
        metavar="NAME",
        help="as for fit (default: adaptive)",
    )
    add("--sample", action="store_true", help="compile for a posterior, and not for a point fit")
    add(
        "--set",
        type=models.setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option that the later fits will have, such as likelihood=ordinal; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    if caches.prepare():
        raise DataError(f"Compiled code would not be kept. {caches.outlook()}")
    options = (_SHORT_RUN if args.sample else {}) | dict(args.set)
    fit = models.prepare(args.model, options, sample=args.sample)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # how well made-up ratings are fitted concerns nobody
        status = fit(bmf.datasets.simulate()).status
    if status == "interrupted":
        raise KeyboardInterrupt
    output.say(f"{args.model} is compiled")
