"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Iterator
from itertools import chain, islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from bayesmf.data.files import grid
from bayesmf.data.files.grid import Cells, Row
from bayesmf.data.files.options import Options
from bayesmf.errors import DataError

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


def read(data: bytes, options: Options, source: str) -> Cells:
    """Return the cells, as text, of the one sheet that could hold the ratings."""
    sheets, vast = {}, []
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in (x for x in book.sheet_names if options.sheet in (None, x)):
            try:
                sheets[name] = _rows(book.get_sheet_by_name(name, load_merged_cells=False))
            except CalamineError as error:
                if "limit" not in str(error):
                    raise
                vast.append(name)  # a stray cell in some notes must not stop the reading
    except CalamineError as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}.") from None
    heads = {name: list(islice(rows, grid.HEAD)) for name, rows in sheets.items()}
    tables = [x for x in heads if any(grid.filled(row) > 1 for _, row in heads[x])]
    headed = [x for x in tables if any(grid.named_roles(row, options) > 1 for _, row in heads[x])]
    if vast and not headed:
        cause = f"{source}, sheet {vast[0]!r} spans too many cells to read."
        raise DataError(cause, "Delete any stray cell far from the table, or pass another {sheet}.")
    if len(chosen := headed or tables) != 1:
        raise DataError(
            f"{source} has {len(chosen) or 'no'} sheets that could be read, of {book.sheet_names}.",
            "Pass {sheet} with one of them.",
        )
    rows, source = chain(heads[chosen[0]], sheets[chosen[0]]), f"{source}, sheet {chosen[0]!r}"
    return Cells(grid.below_header(rows, options, source), source, "row")


def _rows(sheet: CalamineSheet) -> Iterator[Row]:
    """Yield the rows that hold something, from column A on, as a CSV of the sheet has them."""
    if sheet.start is not None:
        rows: Iterator[list] = sheet.iter_rows(preserve_errors=True)
        for number, row in enumerate(rows, 1):
            if row.count("") < len(row) and grid.filled(cells := list(map(_text, row))):
                yield number, [""] * sheet.start[1] + cells


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        # A sheet keeps 15 digits. Longer ids stay in a notation that is refused later.
        return f"{cell:.0f}" if abs(cell) < 1e15 else f"{cell:.14e}"
    return str(cell)
