"""From a table's raw columns to checked arrays: ids, ratings, context and times."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from itertools import permutations
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import pandas as pd

from bayesmf.data import ids, levels
from bayesmf.data.levels import MAX_MAGNITUDE, Scale
from bayesmf.data.table import (
    GAPS,
    DecimalMark,
    Table,
    as_text,
    candidates,
    is_gap,
    native,
    simplify,
)
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.runtime import options, threads

type Duplicates = Literal["error", "first", "last", "mean"]
type Marker = float | str | None

DUPLICATES = ("error", "first", "last", "mean")
MAX_RATINGS = 2**31 - 1  # positions are int32
_OUTCOME = r"^(is|was|has|n|num)?(click|purchase|bought|like|watched|play|conver|label$|target$)"
_NO = {"0", "-1", "false", "no"}
_UNKNOWN = GAPS | {"?", "-", ".", "none", "unknown", r"\n"}
"""These are gaps too, in a feature or a time where all else is numbers or dates."""


def check(table: Table, scale: Scale | None, duplicates: Duplicates) -> dict[str, Any]:
    """Return the attributes of the `Ratings` that a table holds. Pairs alone may repeat."""
    options.choice("duplicates", duplicates, DUPLICATES)
    if alone := "rating" not in table.columns:
        table = table.assign(rating=pd.Series(1, table.columns["user"].index))
    if (count := len(table.columns["rating"])) == 0:
        raise DataError(f"{table.source} holds no {'pairs' if alone else 'ratings'}.")
    check_size(count, table.source)
    (user_index, users), (item_index, items) = threads.in_parallel(
        partial(id_column, table), ("user", "item"), worthwhile=count > 10**6
    )
    steps: list[Callable[[], Any]] = [
        partial(rating_column, table),
        partial(any_repeat, user_index, item_index),
    ]
    values, repeated = threads.call_all(steps, worthwhile=count > 10**6)
    found, scale = scale is None, levels.scale_of(table, values, scale)
    when = time_column(table) if "time" in table.columns else None
    repeated = repeated and not alone
    rows, settled = settle(table, user_index, item_index, values, duplicates, repeated=repeated)
    weights = (
        weight_column(table) if "weight" in table.columns.keys() - table.context.keys() else None
    )
    if weights is not None and repeated and duplicates == "mean":
        keys = ids.pair_keys(user_index, item_index)
        sums = pd.DataFrame({0: weights, 1: weights * values}).groupby(keys).transform("sum")
        weights, settled = sums[0].to_numpy(), (sums[1] / sums[0]).to_numpy()[rows].clip(*scale)
    if found:
        levels.warn_of_outliers(table, values, scale)
    return {
        "users": users,
        "items": items,
        "user_index": user_index[rows],
        "item_index": item_index[rows],
        "values": settled,
        "_bounds": levels.bounds_of(values, scale) if found else None,
        "scale": (1.0, 1.0) if alone else scale,
        "times": None if when is None or pd.isna(when[rows]).all() else when[rows],
        "weights": None if weights is None else weights[rows],
        "context": {name: x[rows] for name, x in context_columns(table).items()},
        "source_columns": {
            role: column.name
            for role, column in table.columns.items()
            if column.name is not None and role not in table.context
        },
        "_numbering": dict.fromkeys(table.numbered, uuid4().int),
    }


def check_size(count: int, source: str) -> None:
    """Refuse more ratings than can be indexed."""
    if count > MAX_RATINGS:
        raise DataError(f"{source} has {count:,} ratings; the limit is {MAX_RATINGS:,}.")


def id_column(table: Table, role: str) -> tuple[np.ndarray, pd.Index]:
    """Encode a column of ids, none of which may be empty."""
    try:
        if table.whole:  # a matrix keeps its own order
            positions, index = ids.encode_in_order(*table.distinct(role))
        else:
            positions, index = ids.encode(table.columns[role])
    except (TypeError, NotImplementedError, DataError) as error:
        raise DataError(f"{table.source}: the {role} column cannot be used. {error}") from None
    empty, cure = positions < 0, "Correct or remove the row."
    if index.dtype.kind != "i":
        empty |= (index.str.strip() == "")[positions]
        if (binary := index.str.contains("\0", regex=False)).any() and binary[positions].any():
            table.refuse(role, binary[positions], "the id {} holds a NUL character", cure)
    if empty.any():
        table.refuse(role, empty, f"the {role} is empty", cure)
    return positions, index


def pairs(table: Table) -> pd.DataFrame:
    """Return the columns user and item, with the ids as `Ratings` would hold them."""
    encoded = {role: id_column(table, role) for role in ("user", "item")}
    return pd.DataFrame({role: index[positions] for role, (positions, index) in encoded.items()})


def all_chosen(frame: pd.DataFrame, table: Table, labels: Iterable[Any] = ()) -> None:
    """Refuse a log of what was shown, whose rows would all be learned as clicks."""
    names = list(frame.columns)
    used = {"", *labels, *(column.name for column in table.columns.values())}
    timed = candidates(names, "time")
    others = [n for n, name in enumerate(names) if name not in used and n not in timed]
    for n in others:
        named = re.search(_OUTCOME, simplify(names[n]))
        if named or len(others) == 1:
            distinct = as_text(frame.iloc[:, n].drop_duplicates())
            held = set(distinct.str.lower().str.removesuffix(".0"))
            if held & _NO and (named or held - _NO - {""} in ({"1"}, {"true"}, {"yes"})):
                raise DataError(
                    f"{table.source}: column {show(names[n])} seems to mark rows that were shown "
                    "and not chosen, which would be taken for choices.",
                    "Read it as ratings with {rating}, or keep only the chosen rows. For that, or "
                    "if it means something else, read_pairs(context=) reads the column too.",
                )


def settle(
    table: Table,
    users: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    duplicates: Duplicates,
    *,
    repeated: bool,
) -> tuple[slice | np.ndarray, np.ndarray]:
    """Return the rows to keep, one for each pair, and their values. See `any_repeat`."""
    if not repeated:
        return slice(None), values
    keys = ids.pair_keys(users, items)
    repeats = pd.Index(keys).duplicated(keep="last" if duplicates == "last" else "first")
    if duplicates == "error":
        again = int(repeats.argmax())
        first = int((keys == keys[again]).argmax())
        user, item = (show(table.columns[role].iloc[again]) for role in ("user", "item"))
        places = [table.place(table.origins(row)) for row in (first, again)]
        count = len(np.unique(keys[repeats]))
        raise DataError(
            f"{table.source} has {count:,} repeated pair{'s' * (count > 1)}: user {user} rates "
            f"item {item} at {places[0]} and at {places[1]}.",
            "Pass {duplicates:'first'}, 'last' or 'mean'.",
        )
    if duplicates == "mean":
        means = pd.Series(values).groupby(keys).transform("mean").to_numpy()
        values = means.clip(values.min(), values.max())  # rounding may leave the scale
    return ~repeats, values[~repeats]


def any_repeat(users: np.ndarray, items: np.ndarray) -> bool:
    """Sort the pairs in the smallest type that holds them: several times faster than hashing."""
    width = int(items.max()) + 1
    keys = users.astype(np.min_scalar_type((int(users.max()) + 1) * width))
    keys *= width
    np.add(keys, items, out=keys, dtype=keys.dtype, casting="unsafe")
    keys.sort()
    return bool((keys[1:] == keys[:-1]).any())


# Numbers


def rating_column(table: Table) -> np.ndarray:
    """Return the ratings as floats, all of which must be finite."""
    values = _numbers(table)
    if not -MAX_MAGNITUDE <= values.min() <= values.max() <= MAX_MAGNITUDE:
        bad = ~(np.abs(values) <= MAX_MAGNITUDE)
        first = table.columns["rating"].iloc[bad.argmax()]
        if pd.isna(first) is True or not str(first).strip():
            cure = "Correct or remove the row, or pass {missing:''} if it is a gap."
            table.refuse("rating", bad, "the rating is empty or NaN", cure)
        problem = "is not a finite number"
        if np.isfinite(values[bad.argmax()]):
            problem = f"is past the limit of {MAX_MAGNITUDE:g}"
        cure = f"Correct it, {table.wrong_column}, or {{missing}} if it is a gap."
        table.refuse("rating", bad, "the rating {} " + problem, cure)
    return values


def weight_column(table: Table) -> np.ndarray:
    """Return the ratings' weights, all of which must be positive."""
    weights = _numbers(table, "weight")
    if (bad := ~((weights >= 1 / MAX_MAGNITUDE) & (weights <= MAX_MAGNITUDE))).any():
        problem = f"the weight {{}} is not a number from {1 / MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}"
        table.refuse("weight", bad, problem, "Correct it, or remove a row that is not to count.")
    return weights


