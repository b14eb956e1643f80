"""The readers. Each format becomes a frame of cells, indexed by line, that one path then checks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd

from bayesmf.data import checks, features, ids
from bayesmf.data.checks import Duplicates, Marker
from bayesmf.data.levels import Scale
from bayesmf.data.ratings import Ratings
from bayesmf.data.read import formats
from bayesmf.data.read.formats import Paths
from bayesmf.data.read.layouts import (
    Options,
    features_table,
    labels_rows,
    long_table,
    refuse_totals,
    wide_table,
)
from bayesmf.data.table import (
    ColumnKey,
    ColumnKeys,
    DecimalMark,
    RowError,
    Table,
    as_text,
    find_all,
    listed,
)
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.runtime.memory import refusing_overflow
from bayesmf.runtime.options import choice

_SCIENTIFIC = r"-?\d([.,]\d+)?[eE]\+\d\d"
_FAILED = ["#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"]


@refusing_overflow
def read_ratings(
    path: Paths,
    *,
    user: ColumnKey = None,
    item: ColumnKey | Sequence[ColumnKey] = None,
    rating: ColumnKey = None,
    time: ColumnKey = None,
    weight: ColumnKey = None,
    context: ColumnKeys = (),
    categories: ColumnKeys = (),
    scale: Scale | None = None,
    duplicates: Duplicates = "error",
    missing: Marker = None,
    unrated: Marker = None,
    as_user: str | int | None = None,
    bad_rows: Literal["error", "skip"] = "error",
    layout: Literal["long", "wide"] = "long",
    header: bool | None = None,
    separator: str | None = None,
    decimal: DecimalMark = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Ratings:
    """Read ratings from a file.

    Parameters
    ----------
    path : str or path, or a list of them
        Delimited text, JSON Lines, Parquet, a workbook, MatrixMarket or a Netflix Prize file, any
        of which may be compressed. A folder or a list of like files is read as one.
    user, item, rating, time : str or int, optional
        A column's name, or its position from 0. Usual names are found without these, and a file
        with no header is read in this order. ``time=False`` leaves the times out. In a wide file,
        ``item`` is a list of the items' columns, or the first of them.
    weight : str or int, optional
        As in `Ratings.from_frame`.
    context : list of str or int
        Columns that describe each rating, such as a device or a price. One that holds only
        numbers is read as numbers, and any other as a category. Cells may be empty.
    categories : list of str or int
        Context columns whose numbers are codes, and no amounts.
    scale, duplicates, missing, unrated
        As in `Ratings.from_frame`.
    as_user : str or int, optional
        The id of the one user whose ratings these are, for a file with no user column.
    bad_rows : {"error", "skip"}
        Refuse a file with damaged rows, or leave them out and warn of their number.
    layout : {"long", "wide"}
        A row for each rating, or a row for each user and a column for each item.
    header : bool, optional
        Whether the columns have names, where the file does not make that plain.
    separator : str, optional
        What stands between fields; by default a comma, tab, semicolon, ``|``, ``::`` or spaces.
    decimal : {".", ","}, optional
        The decimal mark, needed only for ratings such as ``1,234``.
    encoding : str
        The encoding of a text file.
    sheet : str, optional
        The sheet to read, where several of a workbook's could hold the ratings.

    Returns
    -------
    Ratings

    Raises
    ------
    DataError
        For anything unusable or ambiguous, with the line and the option that settles it.

    See Also
    --------
    Ratings.describe : What was understood.
    """
    choice("layout", layout, ("long", "wide"))
    choice("bad_rows", bad_rows, ("error", "skip"))
    first, items = (item, None) if isinstance(item, str | int | None) else (None, list(item))
    if (wide := layout == "wide") and any(map(listed, (rating, time, weight, context, categories))):
        cause = "A wide file has no rating, time, weight or context column."
        raise DataError(cause, "Omit {rating}, {time}, {weight} and {context}.")
    if items is not None and not wide:
        raise DataError("Only a wide file has several item columns.", "Pass {layout:'wide'}.")
    wanted = {"user": user, "item": first, "rating": rating, "time": time}
    wanted |= {} if weight is None else {"weight": weight}
    if as_user is not None and wanted.pop("user") is not None:
        raise DataError("The user is given twice.", "Omit {user} or {as_user}.")
    options = Options(wanted, header, separator, decimal, encoding, sheet, context, categories)
    options = replace(options, layout=layout, skip=bad_rows == "skip")
    cells = formats.load(path, options)
    table = wide_table(cells, options, items) if wide else long_table(cells, options)
    if as_user is not None:
        table = table.assign(user=pd.Series([as_user]).repeat(len(table.columns["rating"])))
    table = checks.without(table, missing)
    while True:
        try:
            ratings = Ratings._checked(_tidied(table), scale, duplicates, unrated)
            break
        except RowError as error:
            sound = ~np.isin(table.origins(np.arange(len(table.columns["rating"]))), error.rows)
            if not sound.any():
                raise
            options.reject(error.cause, error.cure, len(error.rows))
            table = table.take(sound)
    if count := len(options.skipped):
        warn(f"Skipped {count:,} damaged row{'s' * (count > 1)}. {options.skipped[0]}", DataWarning)
    return ratings


def read_pairs(
    path: Paths,
    *,
    user: ColumnKey = None,
    item: ColumnKey = None,
    time: ColumnKey = None,
    context: ColumnKeys = (),
    categories: ColumnKeys = (),
    header: bool | None = None,
    separator: str | None = None,
    decimal: DecimalMark = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read pairs of a user and an item from a file, with any time, and such context as is named.

    Parameters
    ----------
    path : str or path, or a list of them
        Any format of `read_ratings`, or the Netflix Prize's probe or qualifying file.
    user, item, time, context, categories, header, separator, decimal, encoding, sheet
        As in `read_ratings`.

    Returns
    -------
    pandas.DataFrame
        Columns user, item and any time and context, in the order of the file, repeats included.

    Raises
    ------
    DataError
        If a column that is not named, such as ``clicked``, marks some rows as not chosen.
    """
    wanted = {"user": user, "item": item, "time": time}
    options = Options(wanted, header, separator, decimal, encoding, sheet, context, categories)
    return pairs_in(path, options, chosen=True)


