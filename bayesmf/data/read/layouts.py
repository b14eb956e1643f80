"""How a file's table is laid out: where its header is, and which column holds what."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.checks import holds_dates, is_number, is_numeral
from bayesmf.data.features import is_nameless
from bayesmf.data.table import (
    ColumnKey,
    ColumnKeys,
    DecimalMark,
    Table,
    as_text,
    candidates,
    dense_table,
    find,
    find_all,
    is_gap,
    listed,
    select,
)
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.runtime.options import choice

type Row = tuple[int, list[str]]  # a line number and the cells that start there

HEAD = 50  # the header must be among this many rows that are not blank
MAX_COLUMNS, MAX_WIDE_COLUMNS = 10_000, 500_000
NARROW = 100  # up to this many columns are quicker one by one, and more as one array


@dataclass(frozen=True)
class Options:
    """What the caller said about a file."""

    wanted: Mapping[str, ColumnKey]
    header: bool | None = None
    separator: str | None = None
    decimal: DecimalMark = None
    encoding: str = "utf-8"
    sheet: str | None = None
    context: ColumnKeys = ()
    categories: ColumnKeys = ()
    layout: Literal["long", "wide", "features"] = "long"
    """Whether a row is a rating or a pair, a user's ratings, or what describes one id."""
    skip: bool = False
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        choice("decimal", self.decimal, (None, ".", ","))

    @property
    def covariates(self) -> list[ColumnKey]:
        """The columns that are wanted as context, of either kind."""
        return listed(self.context) + listed(self.categories)

    @property
    def wide(self) -> bool:
        return self.layout == "wide"

    @property
    def needed(self) -> int:
        """The fewest fields that a row can have."""
        return 3 if {"user", "rating"} <= self.wanted.keys() and not self.wide else 2

    def named_in(self, cells: list[str]) -> int:
        """Count the wanted columns that this row names."""
        names = {role: key if isinstance(key, str) else None for role, key in self.wanted.items()}
        return len({n for role in names for n in candidates(cells[:1000], role, names[role])[:1]})

    def reject(self, cause: str, cure: str, rows: int = 1) -> None:
        """Refuse damaged rows, or note the cause for each if they are to be skipped."""
        if not self.skip:
            skip = " To leave such rows out, pass {bad_rows:'skip'}." * ("rating" in self.wanted)
            raise DataError(cause, cure + skip) from None
        self.skipped.extend([cause] * rows)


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
            if self.typed or name not in ("", n) or as_text(column.head(1000)).any():
                return n
        return 0

    def place(self, row: int) -> str:
        """Name the place in the file of the row at this position."""
        *file, number = label if isinstance(label := self.frame.index[row], tuple) else [label]
        return ", ".join([*file, f"{self.unit} {number}"])

    def renamed(self, names: list[str]) -> Self:
        """Return the cells with these names, and without any blank columns after them."""
        width = _width(self.frame, at_least=len(names))
        if len(names) != width:
            cause = f"{self.source} has {width} columns, but {len(names)} names were given."
            raise DataError(cause, "Pass {names} with one for each column, the ids' too.")
        return replace(self, frame=self.frame.iloc[:, :width].set_axis(names, axis=1))


def filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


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
    if options.layout == "features":
        return _features_header(head, options, source)
    if not options.wide:
        best = max(range(len(head)), key=lambda n: options.named_in(head[n][1]))
        if options.named_in(head[best][1]) >= 2:
            _refuse_data_above(head[:best], head[best], source)
            return best
    first = next((n for n, (_, cells) in enumerate(head) if filled(cells) > 1), 0)
    (line, cells), last = head[first], head[-1][1]
    words = [cell for cell in cells[1:NARROW] if not is_gap(cell)]
    if options.header or 2 * _numbers(words) < min(len(words), 2 * _numbers(last[1:]) - 2):
        return first  # mostly words, above numbers
    if options.wide:
        if options.named_in(cells) or not cells[0].strip() or not _numbers(cells[1:]):
            return first
    elif _numbers(cells) or not (_numbers(last) or options.named_in(cells)):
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
    named = options.named_in(cells) or candidates(cells[:1], "item") or not cells[0]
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
    return sum(map(is_number, cells))


def _refuse_data_above(above: list[Row], header: Row, source: str) -> None:
    """A title may be skipped, but not a row that has a value under each usual name."""
    roles = [candidates(header[1], role) for role in ("user", "item", "rating")]
    needed = [found[0] for found in roles if found]
    for line, cells in above:
        values = [cells[n] for n in needed if n < len(cells)]
        if len(cells) == len(header[1]) and filled(values) == len(needed) and _numbers(values):
            raise DataError(
                f"{source}, line {line} looks like data, but the header is below it on line "
                f"{header[0]}. Move the header to the top, or remove the line."
            )


