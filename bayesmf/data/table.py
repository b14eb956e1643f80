"""Tables and matrices of any library as pandas columns by role, which can name a bad row."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from os import PathLike
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesmf.errors import DataError, show

type ColumnKey = str | int | None
type ColumnKeys = str | int | Sequence[str | int]
type DecimalMark = Literal[".", ","] | None

GAPS = {"", "nan", "nat", "na", "n/a", "#n/a", "<na>", "null"}
MOST_EMPTY = 100_000
"""A sparse matrix with more rows or columns than this, and than entries, is indexed by raw ids."""

_USERS = "user customer cust reviewer member rater person visitor account reader client"
_ITEMS = "item movie film product book anime song track artist business joke game recipe article"


def _id_names(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("id", "", "s", "no", "number")}


# For each role, groups of names. A group counts only when no name of an earlier one is present.
_NAMES: dict[str, tuple[set[str], ...]] = {
    "user": (_id_names(_USERS) | {"uid"}, {"username", "reviewername", "customername"}),
    "item": (
        _id_names(_ITEMS) | {"iid"},
        {"isbn", "asin", "sku"},
        {"title", "itemname", "movietitle", "booktitle", "productname", "parentasin"},
    ),
    "rating": (
        {"rating", "ratings", "bookrating", "userrating", "starrating", "stars", "overall"},
        {"myrating", "yourrating", "myscore"},
        {"score", "reviewscore", "rate", "grade", "value", "vote"},
    ),
    "time": (
        {"time", "timestamp", "unixreviewtime", "ratedat", "ratingtimestamp"},
        {"date", "datetime", "ts", "createdat", "reviewdate", "ratingdate"},
    ),
    "id": (
        {noun + "id" for noun in ["", "u", "i", *_USERS.split(), *_ITEMS.split()]},
        {"user", "customer", "item", "movie", "film", "product", "isbn", "asin", "sku"},
    ),
}
_WIDE = " If each column is an item, read the file with {layout:'wide'} or use Ratings.from_dense."
PAIRS = " Read clicks or purchases, which have no ratings, with read_pairs or a command's --pairs."


class IfPresent(str):
    """The name of a column that a table may lack. As context it keeps this spelling."""


class RowError(DataError):
    """Some rows are damaged, and the table may be usable without them."""

    rows: np.ndarray


@dataclass(frozen=True)
class Table:
    """Unchecked columns by role (user, item, rating, time), and where they came from."""

    columns: Mapping[str, pd.Series]
    source: str
    place: Callable[[int], str]
    whole: bool = False
    """Whether the ids are categories that count even with no rating, as in a matrix."""
    typed: bool = True
    """Whether the values have their own types, or else are a file's text."""
    decimal: DecimalMark = None
    context: Mapping[str, bool] = field(default_factory=dict)
    """The columns that are covariates, and whether each was declared to be a category."""
    wrong_column: str = "pass {rating} if this is the wrong column"
    numbered: tuple[str, ...] = ()
    """The roles whose ids nobody gave, and that only count a matrix's rows or columns."""
    kept: np.ndarray | None = None
    """The rows that are left after `take`, as `place` counts them."""

    def take(self, chosen: np.ndarray) -> Self:
        """Return the rows where ``chosen`` is true."""
        rows = np.flatnonzero(chosen)
        taken = {role: column.iloc[rows] for role, column in self.columns.items()}
        return replace(self, columns=taken, kept=self.origins(rows))

    def assign(self, **columns: pd.Series) -> Self:
        """Return the table with these columns added or replaced."""
        return replace(self, columns={**self.columns, **columns})

    def origins(self, rows: Any) -> Any:
        """Return the positions that these rows had before any `take`."""
        return rows if self.kept is None else self.kept[rows]

    def distinct(self, role: str) -> tuple[np.ndarray, Any]:
        """Return each row's position (-1 if it is empty) among the ids of a role, and those ids."""
        column = self.columns[role]
        if self.whole and column.dtype == "category":
            return column.array.codes, column.array.categories
        return pd.factorize(column)

    def refuse(self, role: str, bad: np.ndarray, problem: str, cure: str) -> NoReturn:
        """Raise for rows that are damaged. See `locate`."""
        error = RowError(self.locate(role, bad, problem), cure)
        error.rows = self.origins(np.flatnonzero(bad))
        raise error

    def locate(self, role: str, bad: np.ndarray, problem: str) -> str:
        """Name the first bad row. A ``{}`` in ``problem`` stands for its value."""
        row, others = int(bad.argmax()), int(bad.sum()) - 1
        column = self.columns[role]
        where = f"{self.source}, {self.place(self.origins(row))}"
        if isinstance(column.name, int | np.integer):
            where += f", column {column.name} (counted from 0)"
        elif column.name is not None:
            where += f", column {column.name!r}"
        more = f" ({others:,} more like it)" if others else ""
        return f"{where}: {problem.format(show(column.iloc[row]))}{more}."