@refusing_overflow
def pairs_in(path: Paths, options: Options, *, chosen: bool) -> pd.DataFrame:
    """Do the work of `read_pairs`. Pairs to predict or to withhold need not have been chosen."""
    cells = formats.load(path, options)
    table = _tidied(long_table(cells, options))
    if chosen:
        checks.all_chosen(cells.frame, table, cells.labels)
    when = {"time": checks.time_column(table)} if "time" in table.columns else {}
    pairs = checks.pairs(table)
    return pairs.join(pd.DataFrame(when | checks.context_columns(table), pairs.index))


@refusing_overflow
def read_features(
    path: Paths,
    *,
    id: ColumnKey = None,
    tags: ColumnKeys = (),
    text: ColumnKeys = (),
    categories: ColumnKeys = (),
    columns: ColumnKeys | None = None,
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
    asked = {"tags": tags, "text": text, "categories": categories, "columns": columns}
    # Any column that is asked for tells which row is the header.
    wanted = {f"column {key}": key for keys in (id, *asked.values()) for key in listed(keys)}
    wanted["id"] = None
    header = False if header is None and names is not None else header
    options = Options(wanted, header, separator, decimal, encoding, sheet, layout="features")
    cells = formats.load(path, options)
    cells = cells if names is None else cells.renamed(listed(names))
    table, kinds = features_table(cells, options, id, asked)
    return features.parsed(_tidied(table), kinds)


@refusing_overflow
def table_in(
    path: Paths, options: Options, keep: ColumnKeys | None, missing: Marker
) -> tuple[pd.DataFrame, list[int]]:
    """Read a table to fill, and return where its numbers are. The columns to ``keep`` stay as text.

    By default that is any first column which labels the rows.
    """
    cells = formats.load(path, options)
    frame = cells.frame.loc[:, [x != "" or as_text(y).any() for x, y in cells.frame.items()]]
    if frame.empty:
        raise DataError(f"{cells.source} holds no rows to fill.")
    refuse_totals(cells, frame.iloc[:, 0])
    kept = set(find_all(list(frame.columns), keep, "keep", cells.source))
    kept |= {n for n, name in enumerate(frame) if name in cells.labels}
    if keep is None and not kept and labels_rows(frame.iloc[:, 0]):
        kept = {0}
    if not kept and frame.index.dtype.kind == "i" and (np.diff(frame.index) > 1).any():
        where = f"{cells.source}, {cells.place(int(np.argmax(np.diff(frame.index) > 1)))}"
        cure = "To keep such rows, give the table a column of ids."
        warn(f"{where} is followed by a blank row, and those are left out.", DataWarning, cure)
    columns, numeric = [x for _, x in frame.items()], sorted(set(range(frame.shape[1])) - kept)
    for n in numeric:
        table = Table({"rating": columns[n]}, cells.source, cells.place, typed=cells.typed)
        table = replace(table, decimal=options.decimal)
        seen = np.ones(len(frame), bool) if missing is None else ~checks.marked(table, missing)
        cure = "Correct it, pass it as {missing} if it is a gap, or name its column in {keep}."
        values = np.full(len(frame), np.nan)
        values[seen] = checks.numbers_or_gaps(table.take(seen), "rating", cure)
        column = pd.Series(values, frame.index, name=columns[n].name)
        columns[n] = column.convert_dtypes(convert_floating=False)  # so that 3 is not written 3.0
    return pd.concat(columns, axis=1).reset_index(drop=True), numeric


def _tidied(table: Table) -> Table:
    """Undo what saving does to ids: stray spaces, split accents, and 12 as 12.0 or 1.2e+01.

    A spreadsheet's error is refused in any column, since it would pass for an id or a label.
    """
    for role, column in table.columns.items():
        if not table.typed and column.dtype.kind != "i":
            is_id = role in ("user", "item", "id")
            if (bad := column.isin([*_FAILED, "#N/A"] if is_id else _FAILED)).any():
                table.refuse(role, bad.to_numpy(), "{} is a formula's error", "Correct the cell.")
            table = table.assign(**{role: _tidy_ids(table, role)}) if is_id else table
    return table


def _tidy_ids(table: Table, role: str) -> pd.Series:
    codes, written = table.distinct(role)
    text = as_text(pd.Index(written, dtype=str))
    text = text.str.replace(r'^="(.*)"$', r"\1", regex=True)  # how exports keep leading zeros
    if (scientific := text.str.fullmatch(_SCIENTIFIC)).any():
        text = text.where(~scientific, text.map(_in_full))
        if (rounded := np.append(text.str.fullmatch(r"\d[.,]\d+[eE]\+\d\d"), False)[codes]).any():
            problem = "the id {} was rounded by a spreadsheet"
            table.refuse(role, rounded, problem, "Export the ids again, formatted as text.")
    whole = ids.integers_if_all(text.str.replace(r"\.0+$", "", regex=True))
    merged, distinct = (whole if whole.dtype.kind == "i" else text).factorize()
    column = pd.Categorical.from_codes(np.append(merged, -1)[codes], distinct, validate=False)
    return pd.Series(column, name=table.columns[role].name)


def _in_full(text: str) -> str:
    """Spell out an id in scientific notation if it has all its digits, or is R's 1e+05."""
    if not re.fullmatch(_SCIENTIFIC, text):
        return text
    number = Decimal(text.replace(",", "."))
    exact = int(number.as_tuple().exponent) <= 0 or text[1] == "e"
    return f"{number:.0f}" if exact and number == int(number) and abs(number) < 2**53 else text