# The columns of each layout


def long_table(cells: Cells, options: Options) -> Table:
    """Pick the columns of a file with a row for each rating or pair."""
    frame, wanted = cells.frame, dict(options.wanted)
    if list(frame.columns) == list(range(frame.shape[1])):
        wanted |= _in_order(cells, options)
    try:
        table = select(
            frame, wanted, cells.source, cells.place, options.context, options.categories
        )
    except DataError as error:
        alone = " If the ratings are one user's, name that user with {as_user}."
        lacks_user = error.options[:1] == ["user"] and "layout" in error.options
        raise DataError(error.cause, error.cure + alone * lacks_user) from None
    return replace(table, whole=cells.whole, typed=cells.typed, decimal=options.decimal)


def _in_order(cells: Cells, options: Options) -> dict[str, int]:
    """With no header the order is user, item, rating, time, but dates are the time anywhere."""
    wanted, head = options.wanted, cells.frame.head(1000)
    if "rating" in wanted:
        _check_order(cells, options)
    roles, places = [x for x in wanted if x != "time"], list(head.columns[cells.margin :])
    dated = next((n for n in places[: len(roles) + 1] if holds_dates(head[n])), None)
    if dated in places[: len(roles)] and all(wanted[role] is None for role in roles):
        if len(places) != len(roles) + 1:
            cause = f"{cells.source} has no header, and column {dated} holds dates."
            raise DataError(cause, "Pass {user} and {item} with positions counted from 0.")
        places.sort(key=lambda n: n == dated)
    found = dict(zip([*roles, "time"], places, strict=False))
    if dated is not None and all(wanted[x] is not None for x in roles if found.get(x) == dated):
        found["time"] = dated
    if (n := found.get("time")) is not None:
        text = "".join(as_text(head[n]))
        is_words = n != dated and 4 * sum(map(str.isdigit, text)) <= len(text)  # such as a review
        is_taken = str(n) in map(str, [*wanted.values(), *options.covariates])
        may_be_rating = n != dated and "rating" not in wanted
        if is_words or is_taken or may_be_rating:
            del found["time"]
    return {role: n for role, n in found.items() if wanted.get(role, "") is None}


def _check_order(cells: Cells, options: Options) -> None:
    """Notice too many columns for that order, or a first that only numbers the rows."""
    head = cells.frame.head(20)
    width = _width(head)
    cure = "Pass {user}, {item} and {rating} with positions counted from 0"
    if width - cells.margin > 4 + len(options.covariates) and options.wanted["rating"] is None:
        cause = f"{cells.source} has {width} columns, and none has a usual name."
        raise DataError(cause, cure + ", or {layout:'wide'} if each column is an item.")
    if width < 4 or cells.margin or options.wanted.get("user", 0) is not None:
        return
    first, distinct = cells.frame[0], cells.frame.head(1000).nunique()
    counted = len(head) > 2 and _counts_rows(head[0])
    # In a shuffled table's index the sign is a fourth column with fewer values than the third.
    whole = len(head) == 20 and as_text(head[0]).str.isdecimal().all()
    shuffled = whole and distinct[3] < distinct[2]
    if (counted or shuffled) and first.head(1000).is_unique and first.is_unique:
        cause = f"every user has one rating, and they are {first.iloc[0]} to {first.iloc[-1]}"
        warn(f"{cells.source}: {cause}, like row numbers.", DataWarning, cure + ".")


def wide_table(cells: Cells, options: Options, items: list[ColumnKey] | None) -> Table:
    """List the cells that are not gaps, in a file with a row a user and a column an item."""
    frame, names, given = cells.frame, list(cells.frame.columns), dict(options.wanted)
    if given.get("user", 0) is None and options.header is not False:
        given["user"] = _user_column(cells)
    found = find(names, {role: key for role, key in given.items() if key is not None}, cells.source)
    user = found.get("user")
    if items is None:
        rest = range(found.get("item", 0 if user is None else cells.margin), len(names))
        rated = [n for n in rest if n != user and names[n] not in cells.labels]
    else:
        rated = list(find_all(names, items, "item", cells.source))
    if (users := None if user is None else frame.iloc[:, user]) is not None:
        refuse_totals(cells, users)
    table, (rows, _) = dense_table(frame.iloc[:, rated], users, numbered=True)
    return replace(
        table,
        source=cells.source,
        typed=cells.typed,
        decimal=options.decimal,
        place=lambda n: f"{cells.place(rows[n])}, column {show(table.columns['item'].iloc[n])}",
        wrong_column="pass {item} with the items' columns, or the first of them",
    )


