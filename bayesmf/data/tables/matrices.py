"""Matrices with a row for each user and a column for each item, as tables of ratings."""

from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.tables.table import Table, show
from bayesmf.errors import DataError


def sparse_table(matrix: Any, users: Any, items: Any, source: str = "The matrix") -> Table:
    """List the stored entries of a SciPy sparse matrix, zeros included."""
    if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
        raise DataError("Expected a 2-D SciPy sparse matrix. For an array use from_dense.")
    entries = matrix.tocoo()
    return _table(entries.row, entries.col, entries.data, matrix.shape, users, items, source)


def dense_table(matrix: Any, users: Any, items: Any, missing: float | None) -> Table:
    """List the entries of an array or a DataFrame that are not missing."""
    if isinstance(matrix, pd.DataFrame):
        users = matrix.index if users is None else users
        items = matrix.columns if items is None else items
    cells = np.asarray(matrix)
    if cells.ndim != 2:
        raise DataError("Expected a 2-D array or a DataFrame. For a sparse matrix use from_sparse.")
    absent = pd.isna(cells) | np.ma.getmask(matrix if np.ma.isMaskedArray(matrix) else cells)
    rows, cols = np.nonzero(~absent)
    if missing is not None:
        rated = cells[rows, cols] != missing
        rows, cols = rows[rated], cols[rated]
    return _table(rows, cols, cells[rows, cols], cells.shape, users, items, "The matrix")


def _table(
    rows: np.ndarray,
    cols: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, ...],
    users: Any,
    items: Any,
    source: str,
) -> Table:
    user, item = _label(rows, users, shape[0], "users"), _label(cols, items, shape[1], "items")
    return Table(
        {"user": user, "item": item, "rating": pd.Series(values)},
        source,
        lambda n: f"row {show(user.iloc[n])}, column {show(item.iloc[n])}",
    )


def _label(positions: np.ndarray, labels: Any, size: int, option: str) -> pd.Series:
    if labels is None:
        return pd.Series(positions)
    if len(labels) != size:
        raise DataError(f"{option}= has {len(labels):,} ids, but the matrix has {size:,} {option}.")
    return pd.Series(list(labels), dtype=object).take(positions)
