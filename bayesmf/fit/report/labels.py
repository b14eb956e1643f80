"""Ids and names that ArviZ's plots show as they were typed."""

from collections.abc import Iterable
from typing import Any

import pandas as pd


def escaped(name: Any) -> Any:
    """Return what Matplotlib draws as this. It takes text between two dollar signs as a formula."""
    is_markup = isinstance(name, str) and (name.count("$") > 1 or r"\$" in name)
    return name.replace("$", r"\$") if is_markup else name


class _Name(str):
    """It equals the user's text, so it can be looked up. Matplotlib draws its ``str``."""

    def __str__(self) -> str:
        return escaped(self)


def row_names(names: Iterable[Any]) -> pd.Index:
    """Return an index of the names, for a table that is both read and plotted."""
    names = [x if escaped(x) is x else _Name(x) for x in names]
    kind = object if _Name in map(type, names) else None
    return pd.Index(names, dtype=kind, tupleize_cols=False)
