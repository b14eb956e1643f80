"""Ratings and pairs from files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesmf.data.files.options import Options, Paths
from bayesmf.data.ratings import Ratings
from bayesmf.data.tables import checks, covariates, numbers, times
from bayesmf.data.tables.checks import Duplicates, Scale
from bayesmf.data.tables.columns import Column, Columns, listed
from bayesmf.data.tables.numbers import DecimalMark, Marker
from bayesmf.data.tables.table import RowError
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.runtime.memory import refusing_overflow
from bayesmf.runtime.options import choice


@refusing_overflow
def read_ratings(
    path: Paths,
    *,
    user: Column = None,
    item: Column | Sequence[Column] = None,
    rating: Column = None,
    time: Column = None,
    context: Columns = (),
    categories: Columns = (),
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
    from bayesmf.data.files import formats, layouts  # these load the parsers

    choice("layout", layout, ("long", "wide"))
    choice("bad_rows", bad_rows, ("error", "skip"))
    first, items = (item, None) if isinstance(item, str | int | None) else (None, list(item))
    if (wide := layout == "wide") and any(map(listed, (rating, time, context, categories))):
        cause = "A wide file has no rating, time or context column."
        raise DataError(cause, "Omit {rating}, {time} and {context}.")
    if items is not None and not wide:
        raise DataError("Only a wide file has several item columns.", "Pass {layout:'wide'}.")
    wanted = {"user": user, "item": first, "rating": rating, "time": time}
    if as_user is not None and wanted.pop("user") is not None:
        raise DataError("The user is given twice.", "Omit {user} or {as_user}.")
    options = Options(wanted, header, separator, encoding, sheet, context, categories)
    options = replace(options, items=items, wide=wide, skip=bad_rows == "skip")
    cells = formats.load(path, options)
    table = (layouts.wide_table if wide else layouts.long_table)(cells, options)
    rows = len(table.columns["rating"])
    if as_user is not None:
        table = replace(table, columns={**table.columns, "user": pd.Series([as_user]).repeat(rows)})
    table = numbers.without(table, missing, decimal)
    while True:
        try:
            tidy = layouts.with_tidy_ids(table)
            ratings = Ratings._checked(tidy, scale, duplicates, unrated, decimal)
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
    user: Column = None,
    item: Column = None,
    time: Column = None,
    context: Columns = (),
    categories: Columns = (),
    header: bool | None = None,
    separator: str | None = None,
    decimal: DecimalMark = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read pairs of a user and an item from a file, and only such other columns as are named.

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
    given = {"header": header, "separator": separator, "encoding": encoding, "sheet": sheet}
    return pairs_in(
        path, wanted, decimal, chosen=True, context=context, categories=categories, **given
    )


@refusing_overflow
def pairs_in(
    path: Paths,
    wanted: Mapping[str, Column],
    decimal: DecimalMark,
    chosen: bool,
    **given: Any,
) -> pd.DataFrame:
    """Do the work of `read_pairs`. Pairs to predict or to withhold need not have been chosen."""
    from bayesmf.data.files import formats, layouts

    options = Options({x: y for x, y in wanted.items() if x != "time" or y is not None}, **given)
    cells = formats.load(path, options)
    table = layouts.with_tidy_ids(layouts.long_table(cells, options))
    if chosen:
        layouts.check_all_chosen(cells, table)
    when = {"time": times.parse(table)} if "time" in table.columns else {}
    pairs = checks.pairs(table)
    return pairs.join(pd.DataFrame(when | covariates.context(table, decimal), pairs.index))


def column_names(path: Paths, wanted: Mapping[str, Column], **given: Any) -> list[Any]:
    """Return the names of a file's columns, as a reader with these options finds them."""
    from bayesmf.data.files import formats

    return list(formats.load(path, Options(wanted, **given)).frame.columns)