def numbers_or_gaps(table: Table, role: str, cure: str) -> np.ndarray:
    """Return a column as floats, with NaN for a gap. Any other text is refused."""
    flags = as_text(table.columns[role]).str.lower().map({"true": 1.0, "false": 0.0})
    values = np.where(flags.isna(), _numbers(table, role), flags)
    if (word := np.isnan(values) & ~as_text(table.columns[role]).map(is_gap).to_numpy(bool)).any():
        table.refuse(role, word, "{} is not a number", cure)
    return values


def marked(table: Table, marker: Marker) -> np.ndarray:
    """Tell which rows have a marker in place of their rating. NA, NaN and "" are one marker."""
    if is_number(text := "" if marker is pd.NA else str(marker).strip()):
        return _numbers(table) == _float(text.replace(",", "."))
    codes, distinct = pd.factorize(table.columns["rating"], use_na_sentinel=False)
    written = pd.Index(distinct).astype(str).fillna("").str.strip()
    return written.isin(["", "nan", "NaN"] if text.lower() in ("", "nan") else [text])[codes]


def without(table: Table, marker: Marker) -> Table:
    """Leave out the rows that are `marked`."""
    return table if marker is None else table.take(~marked(table, marker))


def _numbers(table: Table, role: str = "rating") -> np.ndarray:
    """Return a column as floats, with NaN for what is not a number."""
    column, decimal = table.columns[role], table.decimal
    if column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) == "boolean":
        # A typed column may be the caller's, who could change it later.
        return column.to_numpy(np.float64, na_value=np.nan, copy=table.typed)
    if column.dtype == "category":
        codes, distinct = column.array.codes, column.array.categories
    else:
        codes, distinct = pd.factorize(column.astype(str))
    texts = [*(str(text).strip() for text in distinct), ""]  # the last is for the code -1
    if decimal is None and any("," in text or text.count(".") > 1 for text in texts):
        shown = {_decimal_mark(text) for text in texts} - {None}
        unclear = np.array([_grouped(text, ",") or _grouped(text, ".") for text in texts])[codes]
        if len(shown) == 1:
            decimal = shown.pop()
        elif unclear.any():
            cause = table.locate(role, unclear, "the mark in {} could mark decimals or thousands")
            raise DataError(cause, "Pass {decimal:'.'} or {decimal:','}.")
    if decimal is not None:
        mark = "," if decimal == "." else "."
        texts = [t.replace(mark, "") if _grouped(t, mark) else t for t in texts]
    return np.array([_float(text.replace(",", ".")) for text in texts])[codes]


