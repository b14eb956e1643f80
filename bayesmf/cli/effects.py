"""List how far each item's or user's ratings are above the average."""

import argparse

import bayesmf as bmf
from bayesmf.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    add_side(parser)
    add = parser.add_argument
    add("--id", dest="ids", action="extend", nargs="+", metavar="ID", help="default: all")
    add("--ci-prob", type=float, metavar="P", help="for a posterior's intervals (default: 0.89)")
    output.add_flags(parser)


def add_side(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model")
    parser.add_argument("side", choices=("user", "item"))


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    table = bmf.load(args.model).effects(args.side, args.ids, ci_prob=args.ci_prob)
    output.emit(table.sort_values("mean", ascending=False, kind="stable").reset_index(), args)
