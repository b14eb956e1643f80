"""A table of users' or items' features from a file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options, Paths
from bayesmf.data.tables import checks, covariates, lists, times
from bayesmf.data.tables.columns import Column, Columns, candidates, find_all, listed
from bayesmf.data.tables.numbers import DecimalMark
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.runtime.memory import refusing_overflow


@refusing_overflow
def read_features(
    path: Paths,
    *,
    id: Column = None,
    tags: Columns = (),
    text: Columns = (),
    categories: Columns = (),
    columns: Columns | None = None,
    names: Sequence[str] | None = None,
    header: bool | None = None,
    separator: str | None = None,
    decimal: DecimalMark = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a file with a row for each user, or for each item.

    A column of numbers or of dates gives those, and other text gives categories.
    Lists, as Parquet and JSON hold them, give tags or an embedding. Only the id may not be empty.

    Parameters
    ----------
    path : str or path, or a list of them
        Delimited text, JSON Lines, Parquet or a workbook, as for `read_ratings`.
    id : str or int, optional
        The ids' column, by name or by position from 0. By default it is the first with a usual
        name such as ``movieId``, or else the first.
    tags : list of str or int
        Columns with several labels in a cell, such as ``Comedy|Drama`` or ``Comedy, Drama``.
        An id may then have a row for each label.
    text : list of str or int
        Columns of free text. Each cell becomes a list of its words, in lower case.
    categories : list of str or int
        Columns whose numbers are codes, and no amounts.
    columns : list of str or int, optional
        The columns to keep besides those three kinds; by default, all.
    names : list of str, optional
        A name for each column, the ids' too, for a file with no header. With ``header=True`` they
        replace the file's own.
    header, separator, decimal, encoding, sheet
        As in `read_ratings`.

    Returns
    -------
    pandas.DataFrame
        Indexed by id, in the order of the file, for `Ratings.with_features`.

    Raises
    ------
    DataError
        For an empty id, rows of one id that disagree, or anything ambiguous, with the option that
        settles it.
    """
    from bayesmf.data.files import formats, layouts  # these load the parsers

    asked = {"tags": tags, "text": text, "categories": categories, "columns": columns}
    wanted = {"id": id} | {kind: listed(x)[0] for kind, x in asked.items() if listed(x)}
    header = False if header is None and names is not None else header
    cells = _named(formats.load(path, Options(wanted, header, separator, encoding, sheet)), names)
    frame, labels = cells.frame, list(cells.frame.columns)
    key = _id_column(cells) if id is None else find_all(labels, [id], "id", cells.source)[0]
    kinds = _kinds(cells, key, asked)
    chosen = {"id": frame.iloc[:, key]} | {str(n): frame.iloc[:, n] for n in kinds}
    table = Table(chosen, cells.source, cells.place, typed=cells.typed)
    table = layouts.with_tidy_ids(table)
    values = {str(n): _values(table, str(n), kind, decimal) for n, kind in kinds.items()}
    tagged = [str(n) for n, kind in kinds.items() if kind == "tags"]
    return _by_id(table, pd.DataFrame(values), tagged).set_axis(
        [str(labels[n]) for n in kinds], axis=1
    )


def _named(cells: Cells, names: Sequence[str] | None) -> Cells:
    if names is None:
        return cells
    frame, names = cells.frame, listed(names)
    width = frame.shape[1]
    while width > len(names) and _is_blank(frame.iloc[:, width - 1]):
        width -= 1
    if len(names) != width:
        cause = f"{cells.source} has {width} columns, but {len(names)} names were given."
        raise DataError(cause, "Pass {names} with one for each column, the ids' too.")
    return replace(cells, frame=frame.iloc[:, :width].set_axis(names, axis=1))


def _id_column(cells: Cells) -> int:
    """Return a named pandas index, a column with a usual name, or what best labels the rows."""
    names = list(cells.frame.columns)
    index = [names.index(label) for label in cells.labels]
    if usual := [n for n in index if not _is_nameless(names[n])] or candidates(names, "id"):
        return usual[0]
    first = next(iter(index), cells.margin)
    if not _is_nameless(names[first]) or not _counts_rows(cells.frame.iloc[:, first]):
        return first
    if first == cells.margin and len(names) > 1:
        cause = f"{cells.source}: the first column has no name, and could be ids or row numbers."
        raise DataError(cause, "Pass {id} with a name, or a position counted from 0.")
    return 0


