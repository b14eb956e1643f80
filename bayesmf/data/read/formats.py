"""From paths to cells: folders, compression, and the parser of each format."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bayesmf.data.checks import check_size, is_number
from bayesmf.data.read.layouts import HEAD, Cells, Options, Row, below_header, filled, to_frame
from bayesmf.data.table import candidates, find, sparse_table
from bayesmf.errors import DataError
from bayesmf.runtime.memory import room_for

type Paths = str | PathLike[str] | Sequence[str | PathLike[str]]

MAX_BYTES = 8 * 2**30
MAX_LINE = 16 * 2**20
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_NOT_DATA = re.compile(r"(?i)(^|/)([._~](?![^/]*=)|readme|licen[cs]e)|(\.(bak|tmp|log|md)|~)$")
_NETFLIX = re.compile(rb"(?:\s*\d+:[ \t]*\n)+\s*(\d[^,\n]*(?:,[^,\n]*){0,2})$", re.MULTILINE)
# Numbers stay as written, so that long ids keep their digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def load(given: Paths, options: Options) -> Cells:
    """Read the cells of files and folders as one table."""
    paths: list = list(given) if isinstance(given, list | tuple) and given else [given]
    if not all(isinstance(one, str | PathLike) for one in paths):
        cause = f"Expected a path or a list of paths, not this {type(given).__name__}."
        method = "with_features" if options.layout == "features" else "from_frame"
        raise DataError(cause, f"For a table use Ratings.{method}.")
    paths = [Path(one).expanduser() for one in paths]
    if len(paths) == 1 and not paths[0].is_dir():
        return _load_file(paths[0], options)
    parts = [
        _with_partitions(_load_file(file, options), file.relative_to(path).parent)
        for path in paths
        for file in (_data_files(path) if path.is_dir() else [path])
    ]
    first, *others = parts = [part for part in parts if len(part.frame)] or parts[:1]
    for part in others:
        if (set(part.frame) ^ set(first.frame)) - {*part.labels, *first.labels}:
            raise DataError(
                f"{part.source} has the columns {list(part.frame)[:12]}, but {first.source} has "
                f"{list(first.frame)[:12]}. Files that are read together must be alike."
            )
    frame = pd.concat([part.frame for part in parts], keys=[part.source for part in parts])
    source = str(paths[0]) if len(paths) == 1 else "The list of files"
    return replace(first, frame=frame, source=source)


def _load_file(path: Path, options: Options) -> Cells:
    source, (data, suffix) = str(path), _contents(path)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet(data, source)
    if data.startswith(b"%%MatrixMarket") or suffix == ".mtx":
        return _matrix_market(data, source)
    if data.startswith(b"PK\x03\x04") or suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
        return _workbook(data, options, source)
    text = _to_utf8(data, options.encoding, source)
    if re.match(rb'\s*\[?\s*\{\s*"', text[:1000]) or suffix in (".json", ".jsonl", ".ndjson"):
        return _json(text, options, source)
    if first_user := _NETFLIX.match(text[:10_000]):
        return _netflix(text, first_user[1].count(b","), options, source)
    return _delimited(text, options, source)


def _data_files(folder: Path) -> list[Path]:
    """Return the data files under a folder as their writer numbered them: part 2, then part 10."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    data = [name for name in names if not _NOT_DATA.search(name) and (folder / name).stat().st_size]
    data = [name for name in data if name.endswith(".parquet")] or data
    if not data:
        raise DataError(f"{folder} is an empty folder, or holds no data files.")
    data.sort(key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
    return [folder / name for name in data]


def _with_partitions(cells: Cells, folder: Path) -> Cells:
    """Add the columns that Spark, Dask and pandas move into folders' names, as in ``user=7``."""
    for name, value in (map(unquote, part.split("=", 1)) for part in folder.parts if "=" in part):
        if name not in cells.frame:
            cells.frame[name] = _partition_value(value)
    return cells


def _partition_value(text: str) -> int | Decimal | str | None:
    """Return the value that a folder's name stands for."""
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    if re.fullmatch(r"-?(0|[1-9][0-9]*)\.[0-9]+|-?[1-9](\.[0-9]+)?[eE]-[0-9]+", text):
        return Decimal(text)  # as an id, 1.10 is not 1.1
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _contents(path: Path) -> tuple[bytes, str]:
    """Return a file's bytes and its suffix, both after any decompression."""
    suffix = path.suffix.lower()
    try:
        _check_bytes(path.stat().st_size, path)
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                member = _member(archive, path)
                _check_bytes(member.file_size, path)
                return archive.read(member), PurePath(member.filename).suffix.lower()
        if suffix not in _COMPRESSED:
            return path.read_bytes(), suffix
        with _COMPRESSED[suffix](path) as stream, io.BytesIO() as data:
            while data.write(stream.read(2**24)):
                _check_bytes(data.tell(), path)
            return data.getvalue(), PurePath(path.stem).suffix.lower()
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read: {cause}.") from None


def _member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    names = {
        member: name.lower()
        for member in archive.infolist()
        if not member.is_dir() and not (name := PurePath(member.filename).name).startswith(".")
    }
    usual = [m for m, name in names.items() if name.startswith("ratings.") or name == "u.data"]
    if len(chosen := usual or list(names)) != 1:
        raise DataError(
            f"{path} holds {len(names)} files: {[m.filename for m in names][:8]}. "
            "Unzip it and pass the one to read."
        )
    return chosen[0]


def _check_bytes(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB.")
    what = f"{path} holds at least {size / 1e9:,.1f} GB, and reading that"
    room_for(3 * size, what, "Read a part of it, or use Ratings.from_dask.")


def _to_utf8(data: bytes, encoding: str, source: str) -> bytes:
    """Return the text as UTF-8, with no byte-order mark and with one kind of line end."""
    try:
        if not (encoding == "utf-8" and data.isascii()):  # which would be copied twice for nothing
            data = data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{source}, line {line}: this is not {encoding} text.",
            "Pass the file's {encoding}, such as 'latin-1', 'cp1252' or 'utf-16'.",
        ) from None
    except (LookupError, UnicodeError) as error:
        raise DataError(f"{source}: the encoding {encoding!r} cannot be used ({error}).") from None
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


# Parquet, MatrixMarket, workbooks, JSON and the Netflix Prize


def _parquet(data: bytes, source: str) -> Cells:
    """Return a file's table, with any pandas index as its last columns."""
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(pa.BufferReader(data))
        check_size(rows := file.metadata.num_rows, source)
        room_for(24 * rows, f"The {rows:,} rows of {source}", "Use Ratings.from_dask.")
        frame = file.read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{source} cannot be read as Parquet: {error}") from None
    labels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    if labels and isinstance(index := labels[0], dict):  # a range lives only in the metadata
        labels = [str(index["name"] or "__index_level_0__")]
        if labels[0] not in frame:
            frame[labels[0]] = index["start"] + index["step"] * frame.index
    frame.index += 1
    return Cells(frame, source, "row", typed=True, labels=tuple(x for x in labels if x in frame))


def _matrix_market(data: bytes, source: str) -> Cells:
    """Return the stored entries, with the file's own 1-based coordinates as ids."""
    from scipy.io import mminfo, mmread

    try:
        _, _, entries, form, _, _ = mminfo(io.BytesIO(data))
        if form != "coordinate":
            raise ValueError("Only the coordinate form can leave gaps.")
        if entries > len(data):
            raise ValueError(f"It declares {entries:,} entries, more than it can hold.")
        matrix = mmread(io.BytesIO(data.rstrip() + b"\n"), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise DataError(f"{source} cannot be read as MatrixMarket: {error}") from None
    table = sparse_table(matrix, *(range(1, size + 1) for size in matrix.shape))
    frame = pd.DataFrame(table.columns).set_axis(pd.RangeIndex(1, matrix.nnz + 1))
    return Cells(frame, source, "entry", typed=True, whole=table.whole)


def _workbook(data: bytes, options: Options, source: str) -> Cells:
    """Return the cells, as text, of the one sheet that could hold the ratings."""
    from python_calamine import CalamineError, CalamineWorkbook

    sheets, vast = {}, []
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in (x for x in book.sheet_names if options.sheet in (None, x)):
            try:
                sheets[name] = _sheet_rows(book.get_sheet_by_name(name, load_merged_cells=False))
            except CalamineError as error:
                if "limit" not in str(error):
                    raise
                vast.append(name)  # a stray cell in some notes must not stop the reading
    except CalamineError as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}.") from None
    heads = {name: list(islice(rows, HEAD)) for name, rows in sheets.items()}
    tables = [x for x in heads if any(filled(row) > 1 for _, row in heads[x])]
    headed = [x for x in tables if any(options.named_in(row) > 1 for _, row in heads[x])]
    if vast and not headed:
        cause = f"{source}, sheet {vast[0]!r} spans too many cells to read."
        raise DataError(cause, "Delete any stray cell far from the table, or pass another {sheet}.")
    if len(chosen := headed or tables) != 1:
        raise DataError(
            f"{source} has {len(chosen) or 'no'} sheets that could be read, of {book.sheet_names}.",
            "Pass {sheet} with one of them.",
        )
    rows, source = chain(heads[chosen[0]], sheets[chosen[0]]), f"{source}, sheet {chosen[0]!r}"
    return Cells(below_header(rows, options, source), source, "row")


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    """Yield the rows that hold something, from column A on, as a CSV of the sheet has them."""
    if sheet.start is not None:
        for number, row in enumerate(sheet.iter_rows(preserve_errors=True), 1):
            if row.count("") < len(row) and filled(cells := list(map(_sheet_text, row))):
                yield number, [""] * sheet.start[1] + cells


def _sheet_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        # A sheet keeps 15 digits. Longer ids stay in a notation that is refused later.
        return f"{cell:.0f}" if abs(cell) < 1e15 else f"{cell:.14e}"
    return str(cell)


def _json(text: bytes, options: Options, source: str) -> Cells:
    """Return the cells, as text, of JSON Lines or of one array of objects."""
    unit = "record" if text[:1000].lstrip().startswith(b"[") else "line"
    objects = _objects(text, unit, options, source)
    whole = options.layout != "long"  # any record may add a column
    if not (head := list(islice(objects, None if whole else HEAD))):
        raise DataError(f"{source} is empty.")
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    placed = any(type(column) is int for column in options.wanted.values())
    if "rating" in options.wanted and not (whole or options.covariates or placed):
        # Long fields that nobody asked for, such as reviews, are not kept.
        found = find(keys, options.wanted, source).values()
        keys = [keys[n] for n in sorted({*found, *candidates(keys, "time", "date")})]
    rows = ((n, [_json_text(x.get(key)) for key in keys]) for n, x in chain(head, objects))
    return Cells(to_frame(rows, len(keys)).set_axis(keys, axis=1), source, unit)


def _objects(text: bytes, unit: str, options: Options, source: str) -> Iterator[tuple[int, Any]]:
    for line, piece in enumerate([text.decode()] if unit == "record" else _lines(text), 1):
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


def _json_text(value: Any) -> str:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates


def _netflix(text: bytes, commas: int, options: Options, source: str) -> Cells:
    """Return the cells of a file with a line ``film:``, then a line for each user who rated it."""
    padded = re.sub(rb"(?m):[ \t]*$", b":" + b"," * commas, text)
    frame = _fields(padded, ",", replace(options, header=False), source)
    frame.columns = (["user"], ["user", "time"], ["user", "rating", "time"])[commas]
    opens = frame["user"].str.endswith(":").to_numpy()
    films = frame["user"][opens].str.removesuffix(":").array
    return Cells(frame.assign(item=films.take(np.cumsum(opens) - 1))[~opens], source)


# Delimited text

_SEPARATORS = ("::", "\t", ";", "|", ",")  # the likelier a mark is inside a field, the later
_STAND_IN = "\x1f"  # for a separator of several characters, which neither parser takes
_PREAMBLE = re.compile(rb"(?:(?:sep=.|# .*|#)\n)+")
_UNQUOTED = ("::", "\t", "|")
_STRAY_QUOTE = r'(?m)"(?:(?<=^")|(?<={0}"))(?!(?:(?!{0})[^"\n]|"")*+" *(?={0}|$))(?:(?!{0}).)*'


def _delimited(text: bytes, options: Options, source: str) -> Cells:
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
    head = [row for row in islice(_rows(text, separator, options, source), HEAD) if row[1]]
    if {len(row) for _, row in head} == {1} and filled(head[-1][1]):
        raise DataError(
            f"{source}, line {head[0][0]} has only one field.",
            "Pass {separator} with what stands between the columns.",
        )
    return Cells(_fields(text, separator, options, source), source)


def _fields(text: bytes, separator: str, options: Options, source: str) -> pd.DataFrame:
    """Like `_delimited`, for a known separator."""
    shortcut = partial(_plain_fields, text, separator)
    quoted = bool(re.match(rb'".*\n"', text))
    rows = _rows(text, separator, options, source)
    return below_header(rows, options, source, shortcut, quoted)


def _lines(text: bytes) -> Iterator[str]:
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
    *notes, last = (line[2:] for line in _lines(top[0]))
    named = options.named_in(re.split(r"[\s,;|]+", last)) > (not options.wide)
    return ("\n" * len(notes) + (last if named else "\n")).encode() + text[top.end() :]


def _with_stray_quotes_escaped(text: bytes, mark: str, options: Options) -> bytes:
    """TSV has no quoting, but R and pandas quote. If every line is a row, a lone quote is text."""
    width = next((line.count(mark) + 1 for line in _lines(text) if mark in line), 0)
    if not all(_is_row(line, mark, width, options) for line in _lines(text) if '"' in line):
        return text
    stray = _STRAY_QUOTE.format(re.escape(mark)).encode()
    return re.sub(stray, lambda field: b'"%b"' % field[0].replace(b'"', b'""'), text)


def _is_row(line: str, mark: str, width: int, options: Options) -> bool:
    return line.count(mark) + 1 == width and filled(line.split(mark)) >= options.needed


def _plain_fields(text: bytes, separator: str, start: int, width: int) -> pd.DataFrame | None:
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
        frame = pd.DataFrame(dict(enumerate(pool.map(_compacted, table.columns))), copy=False)
    frame.index = pd.RangeIndex(start, start + len(frame))
    if any(dtype.kind == "i" for dtype in frame.dtypes):
        return frame
    blank = np.flatnonzero(frame[0].str.strip() == "")
    for column in frame.columns[1:]:
        blank = blank[frame[column].iloc[blank].str.strip() == ""] if len(blank) else blank
    return frame.drop(index=frame.index[blank]) if len(blank) else frame


def _compacted(column: pa.ChunkedArray) -> pd.Series:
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
        for line in _lines(text):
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
    sample = [line[:10_000] for line in islice(filter(str.strip, _lines(text)), HEAD)]

    def fit(separator: str) -> tuple[int, ...]:
        split = [line.replace(separator, _STAND_IN) for line in sample]
        rows = [next(csv.reader([line], delimiter=_STAND_IN)) for line in split]
        rows = [row for row in rows if len(row) >= options.needed]
        named = max((options.named_in(row) for row in rows), default=0)
        rated = sum(is_number(row[2]) for row in rows if len(row) > 2)
        widths = len(set(map(len, rows)))
        return named if named > 1 or options.layout == "features" else 0, len(rows), rated, -widths

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    words, tabs = ({len(line.strip().split(mark)) for line in sample} for mark in (None, "\t"))
    is_tabbed = best == "\t" or (not fits[best][1] and min(tabs, default=0) > 1)
    if is_tabbed and len(words) == 1 and words != tabs:
        numeric = all(is_number(word) for line in sample[1:] for word in line.split())
        if min(words) > min(tabs) and (numeric or min(tabs) < options.needed):
            return " "  # spaces here and tabs there
    if fits[best][1]:
        return best
    # Titles and names hold spaces too, so a space separates only when nothing else does.
    return " " if fit(" ")[1] * 2 > len(sample) else max(_SEPARATORS, key="".join(sample).count)
