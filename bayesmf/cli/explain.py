"""Show what one prediction is made of."""

import argparse

import bayesmf as bmf
from bayesmf.cli import inputs, output
from bayesmf.cli.models import parse_value
from bayesmf.errors import DataError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model")
    add("--user", required=True, metavar="ID")
    add("--item", required=True, metavar="ID")
    add(
        "--by",
        choices=("term", "rating"),
        help="the model's terms (default), or the user's ratings",
    )
    add("-n", type=int, help="with --by rating: how many to list (default: 10)")
    add("--context", action="extend", nargs="+", metavar="NAME=VALUE", help="the time or context")
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.model)
    if not all("=" in x for x in args.context or ()):
        raise DataError("Write each of --context as NAME=VALUE, such as device=tv.")
    fit, options = bmf.load(args.model), inputs.given(args, ("by", "n"))
    trained = fit._record.train.context
    context = {
        name: text if text in set(trained.get(name, ())) else parse_value(text)
        for name, text in (x.split("=", 1) for x in args.context or ())
    }
    output.emit(fit.explain(args.user, args.item, context=context, **options), args)