@lru_cache(maxsize=2**16, typed=True)
def simplify(name: object) -> str:
    """Reduce a column name to what matters: "User-ID " and "user_id:token" are one name."""
    return re.sub(r":(token|float|int|string)$|[\W_]", "", str(name)).casefold()


def candidates(names: Sequence[object], role: str, given: ColumnKey = None) -> list[int]:
    """Return the positions of the columns that could have this role."""
    if isinstance(given, int):
        return [given] if 0 <= given < len(names) else []
    if given is not None and given in names:
        return [i for i, name in enumerate(names) if name == given]
    for accepted in _NAMES.get(role, ()) if given is None else [{simplify(given)}]:
        if found := [i for i, name in enumerate(names) if simplify(name) in accepted]:
            return found
    return []


def find(names: Sequence[object], wanted: Mapping[str, ColumnKey], source: str) -> dict[str, int]:
    """Return the position of each wanted role. Only the time may be absent.

    Columns named 0, 1, 2... have no names, and are taken as user, item and rating.
    """
    unnamed = list(names) == list(range(len(names)))
    shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    found: dict[str, int] = {}
    for position, (role, given) in enumerate(wanted.items()):
        if given is False:  # the caller wants no times
            continue
        by_order = unnamed and given is None and role != "time"
        matches = candidates(names, role, position if by_order else given)
        if len(matches) == 1:
            found[role] = matches[0]
        elif role != "time" or given is not None:
            cause = f"no {role} column" if given is None else f"no column {given!r}"
            if matches:
                cause = f"{len(matches)} columns that could be the {role}"
            raise DataError(
                f"{source} has {cause}. Its columns are {shown}.",
                f"Pass {{{role}}} with a name, or a position counted from 0."
                + (_WIDE if role != "time" and "rating" in wanted and not matches else "")
                + (PAIRS if role == "rating" and given is None and not matches else ""),
            )
    for role, position in found.items():
        if (first := next(r for r in found if found[r] == position)) != role:
            raise DataError(
                f"{source}: column {names[position]!r} cannot be both the {first} and the {role}.",
                f"Pass both {{{first}}} and {{{role}}}.",
            )
    return found


def find_all(names: Sequence[object], wanted: Any, role: str, source: str) -> dict[int, str]:
    """Return the position and the name of each of none, one or several columns of one role."""
    exact: dict[object, int] = {name: n for n, name in enumerate(names) if isinstance(name, str)}
    found = {}
    for key in listed(wanted):
        optional = isinstance(key, IfPresent)
        if not optional or candidates(names, role, key):
            n = exact.get(key) or find(names, {role: key}, source)[role]
            found[n] = str(key if optional else names[n])
    return found


