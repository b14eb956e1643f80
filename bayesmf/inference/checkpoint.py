"""The file that a long run is saved to as it goes."""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import storage
from bayesmf.fit.fit import Fit
from bayesmf.fit.record import STATE, Record
from bayesmf.inference.plan import Plan
from bayesmf.model.likelihoods.own import Likelihood
from bayesmf.runtime import check_target

SECONDS = 60
"""The least time between two saves."""

SHARE = 0.05
"""The most of a run's time that is spent on saving it."""


@dataclass
class Checkpoint:
    """``completed`` adds to a record whatever its model has beside the sampled part."""

    path: Path
    completed: Callable[[Record], Record] = lambda record: record
    _due: float = field(default=math.nan, init=False)

    @classmethod
    def at(cls, path: Any, completed: Callable[[Record], Record] | None = None) -> Self | None:
        """Return the checkpoint that an option asks for, having checked that it can be written."""
        if path is None or isinstance(path, cls):
            return path
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"checkpoint must be a file's path, such as 'run.nc', not {path!r}.")
        check_target(Path(path))
        return cls(Path(path), completed) if completed else cls(Path(path))

    def earlier(self, run: str, likelihood: Any) -> Record | None:
        """Return what the file holds of this run. A file of anything else is never replaced."""
        found = self.path.expanduser()
        if not found.exists() or not found.stat().st_size:
            return None
        try:
            record = storage.read(
                self.path, likelihood if isinstance(likelihood, Likelihood) else None
            )
        except DataError as error:
            raise DataError(f"The checkpoint cannot be used. {error}") from error
        if STATE not in record.groups or record.groups[STATE].attrs["run"] != run:
            raise DataError(
                f"{self.path} holds a fit with other ratings or options, so it is no checkpoint of "
                "this run. Delete it, or choose another name."
            )
        return record

    def save_if_due(self, so_far: Callable[[], Record]) -> None:
        if math.isnan(self._due):
            self._due = monotonic() + SECONDS
        if (started := monotonic()) >= self._due:
            self.save(so_far())
            self._due = monotonic() + max(SECONDS, (monotonic() - started) / SHARE)

    def save(self, record: Record) -> None:
        """A full disk must not end the run that the file is there to protect."""
        try:
            Fit(self.completed(record)).save(self.path)
        except (OSError, DataError) as error:
            warn(f"The checkpoint could not be written. {error}", DataWarning)


def call_facts(
    plan: Plan, draws: int | None, thin: int | None, hyperparameters: str | None
) -> tuple[object, ...]:
    """Return what stands for a call's options in its `run_digest`.

    It is part of the file format: an option that is left out has a fixed code, whatever its default
    is, so that the same call goes on from the checkpoint of an earlier release.
    """
    length, growth = (plan.draws, 1) if draws else (600, 4) if thin else (200, 16)
    facts = length, plan.tune, plan.chains, plan.thin, growth
    return (*facts, hyperparameters) if hyperparameters == "sampled" else facts


def run_digest(train: Ratings, *options: object) -> str:
    """Return a checksum of all that decides a run's draws."""
    if isinstance(train, ShardedRatings):
        counts = [x[side] for x in (train._counts, train._withheld_counts) for side in x]
        facts = zlib.crc32(np.concatenate(counts).data), train._mean, train._sd, train.parts.runs
        return run_digest(train._local, *options, facts)
    given = train.user_features, train.item_features, pd.DataFrame(train.context)
    tables = [table for table in given if table is not None and len(table)]
    tables += [pd.DataFrame(index=ids) for ids in (train.users, train.items)]
    arrays = [train.user_index, train.item_index, train.values, train.times]
    arrays += [train.withheld_user_index, train.withheld_item_index]
    arrays += [pd.util.hash_pandas_object(_hashable(table)).to_numpy() for table in tables]
    digest = zlib.crc32(repr((options, train.scale, [list(x) for x in tables])).encode())
    for array in (x for x in arrays if x is not None):
        digest = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, digest)
    return f"{digest:08x}"


def _hashable(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: str for name, x in table.items() if x.dtype == object})
