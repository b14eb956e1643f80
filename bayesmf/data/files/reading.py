"""Ratings and pairs from files."""

from os import PathLike
from pathlib import Path
from typing import Literal

import pandas as pd

from bayesmf.data.files.options import Options
from bayesmf.data.ratings import Ratings
from bayesmf.data.tables import checks, columns, numbers
from bayesmf.data.tables.checks import Duplicates, Scale
from bayesmf.data.tables.columns import Column
from bayesmf.data.tables.numbers import DecimalMark
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError, DataWarning, warn


def read_ratings(
    path: str | PathLike[str],
    *,
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    time: Column = None,
    scale: Scale | None = None,
    duplicates: Duplicates = "error",
    missing: float | str | None = None,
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
    path : str or path
        Delimited text, JSON Lines, Parquet, a workbook or MatrixMarket, any of which may be
        compressed; or a Netflix Prize training file or folder.
    user, item, rating, time : str or int, optional
        A column's name, or its position from 0. Usual names are found without these, and a file
        with no header is read in this order. In a wide file, ``item`` is the first item's column.
    scale : tuple of float, optional
        The lowest and highest possible rating; by default, those in the data.
    duplicates : {"error", "first", "last", "mean"}
        What to do when a user rates an item twice. First and last go by row order.
    missing : float or str, optional
        A marker for "not rated", such as 0, 99, "NA" or "". Such ratings are left out.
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
    if layout not in ("long", "wide"):
        raise DataError(f"layout must be 'long' or 'wide', not {layout!r}.")
    if layout == "wide" and (rating, time) != (None, None):
        raise DataError("A wide file has no rating or time column.", "Omit {rating} and {time}.")
    options = Options(
        wanted={"user": user, "item": item, "rating": rating, "time": time},
        wide=layout == "wide",
        header=header,
        separator=separator,
        encoding=encoding,
        sheet=sheet,
    )
    table = _read(path, options)
    if missing is not None:
        table = numbers.without_missing(table, missing, decimal)
    ratings = Ratings(**checks.check(table, scale, duplicates, decimal))
    book_crossing = columns.simplify(table.columns["rating"].name) == "bookrating"
    if book_crossing and scale is None and ratings.scale[0] == 0:
        cause = f"{table.source}: in Book-Crossing a 0 means that no rating was given."
        warn(cause, DataWarning, "Pass {missing:0} to leave those out, or {scale} to keep them.")
    return ratings


def read_pairs(
    path: str | PathLike[str],
    *,
    user: Column = None,
    item: Column = None,
    header: bool | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read pairs of a user and an item from a file, ignoring any other columns.

    Parameters
    ----------
    path : str or path
        Any format of `read_ratings`, or the Netflix Prize's probe or qualifying file.
    user, item, header, separator, encoding, sheet
        As in `read_ratings`.

    Returns
    -------
    pandas.DataFrame
        Columns user and item, in the order of the file, repeats included.
    """
    options = Options(
        wanted={"user": user, "item": item},
        header=header,
        separator=separator,
        encoding=encoding,
        sheet=sheet,
    )
    table = _read(path, options)
    encoded = {role: checks.id_column(table, role) for role in table.columns}
    return pd.DataFrame({role: index[positions] for role, (positions, index) in encoded.items()})


def _read(path: str | PathLike[str], options: Options) -> Table:
    from bayesmf.data.files import formats, layouts  # these load the parsers

    if not isinstance(path, str | PathLike):
        raise DataError(
            f"Expected a path, not a {type(path).__name__}. For a table use Ratings.from_frame."
        )
    cells = formats.load(Path(path).expanduser(), options)
    return (layouts.wide_table if options.wide else layouts.long_table)(cells, options)
