"""Text with a row on each line and a separator between fields."""

import csv
import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bayesmf.data.files import grid
from bayesmf.data.files.grid import Cells, Row
from bayesmf.data.files.options import Options
from bayesmf.data.tables import numbers
from bayesmf.errors import DataError

MAX_LINE = 16 * 2**20
_SEPARATORS = ("::", "\t", ";", "|", ",")  # the likelier a mark is inside a field, the later
_STAND_IN = "\x1f"  # for a separator of several characters, which neither parser takes
_PREAMBLE = re.compile(rb"(?:(?:sep=.|# .*|#)\n)+")
_UNQUOTED = ("::", "\t", "|")
_STRAY_QUOTE = r'(?m)"(?:(?<=^")|(?<={0}"))(?!(?:(?!{0})[^"\n]|"")*+" *(?={0}|$))(?:(?!{0}).)*'


def read(text: bytes, options: Options, source: str) -> Cells:
    """Return the cells, indexed by line and named by the header if there is one."""
    if b"\0" in text[:2]:
        raise DataError(f"{source} is not {options.encoding} text.", "Pass the file's {encoding}.")
    _check_lines(text, source)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    text = _without_comments(text, options)
    separator = options.separator or _separator(text, options)
    if set(separator) & set('"\n\r\0'):
        raise DataError(f"{separator!r} cannot separate fields.", "Pass another {separator}.")
    if separator in _UNQUOTED and b'"' in text:
        text = _with_stray_quotes_escaped(text, separator, options)
    head = [row for row in islice(_rows(text, separator, options, source), grid.HEAD) if row[1]]
    if {len(row) for _, row in head} == {1} and grid.filled(head[-1][1]):
        raise DataError(
            f"{source}, line {head[0][0]} has only one field.",
            "Pass {separator} with what stands between the columns.",
        )
    return Cells(cells(text, separator, options, source), source)


def cells(text: bytes, separator: str, options: Options, source: str) -> pd.DataFrame:
    """Like `read`, for a known separator."""
    shortcut = partial(_plain_cells, text, separator)
    quoted = bool(re.match(rb'".*\n"', text))
    rows = _rows(text, separator, options, source)
    return grid.below_header(rows, options, source, shortcut, quoted)


def lines(text: bytes) -> Iterator[str]:
    """Yield the lines one by one, without decoding the rest of the text."""
    return map(bytes.decode, io.BytesIO(text))


def _check_lines(text: bytes, source: str) -> None:
    start = 0
    while len(text) - start > MAX_LINE:
        if (end := text.rfind(b"\n", start, start + MAX_LINE + 1)) < 0:
            line = text.count(b"\n", 0, start) + 1
            raise DataError(f"{source}, line {line} is past the limit of {MAX_LINE >> 20} MiB.")
        start = end + 1


def _without_comments(text: bytes, options: Options) -> bytes:
    """Blank the comments at the top, apart from a header that NumPy wrote as one."""
    if not (top := _PREAMBLE.match(text)):
        return text
    *notes, last = (line[2:] for line in lines(top[0]))
    named = grid.named_roles(re.split(r"[\s,;|]+", last), options) > (not options.wide)
    return ("\n" * len(notes) + (last if named else "\n")).encode() + text[top.end() :]


def _with_stray_quotes_escaped(text: bytes, mark: str, options: Options) -> bytes:
    """TSV has no quoting, but R and pandas quote. If every line is a row, a lone quote is text."""
    width = next((line.count(mark) + 1 for line in lines(text) if mark in line), 0)
    if not all(_is_row(line, mark, width, options) for line in lines(text) if '"' in line):
        return text
    stray = _STRAY_QUOTE.format(re.escape(mark)).encode()
    return re.sub(stray, lambda field: b'"%b"' % field[0].replace(b'"', b'""'), text)


def _is_row(line: str, mark: str, width: int, options: Options) -> bool:
    return line.count(mark) + 1 == width and grid.filled(line.split(mark)) >= options.needed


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
    frame.index = pd.RangeIndex(start, start + len(frame))
    if any(dtype.kind == "i" for dtype in frame.dtypes):
        return frame
    blank = np.flatnonzero(frame[0].str.strip() == "")
    for column in frame.columns[1:]:
        blank = blank[frame[column].iloc[blank].str.strip() == ""] if len(blank) else blank
    return frame.drop(index=frame.index[blank]) if len(blank) else frame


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


def _rows(text: bytes, separator: str, options: Options, source: str) -> Iterator[Row]:
    """Yield each row, with the line on which it starts."""
    mark = _STAND_IN if _is_long(separator) else separator
    pending: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines(text):
            spaced = separator == " " and '"' not in line
            pending.append(line.replace("\t" if spaced else separator, mark))
            yield pending[-1]

    number = 1
    try:
        for row in csv.reader(feed(), delimiter=mark, skipinitialspace=True):
            if len(pending) > 1:  # a stray quote must not swallow the rows after it
                next(csv.reader(pending, delimiter=mark, skipinitialspace=True, strict=True))
                whole = (_is_row(pending[n], mark, len(row), options) for n in (0, -1))
                if separator in _UNQUOTED and all(whole):
                    raise csv.Error("it holds whole rows")
            if mark != separator:
                row = [cell.replace(mark, separator) for cell in row]
            yield number, row
            number += len(pending)
            pending.clear()
    except csv.Error as error:
        raise DataError(
            f"{source}, line {number}: a field does not end ({error}). Close or remove its quote."
        ) from None


def _is_long(separator: str) -> bool:
    return len(separator.encode()) > 1


def _separator(text: bytes, options: Options) -> str:
    """Choose the separator under which the first lines look most like ratings."""
    sample = [line[:10_000] for line in islice(filter(str.strip, lines(text)), grid.HEAD)]

    def fit(separator: str) -> tuple[int, ...]:
        split = [line.replace(separator, _STAND_IN) for line in sample]
        rows = [next(csv.reader([line], delimiter=_STAND_IN)) for line in split]
        rows = [row for row in rows if len(row) >= options.needed]
        named = max((grid.named_roles(row, options) for row in rows), default=0)
        rated = sum(numbers.is_number(row[2]) for row in rows if len(row) > 2)
        widths = len(set(map(len, rows)))
        return named if named > 1 or options.features else 0, len(rows), rated, -widths

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    words, tabs = ({len(line.strip().split(mark)) for line in sample} for mark in (None, "\t"))
    is_tabbed = best == "\t" or (not fits[best][1] and min(tabs, default=0) > 1)
    if is_tabbed and len(words) == 1 and words != tabs:
        numeric = all(numbers.is_number(word) for line in sample[1:] for word in line.split())
        if min(words) > min(tabs) and (numeric or min(tabs) < options.needed):
            return " "  # spaces here and tabs there
    if fits[best][1]:
        return best
    # Titles and names hold spaces too, so a space separates only when nothing else does.
    return " " if fit(" ")[1] * 2 > len(sample) else max(_SEPARATORS, key="".join(sample).count)
