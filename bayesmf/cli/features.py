"""The flags that add features and context to the training ratings."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.cli import inputs
from bayesmf.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

_KINDS = {
    "id": "the feature files' id columns, if they have unusual names and are not the first",
    "columns": "the feature columns to use besides the next three kinds (default: all)",
    "tags": "feature columns with several labels in a cell, such as Comedy|Drama",
    "text": "feature columns of free text",
    "categories": "feature or context columns whose numbers are codes",
}


def add_flags(parser: argparse.ArgumentParser, *, context: bool = True) -> None:
    add = parser.add_argument_group("features and context").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    for side in ("user", "item"):
        add(f"--{side}-features", metavar="FILE", help=f"a file with a row for each {side}")
        add(f"--{side}-feature-names", **several, help="its columns, if it has no header")
    for kind, about in _KINDS.items():
        add(inputs.flag(kind, ""), dest=kind, **several, help=about)
    if not context:
        parser.set_defaults(context=None)
        return
    add("--context", **several, help="columns of the ratings that describe each rating")


def files(args: argparse.Namespace) -> tuple[str | None, str | None]:
    return args.user_features, args.item_features


def added(ratings: bmf.Ratings, args: argparse.Namespace) -> bmf.Ratings:
    found = {f"{side}s": table for side, table in read(args).items()}
    return ratings.with_features(**found) if found else ratings


def read(args: argparse.Namespace, like: bmf.Ratings | None = None) -> dict[str, pd.DataFrame]:
    """Return each side's features. A flag applies to whichever file has its column.

    A column that no flag names is read as that of ``like`` was.
    """
    asked = inputs.given(args, tuple(_KINDS))
    used = {("categories", name) for name in args.context or ()}
    tables = {}
    for side, path in zip(("user", "item"), files(args), strict=True):
        names = getattr(args, f"{side}_feature_names")
        if path is not None:
            trained = None if like is None else like._features(side)
            tables[side] = _read(path, names, _with_kinds_of(trained, asked), args, used)
        elif names:
            raise DataError(f"--{side}-feature-names needs --{side}-features.")
    for kind, name in ((x, y) for x in asked for y in asked[x]):
        if (kind, name) not in used:
            cause = f"No file of features has a column {name!r}."
            raise DataError(cause, f"Correct {{{kind}}}, or give the file.")
    return tables


def _with_kinds_of(
    trained: pd.DataFrame | None, asked: dict[str, list[str]]
) -> dict[str, list[str]]:
    from bayesmf.data import features

    asked = {kind: list(names) for kind, names in asked.items()}
    named = {name for kind in ("tags", "text", "categories") for name in asked.get(kind, ())}
    for name, column in () if trained is None else trained.items():
        if name not in named and (kind := features.kind(column)) in ("category", "tags"):
            split = "text" if kind == "tags" and features.holds_words(column) else "tags"
            asked.setdefault("categories" if kind == "category" else split, []).append(str(name))
    return asked


def _read(
    path: str,
    names: list[str] | None,
    asked: dict[str, list[str]],
    args: argparse.Namespace,
    used: set[tuple[str, str]],
) -> pd.DataFrame:
    from bayesmf.data.files.reading import column_names
    from bayesmf.data.tables.columns import candidates

    # Ratings often lack a header where features have one, so only --header true carries over.
    options = inputs.given(args, ("separator", "encoding"))
    options["header"] = args.header or None
    hints = {"id": None} | {f"{kind} {name}": name for kind in asked for name in asked[kind]}
    present = names or column_names(path, hints, **options)
    own = {kind: [x for x in asked[kind] if candidates(present, kind, x)] for kind in asked}
    used.update((kind, name) for kind in own for name in own[kind])
    options |= {kind: x[0] if kind == "id" else x for kind, x in own.items() if x}
    return bmf.read_features(path, names=names, decimal=args.decimal, **options)
