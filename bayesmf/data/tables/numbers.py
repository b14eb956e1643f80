"""Numbers written as text."""

import re
import unicodedata
from itertools import permutations
from typing import Literal

import numpy as np
import pandas as pd

from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError
from bayesmf.runtime import options

type DecimalMark = Literal[".", ","] | None
type Marker = float | str | None

GAPS = {"", "nan", "nat", "na", "n/a", "#n/a", "<na>", "null"}
UNKNOWN = GAPS | {"?", "-", ".", "none", "unknown", r"\n"}
"""These are gaps too, in a feature or a time where all else is numbers or dates."""


def is_number(text: str) -> bool:
    """Tell whether this is a finite number, with either decimal mark."""
    return bool(np.isfinite(_float(text.replace(",", "."))))


def is_numeral(text: str) -> bool:
    """Like `is_number`, but it may be infinite, or have marks between its thousands."""
    plain = _float(text.replace(",", "."))
    return not np.isnan(plain) or _grouped(text, ",") or _grouped(text, ".")


def is_gap(text: str) -> bool:
    """Tell whether this is how a program writes an empty cell of a matrix."""
    return text.strip().lower() in GAPS


def parse(table: Table, decimal: DecimalMark, role: str = "rating") -> np.ndarray:
    """Return a column as floats, with NaN for what is not a number."""
    options.choice("decimal", decimal, (None, ".", ","))
    column = table.columns[role]
    if column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) == "boolean":
        return column.to_numpy(np.float64, na_value=np.nan, copy=table.borrowed)
    if column.dtype == "category":
        codes, distinct = column.array.codes, column.array.categories
    else:
        codes, distinct = pd.factorize(column.astype(str))
    texts = [*(str(text).strip() for text in distinct), ""]  # the last is for the code -1
    if decimal is None and any("," in text or text.count(".") > 1 for text in texts):
        shown = {_decimal_mark(text) for text in texts} - {None}
        if len(shown) == 1:
            decimal = shown.pop()
        elif (
            unclear := np.array([_grouped(t, ",") or _grouped(t, ".") for t in texts])[codes]
        ).any():
            cause = table.locate(role, unclear, "the mark in {} could mark decimals or thousands")
            raise DataError(cause, "Pass {decimal:'.'} or {decimal:','}.")
    if decimal is not None:
        mark = "," if decimal == "." else "."
        texts = [t.replace(mark, "") if _grouped(t, mark) else t for t in texts]
    return np.array([_float(text.replace(",", ".")) for text in texts])[codes]


def marked(table: Table, marker: Marker, decimal: DecimalMark) -> np.ndarray:
    """Tell which rows have a marker in place of their rating. NA, NaN and "" are one marker."""
    if is_number(text := "" if marker is pd.NA else str(marker).strip()):
        return parse(table, decimal) == _float(text.replace(",", "."))
    codes, distinct = pd.factorize(table.columns["rating"], use_na_sentinel=False)
    written = pd.Index(distinct).astype(str).fillna("").str.strip()
    return written.isin(["", "nan", "NaN"] if text.lower() in ("", "nan") else [text])[codes]


def without(table: Table, marker: Marker, decimal: DecimalMark = None) -> Table:
    """Leave out the rows that are `marked`."""
    return table if marker is None else table.take(~marked(table, marker, decimal))


def _decimal_mark(text: str) -> DecimalMark:
    """Return the mark that a number shows, as 3,5 and 1.234,5 and 1.234.567 show the comma."""
    marks: tuple[Literal[".", ","], ...] = (".", ",")
    for mark, other in permutations(marks):
        if text.count(other) > 1 or (mark in text and not _grouped(text, mark)):
            return mark if is_numeral(text) else None
    return None


def _grouped(text: str, mark: str) -> bool:
    groups = rf"[1-9]\d?\d?(\{mark}\d\d\d?)*\{mark}\d{{3}}"  # India writes 1,75,000
    return bool(re.fullmatch(rf"[-+]?{groups}([^\d{mark}]\d+)?", text))


def _float(text: str) -> float:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))", "", text)  # between thousands
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        return np.nan
