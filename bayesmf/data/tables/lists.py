"""Columns with a list in each cell: tags, words and embeddings. None is a gap."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesmf.data.tables import numbers

_ELEMENT = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


def stored(column: pd.Series) -> list[Any] | None:
    """Return the cells as lists, if they are lists or were written as ``[a, b]``."""
    if column.dtype == object and any(map(pd.api.types.is_list_like, column)):
        return [list(x) if pd.api.types.is_list_like(x) else None for x in column]
    cells = text(column)
    if not cells.any() or not cells.str.fullmatch(r"(?s)(\[.*\])?").all():
        return None
    return [list(map("".join, _ELEMENT.findall(x[1:-1]))) if x else None for x in cells]


def vectors(lists: list[Any]) -> list[Any] | None:
    """Return lists of numbers as arrays, unless they are whole numbers of uneven length."""
    try:
        arrays = [np.array(x, float) if x else None for x in lists]
    except (TypeError, ValueError):
        return None
    given = [x for x in arrays if x is not None]
    uneven = len({x.shape for x in given}) != 1
    return None if uneven and all((x == x.round()).all() for x in given) else arrays


def tags(column: pd.Series) -> list[Any]:
    """Split at ``|``, or in a column that has none, at semicolons and commas."""
    if (lists := stored(column)) is None:
        cells = text(column)
        marks = r"\|" if cells.str.contains("|", regex=False).any() else "[,;]"
        lists = [None if numbers.is_gap(x) else re.split(marks, x) for x in cells]
    labels = (x and (str(tag).strip() for tag in x if tag is not None) for x in lists)
    return [None if x is None else list(dict.fromkeys(filter(None, x))) for x in labels]


def words(column: pd.Series) -> list[Any]:
    """Return the runs of letters and digits, in lower case."""
    # Unlike Python's, Arrow's patterns can keep a script's vowel marks inside its words.
    runs = pc.split_pattern_regex(pa.array(text(column).str.lower()), r"[^\pL\pM\pN]+")
    return [list(filter(None, x)) or None for x in runs.to_pylist()]


def text(column: pd.Series) -> pd.Series:
    """Return each cell as text, which is empty for a gap."""
    return column.astype(str).fillna("").str.strip().str.normalize("NFC")
