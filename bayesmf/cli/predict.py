"""Predict the ratings of the pairs in a file."""

import argparse

import bayesmf as bmf
from bayesmf.cli import inputs, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model")
    parser.add_argument("pairs", metavar="PAIRS", help="a file with a user and an item in each row")
    add_interval_flags(parser)
    inputs.add_flags(parser, ratings=False)
    output.add_flags(parser)


def add_interval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("intervals, for a posterior").add_argument
    add("--ci-prob", type=float, metavar="P", help="the probability inside (default: 0.89)")
    add("--no-noise", action="store_true", help="for the expected rating, not for a new one")


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model, args.pairs)
    fit = bmf.load(args.model)
    pairs = inputs.queries(args.pairs, args, fit)
    output.emit(fit.predict(pairs, ci_prob=args.ci_prob, include_noise=not args.no_noise), args)