def _kinds(cells: Cells, key: int, asked: dict[str, Any]) -> dict[int, str]:
    """Return the position of each column to keep, and the option that named it."""
    frame, names, source = cells.frame, list(cells.frame.columns), cells.source
    kinds: dict[int, str] = {}
    for kind, given in asked.items():
        for n in find_all(names, listed(given), kind, source):
            if kinds.setdefault(n, kind) != kind != "columns":
                cause = f"{source}: column {names[n]!r} is given as two kinds."
                raise DataError(cause, f"Name it in {{{kinds[n]}}} or in {{{kind}}}, not both.")
    for n in range(len(names)) if asked["columns"] is None else ():
        if not _is_nameless(names[n]):
            kinds.setdefault(n, "columns")
        elif n not in (0, key) and names[n] == "" and not _is_blank(frame.iloc[:, n]):
            cause = f"{source}: column {n} (counted from 0) has no name."
            raise DataError(cause, "Name it, or pass {columns} with those to keep.")
    kinds = {n: kinds[n] for n in sorted(kinds) if n != key or kinds[n] != "columns"}
    if (twice := (kept := frame.columns[list(kinds)]).duplicated()).any():
        raise DataError(f"{source} has two columns named {kept[twice][0]!r}. Rename one.")
    if not kinds or not len(frame):
        raise DataError(f"{source} holds no features.")
    return kinds


def _by_id(table: Table, values: pd.DataFrame, tagged: list[str]) -> pd.DataFrame:
    """Return a row for each id. Its rows may differ in their tags, which are then gathered."""
    positions, distinct = checks.id_column(table, "id")
    name = table.columns["id"].name
    index = distinct[positions].rename(None if _is_nameless(name) else str(name))
    if index[0] == "-":
        table.refuse("id", positions == positions[0], "{} is no id", "Remove any row of units.")
    repeats = clashes = index.duplicated()
    if tagged and repeats.any():
        others = values.drop(columns=tagged).map(str).assign(id=positions)
        clashes = repeats & ~others.duplicated().to_numpy()
        for name in tagged:
            each = values[name].set_axis(positions).explode().dropna()
            values[name] = pd.Series(positions).map(each.groupby(level=0).unique().map(list))
    if clashes.any():
        again = int(clashes.argmax())
        first = int((positions == positions[again]).argmax())
        raise DataError(
            f"{table.source}, column {name!r}: the id {show(index[again])} is at "
            f"{table.place(first)} and again at {table.place(again)}.",
            "Keep one row for each id, name any column of one tag a row in {tags}, or pass {id} "
            "if this is the wrong column.",
        )
    if len(index) > 2 and str(index[-1]).casefold() in ("total", "totals", "sum", "average"):
        where = f"{table.source}, {table.place(len(index) - 1)}"
        warn(f"{where}: {show(index[-1])} is read as an id. Remove any row of totals.", DataWarning)
    return values.set_axis(index)[~repeats]


def _values(table: Table, role: str, kind: str, decimal: DecimalMark) -> pd.Series:
    column = table.columns[role]
    if kind in ("tags", "text"):
        return pd.Series((lists.tags if kind == "tags" else lists.words)(column), dtype=object)
    if kind == "columns" and (stored := lists.stored(column)) is not None:
        return pd.Series(lists.vectors(stored) or lists.tags(column), dtype=object)
    if kind == "columns" and times.holds_dates(column):
        cure = "Write dates as 2024-01-31, or name the column in {categories}."
        return pd.Series(times.parse(table, role, cure))
    cells = covariates.parse(table, role, category=kind != "columns", decimal=decimal)
    values = pd.Series(cells if table.typed else times.from_serials(cells, column.name))
    if kind == "columns" and values.dtype == "str":
        several = values.str.contains("|", regex=False).to_numpy(bool)
        if several.mean() > 0.1:
            cause = table.locate(role, several, "{} is read as one label")
            warn(cause, DataWarning, "Name the column in {tags}, or else in {categories}.")
    return values


def _is_nameless(name: object) -> bool:
    return name == "" or str(name).startswith(("__index_level_", "Unnamed: "))


def _is_blank(column: pd.Series) -> bool:
    return not lists.text(column).any()


def _counts_rows(column: pd.Series) -> bool:
    counts = [str(n) for n in range(len(column) + 1)]
    return column.astype(str).tolist() in (counts[:-1], counts[1:])
