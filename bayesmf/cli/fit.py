"""Fit a model to a file of ratings, and save it."""

from __future__ import annotations

import argparse
from pathlib import Path

import bayesmf as bmf
from bayesmf.cli import features, feedback, inputs, models, output
from bayesmf.cli.fold_in import save


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file with a user, an item and a rating in each row")
    add("--out", type=Path, required=True, metavar="MODEL", help="where to save, such as model.nc")
    add(
        "--model",
        choices=models.MODELS,
        metavar="NAME",
        help=f"{', '.join(models.MODELS)} (default: adaptive, or for pairs recommender)",
    )
    add("--sample", action="store_true", help="draw from the posterior, which gives intervals")
    add(
        "--checkpoint",
        metavar="FILE",
        help="with --sample: save here as it goes, and go on from it",
    )
    feedback.add_flag(parser)
    models.add_flags(
        parser,
        set_help="any other option of the model or of its fit, such as link=logistic; may be "
        "repeated",
    )
    features.add_flags(parser)
    inputs.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    sources = args.ratings, args.validation, args.withheld, *features.files(args)
    output.check_model_out(args.out, *sources)
    name = args.model or ("recommender" if args.pairs else "adaptive")
    feedback.check_models([name], args)
    train = features.added(feedback.read(args.ratings, args, pairs=args.pairs), args)
    train = feedback.with_withheld(train, args)
    options = feedback.with_validation(models.flagged(args), train, args)
    options |= inputs.given(args, ("checkpoint",))
    fit = models.prepare(name, options, sample=args.sample)(train)
    status = report(fit, args.out)
    output.say(
        f"it holds all the training {'pairs' if args.pairs else 'ratings'}, so share it as you "
        "would them. `bayesmf compact` writes a posterior (--sample) without the ratings' values."
    )
    return status


def report(fit: bmf.Fit, path: Path) -> int:
    """Save a fresh fit, say how it ended, and return the exit status."""
    save(fit, path)
    if fit.status == "interrupted":
        return 130
    if fit._record.is_posterior and not (diagnosis := fit.diagnose()).ok:
        output.say(f"warning: {diagnosis.message}")
    return 0
