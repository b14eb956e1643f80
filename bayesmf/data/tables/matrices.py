"""Matrices with a row for each user and a column for each item, as tables of ratings."""

from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.tables import numbers
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError, show

MOST_EMPTY = 100_000
"""A sparse matrix with more rows or columns than this, and than entries, is indexed by raw ids."""


def sparse_table(matrix: Any, users: Any, items: Any) -> Table:
    """List the stored entries of a SciPy sparse matrix, zeros included."""
    if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
        raise DataError("Expected a 2-D SciPy sparse matrix. For an array use from_dense.")
    entries = matrix.tocoo()
    whole = max(matrix.shape) <= max(entries.nnz, MOST_EMPTY)
    return _table(entries.coords, entries.data, matrix.shape, (users, items), whole)


def dense_table(
    matrix: Any, users: Any, items: Any = None, *, numbered: bool = False
) -> tuple[Table, np.ndarray]:
    """List the entries that are not gaps, and the row of each. ``numbered`` ignores an index."""
    if isinstance(matrix, pd.DataFrame):
        users = _given(matrix.index) if users is None and not numbered else users
        items = _given(matrix.columns) if items is None else items
    cells = np.asarray(matrix)
    if cells.ndim != 2:
        raise DataError("Expected a 2-D array or a DataFrame. For a sparse matrix use from_sparse.")
    absent = pd.isna(cells) | np.ma.getmask(matrix if np.ma.isMaskedArray(matrix) else cells)
    at = np.nonzero(~absent)
    values = cells[at]
    if values.dtype.kind in "OU":
        codes, distinct = pd.factorize(values)
        rated = np.array([not numbers.is_gap(str(text)) for text in distinct], bool)[codes]
        at = tuple(positions[rated] for positions in at)
        values = pd.Categorical.from_codes(codes[rated], pd.Index(distinct, dtype=object))
    return _table(at, values, cells.shape, (users, items), whole=True), at[0]


def _given(labels: pd.Index) -> pd.Index | None:
    """Return a table's labels, unless pandas made them up."""
    counted = isinstance(labels, pd.RangeIndex) and (labels.start, labels.step) == (0, 1)
    return None if counted and labels.name is None else labels


def _table(at: Any, values: Any, shape: Any, labels: tuple[Any, Any], whole: bool) -> Table:
    user, item = (
        _label(at[axis], labels[axis], shape[axis], option, whole)
        for axis, option in enumerate(("users", "items"))
    )
    return Table(
        {"user": user, "item": item, "rating": pd.Series(values)},
        "The matrix",
        lambda n: f"row {show(user.iloc[n])}, column {show(item.iloc[n])}",
        whole=whole,
        numbered=tuple(
            x for x, y in zip(("user", "item"), labels, strict=True) if whole and y is None
        ),
    )


def _label(positions: np.ndarray, labels: Any, size: int, option: str, whole: bool) -> pd.Series:
    labels = range(size) if labels is None else labels
    if len(labels) != size:
        raise DataError(f"{option}= has {len(labels):,} ids, but the matrix has {size:,} {option}.")
    if isinstance(labels, range) and not whole:
        return pd.Series(labels.start + labels.step * positions.astype(np.int64))
    named = [None if isinstance(x, str) and not x.strip() else x for x in labels]
    codes, distinct = pd.factorize(pd.Series(named, dtype=object))
    return pd.Series(pd.Categorical.from_codes(codes[positions], distinct))
