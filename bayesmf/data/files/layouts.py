"""From a file's cells to columns by role, for a row a rating (long) or a row a user (wide)."""

import re
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options
from bayesmf.data.tables import columns, lists, matrices, times
from bayesmf.data.tables.table import Table, select
from bayesmf.errors import DataError, DataWarning, show, warn

_SCIENTIFIC = r"-?\d([.,]\d+)?[eE]\+\d\d"
_OUTCOME = r"^(is|was|has|n|num)?(click|purchase|bought|like|watched|play|conver|label$|target$)"
_NO = {"0", "-1", "false", "no"}
_FAILED = ["#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"]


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
    return replace(table, borrowed=False, whole=cells.whole, typed=cells.typed)


def check_all_chosen(cells: Cells, table: Table) -> None:
    """Refuse a log of what was shown, whose rows would all be learned as clicks."""
    names = list(cells.frame.columns)
    used = [column.name for column in table.columns.values()]
    timed = columns.candidates(names, "time")
    others = [
        n for n, x in enumerate(names) if x not in (*used, *cells.labels, "") and n not in timed
    ]
    for n in others:
        named = re.search(_OUTCOME, columns.simplify(names[n]))
        if named or len(others) == 1:
            held = set(lists.text(cells.frame.iloc[:, n].drop_duplicates().astype(str)).str.lower())
            held = {x.removesuffix(".0") for x in held}
            if held & _NO and (named or held - _NO - {""} in ({"1"}, {"true"}, {"yes"})):
                raise DataError(
                    f"{cells.source}: column {show(names[n])} seems to mark rows that were shown "
                    "and not chosen, which would be taken for choices.",
                    "Read it as ratings with {rating}, or keep only the chosen rows. For that, or "
                    "if it means something else, read_pairs(context=) reads the column too.",
                )


def wide_table(cells: Cells, options: Options) -> Table:
    """List the cells that are not gaps, in a file with a row a user and a column an item."""
    frame, names, given = cells.frame, list(cells.frame.columns), dict(options.wanted)
    if given.get("user", 0) is None and options.header is not False:
        given["user"] = _user_column(cells)
    found = columns.find(names, {k: c for k, c in given.items() if c is not None}, cells.source)
    user = found.get("user")
    rest = range(found.get("item", 0 if user is None else cells.margin), len(names))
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
    """Undo what saving does to ids: stray spaces, split accents, and 12 as 12.0 or 1.2e+01.

    A spreadsheet's error is refused in any column, since it would pass for an id or a label.
    """
    for role, column in table.columns.items():
        failed = [*_FAILED, "#N/A"] if role in ("user", "item", "id") else _FAILED
        if not table.typed and column.dtype.kind == "O" and (bad := column.isin(failed)).any():
            table.refuse(role, bad.to_numpy(), "{} is a formula's error", "Correct the cell.")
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
        return cells.margin
    if cells.labels and list(cells.frame[cells.labels[0]]) != list(range(len(first))):
        return names.index(cells.labels[0])
    return 0 if first.dtype.kind != "f" and first.is_unique and names[0] != "0" else None


def _in_order(cells: Cells, options: Options) -> dict[str, int]:
    """With no header the order is user, item, rating, time, but dates are the time anywhere."""
    wanted, head = options.wanted, cells.frame.head(1000)
    if "rating" in wanted:
        _check_order(cells, options)
    roles, places = [x for x in wanted if x != "time"], list(head.columns[cells.margin :])
    dated = next((n for n in places[: len(roles) + 1] if times.holds_dates(head[n])), None)
    if dated in places[: len(roles)] and all(wanted[role] is None for role in roles):
        if len(places) != len(roles) + 1:
            cause = f"{cells.source} has no header, and column {dated} holds dates."
            raise DataError(cause, "Pass {user} and {item} with positions counted from 0.")
        places.sort(key=lambda n: n == dated)
    found = dict(zip([*roles, "time"], places, strict=False))
    if dated is not None and all(wanted[x] is not None for x in roles if found.get(x) == dated):
        found["time"] = dated
    if (n := found.get("time")) is not None:
        text = "".join(lists.text(head[n]))
        is_words = n != dated and 4 * sum(map(str.isdigit, text)) <= len(text)  # such as a review
        if is_words or str(n) in map(str, [*wanted.values(), *options.covariates]):
            del found["time"]
    return {role: n for role, n in found.items() if wanted.get(role, "") is None}


def _check_order(cells: Cells, options: Options) -> None:
    """Notice too many columns for that order, or a first that only numbers the rows."""
    head = cells.frame.head(20).astype(str).to_numpy(object)
    width = (
        np.flatnonzero((np.strings.strip(head.astype("T")) != "").any(axis=0)).max(initial=0) + 1
    )
    cure = "Pass {user}, {item} and {rating} with positions counted from 0"
    if width - cells.margin > 4 + len(options.covariates) and options.wanted["rating"] is None:
        cause = f"{cells.source} has {width} columns, and none has a usual name."
        raise DataError(cause, cure + ", or {layout:'wide'} if each column is an item.")
    if width < 4 or cells.margin or options.wanted.get("user", 0) is not None:
        return
    counts = [str(n) for n in range(len(head) + 1)]
    counted = len(head) > 2 and list(head[:, 0]) in (counts[:-1], counts[1:])
    # In a shuffled table's index the sign is a fourth column with fewer values than the third.
    distinct = cells.frame.head(1000).nunique()
    shifted = len(head) == 20 and distinct[3] < distinct[2] and all(map(str.isdecimal, head[:, 0]))
    if (counted or shifted) and cells.frame[0].head(1000).is_unique and cells.frame[0].is_unique:
        cause = f"every user has one rating, and they are {head[0, 0]} to {cells.frame[0].iloc[-1]}"
        warn(f"{cells.source}: {cause}, like row numbers.", DataWarning, cure + ".")
