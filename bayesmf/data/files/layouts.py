"""From a file's cells to columns by role, for a row a rating (long) or a row a user (wide)."""

import re
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns, matrices
from bayesmf.data.tables.table import Table, select, show
from bayesmf.errors import DataError, DataWarning, warn

_SCIENTIFIC = r"-?\d([.,]\d+)?[eE]\+\d\d"


def long_table(cells: Cells, options: Options) -> Table:
    """Pick the columns of a file with a row for each rating or pair."""
    frame, wanted = cells.frame, dict(options.wanted)
    if list(frame.columns) == list(range(frame.shape[1])) and "rating" in wanted:
        _check_order(cells, options)
        taken = map(str, [*wanted.values(), *options.covariates])
        if frame.shape[1] > 3 and wanted["time"] is None and "3" not in taken:
            wanted["time"] = 3
    try:
        table = select(
            frame, wanted, cells.source, cells.place, options.context, options.categories
        )
    except DataError as error:
        alone = " If the ratings are one user's, name that user with {as_user}."
        lacks_user = error.options[:1] == ["user"] and "layout" in error.options
        raise DataError(error.cause, error.cure + alone * lacks_user) from None
    needs_time = options.wanted.get("time") is not None
    return replace(
        table, needs_time=needs_time, borrowed=False, whole=cells.whole, typed=cells.typed
    )


def wide_table(cells: Cells, options: Options) -> Table:
    """List the cells that are not gaps, in a file with a row a user and a column an item."""
    frame, names, given = cells.frame, list(cells.frame.columns), dict(options.wanted)
    if given.get("user", 0) is None and options.header is not False:
        given["user"] = _user_column(cells)
    found = columns.find(names, {k: c for k, c in given.items() if c is not None}, cells.source)
    user, rest = found.get("user"), range(found.get("item", 0), len(names))
    items = [n for n in rest if n != user and names[n] not in cells.labels]
    if options.items is not None:
        items = columns.find_all(names, options.items, "item", cells.source)
    users = None if user is None else frame.iloc[:, user]
    table, rows = matrices.dense_table(frame.iloc[:, items], users, numbered=True)
    return replace(
        table,
        source=cells.source,
        typed=cells.typed,
        place=lambda n: f"{cells.place(rows[n])}, column {show(table.columns['item'].iloc[n])}",
        wrong_column="pass {item} with the items' columns, or the first of them",
    )


def with_tidy_ids(table: Table) -> Table:
    """Undo what saving does to ids: stray spaces, split accents, and 12 as 12.0 or 1.2e+01."""
    roles = [x for x in ("user", "item", "id") if x in table.columns and not table.typed]
    roles = [role for role in roles if table.columns[role].dtype.kind != "i"]
    return replace(table, columns={**table.columns, **{x: _tidy_ids(table, x) for x in roles}})


def _tidy_ids(table: Table, role: str) -> pd.Series:
    codes, written = table.distinct(role)
    text = pd.Index(written, dtype=str).str.strip().str.normalize("NFC")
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


def _user_column(cells: Cells) -> int | None:
    """Return a named pandas index, a column with a usual name, or what best labels the rows."""
    names, first = list(cells.frame.columns), cells.frame.iloc[:, 0]
    named = [names.index(label) for label in cells.labels if not label.startswith("__")]
    if usual := named or columns.candidates(names, "user"):
        return usual[0]
    if not cells.typed or first.dtype.kind not in "iuf":
        return 0
    if cells.labels and list(cells.frame[cells.labels[0]]) != list(range(len(first))):
        return names.index(cells.labels[0])
    return 0 if first.dtype.kind != "f" and first.is_unique and names[0] != "0" else None


def _check_order(cells: Cells, options: Options) -> None:
    """With no header the order is user, item, rating, time, unless the cells say otherwise."""
    head = cells.frame.head(20).astype(str).to_numpy(object)
    width = (
        np.flatnonzero((np.strings.strip(head.astype("T")) != "").any(axis=0)).max(initial=0) + 1
    )
    cure = "Pass {user}, {item} and {rating} with positions counted from 0"
    if width > 4 + len(options.covariates) and options.wanted["rating"] is None:
        cause = f"{cells.source} has {width} columns, and none has a usual name."
        raise DataError(cause, cure + ", or {layout:'wide'} if each column is an item.")
    if width < 4 or options.wanted.get("user", 0) is not None:
        return
    numbers = [str(n) for n in range(len(head) + 1)]
    counted = len(head) > 2 and list(head[:, 0]) in (numbers[:-1], numbers[1:])
    # In a shuffled table's index the sign is a fourth column with fewer values than the third.
    distinct = cells.frame.head(1000).nunique()
    shifted = len(head) == 20 and distinct[3] < distinct[2] and all(map(str.isdecimal, head[:, 0]))
    if (counted or shifted) and cells.frame[0].head(1000).is_unique and cells.frame[0].is_unique:
        cause = f"every user has one rating, and they are {head[0, 0]} to {cells.frame[0].iloc[-1]}"
        warn(f"{cells.source}: {cause}, like row numbers.", DataWarning, cure + ".")
