"""One sweep of the blocked Gibbs sampler, as a function of a state and a random generator.

Names in a state that start with an underscore are working values, and no part of a draw.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.gibbs.sides import draw_side
from bayesmf.model.layout import Side, State
from bayesmf.model.priors.spreads.base import Prior
from bayesmf.model.spec import Spec

OVERSHOOT = 0.5
"""How far over-relaxed draws land beyond their conditional mean. See `ops.rows.draw_rows`."""

TUNE = 150
"""The default number of sweeps of warm-up."""

STATS = ("data_log_density", "train_rmse", "row_acceptance_rate")


class Move(NamedTuple):
    """A draw of some variables given the rest. Its last argument is ``settled``, as in `sweep`."""

    names: set[str]
    draw: Callable[[State, np.random.Generator, bool], State]


def moves(spec: Spec) -> list[Move]:
    """Return the moves of one sweep, in order."""
    sweep, rng = [], np.random.default_rng(0)
    for side in spec.layout.sides:
        priors = spec.priors_of(side)
        sweep.append(Move({prior.block.name for prior in priors}, partial(_draw_rows, spec, side)))
        sweep += [Move(set(prior.start(rng)), partial(_draw_prior, prior)) for prior in priors]
        sweep += [
            Move({"offset", bias.block.name}, partial(_trade_offset, spec, bias))
            for bias in priors[1:]
        ]
    sweep.append(Move(set(spec.likelihood.start()), partial(_draw_noise, spec)))
    return [move for move in sweep if move.names]


def is_settled(sweeps: int, tune: int) -> bool:
    """Return whether a chain is past the first few sweeps of its warm-up."""
    return sweeps >= min(tune // 2, 10)


def sweep(
    spec: Spec, moves: list[Move], state: State, rng: np.random.Generator, *, settled: bool = True
) -> State:
    """Make each move once. A full sweep leaves each of `STATS` as a working value.

    A chain that is not yet ``settled`` takes bolder steps, which find the posterior but do not
    preserve it.
    """
    state = state | {"_row_acceptance_rate": np.array(0.0)}
    scores = state.pop("_scores", None)
    state["_target"] = spec.likelihood.target(
        state, lambda: _scores(spec, state) if scores is None else scores, rng
    )
    for move in moves:
        state |= move.draw(state, rng, settled)
    return state


def _draw_rows(
    spec: Spec, side: Side, state: State, rng: np.random.Generator, settled: bool
) -> State:
    rows, moved = draw_side(spec, side, state, rng, OVERSHOOT * settled, exact=settled)
    if not all(np.isfinite(values.sum()) for values in rows.values()):
        raise FitError(
            "The sampler's state is no longer finite. Use a larger penalty or a lower rank."
        )
    return rows | {"_row_acceptance_rate": state["_row_acceptance_rate"] + moved / 2}


def _draw_prior(prior: Prior, state: State, rng: np.random.Generator, settled: bool) -> State:
    return prior.draw(state, prior.block.rows(state[prior.block.name]), rng, OVERSHOOT * settled)


def _draw_noise(spec: Spec, state: State, rng: np.random.Generator, settled: bool) -> State:
    scores = _scores(spec, state)
    noise, stats = spec.likelihood.draw(state, scores, spec.noise_evidence(state), rng, settled)
    return noise | {"_scores": scores} | {f"_{name}": np.array(x) for name, x in stats.items()}


def _scores(spec: Spec, state: State) -> np.ndarray:
    scores = spec.scores(state, np.float32)
    return scores + state["extra_score"] if "extra_score" in state else scores


def _trade_offset(
    spec: Spec, bias: Prior, state: State, rng: np.random.Generator, settled: bool
) -> State:
    """Add to the offset what is taken from every bias of a side.

    No score changes, so only the priors have a say, under any link. Given the biases the offset
    could hardly move at all.
    """
    name, prior = bias.block.name, bias.conditional(state)
    each, own = prior.diagonal()[:, 0], spec.layout.score_sd**-2
    pull = each @ (state[name] - prior.mean[:, 0]) + own * (spec.layout.centre - state["offset"])
    precision = each.sum() + own
    amount = rng.normal(pull / precision, precision**-0.5)
    return {"offset": np.array(state["offset"] + amount), name: state[name] - amount}
