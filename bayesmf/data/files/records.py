"""JSON Lines, or one JSON array, with an object for each rating."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from bayesmf.data.files import delimited, grid
from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns
from bayesmf.errors import DataError

# Numbers stay as written, so that long ids keep their digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def matches(text: bytes) -> bool:
    """Tell whether the text starts with a JSON object, or an array of them."""
    return bool(re.match(rb'\s*\[?\s*\{\s*"', text[:1000]))


def read(text: bytes, options: Options, source: str) -> Cells:
    """Return the cells as text."""
    unit = "record" if text[:1000].lstrip().startswith(b"[") else "line"
    objects = _objects(text, unit, options, source)
    whole = options.wide or options.features  # any record may add a column
    if not (head := list(islice(objects, None if whole else grid.HEAD))):
        raise DataError(f"{source} is empty.")
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    placed = any(type(column) is int for column in options.wanted.values())
    if "rating" in options.wanted and not (whole or options.covariates or placed):
        # Long fields that nobody asked for, such as reviews, are not kept.
        found = columns.find(keys, options.wanted, source).values()
        keys = [keys[n] for n in sorted({*found, *columns.candidates(keys, "time", "date")})]
    rows = ((n, [_text(record.get(key)) for key in keys]) for n, record in chain(head, objects))
    return Cells(grid.to_frame(rows, len(keys)).set_axis(keys, axis=1), source, unit)


def _objects(text: bytes, unit: str, options: Options, source: str) -> Iterator[tuple[int, Any]]:
    for line, piece in enumerate([text.decode()] if unit == "record" else delimited.lines(text), 1):
        try:
            values = [_DECODER.decode(piece.rstrip())] if piece.strip() else []
        except (json.JSONDecodeError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", "nested too deeply")
            options.reject(f"{source}, line {line}: this is not JSON ({cause}).", "Correct it.")
            continue
        for number, value in enumerate(values[0] if unit == "record" else values, line):
            if isinstance(value, dict):
                yield number, value
            else:
                options.reject(f"{source}, {unit} {number}: expected an object.", "Correct it.")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates
