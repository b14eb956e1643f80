"""Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from bayesmf.data.files import grid
from bayesmf.data.files.grid import Cells, Row
from bayesmf.data.files.options import Options
from bayesmf.errors import DataError

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_EXTENT = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')


def read(data: bytes, options: Options, source: str) -> Cells:
    """Return the cells, as text, of the one sheet that could hold the ratings."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [name for name in book.sheet_names if options.sheet in (None, name)]
        sheets = {name: _rows(book, data, name) for name in names}
        heads = {name: x for name in names if (x := list(islice(sheets[name], grid.HEAD)))}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}.") from None
    tables = [x for x in heads if any(grid.filled(row) > 1 for _, row in heads[x])]
    headed = [x for x in tables if any(grid.named_roles(row, options) > 1 for _, row in heads[x])]
    if len(chosen := headed or tables) != 1:
        raise DataError(
            f"{source} has {len(chosen) or 'no'} sheets that could be read, of {book.sheet_names}.",
            "Pass {sheet} with one of them.",
        )
    rows, source = chain(heads[chosen[0]], sheets[chosen[0]]), f"{source}, sheet {chosen[0]!r}"
    return Cells(grid.below_header(rows, options, source), source, "row")


def _rows(book: CalamineWorkbook, data: bytes, name: str) -> Iterator[Row]:
    rows: Iterable[tuple[int, Any]]
    if _is_mostly_empty(data):
        # Calamine is ten times as fast, but fills in every cell up to the farthest one.
        from openpyxl import load_workbook

        sheet = load_workbook(io.BytesIO(data), read_only=True, data_only=True)[name]
        sheet.reset_dimensions()
        stored = [x for x in enumerate(sheet.values, 1) if x[1]]
        width = max((len(row) for _, row in stored[: grid.HEAD]), default=0)
        rows = ((n, [*row, *[None] * (width - len(row))]) for n, row in stored)
    else:
        sheet = book.get_sheet_by_name(name)
        rows = enumerate(sheet.to_python(), sheet.start[0] + 1 if sheet.start else 1)
    return ((n, cells) for n, row in rows if grid.filled(cells := list(map(_text, row))))


def _is_mostly_empty(data: bytes) -> bool:
    if not data.startswith(b"PK"):
        return False
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return any(
            int(end[1], 36) * int(end[2]) > max(part.file_size * 10, 10**7)  # roughly its cells
            for part in archive.infolist()
            if (end := _EXTENT.search(archive.open(part).read(2000)))
        )


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        # A sheet keeps 15 digits. Longer ids stay in a notation that is refused later.
        return f"{cell:.0f}" if abs(cell) < 1e15 else f"{cell:.14e}"
    return "" if cell is None else str(cell)
