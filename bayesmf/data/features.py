"""Tables of what is known about users or items, checked and in one form."""

import re
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesmf.data import checks, ids
from bayesmf.data.table import Table, as_text, is_gap, native, to_pandas
from bayesmf.errors import DataError, DataWarning, show, warn

type Kind = Literal["number", "category", "tags", "embedding"]

_ELEMENT = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


def checked(given: Any, side: str, known: pd.Index) -> pd.DataFrame:
    """Return a table indexed by id, each of whose columns has a `kind`.

    Numbers are floats, categories are text, tags are lists of text, and embeddings are arrays of
    floats. ``known`` holds the ids that it is expected to describe.
    """
    if isinstance(given, pd.Series):
        given = given.to_frame("feature" if given.name is None else given.name)
    if not isinstance(given, pd.DataFrame | dict) and not hasattr(given, "__arrow_c_stream__"):
        raise DataError(
            f"The {side}s' features must be a DataFrame indexed by id, not {show(given)}. "
            "For a file, use read_features."
        )
    frame = to_pandas(given, side)
    if side in frame.columns:
        frame = frame.set_index(side)
    elif isinstance(frame.index, pd.RangeIndex) and frame.index.name is None:
        _check_no_id_column(frame, side, known)
    names = frame.columns.map(str)
    if names.has_duplicates:
        raise DataError(f"Two {side} features are named {show(names[names.duplicated()][0])}.")
    index = _index(frame.index, side)
    ids.locate(known, index), ids.locate(index, known)  # either may have lost its leading zeros
    columns = {name: _column(frame.iloc[:, k], name, side) for k, name in enumerate(names)}
    return pd.DataFrame({name: x.set_axis(index) for name, x in columns.items()}, index)


def warn_if_unmatched(table: pd.DataFrame, side: str, known: pd.Index) -> None:
    if len(table) and len(known) and (ids.locate(known, table.index) < 0).all():
        warn(
            f"No id of the {side}s' features, such as {show(table.index[0])}, is among the "
            f"ratings' {side}s, such as {show(known[0])}. Are the ids written another way?",
            DataWarning,
        )


def warn_of_strangers(given: pd.Series, known: Sequence[str], what: str) -> None:
    """Warn if no label is one that a model learned, as when they are spelled another way."""
    if len(given) and (ids.locate(pd.Index(known), given) < 0).all():
        warn(
            f"No value of the {what}, such as {show(given.iloc[0])}, is among those that the model "
            f"learned, such as {show(known[-1])}, so it adds nothing.",
            DataWarning,
            "Are they written another way?",
        )


def kind(column: pd.Series) -> Kind:
    """Return what a column of a `checked` table holds."""
    if column.dtype != object:
        return "number" if column.dtype.kind == "f" else "category"
    return "embedding" if isinstance(column.dropna().iloc[0], np.ndarray) else "tags"


def holds_words(column: pd.Series) -> bool:
    """Return whether a column of tags is a bag of words."""
    distinct = pd.Series(column.explode().dropna().unique())
    return words(distinct) == [[x] for x in distinct]


def conformed(table: pd.DataFrame, trained: pd.DataFrame) -> pd.DataFrame:
    """Return new rows with each column of the kind that it had in training."""

    def convert(name: Hashable, column: pd.Series) -> Any:
        kinds = kind(column), kind(trained[name])
        if kinds[0] == kinds[1] or column.isna().all():
            return column.array
        if kinds[0] in ("number", "category") and kinds[1] == "tags":
            split = words if holds_words(trained[name]) else _tags
            return pd.Series(split(labels(column)), dtype=object).array
        if kinds == ("number", "category"):
            return labels(column).array
        then, now = (show(x.dropna().iloc[0]) for x in (trained[name], column))
        raise DataError(f"The feature {show(name)} was like {then} in training, and is now {now}.")

    converted = {name: convert(name, column) for name, column in table.items()}
    return checked(pd.DataFrame(converted, table.index), str(table.index.name), table.index)


def rows_for(table: pd.DataFrame, wanted: pd.Index) -> pd.DataFrame:
    """Return a row for each of these ids, numbered from 0, with gaps where the table has none."""
    rows = table.reset_index(drop=True).reindex(ids.locate(table.index, wanted))
    return rows.reset_index(drop=True)


