"""Rows of text, from a delimited file or a sheet: where the header is, and the cells below it."""

from collections.abc import Iterable, Iterator
from itertools import batched

import pandas as pd

from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns, numbers
from bayesmf.errors import DataError

type Row = tuple[int, list[str]]  # a line number and the cells that start there

HEAD = 50  # the header must be among this many rows that are not blank


def filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def named_roles(cells: list[str], options: Options) -> int:
    """Count the wanted columns that this row names."""
    return sum(
        bool(columns.candidates(cells, role, given if isinstance(given, str) else None))
        for role, given in options.wanted.items()
    )


def find_header(head: list[Row], options: Options, source: str) -> int | None:
    """Return which of the first rows is the header, or None if there is none."""
    if not head:
        raise DataError(f"{source} is empty.")
    if options.header is False:
        return None
    best = max(range(len(head)), key=lambda n: named_roles(head[n][1], options))
    if named_roles(head[best][1], options) >= 2 and not options.wide:
        _refuse_data_above(head[:best], head[best], source)
        return best

    first = next((n for n, (_, cells) in enumerate(head) if filled(cells) > 1), 0)
    line, cells = head[first]
    if options.header:
        return first
    unclear = DataError(
        f"{source}, line {line} could be a header or data.", "Pass {header:True} or {header:False}."
    )
    if options.wide:
        if named_roles(cells, options) or not cells[0].strip() or not _has_number(cells[1:]):
            return first
        raise unclear
    if _has_number(cells) or not (_has_number(head[-1][1]) or named_roles(cells, options)):
        return None
    # Unusual names fail later, by name. Positions would not, and a row could be lost unseen.
    if any(isinstance(given, int) for given in options.wanted.values()):
        raise unclear
    return first


def to_frame(rows: Iterable[Row], model: Row, source: str) -> pd.DataFrame:
    """Return the cells, indexed by line. Each row must have the fields of ``model``."""
    blocks = [
        pd.DataFrame([cells for _, cells in block], [line for line, _ in block], dtype=str)
        for block in batched(_aligned(rows, model, source), 100_000)
    ]
    return pd.concat(blocks) if blocks else pd.DataFrame(columns=range(len(model[1])), dtype=str)


def _aligned(rows: Iterable[Row], model: Row, source: str) -> Iterator[Row]:
    width = used = len(model[1])
    while used and not model[1][used - 1].strip():
        used -= 1
    for line, cells in rows:
        if len(cells) == width:
            yield line, cells
        elif len(cells) >= used and not filled(cells[used:]):
            yield line, cells[:used] + [""] * (width - used)
        else:
            raise DataError(
                f"{source}, line {line} has {len(cells)} field{'s' * (len(cells) != 1)}, but line "
                f"{model[0]} has {used}.",
                "Correct the line, quote any field that holds the separator, or pass {separator}.",
            )


def _has_number(cells: list[str]) -> bool:
    return any(numbers.is_number(cell) for cell in cells)


def _refuse_data_above(above: list[Row], header: Row, source: str) -> None:
    """A title may be skipped, but not a row that has a value under each usual name."""
    roles = [columns.candidates(header[1], role) for role in ("user", "item", "rating")]
    needed = [found[0] for found in roles if found]
    for line, cells in above:
        values = [cells[n] for n in needed if n < len(cells)]
        if len(cells) == len(header[1]) and filled(values) == len(needed) and _has_number(values):
            raise DataError(
                f"{source}, line {line} looks like data, but the header is below it on line "
                f"{header[0]}. Move the header to the top, or remove the line."
            )
