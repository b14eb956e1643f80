"""From a file's cells to columns by role, for a row a rating (long) or a row a user (wide)."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.files.formats import Cells
from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns
from bayesmf.data.tables.table import Table, select, show
from bayesmf.errors import DataError


def long_table(cells: Cells, options: Options) -> Table:
    """Pick the columns of a file with a row for each rating or pair."""
    frame, wanted = cells.frame, dict(options.wanted)
    if list(frame.columns) == list(range(frame.shape[1])):
        _refuse_unclear_order(cells, options)
        if frame.shape[1] > 3 and wanted.get("time", 0) is None and 3 not in wanted.values():
            wanted["time"] = 3
    table = select(frame, wanted, cells.source, cells.place)
    table = replace(table, needs_time=options.wanted.get("time") is not None, borrowed=False)
    return table if cells.typed else _with_tidy_ids(table)


def wide_table(cells: Cells, options: Options) -> Table:
    """List the cells that are not blank, in a file with a row a user and a column an item."""
    frame, names = cells.frame, list(cells.frame.columns)
    user, first = options.wanted["user"], options.wanted["item"]
    if user is None and options.header is not False:
        user = (columns.candidates(names, "user") or [0])[0]
    given = {role: c for role, c in {"user": user, "item": first}.items() if c is not None}
    found = columns.find(names, given, cells.source)
    items = [n for n in range(found.get("item", 0), len(names)) if n != found.get("user")]

    text = frame.iloc[:, items].astype(str).fillna("")
    rows, cols = np.nonzero(text.apply(lambda column: column.str.strip() != "").to_numpy(bool))
    users = pd.Series(range(len(frame))) if user is None else frame.iloc[:, found["user"]]
    table = Table(
        {
            "user": users.take(rows).rename(None),
            "item": pd.Series(text.columns).take(cols),
            "rating": pd.Series(text.to_numpy()[rows, cols], dtype=str),
        },
        cells.source,
        lambda n: f"{cells.place(rows[n])}, column {show(text.columns[cols[n]])}",
    )
    return _with_tidy_ids(table)


def _with_tidy_ids(table: Table) -> Table:
    tidy = {
        role: _tidy_ids(table, role)
        for role in ("user", "item")
        if table.columns[role].dtype.kind != "i"
    }
    return replace(table, columns={**table.columns, **tidy})


def _tidy_ids(table: Table, role: str) -> pd.Series:
    """Undo what saving does to ids: stray spaces, split accents, and 12 written as 12.0."""
    codes, written = pd.factorize(table.columns[role], use_na_sentinel=False)
    text = pd.Index(written, dtype=str).fillna("").str.strip().str.normalize("NFC")
    if (rounded := text.str.fullmatch(r"\d[.,]\d+[eE]\+\d\d")).any():
        problem = "the id {} was rounded by a spreadsheet"
        table.refuse(role, rounded[codes], problem, "Export the ids again, formatted as text.")
    whole = ids.integers_if_all(text.str.replace(r"\.0+$", "", regex=True))
    merged, distinct = (whole if whole.dtype.kind == "i" else text).factorize()
    column = pd.Categorical.from_codes(merged[codes], distinct, validate=False)
    return pd.Series(column, name=table.columns[role].name)


def _refuse_unclear_order(cells: Cells, options: Options) -> None:
    """With no header the order is user, item, rating, time, unless the cells say otherwise."""
    head = cells.frame.head(20).astype(str)
    width = max((n + 1 for n in head if (head[n].str.strip() != "").any()), default=0)
    if width > 4 and options.wanted.get("rating", 0) is None:
        raise DataError(
            f"{cells.source} has {width} columns and no header.",
            "Pass {user}, {item} and {rating} with positions counted from 0, or {layout:'wide'} "
            "if each column is an item.",
        )
    if (
        width > 1
        and options.wanted["user"] is None
        and head[0].str.fullmatch(r"B[0-9A-Z]{9}|\d{9}[\dX]").all()
        and head[1].str.fullmatch(r"A[0-9A-Z]{9,}").all()
    ):
        raise DataError(
            f"{cells.source}, {cells.place(0)}: this looks like Amazon's, with the item first.",
            "Pass {user:1}, {item:0}; or {user:0}, {item:1} if it is not.",
        )
