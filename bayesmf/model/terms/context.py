"""The effects of a rating's covariates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, features, ids
from bayesmf.data.pairs import Pairs
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.model.encodings import WILD, ordinary, tamed
from bayesmf.model.terms.base import Effect, GroupedEffect


@dataclass(frozen=True, eq=False, kw_only=True)
class Covariate(Effect):
    """A slope on a standardised number. A gap, or a number out of ``reach``, counts as the mean."""

    kind = "covariate"
    column: str
    centre: float
    sd: float
    reach: float = np.inf

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def title(self) -> str:
        return self.column

    def design(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        given = numbers(pairs.columns[self.column], self.column)[:, None]
        standard = tamed(given, np.array(self.centre), self.reach, self.column)[:, 0] / self.sd
        return np.zeros(len(pairs), np.int32), np.nan_to_num(standard)

    def on_average(self, coefficients: np.ndarray) -> tuple[Any, Any]:
        return 0 * coefficients, coefficients**2


@dataclass(frozen=True, eq=False, kw_only=True)
class Category(GroupedEffect):
    """An effect for each value of a category. A gap is one more value."""

    kind = "category"
    column: str
    labels: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def title(self) -> str:
        return self.column

    def locate(self, pairs: Pairs) -> np.ndarray:
        return ids.locate(pd.Index(self.labels), _text(pairs.columns[self.column]))

    def warn_if_unmatched(self, pairs: Pairs) -> None:
        given = _text(pairs.columns[self.column])
        features.warn_of_strangers(given[given != ""], self.labels, f"context {show(self.column)}")


def context_effects(ratings: Ratings) -> list[Effect]:
    """Return a term for each covariate that varies."""
    effects: list[Effect] = []
    for number, (column, values) in enumerate(ratings.context.items()):
        name = f"context_{number}"  # a column's own name may not suit a variable
        if values.dtype.kind != "f" and (text := _text(values)).nunique() > 1:
            index, labels = ids.encode(text)
            shares = np.bincount(index) / len(index)
            effects.append(
                Category(name, len(labels), column=column, labels=tuple(labels), shares=shares)
            )
        elif values.dtype.kind == "f" and (known := pd.Series(values).dropna()).min() < known.max():
            centre, size, offsets = ordinary(known.to_numpy()[:, None])
            sd, reach = size * offsets.std(), WILD * size
            effects.append(Covariate(name, column=column, centre=centre[0], sd=sd, reach=reach))
        else:
            warn(f"The context {show(column)} is left out, since it never varies.", DataWarning)
    return effects


def numbers(values: np.ndarray, column: str) -> np.ndarray:
    """Return a covariate's values as floats, with NaN for a gap."""
    given = pd.Series(values)
    floats = pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~np.isfinite(floats) & given.notna()).any():
        wrong = show(given[bad].iloc[0])
        raise DataError(f"The column {show(column)} must hold numbers, not {wrong}.")
    return floats


def _text(values: np.ndarray) -> pd.Series:
    return features.labels(values).fillna("")
