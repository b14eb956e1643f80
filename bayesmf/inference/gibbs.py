"""One sweep of the blocked Gibbs sampler, as a function of a state and a random generator.

Names in a state that start with an underscore are working values, and no part of a draw.
"""

from collections.abc import Collection

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.rows import draw_side
from bayesmf.parts.layout import State
from bayesmf.parts.spec import Spec

OVERSHOOT = 0.5
"""How far over-relaxed draws land beyond their conditional mean. See `ops.rows.draw_rows`."""

BOLD_SWEEPS = 10
"""How many sweeps, at most, a chain takes before it counts as settled."""

STATS = ("data_log_density", "train_rmse", "acceptance_rate")


def sweep(
    spec: Spec,
    state: State,
    rng: np.random.Generator,
    *,
    settled: bool = True,
    held: Collection[str] = (),
) -> tuple[State, dict[str, float]]:
    """Draw every variable once, and return the new state with the values of `STATS`.

    A chain that is not yet ``settled`` takes bolder steps, which find the posterior but do not
    preserve it. A block of variables is left alone if any of them is ``held``.
    """
    likelihood, state = spec.likelihood, dict(state)
    state["_target"] = likelihood.target(state, lambda: _scores(spec, state), rng)
    overshoot, moved = OVERSHOOT if settled else 0.0, []

    def accept(new: State) -> None:
        if new.keys().isdisjoint(held):
            state.update(new)

    for side in spec.layout.sides:
        rows, share = draw_side(spec, side, state, rng, overshoot, exact=settled)
        accept(rows)
        moved.append(share)
        for prior in spec.priors_of(side):
            accept(prior.draw(state, prior.block.rows(state[prior.block.name]), rng, overshoot))
    if spec.has_biases:
        for side in spec.layout.sides:
            accept(_trade_offset(spec, f"{side.name}_bias", state, rng))
    state.pop("_scores", None)
    scores = state["_scores"] = _scores(spec, state)
    tied = np.sum(
        [p.noise_evidence(state, p.block.rows(state[p.block.name])) for p in spec.priors], 0
    )
    noise, stats = likelihood.draw(state, scores, tied, rng, settled)
    accept(noise)
    if not np.isfinite(stats["data_log_density"]):
        raise FitError(
            "The sampler's state is no longer finite. Use a larger penalty or a lower rank."
        )
    return state, stats | {"acceptance_rate": float(np.mean(moved))}


def blocks(spec: Spec) -> list[set[str]]:
    """Return the sets of variables that `sweep` draws together."""
    rng = np.random.default_rng(0)
    rows = [{prior.block.name for prior in spec.priors_of(side)} for side in spec.layout.sides]
    return [*rows, *(set(prior.start(rng)) for prior in spec.priors), set(spec.likelihood.start())]


def _scores(spec: Spec, state: State) -> np.ndarray:
    if "_scores" in state:
        return state["_scores"]
    scores = spec.scores(state, np.float32)
    return scores + state["extra_score"] if "extra_score" in state else scores


def _trade_offset(spec: Spec, name: str, state: State, rng: np.random.Generator) -> State:
    """Add to the offset what is taken from every bias of a side.

    No score changes, so only the priors have a say, under any link. Given the biases the offset
    could hardly move at all.
    """
    prior = next(prior for prior in spec.priors if prior.block.name == name).conditional(state)
    each, own = prior.diagonal()[:, 0], spec.layout.score_sd**-2
    pull = each @ (state[name] - prior.mean[:, 0]) + own * (spec.layout.centre - state["offset"])
    precision = each.sum() + own
    amount = rng.normal(pull / precision, precision**-0.5)
    return {"offset": np.array(state["offset"] + amount), name: state[name] - amount}
