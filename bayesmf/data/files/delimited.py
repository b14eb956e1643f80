"""Text with a row on each line and a separator between fields."""

import csv
import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bayesmf.data.files import grid
from bayesmf.data.files.grid import Row
from bayesmf.data.files.options import Options
from bayesmf.data.tables import numbers
from bayesmf.errors import DataError

_SEPARATORS = ("::", "\t", ";", "|", ",")  # the likelier a mark is inside a field, the later
_STAND_IN = "\x1f"  # for a separator of several characters, which neither parser takes


def read(text: bytes, options: Options, source: str) -> pd.DataFrame:
    """Return the cells, indexed by line and named by the header if there is one."""
    if b"\0" in text[:2]:
        raise DataError(f"{source} is not {options.encoding} text.", "Pass the file's {encoding}.")
    separator = options.separator or _separator(text, options)
    if set(separator) & set('"\n\r\0'):
        raise DataError(f"{separator!r} cannot separate fields.", "Pass another {separator}.")
    head = _head(text, separator, source)
    if head and all(len(row) == 1 for _, row in head):
        raise DataError(
            f"{source}, line {head[0][0]} has only one field.",
            "Pass {separator} with what stands between the user and the item.",
        )
    header = grid.find_header(head, options, source)
    model = head[header or 0]
    below = head if header is None else head[header + 1 :]
    if below:
        frame = cells(text, separator, below[0][0], model, source)
    else:
        frame = grid.to_frame([], model, source)
    return frame if header is None else frame.set_axis([c.strip() for c in model[1]], axis=1)


def cells(text: bytes, separator: str, start: int, model: Row, source: str) -> pd.DataFrame:
    """Return the cells from line ``start`` on, with as many columns as ``model``."""
    frame = _plain_cells(text, separator, start, len(model[1]))
    if frame is None:
        rows = (row for row in _rows(text, separator, source) if row[0] >= start)
        return grid.to_frame(rows, model, source)
    if any(dtype.kind == "i" for dtype in frame.dtypes):
        return frame
    blank = np.flatnonzero(frame[0].str.strip() == "")
    for column in frame.columns[1:]:
        blank = blank[frame[column].iloc[blank].str.strip() == ""] if len(blank) else blank
    return frame.drop(index=frame.index[blank]) if len(blank) else frame


def lines(text: bytes) -> Iterator[str]:
    """Yield the lines one by one, without decoding the rest of the text."""
    return map(bytes.decode, io.BytesIO(text))


def _plain_cells(text: bytes, separator: str, start: int, width: int) -> pd.DataFrame | None:
    """Parse with Arrow, which is many times faster, if each line is one row of full width."""
    mark, quoted = separator.encode(), b'"' in text
    if mark == b" " or (quoted and re.search(b'(?:%b|\n) +"' % re.escape(mark), text)):
        return None
    if _is_long(separator):
        if quoted or _STAND_IN.encode() in text:
            return None
        text, separator = text.replace(mark, _STAND_IN.encode()), _STAND_IN
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(skip_rows=start - 1, column_names=names, block_size=2**23),
            pyarrow.csv.ParseOptions(
                delimiter=separator, ignore_empty_lines=False, newlines_in_values=quoted
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and start + len(table) != text.count(b"\n") + 1 + (not text.endswith(b"\n")):
        return None
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        frame = pd.DataFrame(dict(enumerate(pool.map(_column, table.columns))), copy=False)
    return frame.set_axis(pd.RangeIndex(start, start + len(frame)))


def _column(column: pa.ChunkedArray) -> pd.Series:
    """Return the text in a form that is faster to check, if one loses nothing of it."""
    sample = column[:1000]
    with suppress(pa.ArrowInvalid):
        sample.cast(pa.int64())  # fails sooner than the whole
        if all(map(_starts_plainly, column.chunks)):
            return column.cast(pa.int64()).to_pandas()
    return (column.dictionary_encode() if len(sample.unique()) < 200 else column).to_pandas()


def _starts_plainly(cells: pa.StringArray) -> bool:
    """Tell whether no cell starts with a sign, a space or a leading zero: all sort before "1"."""
    _, offsets, letters = cells.buffers()
    if not letters:
        return len(cells) == 0
    # Four times as fast as Arrow's comparison of whole strings.
    starts = np.frombuffer(offsets, np.int32, len(cells), 4 * cells.offset)
    low = np.frombuffer(letters, np.uint8).take(starts, mode="clip") < ord("1")
    return not low.any() or cells.filter(low).unique().to_pylist() == ["0"]


def _rows(text: bytes, separator: str, source: str) -> Iterator[Row]:
    """Yield each row that is not blank, with the line on which it starts."""
    mark = _STAND_IN if _is_long(separator) else separator
    pending: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines(text):
            pending.append(line.replace(separator, mark))
            yield pending[-1]

    number = 1
    try:
        for row in csv.reader(feed(), delimiter=mark, skipinitialspace=True):
            if len(pending) > 1:  # a stray quote must not swallow the rows after it
                next(csv.reader(pending, delimiter=mark, skipinitialspace=True, strict=True))
            if mark != separator:
                row = [cell.replace(mark, separator) for cell in row]
            if "".join(row).strip():
                yield number, row
            number += len(pending)
            pending.clear()
    except csv.Error as error:
        raise DataError(
            f"{source}, line {number}: a field does not end ({error}). Close or remove its quote."
        ) from None


def _is_long(separator: str) -> bool:
    return len(separator.encode()) > 1


def _head(text: bytes, separator: str, source: str) -> list[Row]:
    rows = (row for row in _rows(text, separator, source) if row[0] > 1 or text[:4] != b"sep=")
    return list(islice(rows, grid.HEAD))


def _separator(text: bytes, options: Options) -> str:
    """Choose the separator under which the first lines look most like ratings."""
    needed = 3 if "rating" in options.wanted and not options.wide else 2
    sample = [line[:10_000] for line in islice(filter(str.strip, lines(text)), grid.HEAD)]

    def fit(separator: str) -> tuple[int, int, int]:
        split = [line.replace(separator, _STAND_IN) for line in sample]
        rows = [next(csv.reader([line], delimiter=_STAND_IN)) for line in split]
        rows = [row for row in rows if len(row) >= needed]
        named = max((grid.named_roles(row, options) for row in rows), default=0)
        rated = sum(numbers.is_number(row[2]) for row in rows if len(row) > 2)
        return named if named > 1 else 0, len(rows), rated

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    if fits[best][1]:
        return best
    # Titles and names hold spaces too, so a space separates only when nothing else does.
    return " " if fit(" ")[1] * 2 > len(sample) else max(_SEPARATORS, key="".join(sample).count)
