"""List the items, or the users, that are most like given ones."""

import argparse

import bayesmf as bmf
from bayesmf.cli import inputs, output


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--item", dest="items", action="extend", nargs="+", metavar="ID", help="default: all")
    either("--user", dest="users", action="extend", nargs="*", metavar="ID", help="with no ID, all")
    add("-n", type=int, help="how many for each (default: 10)")
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    fit, options = bmf.load(args.model), inputs.given(args, ("n",))
    if args.users is None:
        output.emit(fit.similar_items(args.items, **options), args)
    else:
        output.emit(fit.similar_users(args.users or None, **options), args)
