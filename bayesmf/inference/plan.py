"""What a sampler is asked for, and what it returns."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import xarray as xr

from bayesmf.distributed import cluster
from bayesmf.errors import DataError
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import STATE, Record
from bayesmf.model.model import Model
from bayesmf.runtime import memory, options

KEPT = 250
"""The draws that a default chain keeps."""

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

    def doubled(self) -> Self:
        """Return the plan of a run twice as long, which keeps as many draws."""
        thin = 2 * self.thin
        return replace(self, draws=self.kept * thin, thin=thin, growth=self.growth // 2)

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
