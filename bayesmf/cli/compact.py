"""Write a small form of a saved posterior, for serving."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import output
from bayesmf.cli.fold_in import save


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved posterior")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; another file")


def run(args: argparse.Namespace) -> None:
    output.check_model_out(args.out, args.model)  # the draws could not be had back
    save(bmf.load(args.model).compact(), args.out)
