"""The checks that turn a table's raw columns into the arrays of `Ratings`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.ids import pair_keys
from bayesmf.data.tables import covariates, numbers, outliers, times
from bayesmf.data.tables.numbers import DecimalMark
from bayesmf.data.tables.table import Table
from bayesmf.errors import DataError, show
from bayesmf.runtime import options, threads

type Duplicates = Literal["error", "first", "last", "mean"]
type Scale = tuple[float, float]

DUPLICATES = ("error", "first", "last", "mean")
MAX_RATINGS = 2**31 - 1  # positions are int32
# Squares of ratings, and the precision of their noise, must fit in the sampler's single precision.
MAX_MAGNITUDE = 1e12
MIN_SPAN = 1e-12
ANY_SCALE = (-MAX_MAGNITUDE, MAX_MAGNITUDE)
_FIX = "Correct or remove the row."


def check(
    table: Table, scale: Scale | None, duplicates: Duplicates, decimal: DecimalMark = None
) -> dict[str, Any]:
    """Return the attributes of the `Ratings` that a table holds."""
    options.choice("duplicates", duplicates, DUPLICATES)
    if (count := len(table.columns["rating"])) == 0:
        raise DataError(f"{table.source} holds no ratings.")
    check_size(count, table.source)
    (user_index, users), (item_index, items) = threads.in_parallel(
        partial(id_column, table), ("user", "item"), worthwhile=count > 10**6
    )
    steps: list[Callable[[], Any]] = [
        partial(rating_column, table, decimal),
        partial(any_repeat, user_index, item_index),
    ]
    values, repeated = threads.call_all(steps, worthwhile=count > 10**6)
    found, scale = scale is None, scale_of(table, values, scale)
    when = times.parse(table) if "time" in table.columns else None
    if when is not None and repeated and duplicates == "last" and values.min() == values.max():
        # These are clicks, and so the time is all that tells a pair's rows apart.
        when = (
            pd.Series(when).groupby(pair_keys(user_index, item_index)).transform("max").to_numpy()
        )
    rows, settled = settle(table, user_index, item_index, values, duplicates, repeated=repeated)
    if found:
        outliers.warn_of_any(table, values, scale)
    return {
        "users": users,
        "items": items,
        "user_index": user_index[rows],
        "item_index": item_index[rows],
        "values": settled,
        "scale": scale,
        "times": None if when is None or pd.isna(when[rows]).all() else when[rows],
        "context": {name: x[rows] for name, x in covariates.context(table, decimal).items()},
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
        codes, distinct = table.distinct(role) if table.whole else (None, table.columns[role])
        positions, index = ids.encode(distinct)
    except (TypeError, NotImplementedError, DataError) as error:
        raise DataError(f"{table.source}: the {role} column cannot be used. {error}") from None
    if codes is not None:  # a matrix keeps its own order
        order = pd.unique(positions[positions >= 0])
        positions, index = np.append(order.argsort(), -1)[positions], index[order]
        positions = np.append(positions, -1).astype(np.int32)[codes]
    empty = positions < 0
    if index.dtype.kind != "i":
        empty |= (index.str.strip() == "")[positions]
        if (binary := index.str.contains("\0", regex=False)).any() and binary[positions].any():
            table.refuse(role, binary[positions], "the id {} holds a NUL character", _FIX)
    if empty.any():
        table.refuse(role, empty, f"the {role} is empty", _FIX)
    return positions, index


def pairs(table: Table) -> pd.DataFrame:
    """Return the columns user and item, with the ids as `Ratings` would hold them."""
    encoded = {role: id_column(table, role) for role in ("user", "item")}
    return pd.DataFrame({role: index[positions] for role, (positions, index) in encoded.items()})


def rating_column(table: Table, decimal: DecimalMark) -> np.ndarray:
    """Return the ratings as floats, all of which must be finite."""
    values = numbers.parse(table, decimal)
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


def scale_of(table: Table, values: np.ndarray, scale: Scale | None) -> Scale:
    """Return the scale that was given, if the ratings are on it, or else their range."""
    low, high = _ends(table, values, scale)
    if high - low < MIN_SPAN:
        raise DataError(
            f"{table.source}: the scale is only {high - low:g} wide, and the limit is "
            f"{MIN_SPAN:g}. Multiply the ratings by a constant."
        )
    return low, high


def _ends(table: Table, values: np.ndarray, scale: Scale | None) -> Scale:
    if scale is None:
        low, high = float(values.min()), float(values.max())
        if low == high:
            raise DataError(
                f"{table.source}: ratings must vary, but every one is {low:g}.",
                "Clicks and purchases are not ratings; if these are, pass {scale:(low, high)}.",
            )
        return low, high
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -MAX_MAGNITUDE <= low < high <= MAX_MAGNITUDE:
        raise DataError(
            f"scale must be two finite numbers, low then high, of size at most {MAX_MAGNITUDE:g}, "
            f"not {scale!r}."
        )
    if (outside := (values < low) | (values > high)).any():
        problem = f"the rating {{}} is outside the scale {low:g} to {high:g}"
        cure = f"Widen {{scale}}, or {table.wrong_column}."
        table.refuse("rating", outside, problem, cure)
    return low, high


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
    keys = pair_keys(users, items)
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
