"""Take users or items out of a saved model."""

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import output
from bayesmf.cli.fold_in import save


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--user", dest="users", action="extend", nargs="+", metavar="ID")
    add("--item", dest="items", action="extend", nargs="+", metavar="ID")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save; may be the same")


def run(args: argparse.Namespace) -> None:
    output.check_model_out(args.out)
    save(bmf.load(args.model).without(users=args.users, items=args.items), args.out)
