"""Tables of any library as pandas columns, with a way to name the place of a bad value."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd

from bayesmf.data.tables import columns
from bayesmf.errors import DataError, show


class RowError(DataError):
    """Some rows are damaged, and the table may be usable without them."""

    rows: np.ndarray


@dataclass(frozen=True)
class Table:
    """Unchecked columns by role (user, item, rating, time), and where they came from."""

    columns: Mapping[str, pd.Series]
    source: str
    place: Callable[[int], str]
    borrowed: bool = True
    """Whether the caller holds the columns too, and could change them later."""
    whole: bool = False
    """Whether the ids are categories that count even with no rating, as in a matrix."""
    typed: bool = True
    """Whether the values have their own types, or else are a file's text."""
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


def native(column: pd.Series) -> pd.Series:
    """Return numbers and dates in a type of NumPy's, and lists as objects, whatever held them."""
    if isinstance(column.dtype, pd.ArrowDtype):
        import pyarrow as pa

        cells = pa.array(column).to_pandas(integer_object_nulls=True)
        column = cells.set_axis(column.index).rename(column.name)
    if column.dtype != object:
        return column
    if all(isinstance(x, Real | Decimal | np.bool_) for x in column.dropna()):
        return column.where(column.notna()).astype(float)
    if pd.api.types.infer_dtype(column) in ("date", "datetime", "datetime64"):
        return pd.to_datetime(column, utc=True)
    return column.infer_objects()


def select(
    frame: pd.DataFrame,
    wanted: Mapping[str, columns.Column],
    source: str = "The table",
    place: Callable[[int], str] | None = None,
    context: columns.Columns = (),
    categories: columns.Columns = (),
) -> Table:
    """Pick the wanted columns out of a frame."""
    labels = frame.index
    if not columns.has_ids(list(frame.columns), wanted):
        # The ids may be in the index, as groupby leaves them.
        frame = frame.assign(
            **{n: labels.get_level_values(n) for n in labels.names if isinstance(n, str)}
        )
    names = list(frame.columns)
    found = columns.find(names, wanted, source)
    coded = columns.find_all(names, columns.listed(categories), "categories", source)
    extra = columns.find_all(names, columns.listed(context), "context", source) + coded
    if wanted.get("time") is None and found.get("time") in extra:
        del found["time"]
    for n in extra:
        if n in found.values() or names[n] in ("user", "item", "rating", "time"):
            cause = (
                f"{source}: column {names[n]!r} is, or is named as, the user, item, rating or time."
            )
            raise DataError(cause, "Leave it out of {context}, or copy it under another name.")
    found |= {str(names[n]): n for n in extra}
    chosen = {role: frame.iloc[:, position] for role, position in found.items()}
    days = columns.candidates(names, "time", "date")
    if "time" in chosen and wanted["time"] is None and days and _holds_clocks(chosen["time"]):
        day, clock = frame.iloc[:, days[0]], chosen["time"].astype(str).fillna("")
        day = day.astype(str).str.removesuffix(" 00:00:00").replace("", None)
        chosen["time"] = (day + " " + clock).rename(day.name)
    return Table(
        chosen,
        source,
        place or (lambda row: f"row {show(labels[row])}"),
        context={str(names[n]): n in coded for n in extra},
    )


def _holds_clocks(column: pd.Series) -> bool:
    """Tell whether these are times of day, whose dates must be in another column."""
    return column.head(1000).astype(str).str.fullmatch(r"\d\d?:[\d:.]+\D*").any()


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
        import pyarrow as pa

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
