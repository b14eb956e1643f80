"""The Gibbs update of all rows of one side, which are independent given the other."""

import numpy as np

from bayesmf.model.layout import Side, State
from bayesmf.model.links import IDENTITY
from bayesmf.model.spec import Spec
from bayesmf.ops import row_draws as kernels
from bayesmf.ops.simd import aligned_zeros
from bayesmf.runtime.threads import in_parallel

SINGLE = np.float32


def draw_side(
    spec: Spec,
    side: Side,
    state: State,
    rng: np.random.Generator,
    overshoot: float,
    *,
    exact: bool = True,
) -> tuple[State, float]:
    """Return new factors and biases, and the share of rows that moved.

    Without ``exact`` the logistic link's proposals are all accepted. Far from the posterior the
    Metropolis test would refuse nearly every one, however much better it is.
    """
    blocks = [prior.block for prior in spec.priors_of(side)]
    rows = np.column_stack([state[block.name] for block in blocks]).astype(SINGLE, copy=False)
    evidence = _evidence(spec, side, state, rows.shape[1])
    priors = _priors(spec, side, state, rng, evidence.design.shape[1])
    pieces = side.groups.pieces(cost_of_a_row=60, cost_of_a_piece=200_000)

    def draw(task: tuple[slice, np.random.Generator]) -> int:
        piece, own_rng = task
        count = piece.stop - piece.start
        noise = own_rng.standard_normal((count, rows.shape[1]), SINGLE)
        arguments = piece.start, side.groups, evidence, priors, rows, noise
        if spec.layout.link is IDENTITY:
            kernels.draw_rows(*arguments, overshoot)
            return count
        inertia, thresholds = 0.95 * own_rng.random(count), -own_rng.exponential(size=count)
        return kernels.propose_rows(*arguments, inertia, thresholds - (0 if exact else np.inf))

    seeds = rng.integers(2**63, size=len(pieces))
    moved = in_parallel(draw, zip(pieces, map(np.random.default_rng, seeds), strict=True))
    rank = spec.layout.rank
    new = {blocks[0].name: rows[:, :rank]} | {block.name: rows[:, rank] for block in blocks[1:]}
    return {name: values.astype(float) for name, values in new.items()}, sum(moved) / side.size


def _evidence(spec: Spec, side: Side, state: State, width: int) -> kernels.Evidence:
    layout, facing = spec.layout, spec.layout.facing(side)
    design = aligned_zeros(facing.size, width + 1, np.empty(0, SINGLE))
    design[:, : layout.rank] = state[f"{facing.name}_factors"]
    shift = np.zeros(facing.size, SINGLE)
    if spec.has_biases:
        design[:, layout.rank] = 1
        shift += state[f"{facing.name}_bias"] + state["offset"]
    precision = state["noise_precision"] * layout.span**2
    return kernels.Evidence(
        design,
        shift,
        own=(precision * spec.likelihood.weights(state, side)).astype(SINGLE),
        other=spec.likelihood.weights(state, facing).astype(SINGLE),
        target=state["_target"],
        extra=np.asarray(state.get("extra_score", ()), SINGLE),
    )


def _priors(
    spec: Spec, side: Side, state: State, rng: np.random.Generator, stride: int
) -> kernels.Priors:
    factors, *biases = (prior.conditional(state, rng) for prior in spec.priors_of(side))
    rank = spec.layout.rank
    precision = np.zeros((len(factors.precision), stride, stride), SINGLE)
    precision[:, :rank, :rank] = factors.precision
    bias_precision = biases[0].diagonal()[:, 0] if biases else np.zeros(side.size)
    return kernels.Priors(
        precision,
        factors.component,
        factors.tightness.astype(SINGLE),
        bias_precision.astype(SINGLE),
        np.hstack([prior.pull() for prior in (factors, *biases)], dtype=SINGLE),
    )
