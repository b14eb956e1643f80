"""JSON Lines, or one JSON array, with an object for each rating."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pandas as pd

from bayesmf.data.files import delimited, grid
from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns
from bayesmf.errors import DataError

# Numbers stay as written, so that long ids keep their digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def matches(text: bytes) -> bool:
    """Tell whether the text starts with a JSON object, or an array of them."""
    return bool(re.match(rb'\s*\[?\s*\{\s*"', text[:1000]))


def read(text: bytes, options: Options, source: str) -> tuple[pd.DataFrame, str]:
    """Return the cells as text, and what their index counts."""
    unit = "record" if text[:1000].lstrip().startswith(b"[") else "line"
    if unit == "record":
        values: Iterator[tuple[int, Any]] = enumerate(_parse(text.decode(), 1, source), 1)
    else:
        numbered = enumerate(delimited.lines(text), 1)
        values = ((n, _parse(line.rstrip(), n, source)) for n, line in numbered if line.strip())
    objects = (_object(number, value, f"{source}, {unit}") for number, value in values)
    if not (head := list(islice(objects, grid.HEAD))):
        raise DataError(f"{source} is empty.")
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    if not options.wide and not any(isinstance(c, int) for c in options.wanted.values()):
        # Long fields that nobody asked for, such as reviews, are not kept.
        keys = [keys[n] for n in columns.find(keys, options.wanted, source).values()]
    rows = ((n, [_text(record.get(key)) for key in keys]) for n, record in chain(head, objects))
    return grid.to_frame(rows, (head[0][0], keys), source).set_axis(keys, axis=1), unit


def _parse(text: str, line: int, source: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "nested too deeply")
        raise DataError(
            f"{source}, line {line}: this is not JSON ({cause}). Correct or remove the line."
        ) from None


def _object(number: int, value: Any, where: str) -> tuple[int, dict[str, Any]]:
    if not isinstance(value, dict):
        raise DataError(f'{where} {number}: expected an object such as {{"user": 1, "item": 2}}.')
    return number, value


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates
    return "" if value is None else json.dumps(value)
