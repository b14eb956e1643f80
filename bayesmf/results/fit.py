"""What every model returns, however it was fitted."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from bayesmf.errors import FitWarning, warn
from bayesmf.results import prediction, storage, summary, tree
from bayesmf.results.record import Record, Status


def announce(record: Record) -> Fit:
    """Return a fresh fit, with a warning if it did not end well."""
    if not record.ok:
        warn(f"{record.model}: {record.message}", FitWarning)
    return Fit(record)


class Fit:
    """A fitted model. It comes from a model's ``fit`` or ``sample``, or from `load`.

    Only your own ids go in and come out, and all results are in your rating units.
    """

    def __init__(self, _record: Record) -> None:
        self._record = _record

    @property
    def status(self) -> Status:
        """How the fit ended.

        ``"converged"``, ``"early_stopped"`` on validation ratings and ``"completed"`` are good.
        ``"max_iter"``, ``"collapsed"`` and ``"interrupted"`` came with a `FitWarning`.
        """
        return self._record.status

    @property
    def history(self) -> pd.DataFrame:
        """A row for each iteration, or for each draw."""
        return self._record.history.copy()

    @cached_property
    def idata(self) -> xr.DataTree:
        """The fit as ArviZ takes it. A point estimate is one chain of one draw."""
        return tree.to_tree(self._record)

    def predict(
        self, pairs: Any, *, ci_prob: float | None = None, include_noise: bool = True
    ) -> pd.DataFrame:
        """Predict ratings.

        Parameters
        ----------
        pairs : DataFrame, Ratings or list of (user, item)
        ci_prob : float, optional
            The probability inside a posterior's equal-tailed interval; by default ArviZ's, 0.89.
        include_noise : bool
            Whether ``sd`` and the interval are for a new rating, or else for its expectation.

        Returns
        -------
        DataFrame
            ``user, item, mean, known_user, known_item``, in the order asked. A posterior adds
            ``sd, lower, upper``. An unknown user or item gets its prior's prediction.
        """
        return prediction.predict(self._record, pairs, ci_prob, include_noise)

    def predict_proba(self, pairs: Any) -> pd.DataFrame:
        """Return the probability of each rating level.

        The ordinal likelihood models these directly. Any other fit gives a level the share of
        its Gaussian predictive distribution that is nearest to that level.

        Parameters
        ----------
        pairs : DataFrame, Ratings or list of (user, item)

        Returns
        -------
        DataFrame
            A column for each level, and a row for each pair, indexed by user and item.
        """
        return prediction.predict_proba(self._record, pairs)

    def score(self, test: Any, *, ci_prob: float | None = None) -> pd.Series:
        """Measure the error on held-out ratings. All count, those of unknown ids too.

        Parameters
        ----------
        test : Ratings or DataFrame
        ci_prob : float, optional
            As in `predict`.

        Returns
        -------
        Series
            ``rmse``, ``mae``, ``n``, and ``n_cold``, the number with an unknown user or item. A
            posterior adds ``coverage``, the share inside their intervals, and ``elpd``, the sum
            of their log probabilities (log densities, if ratings are continuous).
        """
        return prediction.score(self._record, test, ci_prob)

    def summary(self) -> pd.DataFrame:
        """Return a short table of the quantities that do not change when factors are rotated."""
        return summary.table(self._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, training ratings included, to one NetCDF file for `load`.

        An earlier file at ``path`` is replaced only once the new one is whole.
        """
        storage.write(self.idata, self._record, Path(path))

    def __repr__(self) -> str:
        return summary.describe(self._record)


def load(path: str | os.PathLike[str]) -> Fit:
    """Open a model that `Fit.save` wrote. No code in the file is run.

    Raises
    ------
    DataError
        If the file is damaged, is not a bayesmf model, or comes from a newer release.
    """
    return Fit(storage.read(Path(path)))
