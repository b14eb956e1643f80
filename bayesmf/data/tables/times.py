"""When ratings were given, from numbers, dates or text. NaN and NaT are gaps."""

import re

import numpy as np
import pandas as pd

from bayesmf.data.tables import numbers
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError

_CURE = (
    "Write times as 2024-01-31 or as numbers, or pass {time} with another column or {time:False}."
)
_NUMBER = r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?"
_YEAR = r"\d{4}|\w[-/. ]\w+[-/., ]+\d\d(?:$|[ ,T])"
_DAY_AND_MONTH = r"^((?:\d+:[\d:]+ )?\D*)(\d\d?)([-/. ] ?)(\d\d?)([-/. ] ?\d\d(?:$|[^:].*))"
_ISO = r"\d{4}-\d\d-\d\d[ T][-+:.Z\d]+"
_MINUTES = r"^([^:]*[ T]\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(.*)"


def parse(table: Table, role: str = "time", cure: str = _CURE) -> np.ndarray:
    """Return the times as numbers, or as ``datetime64`` in UTC."""
    column = table.columns[role]
    if column.dtype.kind == "M":
        return _naive(pd.to_datetime(column, utc=True))
    if column.dtype.kind in "iuf":
        times = column.to_numpy(float if column.hasnans else None, copy=table.borrowed)
        bad = np.isinf(times)
    else:
        codes, text = _distinct(column)
        if 2 * text.str.fullmatch(_NUMBER).sum() < text.count():
            times = _dates(_month_first(table, role, codes, text, cure))[codes]
        else:
            times = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy()[codes]
        bad = text.notna().to_numpy()[codes] & ~np.isfinite(times)
    if bad.any():
        table.refuse(role, bad, "{} is not a time", cure)
    return times if table.typed else from_serials(times, column.name)


def holds_dates(column: pd.Series) -> bool:
    """Tell whether most of the distinct cells that are not gaps are dates, and no plain numbers."""
    if column.dtype.kind in "biuf":
        return False
    text = _distinct(column)[1].dropna().sort_values()
    text = text[:: len(text) // 200 + 1]
    return 2 * np.isfinite(_dates(text.mask(text.map(numbers.is_numeral)))).sum() > len(text)


def from_serials(values: np.ndarray, name: object) -> np.ndarray:
    """Return five-digit numbers in a column named as a date as the days that Excel means."""
    named = values.dtype.kind in "if" and re.search(r"(?<![A-Za-z])date|Date|\bDATE", str(name))
    if not (named and 10_000 <= (days := pd.Series(values)).min() <= days.max() < 100_000):
        return values
    return _naive(pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s"))


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = pd.Series(distinct).astype(str).str.strip()
    return codes, text.mask(text.str.lower().isin(numbers.UNKNOWN))


def _month_first(
    table: Table, role: str, codes: np.ndarray, text: pd.Series, cure: str
) -> pd.Series:
    """Let a day after the 12th settle the whole column. pandas would settle each cell alone."""
    both = text.where(text.str.fullmatch(_DAY_AND_MONTH))
    first, second = (_field(both, _DAY_AND_MONTH, n) for n in (2, 4))
    if (first > 12).any() and (second > 12).any():
        odd = min((first > 12)[codes], (second > 12)[codes], key=np.count_nonzero)
        problem = "{} has its day and month in another order than the others"
        raise DataError(table.locate(role, odd, problem), cure)
    if (first > 12).any():
        last = _field(both.str.replace(_DAY_AND_MONTH, r"\5", regex=True), r"^\D*(\d+).*", 1)
        if last.max() < 32 and len(np.unique(first)) < len(np.unique(last)):  # years vary least
            problem = "{} could have the year first"
            raise DataError(table.locate(role, (first > 12)[codes], problem), cure)
        return text.str.replace(_DAY_AND_MONTH, r"\1\4\3\2\5", regex=True)
    if (unclear := first != second).any() and not (second > 12).any():
        problem = "{} could have the day or the month first"
        raise DataError(table.locate(role, unclear[codes], problem), cure)
    return text


def _dates(text: pd.Series) -> np.ndarray:
    text = text.where(text.str.contains(_YEAR))  # pandas would supply a year for "9:05" or "now"
    text = text.str.replace(r" ?(?:UTC|GMT)([-+]|$)", r"\1", regex=True)  # it takes GMT+1 as -1
    # The parser is slow on all but ISO 8601, so it sees each distinct hour once.
    clocks = text.mask(text.str.fullmatch(_ISO))
    clocks = clocks.where(clocks.str.fullmatch(_MINUTES))
    hours = clocks.str.replace(_MINUTES, r"\1:00\4", regex=True).fillna(text)
    codes, distinct = pd.factorize(hours, use_na_sentinel=False)
    dates = pd.to_datetime(pd.Series(distinct), format="mixed", utc=True, errors="coerce")
    seconds = 60 * _field(clocks, _MINUTES, 2) + _field(clocks, _MINUTES, 3)
    return _naive(dates.where(dates.dt.year > 1500))[codes] + (1e6 * seconds).round().astype(int)


def _field(text: pd.Series, pattern: str, group: int) -> np.ndarray:
    """Return a group's number, or 0. This runs in Arrow, and ``extract`` in Python."""
    digits = text.str.replace(pattern, rf"0\{group}", regex=True).fillna("0")
    return digits.astype("float64[pyarrow]").to_numpy(float)


def _naive(dates: pd.Series) -> np.ndarray:
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)
