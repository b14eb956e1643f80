"""Fit several models to the same ratings, and rank them on held-out ones."""

from __future__ import annotations

import argparse
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.cli import inputs, models, output
from bayesmf.errors import DataError
from bayesmf.runtime.atomic import replacing

if TYPE_CHECKING:
    import pandas as pd

_USUAL = ("biases", "pmf", "adaptive", "constrained", "wsnm", "rbm")
_FIGURES = ("comparison.png", "error-by-activity.png", "calibration.png")
_COLUMNS = ["rmse", "mae", "elpd", "se", "elpd_diff", "dse", "weight", "n"]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file with a user, an item and a rating in each row")
    for flag, about in {
        "--fit": f"models to fit, from {', '.join(models.MODELS)} "
        f"(default, without --sample: {' '.join(_USUAL)})",
        "--sample": "models whose posterior to draw from",
    }.items():
        add(flag, nargs="+", action="extend", choices=models.MODELS, metavar="NAME", help=about)
    add("--rank", type=int, help="the number of factors, for the models that have any")
    add("--test", metavar="FILE|SHARE", default="0.2", help="ratings to score on (default: 0.2)")
    add("--seed", type=int, help="the same seed gives the same split and fits (default: 0)")
    add("--figures", type=Path, metavar="FOLDER", help=f"where to write {', '.join(_FIGURES)}")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")
    inputs.add_flags(parser)
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    output.check_out(args.out, args.ratings, args.test)
    wanted = {name: (name, False) for name in args.fit or (() if args.sample else _USUAL)}
    wanted |= {f"{name} (sampled)": (name, True) for name in args.sample or ()}
    fitters = {
        label: models.prepare(name, _options(name, args), sample=sample)
        for label, (name, sample) in wanted.items()
    }
    train, test = _split(args)
    if args.figures:
        args.figures = args.figures.expanduser()
        args.figures.mkdir(parents=True, exist_ok=True)
        for name in _FIGURES:
            output.check_out(args.figures / name, args.ratings, args.test)
    fits = {}
    for label, fitter in fitters.items():
        fits[label] = fitter(train)
        if fits[label].status == "interrupted":
            raise KeyboardInterrupt
    table = bmf.compare(fits, test)
    output.emit(table[_COLUMNS].reset_index(names="model"), args)
    if args.figures:
        _draw(table, fits, test, args.figures)


def _options(name: str, args: argparse.Namespace) -> dict[str, Any]:
    has_rank = any(field.name == "rank" for field in fields(attrgetter(models.MODELS[name])(bmf)))
    return inputs.given(args, ("seed", "progress") + ("rank",) * has_rank)


def _split(args: argparse.Namespace) -> tuple[bmf.Ratings, bmf.Ratings]:
    share = models.parse_value(args.test)
    if isinstance(share, int | float) and not 0 < share < 1:
        raise DataError(f"--test must be a file, or a share between 0 and 1, not {args.test}.")
    ratings = inputs.ratings(args.ratings, args)
    if isinstance(share, float):
        return ratings.split(share, **inputs.given(args, ("seed",)))
    return ratings, inputs.ratings(args.test, args, new=True)


def _draw(table: pd.DataFrame, fits: dict[str, bmf.Fit], test: bmf.Ratings, folder: Path) -> None:
    import arviz as az
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    with plt.style.context("arviz-variat"):
        size = {"figsize": (8, 2 + 0.35 * len(table))}
        ranking = az.plot_compare(table, backend="matplotlib", figure_kwargs=size).viz["figure"]
        ranking.item().axes[0].locator_params("x", nbins=4)  # sums over many ratings are wide
        figures: tuple[Any, ...] = (
            ranking.item(),
            bmf.plots.error_by_activity(fits, test).figure,
            bmf.plots.calibration(fits, test).figure,
        )
        for name, figure in zip(_FIGURES, figures, strict=True):
            with replacing(folder / name) as file:
                figure.savefig(file, format="png")
            plt.close(figure)
    output.say(f"wrote {', '.join(_FIGURES)} to {folder}")
