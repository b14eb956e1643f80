"""Read the files that the flags name, and write results. Ids stay plain text in every output."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayesmf as bmf
from bayesmf.cli import flags
from bayesmf.cli.flags import given
from bayesmf.errors import DataError
from bayesmf.runtime import check_target, replacing

if TYPE_CHECKING:
    import pandas as pd

_WIDEST = 80
_FORMULA = r"\s*[=+\-@]|[\t\r\n]"
_NUMBER = r"[+-]?[0-9.]+"


def training(args: Namespace) -> bmf.Ratings:
    """Read ratings with their context, or else pairs alone, and add any features."""
    if args.pairs:
        train = _choices(args.ratings, args)
    else:
        context = list(map(flags.parse_column, args.context or ()))
        coded = [x for x in context if str(x) in (args.categories or ())]
        options = given(args, flags.READING)
        train = bmf.read_ratings(args.ratings, context=context, categories=coded, **options)
    return train.with_features(**{f"{side}s": x for side, x in features(args).items()})


def more(path: str | None, args: Namespace, train: bmf.Ratings, **options: Any) -> Any:
    """Read more of what ``train`` is. They need not vary, and the fit judges their range."""
    from bayesmf.data import feedback, levels

    if path is None:
        return None
    if getattr(args, "pairs", False) or not feedback.has_values(train):
        return _choices(path, args)
    context = {} if args.layout == "wide" else _context_of(train)
    if args.weight is not None:
        context["context"] = [name for name in context.get("context", ()) if name != "weight"]
    options = {"scale": levels.ANY_SCALE} | given(args, flags.READING) | context | options
    return bmf.read_ratings(path, **options)


def with_validation(options: dict[str, Any], args: Namespace, train: bmf.Ratings) -> dict[str, Any]:
    """Return the options, with a share or ratings in the place of the text of ``--validation``."""
    if not isinstance(text := options.get("validation"), str):
        return options
    if isinstance(share := flags.parse_value(text), int | float):
        return options | {"validation": share}
    return options | {"validation": more(text, args, train, scale=train.scale)}


def table(args: Namespace) -> tuple[pd.DataFrame, list[int]]:
    from bayesmf.data.read import Options, table_in

    options = Options({"user": None}, **given(args, flags.CELLS, "decimal"), layout="wide")
    keep = args.keep and [flags.parse_column(x) for x in args.keep if x != "none"]
    return table_in(args.table, options, keep, args.missing)


def withheld(args: Namespace) -> pd.DataFrame | None:
    return _pairs(args.withheld, args, timed=False) if args.withheld else None


def for_lists(args: Namespace, *more: Any) -> dict[str, Any]:
    """Return the options of `flags.LISTS` and others, with any files of pairs read."""
    options = given(args, flags.LISTS, *more)
    for option, flag in (("candidates", "candidate_pairs"), ("exclude", "exclude_pairs")):
        if flag in options:
            if option in options:
                raise DataError(f"Give {flags.spell(option)} or {flags.spell(flag)}, not both.")
            options[option] = lists(options.pop(flag))
    return options


def lists(path: str, *columns: str) -> pd.DataFrame:
    """Read a file like one that ``recommend`` writes, with those of the columns that it has."""
    from bayesmf.data.read import Options, pairs_in
    from bayesmf.data.table import IfPresent

    options = Options({"user": None, "item": None}, context=list(map(IfPresent, columns)))
    return pairs_in(path, options, chosen=False)


def queries(args: Namespace, fit: bmf.Fit) -> pd.DataFrame:
    """Read pairs to predict, with whichever of the model's time and context the file has."""
    timed = "time" in fit._record.predictor.columns
    if args.time is not None and args.time is not False and not timed:
        raise DataError("This model does not use times.", "Leave out {time}.")
    return _pairs(args.pairs, args, timed=timed, **_context_of(fit._record.train))


def features(args: Namespace, train: bmf.Ratings | None = None) -> dict[str, pd.DataFrame]:
    """Return each side's features. A flag applies to whichever file has its column.

    A column that no flag names is read as that of ``train`` was.
    """
    from bayesmf.data.table import IfPresent, candidates

    asked, tables = given(args, flags.FEATURE_KINDS), {}
    options = given(args, "separator", "encoding", "decimal")
    # Ratings often lack a header where features have one, so only --header true carries over.
    options["header"] = args.header or None
    for side in ("user", "item"):
        path, names = getattr(args, f"{side}_features"), getattr(args, f"{side}_feature_names")
        if path is not None:
            kinds = _with_kinds_of(None if train is None else train._features(side), asked)
            kinds = {kind: list(map(IfPresent, columns)) for kind, columns in kinds.items()}
            tables[side] = bmf.read_features(path, names=names, **options, **kinds)
        elif names:
            raise DataError(f"--{side}-feature-names needs --{side}-features.")
    found = [name for table in tables.values() for name in (table.index.name, *table)]
    context = getattr(args, "context", None) or ()
    for kind, columns in asked.items():
        for name in columns:
            if not (candidates(found, kind, name) or (kind == "categories" and name in context)):
                cause = f"No file of features has a column {name!r}."
                raise DataError(cause, f"Correct {{{kind}}}, or give the file.")
    return tables


def _with_kinds_of(trained: pd.DataFrame | None, asked: dict[str, Any]) -> dict[str, Any]:
    from bayesmf.data.features import holds_words, kind

    named = {name for option in ("tags", "text", "categories") for name in asked.get(option, ())}
    for name, column in () if trained is None else trained.items():
        if name not in named and kind(column) in ("category", "tags"):
            option = "categories" if kind(column) == "category" else "tags"
            option = "text" if option == "tags" and holds_words(column) else option
            asked = asked | {option: [*asked.get(option, ()), name]}
    return asked


