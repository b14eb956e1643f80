"""The flags that say how to read a file."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

_FOR_CELLS = ("header", "separator", "encoding", "sheet")
_FOR_PAIRS = ("user", "item", "decimal", *_FOR_CELLS)
_FOR_RATINGS = ("rating", "time", "scale", "duplicates", "layout")
_FOR_ROWS = ("missing", "unrated", "as_user", "bad_rows")
_ROLES = ("user", "item", "rating", "time")
_SPELLINGS = {role: f"{role}-column" for role in _ROLES} | {
    "id": "feature-id",
    "columns": "feature-columns",
    "names": "user-feature-names or --item-feature-names",
}


class _OneOrMore(argparse.Action):
    """Store a value, or a list of them if the flag is repeated."""

    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        if (old := getattr(args, self.dest)) is not None:
            value = [*old, value] if isinstance(old, list) else [old, value]
        setattr(args, self.dest, value)


def add_flags(parser: argparse.ArgumentParser, *, ratings: bool = True) -> None:
    """Add the options of `read_ratings`, or only those that bear on pairs."""
    add = parser.add_argument_group("reading files").add_argument
    for role in _ROLES if ratings else ("user", "item", "time"):
        about = f"the {role} column's name, or its position from 0"
        about += "; false leaves the times out" * (role == "time")
        action: Any = "store"
        if ratings and role == "item":
            action, about = _OneOrMore, about + "; in a wide file, repeat it to list the items"
        read = _time_column if role == "time" else _column
        add(f"--{role}-column", dest=role, type=read, action=action, metavar="COLUMN", help=about)
    add("--header", type=_boolean, metavar="{true,false}", help="whether the columns have names")
    add("--separator", type=_separator, help=r"what stands between fields; \t is a tab")
    add("--encoding", help="the encoding of a text file (default: utf-8)")
    add("--sheet", help="the sheet of a workbook")
    if ratings:
        add("--scale", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the possible ratings")
        add("--duplicates", choices=("error", "first", "last", "mean"), help="for repeated pairs")
        add("--missing", type=_marker, metavar="MARKER", help="what stands for 'not rated'")
        add("--unrated", type=_marker, metavar="MARKER", help="what stands for 'seen, not rated'")
        add("--as-user", metavar="ID", help="whose ratings these are, if no column says")
        add("--bad-rows", choices=("error", "skip"), help="for damaged rows (default: error)")
        add("--layout", choices=("long", "wide"), help="wide has a column for each item")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or ,")


def ratings(
    path: str, args: argparse.Namespace, *, new: bool = False, like: bmf.Ratings | None = None
) -> bmf.Ratings:
    """Read ratings. ``new`` ones are for a fit, which judges their range, and need not vary.

    The context is what the flags name or, of the columns of ``like``, those that the file has.
    """
    from bayesmf.data.tables.checks import ANY_SCALE

    options: dict[str, Any] = {"scale": ANY_SCALE} if new else {}
    options |= given(args, _FOR_PAIRS + _FOR_RATINGS + _FOR_ROWS)
    if like is not None and like.context:
        context = _context_like(like, _names(path, args, *like.context))
        found = bmf.read_ratings(path, **options, **context)
        names = dict(zip(context["context"], found.context.values(), strict=True))
        return replace(found, context=names)
    named = getattr(args, "context", None) or []
    coded = [_column(x) for x in named if x in (args.categories or ())]
    return bmf.read_ratings(path, **options, context=list(map(_column, named)), categories=coded)


def pairs(path: str, args: argparse.Namespace, *, chosen: bool = False) -> pd.DataFrame:
    """Read pairs to withhold or, with any times, pairs that were ``chosen``."""
    return _pairs(path, args, _time(_names(path, args), args) if chosen else None, chosen)


def queries(path: str, args: argparse.Namespace, fit: bmf.Fit) -> pd.DataFrame:
    """Read pairs to predict, with whichever of the model's time and context the file has."""
    train, timed = fit._record.train, "time" in fit._record.predictor.columns
    if args.time is not None and args.time is not False and not timed:
        raise DataError("This model does not use times.", "Leave out {time}.")
    names = _names(path, args, *train.context) if timed or train.context else []
    time, context = _time(names, args) if timed else None, _context_like(train, names)
    frame = _pairs(path, args, time, False, **context)
    own = frame.shape[1] - len(context["context"])
    return frame.set_axis([*frame.columns[:own], *context["context"]], axis=1)


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the flags that were given, so that the defaults are the API's own."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def flag(option: str, value: str) -> str:
    """Spell an option that some advice names, and any value of it, as a flag."""
    name = _SPELLINGS.get(option, option.replace("_", "-"))
    return f"--{name} {'LOW HIGH' if option == 'scale' and value else value}".rstrip()


def _pairs(
    path: str, args: argparse.Namespace, time: Any, chosen: bool, **context: Any
) -> pd.DataFrame:
    from bayesmf.data.files.reading import pairs_in

    item = None if isinstance(args.item, list) else args.item  # those of a wide file of ratings
    wanted = {"user": args.user, "item": item, "time": time}
    return pairs_in(path, wanted, args.decimal, chosen, **context, **given(args, _FOR_CELLS))


def _names(path: str, args: argparse.Namespace, *context: str) -> list[Any]:
    from bayesmf.data.files.reading import column_names

    wanted = {"user": args.user, "item": args.item}
    return column_names(path, wanted, context=[*context, "time"], **given(args, _FOR_CELLS))


def _time(names: list[Any], args: argparse.Namespace) -> Any:
    """Return the column that the flag names, or the one with a usual name, or None."""
    from bayesmf.data.tables.columns import candidates

    found = candidates(names, "time")
    return names[found[0]] if len(found) == 1 and args.time is None else args.time


def _context_like(train: bmf.Ratings, names: list[Any]) -> dict[str, Any]:
    from bayesmf.data.tables.columns import candidates

    context = [name for name in train.context if candidates(names, "context", name)]
    coded = [name for name in context if train.context[name].dtype == object]
    return {"context": context, "categories": coded}


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _time_column(text: str) -> str | int:
    return False if text.lower() == "false" else _column(text)


def _separator(text: str) -> str:
    return text.replace(r"\t", "\t")


def _marker(text: str) -> str | float:
    return float(text) if re.fullmatch(r"-?\d+(\.\d*)?", text) else text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"give true or false, not {text!r}")
    return text.lower() == "true"
