"""Rows of text, from a delimited file or a sheet: where the header is, and the cells below it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice

import numpy as np
import pandas as pd

from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns, lists, numbers
from bayesmf.errors import DataError

type Row = tuple[int, list[str]]  # a line number and the cells that start there

HEAD = 50  # the header must be among this many rows that are not blank
MAX_COLUMNS, MAX_WIDE_COLUMNS = 10_000, 500_000
NARROW = 100  # up to this many columns are quicker one by one, and more as one array


@dataclass(frozen=True)
class Cells:
    """A file's cells, with an index that counts its lines or other units."""

    frame: pd.DataFrame
    source: str
    unit: str = "line"
    typed: bool = False
    whole: bool = False
    labels: tuple[str, ...] = ()
    """The columns that were the index of a pandas table."""

    @property
    def margin(self) -> int:
        """The number of columns on the left that have no name and hold nothing."""
        for n, (name, column) in enumerate(self.frame.items()):
            if self.typed or name not in ("", n) or lists.text(column.head(1000)).any():
                return n
        return 0

    def place(self, row: int) -> str:
        """Name the place in the file of the row at this position."""
        *file, number = label if isinstance(label := self.frame.index[row], tuple) else [label]
        return ", ".join([*file, f"{self.unit} {number}"])


def filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def named_roles(cells: list[str], options: Options) -> int:
    """Count the wanted columns that this row names."""
    return sum(
        bool(columns.candidates(cells[:1000], role, given if isinstance(given, str) else None))
        for role, given in options.wanted.items()
    )


def below_header(
    rows: Iterable[Row],
    options: Options,
    source: str,
    shortcut: Callable[[int, int], pd.DataFrame | None] = lambda start, width: None,
    quoted: bool = False,
) -> pd.DataFrame:
    """Return the cells, named by the header if there is one.

    ``shortcut`` may return those from a line on, given their number in a row. ``quoted`` tells
    whether the first two rows start with a quote.
    """
    numbered = options.wide and options.header is False and options.wanted.get("user") is None
    rows = (row for row in rows if "".join(row[1]).strip() or (numbered and len(row[1]) > 1))
    if not (head := [_within_limit(row, options, source) for row in islice(rows, HEAD)]):
        raise DataError(f"{source} is empty.")
    header = None if options.header is False else _find_header(head, options, source)
    (line, names), below = head[header or 0], head if header is None else head[header + 1 :]
    if _has_row_names(len(names), below, quoted or options.wide):
        names = ["", *names]
    quick = below and len(names) <= NARROW and not numbered
    if not quick or (frame := shortcut(below[0][0], len(names))) is None:
        frame = to_frame(_aligned(chain(below, rows), (line, names), options, source), len(names))
    return frame if header is None else frame.set_axis([name.strip() for name in names], axis=1)


def to_frame(rows: Iterable[Row], width: int) -> pd.DataFrame:
    """Return the cells of rows that are all this wide, indexed by line."""
    dtype = str if width <= NARROW else object
    blocks = [
        pd.DataFrame(np.array(cells, dtype=object), list(lines), dtype=dtype)
        for lines, cells in (zip(*block, strict=True) for block in batched(rows, 100_000))
    ]
    return pd.concat(blocks) if blocks else pd.DataFrame(columns=range(width), dtype=dtype)


def _find_header(head: list[Row], options: Options, source: str) -> int | None:
    if options.features:
        return _features_header(head, options, source)
    if not options.wide:
        best = max(range(len(head)), key=lambda n: named_roles(head[n][1], options))
        if named_roles(head[best][1], options) >= 2:
            _refuse_data_above(head[:best], head[best], source)
            return best
    first = next((n for n, (_, cells) in enumerate(head) if filled(cells) > 1), 0)
    (line, cells), last = head[first], head[-1][1]
    words = [cell for cell in cells[1:NARROW] if not numbers.is_gap(cell)]
    if options.header or 2 * _numbers(words) < min(len(words), 2 * _numbers(last[1:]) - 2):
        return first  # mostly words, above numbers
    if options.wide:
        if named_roles(cells, options) or not cells[0].strip() or not _numbers(cells[1:]):
            return first
    elif _numbers(cells) or not (_numbers(last) or named_roles(cells, options)):
        return None
    # Unusual names fail later, by name. Positions would not, and a row could be lost unseen.
    elif not any(isinstance(given, int) for given in options.wanted.values()):
        return first
    cure = "Pass {header:True} or {header:False}."
    raise DataError(f"{source}, line {line} could be a header or data.", cure)


def _features_header(head: list[Row], options: Options, source: str) -> int:
    """Return the first row that is too full for a title, if it is plainly no data."""
    counts = [1 + filled(cells[1:]) for _, cells in head]  # an index may have no name
    first = next(n for n, count in enumerate(counts) if 2 * count > max(counts))
    line, cells = head[first]
    words = not _numbers(cells) and any(_numbers(row) for _, row in head)
    named = named_roles(cells, options) or columns.candidates(cells[:1], "item") or not cells[0]
    if options.header or words or (named and not _numbers(cells[:1])):
        return first
    cure = "Pass {names} with a name for each column, or {header:True} if these are the names."
    raise DataError(f"{source}, line {line} does not look like a header.", cure)


def _has_row_names(width: int, below: list[Row], likely: bool) -> bool:
    """Tell whether each row starts with a label that has no name in the header, as in R."""
    rows = [cells for _, cells in below]
    if {len(cells) for cells in rows} != {width + 1} or not filled([cells[-1] for cells in rows]):
        return False
    labels = [cells[0] for cells in rows]
    return (
        len(set(labels)) == len(rows)
        if likely
        else labels == [str(n + 1) for n in range(len(rows))]
    )


def _within_limit(row: Row, options: Options, source: str) -> Row:
    if len(row[1]) > (limit := MAX_WIDE_COLUMNS if options.wide else MAX_COLUMNS):
        raise DataError(
            f"{source}, line {row[0]} has {len(row[1]):,} fields; the limit is {limit:,}.",
            "" if options.wide else "If each column is an item, pass {layout:'wide'}.",
        )
    return row


def _aligned(rows: Iterable[Row], model: Row, options: Options, source: str) -> Iterator[Row]:
    width = used = len(model[1])
    while used and not model[1][used - 1].strip():
        used -= 1
    for line, cells in rows:
        if len(cells) == width:
            yield line, cells
        elif len(cells) >= used and not filled(cells[used:]):
            yield line, cells[:used] + [""] * (width - used)
        else:
            options.reject(
                f"{source}, line {line} has {len(cells)} field{'s' * (len(cells) != 1)}, but line "
                f"{model[0]} has {used}.",
                "Correct the line, quote any field that holds the separator, or pass {separator}.",
            )


def _numbers(cells: list[str]) -> int:
    return sum(map(numbers.is_number, cells))


def _refuse_data_above(above: list[Row], header: Row, source: str) -> None:
    """A title may be skipped, but not a row that has a value under each usual name."""
    roles = [columns.candidates(header[1], role) for role in ("user", "item", "rating")]
    needed = [found[0] for found in roles if found]
    for line, cells in above:
        values = [cells[n] for n in needed if n < len(cells)]
        if len(cells) == len(header[1]) and filled(values) == len(needed) and _numbers(values):
            raise DataError(
                f"{source}, line {line} looks like data, but the header is below it on line "
                f"{header[0]}. Move the header to the top, or remove the line."
            )
