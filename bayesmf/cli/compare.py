"""Fit several models to the same ratings, and rank them on held-out ones."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.cli import features, feedback, inputs, models, output
from bayesmf.cli.recommend import LIST_OPTIONS, add_list_flags
from bayesmf.errors import DataError
from bayesmf.runtime.atomic import replacing

if TYPE_CHECKING:
    import pandas as pd

_USUAL = ("biases", "pmf", "adaptive", "constrained", "wsnm", "rbm")
_FIGURES = ("comparison.png", "error-by-activity.png", "calibration.png")
_COLUMNS = ["rmse", "mae", "elpd", "se", "elpd_diff", "dse", "weight", "n", "n_cold"]
_LIST_COLUMNS = [
    *("ndcg", "ndcg_se", "ndcg_diff", "ndcg_dse", "recall", "recall_se", "catalogue"),
    *("catalogue_se", "popularity", "popularity_se", "n_users"),
]
_FOR_ANY_MODEL = ("seed", "progress", "rank")
"""These flags go to the models that take them, and may apply to none."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file with a user, an item and a rating in each row")
    for flag, about in {
        "--fit": f"models to fit, from {', '.join(models.MODELS)} "
        f"(default, without --sample: {' '.join(_USUAL)}; for lists, {' '.join(models.FOR_LISTS)})",
        "--sample": "models whose posterior to draw from",
    }.items():
        add(flag, nargs="+", action="extend", choices=models.MODELS, metavar="NAME", help=about)
    add("--test", metavar="FILE|SHARE", default="0.2", help="ratings to score on (default: 0.2)")
    add("--by", choices=("random", "user", "time", "user_time"), help="how to hold out a share")
    add("--figures", type=Path, metavar="FOLDER", help=f"where to write {', '.join(_FIGURES)}")
    feedback.add_flag(parser)
    models.add_flags(
        parser,
        set_help="an option for every model that has it or, as MODEL.NAME=VALUE, for one; may be "
        "repeated",
    )

    add = parser.add_argument_group("lists").add_argument
    add("-k", type=int, help="add NDCG, recall and variety for lists of this length")
    add("--threshold", type=float, metavar="RATING", help="the lowest rating that is a hit")
    add_list_flags(add)
    features.add_flags(parser)
    inputs.add_flags(parser)
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    sources = args.ratings, args.test, args.validation, args.withheld, *features.files(args)
    output.check_out(args.out, *sources)
    for_lists = inputs.given(args, ("k", "threshold", *LIST_OPTIONS))
    usual = models.FOR_LISTS if for_lists or args.pairs else _USUAL
    wanted = {name: (name, False) for name in args.fit or (() if args.sample else usual)}
    wanted |= {f"{name} (sampled)": (name, True) for name in args.sample or ()}
    feedback.check_models([name for name, _ in wanted.values()], args)
    if args.pairs and args.figures:
        raise DataError("The figures are of ratings, and pairs alone have none.")
    options = _share_out(models.flagged(args), wanted)
    for label, (name, _) in wanted.items():
        if args.threshold is not None and name in ("recommender", "ease"):
            options[label].setdefault("threshold", args.threshold)  # aim at what is scored
    train, test = _split(args)
    train = feedback.with_withheld(train, args)
    fitters = {
        label: models.prepare(
            name, feedback.with_validation(options[label], train, args), sample=sample
        )
        for label, (name, sample) in wanted.items()
    }
    if args.figures:
        args.figures = args.figures.expanduser()
        args.figures.mkdir(parents=True, exist_ok=True)
        for name in _FIGURES:
            output.check_out(args.figures / name, *sources)
    fits = {}
    for label, fitter in fitters.items():
        fits[label] = fitter(train)
        if fits[label].status == "interrupted":
            raise KeyboardInterrupt
    table = bmf.compare(fits, test, **for_lists)
    shown = [name for name in _LIST_COLUMNS + _COLUMNS if name in table]
    output.emit(table[shown].reset_index(names="model"), args)
    if args.figures:
        _draw(table.sort_values("rank"), fits, test, args.figures)


def _share_out(
    given: dict[str, Any], wanted: dict[str, tuple[str, bool]]
) -> dict[str, dict[str, Any]]:
    """Give each model the options that it has, and refuse an option that none has."""
    options, unused = {}, [key for key in given if key not in _FOR_ANY_MODEL]
    for label, (name, sample) in wanted.items():
        # An option for this model by name comes last, and so prevails.
        keys = {key: key for key in given if "." not in key}
        keys |= {key.partition(".")[2]: key for key in given if key.startswith(f"{name}.")}
        offered = {option: given[key] for option, key in keys.items()}
        known = models.option_names(name, offered, sample=sample)
        options[label] = {option: x for option, x in offered.items() if option in known}
        unused = [x for x in unused if x not in {y for k in options[label] for y in (k, keys[k])}]
    if unused:
        raise DataError(f"None of {', '.join(wanted)} has the option {unused[0]!r}.")
    return options


def _split(args: argparse.Namespace) -> tuple[bmf.Ratings, bmf.Ratings]:
    share = models.parse_value(args.test)
    if isinstance(share, int | float) and not 0 < share < 1:
        raise DataError(f"--test must be a file, or a share between 0 and 1, not {args.test}.")
    if args.by and not isinstance(share, float):
        raise DataError("--by says how to hold out a share, and --test is a file.")
    ratings = features.added(feedback.read(args.ratings, args, pairs=args.pairs), args)
    if isinstance(share, float):
        return ratings.split(share, **inputs.given(args, ("seed", "by")))
    return ratings, feedback.read(args.test, args, pairs=args.pairs, like=ratings)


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
