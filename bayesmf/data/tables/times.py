"""When ratings were given, from numbers, dates or text."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError

_CURE = "Write times as numbers or as 2024-01-31, or leave out {time}."


def parse(table: Table) -> np.ndarray:
    """Return the times as numbers, or as ``datetime64`` in UTC."""
    column = table.columns["time"]
    if column.dtype.kind in "iuf":
        times = column.to_numpy(copy=table.borrowed)
    elif column.dtype.kind == "M":
        times = _dates(column, None)
    else:
        times = _from_text(table, column.astype(str).fillna(""))
    if (bad := pd.isna(times)).any():
        table.refuse("time", bad, "{} is not a time", _CURE)
    return times


def _from_text(table: Table, text: pd.Series) -> np.ndarray:
    first = next(iter(text), "").strip()
    codes, distinct = pd.factorize(text)
    distinct = pd.Series(distinct).str.strip()
    if pd.notna(pd.to_numeric(first or None, errors="coerce")):
        return pd.to_numeric(distinct, errors="coerce").to_numpy()[codes]
    if first[:4].isdecimal():
        return _dates(distinct, "ISO8601")[codes]
    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(first, dayfirst=day) or "ISO8601" for day in (True, False)}
    best, *others = sorted((_dates(distinct, f) for f in forms), key=lambda t: pd.isna(t).sum())
    if others and not pd.isna(others[0]).any() and (differ := best != others[0]).any():
        problem = "{} could have the day or the month first"
        raise DataError(table.locate("time", differ[codes], problem), _CURE)
    return best[codes]


def _dates(column: pd.Series, form: str | None) -> np.ndarray:
    dates = pd.to_datetime(column, format=form, utc=True, errors="coerce")
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)
