"""Excel and OpenDocument workbooks."""

import io

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from bayesmf.data.files import grid
from bayesmf.data.files.grid import Row
from bayesmf.data.files.options import Options
from bayesmf.errors import DataError

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


def read(data: bytes, options: Options, source: str) -> tuple[pd.DataFrame, str]:
    """Return the cells as text, indexed by row, and the name of their sheet."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [name for name in book.sheet_names if options.sheet in (None, name)]
        sheets = {name: rows for name in names if (rows := _rows(book, name))}
    except CalamineError as error:
        raise DataError(f"{source} cannot be read as a workbook: {error}.") from None
    headed = [
        name
        for name, rows in sheets.items()
        if any(grid.named_roles(cells, options) >= 2 for _, cells in rows[: grid.HEAD])
    ]
    if len(chosen := headed or list(sheets)) != 1:
        raise DataError(
            f"{source} has {len(chosen) or 'no'} sheets that could be read, of {book.sheet_names}.",
            "Pass {sheet} with one of them.",
        )
    rows = sheets[chosen[0]]
    header = grid.find_header(rows[: grid.HEAD], options, source)
    if header is None:
        return grid.to_frame(rows, rows[0], source), chosen[0]
    frame = grid.to_frame(rows[header + 1 :], rows[header], source)
    return frame.set_axis([cell.strip() for cell in rows[header][1]], axis=1), chosen[0]


def _rows(book: CalamineWorkbook, name: str) -> list[Row]:
    sheet = book.get_sheet_by_name(name)
    first = sheet.start[0] + 1 if sheet.start else 1
    rows = enumerate(([_text(cell) for cell in row] for row in sheet.to_python()), first)
    return [row for row in rows if grid.filled(row[1])]


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        # A sheet keeps 15 digits. Longer ids stay in a notation that is refused later.
        return f"{cell:.0f}" if abs(cell) < 1e15 else f"{cell:.14e}"
    return str(cell)
