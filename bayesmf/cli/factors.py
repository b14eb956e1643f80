"""Export vectors whose dot products are the scores."""

import argparse

import bayesmf as bmf
from bayesmf.cli import output
from bayesmf.cli.effects import add_side


def configure(parser: argparse.ArgumentParser) -> None:
    add_side(parser)
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    table = bmf.load(args.model).factors(args.side)
    output.emit(table.reset_index(), args)
    output.say(f"The dot products miss the scores by an RMSE of {table.attrs['rmse']:.4f}.")
