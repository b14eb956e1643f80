"""Fit a model to a file of ratings, and save it."""

import argparse
from pathlib import Path

from bayesmf.cli import inputs, models, output

_OPTIONS = ("rank", "seed", "progress", "draws", "tune", "chains", "thin", "sampler")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file with a user, an item and a rating in each row")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save, such as model.nc")
    add(
        "--model",
        choices=models.MODELS,
        default="adaptive",
        metavar="NAME",
        help=f"{', '.join(models.MODELS)} (default: adaptive)",
    )
    add("--rank", type=int, help="the number of factors")
    add(
        "--set",
        type=models.setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other option of the model or of its fit, such as link=logistic; may be repeated",
    )
    add("--validation", metavar="FILE|SHARE", help="ratings to stop on, or a share to set aside")
    add("--withheld", metavar="FILE", help="pairs known to be rated, whose values are unknown")
    add("--seed", type=int, help="the same seed gives the same fit (default: 0)")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")

    add = parser.add_argument_group("sampling").add_argument
    add("--sample", action="store_true", help="draw from the posterior, which gives intervals")
    add("--draws", type=int, help="iterations of each chain after the warm-up")
    add("--tune", type=int, help="iterations of warm-up")
    add("--chains", type=int, help="the number of chains")
    add("--thin", type=int, help="keep one iteration in this many")
    add("--sampler", choices=("gibbs", "nuts"), help="default: gibbs")
    inputs.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    output.check_model_out(args.out, args.ratings, args.validation, args.withheld)
    train = inputs.ratings(args.ratings, args)
    if args.withheld:
        train = train.with_withheld(inputs.pairs(args.withheld, args))
    options = dict(args.set) | inputs.given(args, _OPTIONS)
    if args.validation:
        share = models.parse_value(args.validation)
        args.scale = train.scale
        options["validation"] = (
            share if isinstance(share, int | float) else inputs.ratings(args.validation, args)
        )
    fit = models.prepare(args.model, options, sample=args.sample)(train)
    fit.save(args.out)
    output.show(repr(fit))
    output.say(f"saved {args.out}")
    if fit.status == "interrupted":
        return 130
    if args.sample and not (diagnosis := fit.diagnose()).ok:
        output.say(f"warning: {diagnosis.message}")
    return 0
