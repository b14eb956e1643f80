"""One Gibbs chain, the draws that it keeps, and the saved form from which it can go on exactly.

Where the priors' parameters are tuned, one chain draws them through most of the warm-up. They are
then held at the average of their last draws (empirical Bayes), and all the chains fork from there.

Draws are kept in single precision, and a chain's running sums have their own rounding. So what is
saved is each `ChainState` bit for bit, with its random stream.
"""

import io
import json
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit.factors import NewRows, new_rows_of
from bayesmf.fit.record import STATE, Record
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.draws import misfit
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.plan import Plan
from bayesmf.inference.start import dispersed
from bayesmf.model.blocks import SIDES
from bayesmf.model.model import Model
from bayesmf.model.parts import State

AVERAGED = 10
"""The most draws that a held parameter is the average of. Over more, the factors would turn."""

_RECOVERY = 20
"""The sweeps that a chain needs to forget that its rows were scattered."""


STATS = ("data_log_density", "train_rmse", "row_acceptance_rate")


@dataclass
class Chain:
    """Where a chain stands after so many ``sweeps``, and what it has kept beside its draws.

    ``averages`` holds what the draws so far add to each parameter's held value.
    """

    at: ChainState
    rng: np.random.Generator
    sweeps: int = 0
    stats: list[tuple[float, ...]] = field(default_factory=list)
    new_rows: list[NewRows] = field(default_factory=list)
    averages: State = field(default_factory=dict)

    def advance(self, moves: list[gibbs.Move], plan: Plan, store: State) -> None:
        model, exact = self.at.model, gibbs.is_exact(self.sweeps, plan.tune)
        if plan.tuning and not model.likelihood.is_conjugate:  # the fork scatters the rows again
            exact &= (
                not plan.tuning
                <= self.sweeps
                < min(plan.tuning, plan.tune - _RECOVERY) + gibbs.BOLD
            )
        self.at = gibbs.sweep(gibbs.due(moves, self.sweeps), self.at, self.rng, exact=exact).plain()
        self.sweeps += 1
        if plan.tuning:
            count = min(AVERAGED, 1 + plan.tuning // 10)
            for name in model.hyperparameters if 0 <= plan.tuning - self.sweeps < count else ():
                value = self.at.values[name]
                value = 1 / value if _is_precision(model, name) else value
                self.averages[name] = self.averages.get(name, 0) + value / count
        if self.sweeps > plan.tune and (self.sweeps - plan.tune) % plan.thin == 0:
            self.keep(store)

    def forked(self, plan: Plan) -> list["Chain"]:
        """Return the plan's chains, which start from this one's tuned values."""
        whole, model = self.at.whole(), self.at.model
        held = {x: 1 / y if _is_precision(model, x) else y for x, y in self.averages.items()}
        values, chains = whole.values | held, []
        scatter = plan.chains > 1 and plan.tune - self.sweeps >= _RECOVERY
        for rng in map(np.random.default_rng, self.rng.integers(2**63, size=plan.chains)):
            own = dispersed(model, values, rng) if scatter else values
            chains.append(
                Chain(ChainState(model, own, 0, whole.mean_terms).plain(), rng, self.sweeps)
            )
        return chains

    def keep(self, store: State) -> None:
        whole, model = self.at.whole(), self.at.model
        for name, array in store.items():
            array[len(self.stats)] = whole.values[name]
        self.new_rows.append(new_rows_of(model, whole.values, whole.mean_terms))
        density, squares = self.at.total(model.user, misfit)
        self.stats.append((density, np.sqrt(squares / len(model.ratings)), self.at.accepted))

    def halve(self, store: State) -> None:
        """Forget every other draw."""
        self.stats, self.new_rows = self.stats[1::2], self.new_rows[1::2]
        for array, draw in product(store.values(), range(len(self.stats))):
            array[draw] = array[2 * draw + 1]


def _is_precision(model: Model, name: str) -> bool:
    """Return whether each entry is one over a variance.

    It is the variances that are averaged. Any other mean is lower, and makes intervals too narrow.
    """
    is_matrix = "other_factor" in model.dims.get(name, ())
    return name.endswith(("_precision", "_shape")) and not is_matrix


def group_of(model: Model, plan: Plan, chains: list[Chain]) -> xr.Dataset | None:
    """Return the group, or None if chains on a cluster were stopped out of step."""
    if len({chain.sweeps for chain in chains}) > 1:
        return None
    arrays: dict[str, Any] = {}
    for k, at in enumerate(chain.at.whole() for chain in chains):
        arrays |= {f"{k}/values/{name}": x for name, x in at.values.items()}
        arrays |= {f"{k}/shifts/{name}": x for name, x in at.mean_terms.items()}
        arrays |= {f"{k}/averages/{name}": x for name, x in chains[k].averages.items()}
        arrays |= {f"{k}/sums/{name}": x for name, x in at.sums.items() if name != "weights"}
    np.savez(archive := io.BytesIO(), **arrays)
    facts = plan.facts() | {f"{side.name}s": side.size for side in model.sides}
    streams = json.dumps([chain.rng.bit_generator.state for chain in chains])
    return xr.Dataset(
        {"positions": ("byte", np.frombuffer(archive.getvalue(), np.uint8))},
        attrs=facts | {"sweeps": chains[0].sweeps, "streams": streams},
    )


def chains_in(record: Record, model: Model) -> list[Chain]:
    """Undo `group_of`."""
    group, predictor = record.groups[STATE], record.factor_model
    assert predictor is not None
    with np.load(io.BytesIO(group["positions"].to_numpy().tobytes())) as archive:
        arrays = dict(archive)

    def under(prefix: str) -> State:
        return {x.removeprefix(prefix): arrays[x] for x in arrays if x.startswith(prefix)}

    shapes = {name: np.shape(x) for name, x in model.start().items()}
    if shapes != {name: x.shape for name, x in under("0/values/").items()}:
        raise DataError("This run is of another version of its model. Update the fit instead.")
    stats, made, chains = record.groups["sample_stats"], _made(record), []
    for k, stream in enumerate(json.loads(group.attrs["streams"])):
        rng = np.random.default_rng()
        rng.bit_generator.state = stream
        at = ChainState(model, under(f"{k}/values/"), 0, under(f"{k}/shifts/"), under(f"{k}/sums/"))
        rows = list(zip(*(stats[name][k, :made].to_numpy() for name in STATS), strict=True))
        first = k * stats.sizes["draw"]
        new_rows = [_under(predictor.new_rows, first + draw) for draw in range(made)]
        kept = rows, new_rows, under(f"{k}/averages/")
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


def _under(new_rows: NewRows, draw: int) -> NewRows:
    """Return one draw of new rows' priors whose arrays are stacked."""
    return {
        name: replace(
            each,
            **{x.name: y[draw] for x in fields(each) if np.ndim(y := getattr(each, x.name))},
        )
        for name, each in new_rows.items()
    }