def is_number(text: str) -> bool:
    """Tell whether this is a finite number, with either decimal mark."""
    return bool(np.isfinite(_float(text.replace(",", "."))))


def is_numeral(text: str) -> bool:
    """Like `is_number`, but it may be infinite, or have marks between its thousands."""
    plain = _float(text.replace(",", "."))
    return not np.isnan(plain) or _grouped(text, ",") or _grouped(text, ".")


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


# Covariates: columns that describe a rating, a user or an item


def context_columns(table: Table) -> dict[str, np.ndarray]:
    """Return the covariates of each rating or pair."""
    for name, category in table.context.items():
        if not category and native(table.columns[name]).dtype.kind in "Mm":
            cause = f"{table.source}: the context {name!r} holds times, and not numbers or labels."
            raise DataError(cause, "Pass it as {time}, or derive a column such as the weekday.")
    return {name: covariate(table, name, category=coded) for name, coded in table.context.items()}


def covariate(table: Table, role: str, *, category: bool) -> np.ndarray:
    """Return floats with NaN for a gap, or else text with None for a gap."""
    column = table.columns[role]
    bare = table.assign(**{role: native(column) if table.typed else _as_numerals(column)})
    if not category and _holds_numbers(bare, role):
        values = np.array(_numbers(bare, role))
        if np.isinf(values).any():
            table.refuse(role, np.isinf(values), "{} is not finite", "Correct or empty the cell.")
        return values
    try:
        codes, labels = ids.encode(column)
    except (TypeError, NotImplementedError, DataError):
        cause = f"{table.source}: column {column.name!r} must hold one number or label in a cell."
        raise DataError(cause) from None
    if not table.typed:
        labels = as_text(labels).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # pandas's 7.0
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
    text = as_text(column)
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
    codes, text = _distinct_text(column)
    if text.str.fullmatch(r"0\d+").any():  # a code, such as a postcode
        return False
    word = np.array([pd.notna(x) and not is_numeral(x) for x in text], bool)
    if 0 < 2 * word.sum() < text.count():
        problem = "{} is not a number, so the whole column is read as labels"
        cure = "Correct it, or name the column in {categories}."
        warn(table.locate(role, word[codes], problem), DataWarning, cure)
    return not word.any()


