"""The user's own ids, and their positions.

An index of ids is int64 or str. Two ids are the same when they are written the same, with whole
numbers written as integers: ``1``, ``1.0`` and ``"1"`` are one id, and ``"007"`` is not ``7``.
"""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.errors import DataError

_INTEGER = r"0|-?[1-9][0-9]{0,18}"


def encode(values: Any) -> tuple[np.ndarray, pd.Index]:
    """Return each value's position (int32, -1 if it is missing) and the sorted distinct ids."""
    if isinstance(values, pd.Series) and values.dtype == np.int64 and len(values):
        numbers = values.to_numpy()
        if numbers.min() >= 0 and numbers.max() < len(numbers):  # a look-up table beats hashing
            used = np.zeros(numbers.max() + 1, dtype=bool)
            used[numbers] = True
            return (used.cumsum(dtype=np.int32) - 1)[numbers], pd.Index(np.flatnonzero(used))
    codes, distinct = _factorize(values)
    positions, index = distinct.factorize(sort=True)
    return _gather(positions, codes), index


def encode_in_order(codes: np.ndarray, labels: Any) -> tuple[np.ndarray, pd.Index]:
    """Like `encode` of ``labels[codes]``, but every label is kept, and so is their order."""
    label_codes, distinct = _factorize(labels)
    positions, index = distinct.factorize()
    return _gather(_gather(positions, label_codes), codes), index


def locate(index: pd.Index, values: Any) -> np.ndarray:
    """Return each value's position in ``index`` (int32), or -1 where it is unknown."""
    codes, distinct = _factorize(values)
    if index.dtype.kind == distinct.dtype.kind == "i":
        return _gather(index.get_indexer(distinct), codes)
    integers, index, distinct = distinct.dtype.kind == "i", index.astype(str), distinct.astype(str)
    positions = index.get_indexer(distinct)
    # The readers join accents to their letters, which the caller's own text may not do.
    unknown = positions < 0
    if integers and unknown.any():
        _check_zeros(index, distinct[unknown])
    positions[unknown] = index.get_indexer(distinct[unknown].str.normalize("NFC"))
    return _gather(positions, codes)


def extend(index: pd.Index, values: Any) -> pd.Index:
    """Return the ids of ``index`` at their old positions, then the new ones, sorted."""
    _, distinct = encode(values)
    new = distinct[locate(index, distinct) < 0]
    if index.dtype.kind == "i":
        new = integers_if_all(new)
    if not (index.dtype.kind == new.dtype.kind == "i"):
        index, new = index.astype(str), new.astype(str)
    return index.append(new.sort_values().rename(index.name))


def integers_if_all(index: pd.Index) -> pd.Index:
    """Return the ids as int64 if that changes how none of them is written."""
    if index.dtype.kind == "i" or not index.str.fullmatch(_INTEGER).all():
        return index
    try:
        return index.astype(np.int64)
    except (OverflowError, ValueError):
        return index


def _check_zeros(index: pd.Index, strangers: pd.Index) -> None:
    """Refuse unknown integers that are known ids but for their leading zeros."""
    padded = index[index.str.startswith("0")]
    if len(twins := padded[padded.str.lstrip("0").isin(strangers)]):
        raise DataError(
            f"The id {twins[0].lstrip('0')} seems to be {twins[0]!r} without its leading zeros "
            f"({len(twins):,} such ids in all). Read the ids as text, as bayesmf's readers and "
            "pandas.read_csv(dtype=str) do."
        )


def _factorize(values: Any) -> tuple[np.ndarray, pd.Index]:
    """Factorize first, so that the slow work is done once an id and not once a row."""
    if not isinstance(values, pd.Series | pd.Index | np.ndarray):
        # As objects, since NumPy would round a long integer that stands beside a float.
        values = pd.Series(list(values), dtype=object)
    codes, distinct = pd.factorize(values)
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.astype(distinct.categories.dtype)
    return codes, _canonical(pd.Index(distinct))


def _canonical(distinct: pd.Index) -> pd.Index:
    if distinct.dtype.kind == "i" or distinct.empty:
        return distinct.astype(np.int64)
    if distinct.inferred_type == "string":
        return distinct.astype(str)
    written = pd.Index([_write(value) for value in distinct.to_numpy()], dtype=str)
    return written if any(isinstance(v, str) for v in distinct) else integers_if_all(written)


def _write(value: Any) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        if np.spacing(np.abs(value)) > 1:
            raise DataError(
                f"The id {value} is a float too long to have kept its last digits. "
                "Load the ids as integers or as text."
            )
        return str(int(value))
    if isinstance(value, Decimal) and value == value.to_integral_value():
        return f"{value:.0f}"
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _gather(positions: np.ndarray, codes: np.ndarray) -> np.ndarray:
    # The code -1 of a missing value picks the appended -1.
    return np.append(positions, -1).astype(np.int32)[codes]


def pair_keys(user_index: np.ndarray, item_index: np.ndarray) -> np.ndarray:
    """Return one integer for each pair, equal only for equal pairs."""
    keys = np.left_shift(user_index, 32, dtype=np.int64)
    keys |= item_index
    return keys


def ends_in_totals(labels: pd.Index) -> bool:
    """Tell whether the last label is one that a spreadsheet gives its row of totals."""
    names = "total", "totals", "grand total", "sum", "average"
    return len(labels) > 2 and str(labels[-1]).strip().casefold() in names
