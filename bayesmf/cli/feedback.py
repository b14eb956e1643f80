"""What a model learns from: ratings or pairs alone, withheld pairs and validation ratings."""

from __future__ import annotations

import argparse
from typing import Any

import bayesmf as bmf
from bayesmf.cli import inputs, models
from bayesmf.errors import DataError

_OF_RATINGS = (
    *("rating", "scale", "duplicates", "missing", "layout", "decimal"),
    *("unrated", "as_user", "bad_rows", "context"),
)


def add_flag(parser: argparse.ArgumentParser) -> None:
    about = "the files hold only users and items, such as clicks or purchases"
    parser.add_argument("--pairs", action="store_true", help=about)


def check_models(names: list[str], args: argparse.Namespace) -> None:
    """Refuse, before any work is done, to give pairs alone to a model of ratings."""
    if args.pairs and (others := [name for name in names if name not in models.FOR_LISTS]):
        raise DataError(f"{others[0]} needs ratings. For pairs use {', '.join(models.FOR_LISTS)}.")


def is_of_pairs(fit: bmf.Fit) -> bool:
    """Return whether the model was fitted to pairs alone."""
    return fit.scale[0] == fit.scale[1]


def read(
    path: str, args: argparse.Namespace, *, pairs: bool, like: bmf.Ratings | None = None
) -> bmf.Ratings:
    """Read ratings, or else ``pairs`` alone: to train on, or new ones ``like`` those."""
    if not pairs:
        return inputs.ratings(path, args, new=like is not None, like=like)
    from bayesmf.data.feedback import as_feedback  # here, so that --help does not wait for pandas

    for option in inputs.given(args, _OF_RATINGS):
        raise DataError(f"{inputs.flag(option, '')} does not apply to a file of pairs alone.")
    return as_feedback(inputs.pairs(path, args, chosen=True))


def with_withheld(train: bmf.Ratings, args: argparse.Namespace) -> bmf.Ratings:
    return train.with_withheld(inputs.pairs(args.withheld, args)) if args.withheld else train


def with_validation(
    options: dict[str, Any], train: bmf.Ratings, args: argparse.Namespace
) -> dict[str, Any]:
    """Return the options, with a share or ratings in the place of the text of ``--validation``."""
    if not isinstance(text := options.get("validation"), str):
        return options
    if isinstance(share := models.parse_value(text), int | float):
        return options | {"validation": share}
    on_the_scale = argparse.Namespace(**vars(args) | {"scale": train.scale})
    return options | {"validation": inputs.ratings(text, on_the_scale, like=train)}
