"""Add new users or new ratings to a saved model, without a refit."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import feedback, inputs, output
from bayesmf.errors import DataError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("ratings", nargs="?", metavar="RATINGS", help="the new ratings")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")
    add("--withheld", metavar="FILE", help="pairs known to be rated, whose values are unknown")
    add("--seed", type=int, default=0, help="for a posterior's draws (default: 0)")
    inputs.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    if not (args.ratings or args.withheld):
        raise DataError("Give a file of ratings, or --withheld FILE, or both.")
    output.check_model_out(args.out, args.ratings, args.withheld)
    fit = bmf.load(args.model)
    pairs, train = feedback.is_of_pairs(fit), fit._record.train
    fit = fit.fold_in(
        feedback.read(args.ratings, args, pairs=pairs, like=train) if args.ratings else None,
        withheld=inputs.pairs(args.withheld, args) if args.withheld else None,
        seed=args.seed,
    )
    fit.save(args.out)
    output.show(repr(fit))
    output.say(f"saved {args.out}")