def joined(table: pd.DataFrame | None, more: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with more rows, which replace those of the same ids."""
    if table is None:
        return more
    both = pd.concat(
        [table[ids.locate(more.index, table.index) < 0], more.dropna(axis=1, how="all")]
    )
    positions, index = ids.encode(both.index)
    return both.set_axis(index[positions].rename(table.index.name))


def _check_no_id_column(frame: pd.DataFrame, side: str, known: pd.Index) -> None:
    """Row numbers would pass for ids, and give every row the features of its neighbour."""

    def matches(values: Any) -> int:
        return int((ids.locate(known, values.astype(str)) >= 0).sum())

    least = max(matches(frame.index), 1)
    for name, column in frame.items():
        could_be = column.dtype.kind in "iu" or column.dtype == "str"
        if could_be and column.is_unique and matches(column) >= least:
            raise DataError(
                f"The {side}s' features are indexed by row number, and their column {show(name)} "
                f"seems to hold the ids. Pass table.set_index({show(name)}) or, if the row "
                f"numbers are the ids, table.rename_axis({side!r})."
            )


def _index(index: pd.Index, side: str) -> pd.Index:
    if index.nlevels > 1 or index.hasnans:
        raise DataError(f"Each row of the {side}s' features needs one id, in the index.")
    positions, distinct = ids.encode(index)
    if len(distinct) < len(index):
        twice = distinct[np.bincount(positions).argmax()]
        raise DataError(
            f"The {side} {show(twice)} has more than one row of features. Keep one or, if each "
            "holds a tag, gather them with table.groupby(level=0).agg(list)."
        )
    return distinct[positions].rename(side)


def _column(column: pd.Series, name: Hashable, side: str) -> pd.Series:
    what = f"The {side} feature {show(name)}"
    if (column := native(column)).dtype == object:
        listed = column.map(pd.api.types.is_list_like).to_numpy(bool)
        if listed.any():
            return _lists(column, listed, what)
    if column.dtype.kind in "Mm":
        since = column - pd.Timestamp(0, tz=column.dt.tz) if column.dtype.kind == "M" else column
        return since / pd.Timedelta(days=1)
    if column.dtype.kind not in "biuf" or isinstance(column.dtype, pd.CategoricalDtype):
        return labels(column)
    if np.isinf(numbers := column.astype(float)).any():
        raise DataError(f"{what} has an infinite value. Leave a gap in its place.")
    return numbers


def labels(column: Any) -> pd.Series:
    """Return values as text, written as ids are, so that 1, 1.0 and "1" are one label."""
    positions, distinct = ids.encode(column)
    return pd.Series(distinct.astype(str)).reindex(positions).reset_index(drop=True).astype("str")


def _lists(column: pd.Series, listed: np.ndarray, what: str) -> pd.Series:
    present = column.notna().to_numpy()
    cells = [
        x if is_list else [x] for x, is_list in zip(column[present], listed[present], strict=True)
    ]
    result = np.full(len(column), None)
    lengths = {len(cell) for cell in cells} - {0}
    first = next((cell for cell in cells if len(cell)), [])
    of_floats = all(isinstance(x, float | np.floating | Decimal) for x in first) and len(first)
    of_arrays = isinstance(first, np.ndarray) and first.dtype.kind in "biuf" and len(lengths) == 1
    if of_floats or of_arrays:
        if len(lengths) > 1:
            raise DataError(f"{what} holds embeddings of different lengths: {sorted(lengths)[:3]}.")
        vectors = (np.asarray(cell, np.float32).ravel() for cell in cells)
        cells = [x if len(x) and np.isfinite(x).all() else None for x in vectors]
    else:
        cells = [[str(x) for x in cell if x is not None and x == x] for cell in cells]
    result[present] = pd.Series(cells, dtype=object).to_numpy()
    return (
        pd.Series(result) if any(x is not None for x in cells) else pd.Series(result, dtype=float)
    )


# From a file's cells. In a column of lists, None is a gap.


def parsed(table: Table, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Return a row for each id, given the option of `read_features` that chose each column.

    The rows of one id may differ in their tags, which are then gathered.
    """
    values = pd.DataFrame({role: _values(table, role, option) for role, option in kinds.items()})
    tagged = [role for role, option in kinds.items() if option == "tags"]
    positions, distinct = checks.id_column(table, "id")
    name, *names = (column.name for column in table.columns.values())
    index = distinct[positions].rename(None if is_nameless(name) else str(name))
    if index[0] == "-":
        table.refuse("id", positions == positions[0], "{} is no id", "Remove any row of units.")
    repeats = clashes = index.duplicated()
    if tagged and repeats.any():
        others = values.drop(columns=tagged).map(str).assign(id=positions)
        clashes = repeats & ~others.duplicated().to_numpy()
        for role in tagged:
            each = values[role].set_axis(positions).explode().dropna()
            values[role] = pd.Series(positions).map(each.groupby(level=0).unique().map(list))
    if clashes.any():
        again = int(clashes.argmax())
        first = int((positions == positions[again]).argmax())
        raise DataError(
            f"{table.source}, column {name!r}: the id {show(index[again])} is at "
            f"{table.place(first)} and again at {table.place(again)}.",
            "Keep one row for each id, name any column of one tag a row in {tags}, or pass {id} "
            "if this is the wrong column.",
        )
    if ids.ends_in_totals(index):
        where = f"{table.source}, {table.place(len(index) - 1)}"
        warn(f"{where}: {show(index[-1])} is read as an id. Remove any row of totals.", DataWarning)
    return values.set_axis(index).set_axis(list(map(str, names)), axis=1)[~repeats]


def is_nameless(name: object) -> bool:
    """Tell whether a column has no name, or one that pandas made up."""
    return name == "" or str(name).startswith(("__index_level_", "Unnamed: "))


def _values(table: Table, role: str, option: str) -> pd.Series:
    column = table.columns[role]
    if option in ("tags", "text"):
        return pd.Series(_tags(column) if option == "tags" else words(column), dtype=object)
    if option == "categories":
        return pd.Series(checks.covariate(table, role, category=True))
    if (lists := _written_lists(column)) is not None:
        return pd.Series(_vectors(lists) or _tags(column), dtype=object)
    if checks.holds_dates(column):
        cure = "Write dates as 2024-01-31, or name the column in {categories}."
        return pd.Series(checks.time_column(table, role, cure))
    cells = checks.covariate(table, role, category=False)
    values = pd.Series(cells if table.typed else checks.from_serials(cells, column.name))
    if values.dtype == "str" and (several := values.str.contains("|", regex=False)).mean() > 0.1:
        cause = table.locate(role, several.to_numpy(bool), "{} is read as one label")
        warn(cause, DataWarning, "Name the column in {tags}, or else in {categories}.")
    return values


def _written_lists(column: pd.Series) -> list[Any] | None:
    """Return the cells as lists, if they are lists or were written as ``[a, b]``."""
    if column.dtype == object and any(map(pd.api.types.is_list_like, column)):
        return [list(x) if pd.api.types.is_list_like(x) else None for x in column]
    cells = as_text(column)
    if not cells.any() or not cells.str.fullmatch(r"(?s)(\[.*\])?").all():
        return None
    return [list(map("".join, _ELEMENT.findall(x[1:-1]))) if x else None for x in cells]


def _vectors(lists: list[Any]) -> list[Any] | None:
    """Return lists of numbers as arrays, unless they are whole numbers of uneven length."""
    try:
        arrays = [np.array(x, float) if x else None for x in lists]
    except (TypeError, ValueError):
        return None
    given = [x for x in arrays if x is not None]
    uneven = len({x.shape for x in given}) != 1
    return None if uneven and all((x == x.round()).all() for x in given) else arrays


def _tags(column: pd.Series) -> list[Any]:
    """Split at ``|``, or in a column that has none, at semicolons and commas."""
    if (lists := _written_lists(column)) is None:
        cells = as_text(column)
        marks = r"\|" if cells.str.contains("|", regex=False).any() else "[,;]"
        lists = [None if is_gap(x) else re.split(marks, x) for x in cells]
    stripped = (x and (str(tag).strip() for tag in x if tag is not None) for x in lists)
    return [None if x is None else list(dict.fromkeys(filter(None, x))) for x in stripped]


def words(column: pd.Series) -> list[Any]:
    """Return the runs of letters and digits, in lower case."""
    # Unlike Python's, Arrow's patterns can keep a script's vowel marks inside its words.
    runs = pc.split_pattern_regex(pa.array(as_text(column).str.lower()), r"[^\pL\pM\pN]+")
    return [list(filter(None, x)) or None for x in runs.to_pylist()]