def _distinct_text(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each row's position among the distinct cells, and those as text, or NaN for a gap."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = pd.Series(distinct).astype(str).str.strip()
    return codes, text.mask(text.str.lower().isin(_UNKNOWN))


# Times

_TIME_CURE = (
    "Write times as 2024-01-31 or as numbers, or pass {time} with another column or {time:False}."
)
_NUMBER = r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?"
_YEAR = r"\d{4}|\w[-/. ]\w+[-/., ]+\d\d(?:$|[ ,T])"
_DAY_AND_MONTH = r"^((?:\d+:[\d:]+ )?\D*)(\d\d?)([-/. ] ?)(\d\d?)([-/. ] ?\d\d(?:$|[^:].*))"
_ISO = r"\d{4}-\d\d-\d\d[ T][-+:.Z\d]+"
_MINUTES = r"^([^:]*[ T]\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(.*)"


def time_column(table: Table, role: str = "time", cure: str = _TIME_CURE) -> np.ndarray:
    """Return the times as numbers, or as ``datetime64`` in UTC. NaN and NaT are gaps."""
    column = table.columns[role]
    if column.dtype.kind == "M":
        return _naive(pd.to_datetime(column, utc=True))
    if column.dtype.kind in "iuf":
        times = column.to_numpy(float if column.hasnans else None, copy=table.typed)
        bad = np.isinf(times)
    else:
        codes, text = _distinct_text(column)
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
    text = _distinct_text(column)[1].dropna().sort_values()
    text = text[:: len(text) // 200 + 1]
    return 2 * np.isfinite(_dates(text.mask(text.map(is_numeral)))).sum() > len(text)


def from_serials(values: np.ndarray, name: object) -> np.ndarray:
    """Return five-digit numbers in a column named as a date as the days that Excel means."""
    named = values.dtype.kind in "if" and re.search(r"(?<![A-Za-z])date|Date|\bDATE", str(name))
    if not (named and 10_000 <= (days := pd.Series(values)).min() <= days.max() < 100_000):
        return values
    return _naive(pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s"))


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
