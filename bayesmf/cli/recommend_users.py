"""List the best users for items, among those who have not rated them."""

import argparse

import bayesmf as bmf
from bayesmf.cli import inputs, output


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--item", dest="items", action="extend", nargs="+", metavar="ID", help="default: all")
    add("-n", type=int, help="users for each item (default: 10)")
    add("--candidates", action="extend", nargs="+", metavar="ID", help="choose among these users")
    add("--ci-prob", type=float, metavar="P", help="for a posterior's intervals (default: 0.89)")
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    options = inputs.given(args, ("n", "candidates", "ci_prob"))
    output.emit(bmf.load(args.model).recommend_users(args.items, **options), args)
