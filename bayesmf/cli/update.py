"""Fit a saved model again with more ratings, starting from where it stands."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import feedback, inputs, output
from bayesmf.cli.fold_in import save

RUN_FLAGS = "draws", "tune", "thin", "seed"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("ratings", nargs="?", metavar="RATINGS", help="the new ratings")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")
    add("--withheld", metavar="FILE", help="pairs known to be rated, whose values are unknown")
    add_run_flags(parser, tune="10 to 150")
    inputs.add_flags(parser)


def add_run_flags(parser: argparse.ArgumentParser, *, tune: str) -> None:
    """Add the `RUN_FLAGS`, with which a saved model learns again."""
    add = parser.add_argument
    add("--draws", type=int, help="for a posterior: each chain's draws (default: as many as now)")
    add("--tune", type=int, help=f"for a posterior: sweeps of warm-up (default: {tune})")
    add("--thin", type=int, help="for a posterior: keep one in so many of --draws")
    add("--seed", type=int, help="default: 0")


def run(args: argparse.Namespace) -> None:
    output.check_model_out(args.out, args.ratings, args.withheld)
    fit = bmf.load(args.model)
    pairs, train = feedback.is_of_pairs(fit), fit._record.train
    fit = fit.update(
        feedback.read(args.ratings, args, pairs=pairs, like=train) if args.ratings else None,
        withheld=inputs.pairs(args.withheld, args) if args.withheld else None,
        **inputs.given(args, RUN_FLAGS),
    )
    save(fit, args.out)
