"""What a sampler is asked for, what it returns, and the file that it is saved to as it goes."""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.distributed import cluster
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit import storage
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.fit import Fit
from bayesmf.fit.record import STATE, Record
from bayesmf.model.likelihoods.own import Likelihood
from bayesmf.model.model import Model
from bayesmf.runtime import check_target, memory, options

KEPT = 250
"""The most draws that a default chain keeps."""

LONGEST = 1000
"""The most sweeps that a default chain makes after its warm-up."""

TUNE = {"gibbs": 150, "nuts": 500}
"""The default number of iterations of warm-up."""

_SAVED = "draws", "tune", "chains", "thin", "growth", "tuning"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `FactorModel.sample`.

    ``growth`` is how many times as long the run may still become: a power of two. ``tuning`` is
    the number of sweeps after which the priors' parameters are held, or None if they never are.
    """

    draws: int
    tune: int
    chains: int
    thin: int
    progress: bool | None
    client: Any = None
    growth: int = 1
    tuning: int | None = None

    def __post_init__(self) -> None:
        options.whole("draws", self.draws)
        options.whole("tune", self.tune, 0)
        options.whole("chains", self.chains)
        options.whole("thin", self.thin, 1, self.draws)
        cluster.check(self.client)

    @classmethod
    def asked(
        cls,
        sampler: str,
        hyperparameters: str | None,
        draws: int | None,
        tune: int | None,
        thin: int | None,
        chains: int,
        progress: bool | None,
        client: Any,
    ) -> Self:
        """Return the plan for these options, with the sampler's defaults for any that are None."""
        options.choice("sampler", sampler, TUNE)
        options.choice("hyperparameters", hyperparameters, ("tuned", "sampled", None))
        grows = sampler == "gibbs" and draws is None and thin is None
        if draws is None:
            draws, thin = (KEPT, 1) if grows else (600, 3 if thin is None else thin)
        plan = cls(
            draws=draws,
            tune=TUNE[sampler] if tune is None else tune,
            chains=chains,
            thin=1 if thin is None else thin,
            progress=progress,
            client=client,
            growth=LONGEST // KEPT if grows else 1,
        )
        if sampler == "gibbs" and plan.tune and hyperparameters != "sampled":
            return replace(plan, tuning=plan.tune - plan.tune // 5)
        if hyperparameters == "tuned":
            raise DataError(
                "The priors' parameters are tuned in a warm-up of the Gibbs sampler, and this run "
                "has none. Leave hyperparameters= out."
            )
        return plan

    @classmethod
    def of(cls, record: Record, progress: bool | None) -> Self:
        """Return the plan of a Gibbs run, as far as it had grown."""
        facts = record.groups[STATE].attrs
        return cls(**{x: int(facts[x]) for x in _SAVED if x in facts}, progress=progress)

    def facts(self) -> dict[str, int]:
        return {name: int(x) for name in _SAVED if (x := getattr(self, name)) is not None}

    @property
    def kept(self) -> int:
        return self.draws // self.thin

    @property
    def sweeps(self) -> int:
        return self.tune + self.kept * self.thin

    def holds(self, sweeps: int) -> bool:
        """Return whether the priors' parameters are held after so many sweeps."""
        return self.tuning is not None and sweeps >= self.tuning

    def grown(self) -> Self:
        """Return the plan of a longer run. In two steps it doubles, and keeps as many draws."""
        if self.kept < KEPT:
            return replace(self, draws=KEPT * self.thin, growth=self.growth // 2)
        return replace(self, draws=2 * self.thin * round(0.72 * KEPT), thin=2 * self.thin)

    def extended(self, draws: int) -> Self:
        """Return the plan of a run that is longer by exactly so many iterations."""
        options.whole("draws", draws, 0)
        if not draws:
            return self
        longer = replace(self, draws=self.draws + draws, growth=1)
        if longer.kept == self.kept:
            raise DataError(
                f"This run keeps one iteration in {self.thin}, so {draws} more would add no draw.",
                f"Pass {{draws:{self.thin}}} or more.",
            )
        return longer

    def check_memory(self, model: Model, *, may_thin: bool = True) -> None:
        """Refuse a run whose draws cannot fit, and name the ``thin`` with which they would."""
        entries, local = model.entries, len(model.ratings._local)
        a_draw = 4 * (entries + model.user.size + model.item.size) + 96 * model.score.rank**2
        working = self.chains * (40 * entries + 12 * local) + 24 * local
        if self.client is not None:  # the chains work elsewhere, and their draws are joined here
            a_chain = working / self.chains + a_draw * self.kept
            if a_chain > (allowed := cluster.worker_memory(self.client)):
                raise DataError(
                    f"A chain of {self.kept:,} draws would need {a_chain / 1e9:,.1f} GB of memory, "
                    f"and a worker is allowed {allowed / 1e9:,.1f} GB. Raise thin=, lower the rank "
                    "or use larger workers."
                )
            a_draw, working = 2 * a_draw, 0
        # The margin keeps the advice good when free memory has dropped a little by the next try.
        room = int((0.9 * memory.free_memory() - working) // (a_draw * self.chains))
        cure = "Use a lower rank or fewer chains."
        if not may_thin:
            cure = "Ask for fewer draws."
        elif room >= 1:
            cure = f"Pass thin={-(-self.draws // room)} to keep fewer of them."
        size = working + a_draw * self.chains * self.kept
        memory.room_for(size, f"Keeping {self.chains} x {self.kept:,} draws", cure)


class Draws(NamedTuple):
    """What a sampler returns. ``state`` is what it needs to go on, if it can."""

    predictor: FactorPredictor
    stats: xr.Dataset
    finished: bool
    state: xr.Dataset | None = None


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
    arrays = [train.user_index, train.item_index, train.values, train.times, train.weights]
    arrays += [train.withheld_user_index, train.withheld_item_index]
    arrays += [pd.util.hash_pandas_object(_hashable(table)).to_numpy() for table in tables]
    digest = zlib.crc32(repr((options, train.scale, [list(x) for x in tables])).encode())
    for array in (x for x in arrays if x is not None):
        digest = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, digest)
    return f"{digest:08x}"


def _hashable(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: str for name, x in table.items() if x.dtype == object})
