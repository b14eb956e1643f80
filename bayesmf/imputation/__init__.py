"""Fill the gaps in a table, once or many times, with scikit-learn's protocol."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmf.data.checks import is_number
from bayesmf.data.levels import MAX_MAGNITUDE
from bayesmf.data.table import native, to_pandas
from bayesmf.errors import DataError, show
from bayesmf.imputation import latent
from bayesmf.imputation.latent import Cells
from bayesmf.imputation.marginals import Marginal
from bayesmf.runtime import options
from bayesmf.runtime.progress import fitting
from bayesmf.runtime.threads import blocks, in_parallel

_BLOCK_ENTRIES = 1 << 19


class Imputer:
    """Fills a table of numbers from a Bayesian factor model of its columns.

    Each column is a rising function of a latent Gaussian, chosen to suit its values: 0 and 1,
    levels, counts, skewed amounts or a plain measurement, with any pile at a limit. It is a
    scikit-learn transformer, for a ``Pipeline`` or ``clone``, though it does not need scikit-learn.

    Parameters
    ----------
    rank : int
        The most factors. There are never more than columns.
    seed : int or None
        The same seed gives the same fit.
    progress : bool, optional
        Whether to show a bar; by default, only in a terminal or a notebook.

    Attributes
    ----------
    likelihoods_ : Series
        Each column's: ``"binary"``, ``"ordinal"``, ``"count"``, ``"amount"``, ``"normal"`` or
        ``"empirical"``.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> table = [[size, 2 * size + size % 3] for size in range(40)] + [[20, np.nan]]
    >>> round(float(bmf.Imputer().fit_transform(table)[-1, 1]))
    41
    """

    def __init__(
        self, *, rank: int = 30, seed: int | None = 0, progress: bool | None = None
    ) -> None:
        self.rank, self.seed, self.progress = rank, seed, progress

    def fit(self, table: Any, y: Any = None) -> Self:
        """Learn how the columns go together.

        Parameters
        ----------
        table : DataFrame or array_like
            Numbers or booleans, with a row for each case and NaN for a gap.
        y
            Not used. To let an outcome inform multiple imputation, make it a column of the table.

        Returns
        -------
        Imputer

        Raises
        ------
        DataError
            If a column holds text, times or infinity, or has no value.
        """
        options.whole("rank", self.rank, high=options.MAX_RANK)
        frame, rng = _frame(table), options.generator(self.seed)
        values = _numbers(frame)
        if len(empty := frame.columns[np.isnan(values).all(0)]):
            raise DataError(f"The column {show(empty[0])} has no value to learn from. Drop it.")
        marginals = [Marginal.of(x[~np.isnan(x)]) for x in values.T]
        with fitting:
            rank = min(self.rank, len(marginals))
            self._draws = latent.sample(_cells(marginals, values), rank, rng, self.progress)
        self._marginals, self._names = marginals, frame.columns if _is_labelled(table) else None
        self.likelihoods_ = pd.Series([x.kind for x in marginals], frame.columns, name="likelihood")
        self.n_features_in_ = len(marginals)
        vars(self).pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in frame.columns):
            self.feature_names_in_ = frame.columns.to_numpy(object)
        return self

    def transform(self, table: Any) -> Any:
        """Return a table with each gap's expected value. Its rows may be new.

        That is the best guess, and so is a probability in a column of 0 and 1. For values that the
        column could hold, and for any standard error, use `sample`.

        Parameters
        ----------
        table : DataFrame or array_like
            With the columns that were fitted.

        Returns
        -------
        DataFrame or ndarray
            Of the same kind, shape and order, and with the same observed cells. A column of
            integers or booleans that is given a fraction becomes one of floats.
        """
        values = self._checked(table)

        def fill(rows: np.ndarray) -> None:
            cells, gaps = _cells(self._marginals, values[rows]), np.isnan(values[rows])
            total = np.zeros(gaps.shape)
            for draw in self._draws:
                mean, variance = draw.scores(draw.given(cells))
                mean, sd = draw.mean + mean, np.sqrt(variance + draw.noise_variance)
                for k, (marginal, at) in enumerate(zip(self._marginals, gaps.T, strict=True)):
                    total[at, k] += marginal.expected(mean[at, k], sd[at, k])
            values[rows] = np.where(gaps, total / len(self._draws), values[rows])

        with fitting:
            in_parallel(fill, list(self._with_gaps(values)))
        return self._like(table, values)

    def fit_transform(self, table: Any, y: Any = None) -> Any:
        """Return `transform` of the table, after `fit`."""
        return self.fit(table).transform(table)

    def sample(self, table: Any, *, n: int = 20, seed: int | None = 0) -> list[Any]:
        """Return completed tables for multiple imputation, each from another draw of the posterior.

        Analyse each, and pool the results by Rubin's rules.

        Parameters
        ----------
        table : DataFrame or array_like
            As in `transform`.
        n : int
            How many. The fit has 40 draws, which more tables share.
        seed : int or None

        Returns
        -------
        list of DataFrame or ndarray
            Like that of `transform`. A column of levels or whole numbers is filled with those.
        """
        options.whole("n", n)
        values, rng, tables = self._checked(table), options.generator(seed), []
        with fitting:
            for at in np.arange(n) * len(self._draws) // n:
                draw, filled = self._draws[at], values.copy()
                for rows in self._with_gaps(values):
                    factors = draw.given(_cells(self._marginals, values[rows])).sample(rng)
                    new = rng.normal(
                        draw.mean + factors @ draw.loadings.T, draw.noise_variance**0.5
                    )
                    new = np.column_stack(list(map(Marginal.value, self._marginals, new.T)))
                    filled[rows] = np.where(np.isnan(values[rows]), new, values[rows])
                tables.append(self._like(table, filled))
        return tables

    def _checked(self, table: Any) -> np.ndarray:
        if not hasattr(self, "_draws"):
            raise DataError("This Imputer is not fitted yet. Call fit first.")
        frame, names = _frame(table), self._names
        if (count := frame.shape[1]) != self.n_features_in_:
            raise DataError(
                f"The table has {count} columns, and {self.n_features_in_} were fitted."
            )
        if names is not None and _is_labelled(table) and not frame.columns.equals(names):
            new, old = next((x, y) for x, y in zip(frame.columns, names, strict=True) if x != y)
            raise DataError(
                f"The table has the column {show(new)} where {show(old)} was fitted. Give the same "
                "columns, in the same order."
            )
        return _numbers(frame)

    def _with_gaps(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rows that have a gap, in blocks."""
        rows, width = np.flatnonzero(np.isnan(values).any(1)), self._draws[0].loadings.size
        return (rows[at] for at in blocks(len(rows), _BLOCK_ENTRIES // width) if len(rows))

    def _like(self, table: Any, values: np.ndarray) -> Any:
        wanted = getattr(self, "_sklearn_output_config", {}).get("transform")
        if not _is_labelled(table):
            if wanted == "pandas":
                return pd.DataFrame(values, columns=self.get_feature_names_out())
            kind = np.asarray(table).dtype
            return values.astype(kind if kind.kind == "f" else float)
        frame = _frame(table).copy()
        for k, (_, column) in enumerate(list(frame.items())):
            if column.hasnans:
                frame.isetitem(k, _filled(column, values[:, k]))
        return (
            frame if isinstance(table, pd.DataFrame) or wanted == "pandas" else _back(table, frame)
        )

    # The rest of scikit-learn's protocol

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the options."""
        return {"rank": self.rank, "seed": self.seed, "progress": self.progress}

    def set_params(self, **params: Any) -> Self:
        """Change some options, for the next `fit`."""
        for name, value in params.items():
            options.choice("An option's name", name, self.get_params())
            setattr(self, name, value)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """With ``"pandas"``, return a DataFrame even for an array."""
        options.choice("transform", transform, (None, "default", "pandas"))
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # which `clone` keeps
        return self

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the columns' names, which do not change."""
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(self.n_features_in_)])
        return np.asarray(names if input_features is None else input_features, object)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        gaps = InputTags(allow_nan=True)
        return Tags(None, TargetTags(required=False), TransformerTags(), input_tags=gaps)

    def __repr__(self) -> str:
        return f"Imputer(rank={self.rank!r}, seed={self.seed!r})"


