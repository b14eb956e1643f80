"""Tables for a terminal, a spreadsheet or a program. Ids stay plain text in each."""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from bayesmf.errors import DataError
from bayesmf.runtime.atomic import check_target, replacing

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = (".csv", ".json", ".parquet")
_WIDEST = 80
_FORMULA = r"\s*[=+\-@]|[\t\r\n]"
_NUMBER = r"[+-]?[0-9.]+"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output (default: a table)").add_mutually_exclusive_group()
    add.add_argument("--csv", action="store_true", help="print CSV")
    add.add_argument("--json", action="store_true", help="print JSON")
    add.add_argument("--out", type=_target, metavar="FILE", help="write .csv, .json or .parquet")


def check_out(out: Path | None, *sources: str | None) -> None:
    """Refuse, before any work is done, a place that cannot be written or that holds an input."""
    if out is None:
        return
    check_target(out)
    for source in filter(None, sources):
        if out.exists() and Path(source).exists() and out.samefile(source):
            raise DataError(f"--out would overwrite {source}. Choose another name.")


def check_model_out(out: Path, *sources: str | None) -> None:
    """As `check_out`. A model has no suffix to go by, so it may replace only another model."""
    from bayesmf.fit.storage import check_replaceable  # here, so that --help is quick

    check_out(out, *sources)
    check_replaceable(out)


def emit(frame: pd.DataFrame, args: argparse.Namespace, *, one_row: bool = False) -> None:
    """Print or write a table. In JSON it is a list of objects, or with ``one_row`` an object."""
    if args.out:
        with replacing(args.out) as file:
            match args.out.suffix.lower():
                case ".parquet":
                    frame.to_parquet(file, index=False)
                case ".json":
                    file.write(_json(frame, one_row))
                case _:
                    file.write(_csv(frame))
    elif args.csv and sys.stdout.isatty():  # a program that reads the CSV gets the exact ids
        sys.stdout.buffer.write(_csv(_harmless(frame)))
    elif args.csv or args.json:
        sys.stdout.buffer.write(_json(frame, one_row) if args.json else _csv(frame))
    else:
        show(_table(_harmless(frame)))


def show(text: str) -> None:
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


def _csv(frame: pd.DataFrame) -> bytes:
    for name, column in _text_columns(frame).items():
        formula = column.str.match(_FORMULA) & ~column.str.fullmatch(_NUMBER)
        if formula.any():
            frame = frame.assign(**{name: column.mask(formula, "'" + column)})
            say(
                f"a spreadsheet would run the {name} {column[formula].iloc[0]!r} as a formula, so "
                "the CSV has ' before such ids. JSON and Parquet keep them as they are."
            )
    # With this line ending, an id that holds either character is quoted.
    return frame.to_csv(index=False, lineterminator="\r\n").encode()


def _json(frame: pd.DataFrame, one_row: bool) -> bytes:
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return (
        json.dumps(rows[0] if one_row else rows, default=lambda time: time.isoformat()).encode()
        + b"\n"
    )


def _text_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    return {str(k): x.astype(str).fillna("") for k, x in frame.items() if x.dtype.kind == "O"}


def _harmless(frame: pd.DataFrame) -> pd.DataFrame:
    text = {name: column.map(_visible) for name, column in _text_columns(frame).items()}
    return frame.assign(**text).rename(columns=lambda name: _visible(str(name)))


def _visible(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _target(text: str) -> Path:
    if Path(text).suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_SUFFIXES)}")
    return Path(text)