def listed(given: Any) -> list[Any]:
    """Return none, one or several columns as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def has_ids(names: Sequence[object], wanted: Mapping[str, ColumnKey]) -> bool:
    """Tell whether some column could be the user, and some the item."""
    return all(candidates(names, role, wanted.get(role)) for role in ("user", "item"))


def select(
    frame: pd.DataFrame,
    wanted: Mapping[str, ColumnKey],
    source: str = "The table",
    place: Callable[[int], str] | None = None,
    context: ColumnKeys = (),
    categories: ColumnKeys = (),
) -> Table:
    """Pick the wanted columns out of a frame."""
    labels = frame.index
    if not has_ids(list(frame.columns), wanted):
        # The ids may be in the index, as groupby leaves them.
        frame = frame.assign(
            **{n: labels.get_level_values(n) for n in labels.names if isinstance(n, str)}
        )
    names = list(frame.columns)
    found = find(names, wanted, source)
    coded = find_all(names, categories, "categories", source)
    extra = find_all(names, context, "context", source) | coded
    if wanted.get("time") is None and found.get("time") in extra:
        del found["time"]
    for n, name in extra.items():
        if n in found.values() or name in ("user", "item", "rating", "time", *found):
            roles = (
                "user, item, rating, weight or time"
                if "weight" in found
                else "user, item, rating or time"
            )
            cause = f"{source}: column {name!r} is, or is named as, the {roles}."
            raise DataError(cause, "Leave it out of {context}, or copy it under another name.")
    found |= {name: n for n, name in extra.items()}
    chosen = {role: frame.iloc[:, position] for role, position in found.items()}
    days = candidates(names, "time", "date")
    if "time" in chosen and wanted["time"] is None and days:
        chosen["time"] = _on_days(chosen["time"], frame.iloc[:, days[0]])
    place = place or (lambda row: f"row {show(labels[row])}")
    return Table(chosen, source, place, context={name: n in coded for n, name in extra.items()})


def _on_days(times: pd.Series, days: pd.Series) -> pd.Series:
    """Return the times as they are, unless they are times of day, which need their dates."""
    if not times.head(1000).astype(str).str.fullmatch(r"\d\d?:[\d:.]+\D*").any():
        return times
    days = days.astype(str).str.removesuffix(" 00:00:00").replace("", None)
    return (days + " " + times.astype(str).fillna("")).rename(days.name)


def native(column: pd.Series) -> pd.Series:
    """Return numbers and dates in a type of NumPy's, and lists as objects, whatever held them."""
    if isinstance(column.dtype, pd.ArrowDtype):
        cells = pa.array(column).to_pandas(integer_object_nulls=True)
        column = cells.set_axis(column.index).rename(column.name)
    if column.dtype != object:
        return column
    if all(isinstance(x, Real | Decimal | np.bool_) for x in column.dropna()):
        return column.where(column.notna()).astype(float)
    if pd.api.types.infer_dtype(column) in ("date", "datetime", "datetime64"):
        return pd.to_datetime(column, utc=True)
    return column.infer_objects()


def as_text[C: (pd.Series, pd.Index)](column: C) -> C:
    """Return each cell as text, which is empty for a gap."""
    return column.astype(str).fillna("").str.strip().str.normalize("NFC")


def is_gap(text: str) -> bool:
    """Tell whether this is how a program writes an empty cell of a matrix."""
    return text.strip().lower() in GAPS