def _context_of(train: bmf.Ratings) -> dict[str, Any]:
    """Return the options that read as much of the training ratings' context as a file has."""
    from bayesmf.data.table import IfPresent

    context = [IfPresent(name) for name in train._columns if name != "time"]
    coded = [name for name in context if train._columns[name].dtype == object]
    return {"context": context, "categories": coded}


def _choices(path: str, args: Namespace) -> bmf.Ratings:
    """Read pairs alone, such as clicks."""
    from bayesmf.data.feedback import as_feedback

    for option in given(args, "rating", "weight", flags.VALUES, "decimal", "context"):
        raise DataError(f"{flags.spell(option)} does not apply to a file of pairs alone.")
    return as_feedback(_pairs(path, args, timed=True, chosen=True))


def _pairs(
    path: str, args: Namespace, *, timed: bool, chosen: bool = False, **context: Any
) -> pd.DataFrame:
    from bayesmf.data.read import Options, pairs_in

    item = None if isinstance(args.item, list) else args.item  # those of a wide file of ratings
    wanted = {"user": args.user, "item": item} | ({"time": args.time} if timed else {})
    options = Options(wanted, **given(args, flags.CELLS, "decimal"), **context)
    return pairs_in(path, options, chosen=chosen)


# Output


def check_outputs(args: Namespace) -> None:
    """Refuse, before any work is done, an ``--out`` that would fail or destroy something."""
    for path in given(args, "out", "save_to").values():
        check_writable(path, args)
    if "save_to" in args:  # a model has no suffix to go by, so it may replace only another model
        from bayesmf.fit.storage import check_replaceable

        check_replaceable(args.save_to)


def check_writable(path: Path, args: Namespace) -> None:
    check_target(path)
    for source in (
        x
        for x in (*vars(args).values(), *(vars(args).get("lists") or ()))
        if isinstance(x, flags.Source)
    ):
        if path.exists() and Path(source).exists() and path.samefile(source):
            raise DataError(f"--out would overwrite {source}. Choose another name.")


def save(fit: bmf.Fit, args: Namespace) -> None:
    fit.save(args.save_to)
    _show(repr(fit))
    say(f"saved {args.save_to}")


def emit(frame: pd.DataFrame, args: Namespace, *, one_row: bool = False) -> None:
    """Print or write a table. In JSON it is a list of objects, or with ``one_row`` an object."""
    if args.out:
        with replacing(args.out) as file:
            if (suffix := args.out.suffix.lower()) == ".parquet":
                frame.to_parquet(file, index=False)
            else:
                file.write(_json(frame, one_row) if suffix == ".json" else _csv(frame))
    elif args.json:
        sys.stdout.buffer.write(_json(frame, one_row))
    elif args.csv:  # a program that reads the CSV gets the exact ids
        sys.stdout.buffer.write(_csv(_harmless(frame) if sys.stdout.isatty() else frame))
    else:
        _show(_table(_harmless(frame)))


def _show(text: str) -> None:
    """Print a result, even where the terminal's encoding lacks one of its letters."""
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def say(message: str) -> None:
    """Print a remark that is no part of the result."""
    print("bayesmf:", "\n".join(map(_visible, message.split("\n"))), file=sys.stderr)


def _table(frame: pd.DataFrame) -> str:
    if frame.empty:
        return " ".join(frame.columns)
    text = _text_columns(frame)
    # A long id overflows its own row, where pandas would widen every row to match.
    long = [x for column in text.values() for x in column.unique() if len(x) > _WIDEST]
    marks = {x: f"\0{n}\0" for n, x in enumerate(long)}
    text = {name: column.map(lambda x: marks.get(x, x)) for name, column in text.items()}
    table = frame.assign(**text).to_string(index=False, float_format=_number)
    return re.sub(r"\0(\d+)\0", lambda mark: long[int(mark[1])], table)


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e12 else f"{value:.3g}"


def _inert(column: pd.Series, name: str) -> pd.Series:
    formula = column.str.match(_FORMULA) & ~column.str.fullmatch(_NUMBER)
    if formula.any():
        say(
            f"a spreadsheet would run the {name} {column[formula].iloc[0]!r} as a formula, so "
            "the CSV has ' before such ids. JSON and Parquet keep them as they are."
        )
    return column.mask(formula, "'" + column)


def _csv(frame: pd.DataFrame) -> bytes:
    frame = frame.assign(**{x: _inert(y, x) for x, y in _text_columns(frame).items()})
    frame = frame.set_axis(list(_inert(frame.columns.astype(str).to_series(), "column")), axis=1)
    # With this line ending, an id that holds either character is quoted.
    return frame.to_csv(index=False, lineterminator="\r\n").encode()


def _json(frame: pd.DataFrame, one_row: bool) -> bytes:
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    text = json.dumps(rows[0] if one_row else rows, default=lambda time: time.isoformat())
    return f"{text}\n".encode()


def _text_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    return {str(k): x.astype(str).fillna("") for k, x in frame.items() if x.dtype.kind == "O"}


def _harmless(frame: pd.DataFrame) -> pd.DataFrame:
    text = {name: column.map(_visible) for name, column in _text_columns(frame).items()}
    return frame.assign(**text).rename(columns=lambda name: _visible(str(name)))


def _visible(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
