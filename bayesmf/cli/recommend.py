"""List the best items that users have not rated."""

import argparse
from collections.abc import Callable

import bayesmf as bmf
from bayesmf.cli import inputs, output
from bayesmf.cli.predict import add_interval_flags

LIST_OPTIONS = ("candidates", "min_ratings", "discovery")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--user", dest="users", action="extend", nargs="+", metavar="ID", help="default: all")
    add("-n", type=int, help="items for each user (default: 10)")
    add_list_flags(add)
    add("--rank-by", choices=("mean", "lower", "thompson"), help="the last two need a posterior")
    add("--seed", type=int, help="for Thompson draws (default: 0)")
    add_interval_flags(parser)
    output.add_flags(parser)


def add_list_flags(add: Callable[..., object]) -> None:
    """Add the flags of `LIST_OPTIONS`."""
    add("--candidates", action="extend", nargs="+", metavar="ID", help="choose among these items")
    add("--min-ratings", type=int, metavar="N", help="leave out items with fewer ratings")
    add("--discovery", type=float, metavar="D", help="from 0, familiar items, to 1, discoveries")


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    options = inputs.given(args, ("n", *LIST_OPTIONS, "rank_by", "seed", "ci_prob"))
    lists = bmf.load(args.model).recommend(args.users, include_noise=not args.no_noise, **options)
    output.emit(lists, args)
