"""List the items that appeal to the same users as given ones."""

import argparse

import bayesmf as bmf
from bayesmf.cli import inputs, output


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--item", dest="items", action="extend", nargs="+", metavar="ID", help="default: all")
    add("-n", type=int, help="similar items for each (default: 10)")
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    output.emit(bmf.load(args.model).similar_items(args.items, **inputs.given(args, ("n",))), args)
