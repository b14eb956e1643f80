"""Where a run of chains stands, as a group of its fit, from which it can go on exactly.

Draws are kept in single precision, and a chain's running sums have their own rounding. So the
group holds each chain's `Position` bit for bit, with its random stream.
"""

import io
import json
from dataclasses import fields, replace
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.fit.factors import Populations
from bayesmf.fit.record import Record
from bayesmf.fit.updating import STATE
from bayesmf.inference.gibbs.chain import Chain
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sweeps import STATS
from bayesmf.inference.plan import Plan
from bayesmf.model.blocks import SIDES
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

_PLAN = "draws", "tune", "chains", "thin", "room", "tuning"
_SUMS = "scores", "effects"


def of(spec: Spec, plan: Plan, chains: list[Chain]) -> xr.Dataset | None:
    """Return the group, or None if chains on a cluster were stopped out of step."""
    if len({chain.sweeps for chain in chains}) > 1:
        return None
    arrays: dict[str, Any] = {}
    for k, at in enumerate(chain.position.whole() for chain in chains):
        arrays |= {f"{k}/values/{name}": x for name, x in at.values.items()}
        arrays |= {f"{k}/shifts/{name}": x for name, x in at.shifts.items()}
        arrays |= {f"{k}/averages/{name}": x for name, x in chains[k].averages.items()}
        arrays |= {f"{k}/sums/{name}": x for name in _SUMS if (x := getattr(at, name)) is not None}
    np.savez(archive := io.BytesIO(), **arrays)
    facts = {name: int(x) for name in _PLAN if (x := getattr(plan, name)) is not None}
    facts |= {f"{side.name}s": side.size for side in spec.layout.sides}
    streams = json.dumps([chain.rng.bit_generator.state for chain in chains])
    return xr.Dataset(
        {"positions": ("byte", np.frombuffer(archive.getvalue(), np.uint8))},
        attrs=facts | {"sweeps": chains[0].sweeps, "streams": streams},
    )


def plan_in(record: Record, progress: bool | None) -> Plan:
    facts = record.groups[STATE].attrs
    return Plan(**{name: int(facts[name]) for name in _PLAN if name in facts}, progress=progress)


def is_done(record: Record) -> bool:
    plan = plan_in(record, None)
    return plan.room == 1 and bool(record.groups[STATE].attrs["sweeps"] == plan.sweeps)


def ratings_in(record: Record) -> Ratings:
    """Return the ratings as they were sampled, before ids that only have features were added."""
    if record.totals is not None:
        if record.sharded is None:
            raise DataError(
                "This run's ratings were on a cluster, and a saved fit does not reach them. To go "
                "on from a checkpoint, make the same call of sample again."
            )
        return record.sharded
    train, facts = record.train, record.groups[STATE].attrs
    return replace(train, users=train.users[: facts["users"]], items=train.items[: facts["items"]])


def chains_in(record: Record, spec: Spec) -> list[Chain]:
    """Undo `of`."""
    group, predictor = record.groups[STATE], record.factor_model
    assert predictor is not None
    with np.load(io.BytesIO(group["positions"].to_numpy().tobytes())) as archive:
        arrays = dict(archive)

    def under(prefix: str) -> State:
        return {x.removeprefix(prefix): arrays[x] for x in arrays if x.startswith(prefix)}

    shapes = {name: np.shape(x) for name, x in spec.start(np.random.default_rng(0)).items()}
    if shapes != {name: x.shape for name, x in under("0/values/").items()}:
        raise DataError("This run is of another version of its model. Update the fit instead.")
    stats, made, chains = record.groups["sample_stats"], _made(record), []
    for k, stream in enumerate(json.loads(group.attrs["streams"])):
        rng = np.random.default_rng()
        rng.bit_generator.state = stream
        sums: dict[str, Any] = under(f"{k}/sums/")
        at = Position(under(f"{k}/values/"), shifts=under(f"{k}/shifts/"), **sums)
        rows = stats[list(STATS)].isel(chain=k, drop=True).to_dataframe().to_dict("records")
        first = k * stats.sizes["draw"]
        populations = [_under(predictor.populations, first + draw) for draw in range(made)]
        at.stats = rows[-1]
        kept = rows[:made], populations, under(f"{k}/averages/")
        chains.append(Chain(at, rng, int(group.attrs["sweeps"]), *kept))
    return chains


def copy_draws(record: Record, store: State) -> None:
    """Put the draws that a run has kept at the start of each chain's arrays."""
    assert record.factor_model is not None
    facts, made = record.groups[STATE].attrs, _made(record)
    sampled = {side: slice(facts[f"{side}s"]) for side in SIDES} | {"draw": slice(made)}
    posterior = record.factor_model.posterior.isel(sampled)
    for name, array in store.items():
        array[:, :made] = posterior[name].to_numpy()


def _made(record: Record) -> int:
    """Return how many draws a chain has kept. A fit from the warm-up has one that is not."""
    facts = record.groups[STATE].attrs
    return int(max(facts["sweeps"] - facts["tune"], 0) // facts["thin"])


def _under(populations: Populations, draw: int) -> Populations:
    """Return one draw of populations whose arrays are stacked."""
    return {
        name: replace(
            each,
            **{x.name: y[draw] for x in fields(each) if np.ndim(y := getattr(each, x.name))},
        )
        for name, each in populations.items()
    }
