"""Columns that describe a rating, a user or an item, as numbers or as labels."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.tables import lists, numbers
from bayesmf.data.tables.numbers import DecimalMark
from bayesmf.data.tables.table import Table, native
from bayesmf.errors import DataError, DataWarning, show, warn


def context(table: Table, decimal: DecimalMark = None) -> dict[str, np.ndarray]:
    """Return the covariates of each rating or pair."""
    for name, category in table.context.items():
        if not category and native(table.columns[name]).dtype.kind in "Mm":
            cause = f"{table.source}: the context {name!r} holds times, and not numbers or labels."
            raise DataError(cause, "Pass it as {time}, or derive a column such as the weekday.")
    return {x: parse(table, x, category=y, decimal=decimal) for x, y in table.context.items()}


def parse(table: Table, role: str, *, category: bool, decimal: DecimalMark = None) -> np.ndarray:
    """Return floats with NaN for a gap, or else text with None for a gap."""
    column = table.columns[role]
    bare = replace(table, columns={role: (native if table.typed else _as_numerals)(column)})
    if not category and _holds_numbers(bare, role):
        values = np.array(numbers.parse(bare, decimal, role))
        if np.isinf(values).any():
            table.refuse(role, np.isinf(values), "{} is not finite", "Correct or empty the cell.")
        return values
    try:
        codes, labels = ids.encode(column)
    except (TypeError, NotImplementedError, DataError):
        cause = f"{table.source}: column {column.name!r} must hold one number or label in a cell."
        raise DataError(cause) from None
    if not table.typed:
        labels = labels.astype(str).str.strip().str.normalize("NFC")
        labels = labels.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # pandas, beside a gap
        if not category:
            _warn_of_twins(table, role, labels.unique())
    return np.array([str(x) if str(x).strip() else None for x in labels] + [None], object)[codes]


def _warn_of_twins(table: Table, role: str, labels: pd.Index) -> None:
    """Among a few labels, two that differ only in case or a full stop are likely one."""
    plain = labels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if len(labels) <= 100 and plain.has_duplicates:
        one, other = map(show, labels[plain == plain[plain.duplicated()][0]][:2])
        where = f"{table.source}, column {table.columns[role].name!r}"
        cure = "Spell them alike, or name the column in {categories}."
        warn(f"{where}: {one} and {other} are read as two labels.", DataWarning, cure)


def _as_numerals(column: pd.Series) -> pd.Series:
    """Return bare numbers for true and false, or for cells with one unit, as in 45% or $3.50."""
    if column.dtype.kind != "O":
        return column
    text = lists.text(column)
    distinct = text[text != ""].drop_duplicates()
    if distinct.str.lower().isin(["true", "false"]).all():
        return text.str.lower().replace({"true": "1", "false": "0"})
    units = distinct.str.replace(r"\d([\d.,]*\d)?", "0", n=1, regex=True).unique()
    if len(units) != 1 or not re.fullmatch(r"[$€£] ?0|0( ?[%€]| [^\W\d]+)", units[0]):
        return column
    return text.str.replace(r"^\D+|\D+$", "", regex=True)


def _holds_numbers(table: Table, role: str) -> bool:
    column = table.columns[role]
    if column.dtype.kind in "biuf" or table.typed:
        return column.dtype.kind in "biuf"
    codes, distinct = pd.factorize(column)
    text = pd.Index(distinct).astype(str).str.strip()
    gap = text.str.lower().isin(numbers.UNKNOWN)
    word = ~gap & ~np.array([numbers.is_numeral(x) for x in text], bool)
    if text.str.fullmatch(r"0\d+").any():  # a code, such as a postcode
        return False
    if word.any() and 2 * word.sum() < (~gap).sum():
        problem = "{} is not a number, so the whole column is read as labels"
        cause = table.locate(role, np.append(word, False)[codes], problem)
        warn(cause, DataWarning, "Correct it, or name the column in {categories}.")
    return not word.any()