def is_dask(data: Any) -> bool:
    """Return whether this is a Dask DataFrame, without importing Dask."""
    return isinstance(data, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def to_pandas(data: Any, row: str) -> pd.DataFrame:
    """Convert a pandas, Polars or Arrow table, a dict of columns or a list of ``row`` tuples."""
    if isinstance(data, pd.DataFrame):
        return data
    if is_dask(data):
        raise DataError(
            "This is a Dask table. Call its compute() to bring it here or, for training ratings "
            "that stay on the workers, use Ratings.from_dask."
        )
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        # Polars streams its lists of text in a type that Arrow cannot give to pandas.
        data = data.to_arrow() if hasattr(data, "to_arrow") else data
        return pa.table(data).to_pandas(integer_object_nulls=True)
    if isinstance(data, Mapping) and all(map(pd.api.types.is_list_like, data.values())):
        if len({len(column) for column in data.values()}) > 1:
            raise DataError("The columns must all have the same length.")
        return pd.DataFrame(data)
    if isinstance(data, list | tuple | zip):
        rows = list(data)
        if all(isinstance(row, tuple | list | dict) for row in rows):
            return _from_rows(rows)
    raise DataError(
        f"Expected Ratings, a pandas, Polars or Arrow table, or a list of {row} tuples, but got "
        f"this {type(data).__name__}: {show(data)}.{_advice(data, row)}"
    )


def _advice(data: Any, row: str) -> str:
    """Return the cure for what the caller most likely meant."""
    if isinstance(data, str | PathLike):
        return f" For a file, use {'read_ratings' if 'rating' in row else 'read_pairs'}."
    if isinstance(data, Real):
        return " To hold out a share of the ratings, use Ratings.split before you fit."
    if isinstance(data, Mapping | pd.Series):
        return f" Write each entry in full: [{row}, ...]."
    if isinstance(data, tuple) and any(hasattr(part, "user_index") for part in data):
        return " Unpack the split first: train, test = ratings.split()."
    if isinstance(data, list | tuple):
        return f" Even a single one goes in a list: [{row}]."
    if getattr(data, "ndim", None) == 2:
        return " For a matrix, use Ratings.from_dense or Ratings.from_sparse."
    return ""


def _from_rows(rows: list[Any]) -> pd.DataFrame:
    # Types are inferred only where that cannot turn an integer id into a float.
    frame = pd.DataFrame(rows, columns=None if rows else range(3), dtype=object)
    for name, column in frame.items():
        if pd.api.types.infer_dtype(column, skipna=False) in {"integer", "floating", "string"}:
            frame[name] = column.infer_objects()
    return frame


def sparse_table(matrix: Any, users: Any, items: Any) -> Table:
    """List the stored entries of a SciPy sparse matrix, zeros included."""
    if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
        raise DataError("Expected a 2-D SciPy sparse matrix. For an array use from_dense.")
    entries = matrix.tocoo()
    whole = max(matrix.shape) <= max(entries.nnz, MOST_EMPTY)
    return _entries(entries.coords, entries.data, matrix.shape, users, items, whole=whole)


def dense_table(
    matrix: Any, users: Any, items: Any = None, *, numbered: bool = False
) -> tuple[Table, tuple[np.ndarray, ...]]:
    """List the entries that are not gaps, and where they lie. ``numbered`` ignores an index."""
    if isinstance(matrix, pd.DataFrame):
        users = _own_labels(matrix.index) if users is None and not numbered else users
        items = _own_labels(matrix.columns) if items is None else items
    cells = np.asarray(matrix)
    if cells.ndim != 2:
        raise DataError("Expected a 2-D array or a DataFrame. For a sparse matrix use from_sparse.")
    absent = pd.isna(cells) | np.ma.getmask(matrix if np.ma.isMaskedArray(matrix) else cells)
    at = np.nonzero(~absent)
    values = cells[at]
    if values.dtype.kind in "OU":
        codes, distinct = pd.factorize(values)
        rated = np.array([not is_gap(str(text)) for text in distinct], bool)[codes]
        at = tuple(positions[rated] for positions in at)
        values = pd.Categorical.from_codes(codes[rated], pd.Index(distinct, dtype=object))
    return _entries(at, values, cells.shape, users, items, whole=True), at


def _own_labels(labels: pd.Index) -> pd.Index | None:
    """Return a table's labels, unless pandas made them up."""
    counted = isinstance(labels, pd.RangeIndex) and (labels.start, labels.step) == (0, 1)
    return None if counted and labels.name is None else labels


def _entries(at: Any, values: Any, shape: Any, users: Any, items: Any, *, whole: bool) -> Table:
    user = _label(at[0], users, shape[0], "users", whole)
    item = _label(at[1], items, shape[1], "items", whole)
    unlabelled = tuple(role for role, given in (("user", users), ("item", items)) if given is None)
    return Table(
        {"user": user, "item": item, "rating": pd.Series(values)},
        "The matrix",
        lambda n: f"row {show(user.iloc[n])}, column {show(item.iloc[n])}",
        whole=whole,
        numbered=unlabelled if whole else (),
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
