"""Run a saved posterior's chains further, or finish an interrupted run."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import inputs, output
from bayesmf.cli.fit import report


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved posterior, or a checkpoint")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")
    add("--draws", type=int, help="iterations to add to each chain (default: finish as planned)")
    add("--checkpoint", metavar="FILE", help="save the run here as it goes; may be MODEL")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")


def run(args: argparse.Namespace) -> int:
    output.check_model_out(args.out)
    fit = bmf.load(args.model).resume(**inputs.given(args, ("draws", "checkpoint", "progress")))
    return report(fit, args.out)
