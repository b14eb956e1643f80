"""Add new users, items or ratings to a saved model, without a refit."""

from __future__ import annotations

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import features, feedback, inputs, output
from bayesmf.errors import DataError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("ratings", nargs="?", metavar="RATINGS", help="the new ratings")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")
    add("--withheld", metavar="FILE", help="pairs known to be rated, whose values are unknown")
    add(
        "--new-items",
        action="store_true",
        help="let unknown items join, and learn from the ratings",
    )
    add("--seed", type=int, default=0, help="for a posterior's draws (default: 0)")
    inputs.add_flags(parser)
    features.add_flags(parser, context=False)


def run(args: argparse.Namespace) -> None:
    if not (args.ratings or args.withheld or args.new_items or any(features.files(args))):
        raise DataError("Give a file of ratings, or --withheld FILE, or a file of features.")
    output.check_model_out(args.out, args.ratings, args.withheld, *features.files(args))
    fit = bmf.load(args.model)
    pairs, train = feedback.is_of_pairs(fit), fit._record.train
    tables = features.read(args, like=train)
    fit = fit.fold_in(
        feedback.read(args.ratings, args, pairs=pairs, like=train) if args.ratings else None,
        withheld=inputs.pairs(args.withheld, args) if args.withheld else None,
        user_features=tables.get("user"),
        item_features=tables.get("item"),
        new_items=args.new_items,
        seed=args.seed,
    )
    save(fit, args.out)


def save(fit: bmf.Fit, path: Path) -> None:
    fit.save(path)
    output.show(repr(fit))
    output.say(f"saved {path}")