def refuse_totals(cells: Cells, labels: pd.Series) -> None:
    """One such row would swamp the spread of every column."""
    if ids.ends_in_totals(pd.Index(labels)):
        where = f"{cells.source}, {cells.place(len(labels) - 1)}"
        raise DataError(f"{where} is named as a row of totals. Remove it, or else rename it.")


def _user_column(cells: Cells) -> int | None:
    """Return a named pandas index, a column with a usual name, or what best labels the rows."""
    names, first = list(cells.frame.columns), cells.frame.iloc[:, 0]
    named = [names.index(label) for label in cells.labels if not label.startswith("__")]
    if usual := named or candidates(names, "user"):
        return usual[0]
    if not cells.typed or first.dtype.kind not in "iuf":
        return cells.margin
    if cells.labels and list(cells.frame[cells.labels[0]]) != list(range(len(first))):
        return names.index(cells.labels[0])
    return 0 if first.dtype.kind != "f" and first.is_unique and names[0] != "0" else None


def features_table(
    cells: Cells, options: Options, id: Any, asked: Mapping[str, Any]
) -> tuple[Table, dict[str, str]]:
    """Pick the columns of a file with a row for each id, and say which option chose each.

    Their roles are their positions, so that none is mistaken for the ``"id"``.
    """
    frame, names, source = cells.frame, list(cells.frame.columns), cells.source
    key, *_ = find_all(names, id, "id", source) or [_id_column(cells)]
    kinds: dict[int, str] = {}
    chosen = {option: find_all(names, keys, option, source) for option, keys in asked.items()}
    for option, found in chosen.items():
        for n in found:
            if kinds.setdefault(n, option) != option != "columns":
                cause = f"{source}: column {names[n]!r} is given as two kinds."
                raise DataError(cause, f"Name it in {{{kinds[n]}}} or in {{{option}}}, not both.")
    # Whoever names columns that this file may lack, and does lack, gets them all.
    if asked["columns"] is None or (listed(asked["columns"]) and not chosen["columns"]):
        for n, name in enumerate(names):
            if not is_nameless(name):
                kinds.setdefault(n, "columns")
            elif n not in (0, key) and name == "" and as_text(frame.iloc[:, n]).any():
                cause = f"{source}: column {n} (counted from 0) has no name."
                raise DataError(cause, "Name it, or pass {columns} with those to keep.")
    kept = [n for n in sorted(kinds) if n != key or kinds[n] != "columns"]
    if len(twice := frame.columns[kept][frame.columns[kept].duplicated()]):
        raise DataError(f"{source} has two columns named {twice[0]!r}. Rename one.")
    if not kept or not len(frame):
        raise DataError(f"{source} holds no features.")
    columns = {"id": frame.iloc[:, key]} | {str(n): frame.iloc[:, n] for n in kept}
    table = Table(columns, source, cells.place, typed=cells.typed, decimal=options.decimal)
    return table, {str(n): kinds[n] for n in kept}


def _id_column(cells: Cells) -> int:
    """Return a named pandas index, a column with a usual name, or what best labels the rows."""
    names = list(cells.frame.columns)
    index = [names.index(label) for label in cells.labels]
    if usual := [n for n in index if not is_nameless(names[n])] or candidates(names, "id"):
        return usual[0]
    first = next(iter(index), cells.margin)
    if not is_nameless(names[first]) or not _counts_rows(cells.frame.iloc[:, first]):
        return first
    if first == cells.margin and len(names) > 1:
        cause = f"{cells.source}: the first column has no name, and could be ids or row numbers."
        raise DataError(cause, "Pass {id} with a name, or a position counted from 0.")
    return 0


def labels_rows(column: pd.Series) -> bool:
    """Return whether a table's first column is no measurement: ids, names or the rows' numbers."""
    text, name = as_text(column), column.name
    is_named = (isinstance(name, str) and is_nameless(name)) or candidates([name], "id")
    is_text = not text.map(is_numeral).any() or text.str.fullmatch(r"0\d+").any()
    return bool(is_named or _counts_rows(column) or (text.is_unique and is_text))


def _counts_rows(column: pd.Series) -> bool:
    counts = [str(n) for n in range(len(column) + 1)]
    return column.astype(str).tolist() in (counts[:-1], counts[1:])


def _width(frame: pd.DataFrame, at_least: int = 1) -> int:
    """Count the columns, apart from blank ones at the end."""
    width = frame.shape[1]
    while width > at_least and not as_text(frame.iloc[:, width - 1]).any():
        width -= 1
    return width