def _is_labelled(table: Any) -> bool:
    return hasattr(table, "columns")


def _frame(table: Any) -> pd.DataFrame:
    if _is_labelled(table):
        frame = to_pandas(table, "(a row's values)")
    elif np.ndim(array := np.asanyarray(table)) == 2:
        frame = pd.DataFrame(array)
    else:
        raise DataError(f"Expected a DataFrame or a dense 2-D array, not {show(table)}.")
    if frame.empty:
        raise DataError(f"The table is empty: its shape is {frame.shape}.")
    return frame


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    """Return the table as floats, or name a column that cannot be."""
    values = np.full(frame.shape, np.nan)
    for k, (name, column) in enumerate(frame.items()):
        column = native(column.astype(object) if column.dtype == "category" else column)
        if column.dtype.kind in "biuf":
            values[:, k] = column.to_numpy(float, na_value=np.nan)
        elif len(seen := column.dropna()):
            word = next((x for x in seen if not is_number(str(x))), seen.iloc[0])
            raise DataError(
                f"The column {show(name)} holds {show(word)}, which is not a number. Leave the "
                "column out, or code it: an order as 1, 2, 3, and categories as columns of 0 and 1."
            )
        if (wild := np.abs(values[:, k]) > MAX_MAGNITUDE).any():
            raise DataError(
                f"The column {show(name)} holds {values[wild, k][0]:g}, which is past the limit of "
                f"{MAX_MAGNITUDE:g}. Rescale it, or make that a gap."
            )
    return values


def _cells(marginals: list[Marginal], values: np.ndarray) -> Cells:
    low, high = np.array(list(map(Marginal.interval, marginals, values.T))).transpose(1, 2, 0)
    return Cells(*(np.where(np.isnan(values), np.nan, x) for x in (low, high)))


def _filled(column: pd.Series, values: np.ndarray) -> pd.Series:
    """Return the column with these values, in its own type if that can hold them."""
    filled, kind = pd.Series(values, column.index), column.dtype
    if isinstance(kind, pd.CategoricalDtype):
        return filled.astype(kind) if filled.isin(kind.categories).all() else filled
    if kind.kind == "f" or (kind.kind in "biu" and np.all(values % 1 == 0)):
        return filled.astype(kind)
    return filled


def _back(table: Any, frame: pd.DataFrame) -> Any:
    """Return a pandas table as one of the library that ``table`` is from: Arrow, or Polars."""
    return getattr(type(table), "from_pandas", type(table))(frame)
