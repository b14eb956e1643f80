"""Fit a saved model afresh without some users or items."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import inputs, output
from bayesmf.cli.fold_in import save
from bayesmf.cli.update import RUN_FLAGS, add_run_flags


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--user", dest="users", action="extend", nargs="+", metavar="ID")
    add("--item", dest="items", action="extend", nargs="+", metavar="ID")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")
    add_run_flags(parser, tune="as in fit")


def run(args: argparse.Namespace) -> None:
    output.check_model_out(args.out)
    fit, options = bmf.load(args.model), inputs.given(args, RUN_FLAGS)
    save(fit.without(users=args.users, items=args.items, **options), args.out)
