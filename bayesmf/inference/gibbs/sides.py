"""The Gibbs update of all rows of one side, which are independent given the other."""

from functools import partial
from typing import Any

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.gibbs.position import Position
from bayesmf.kernels import row_draws
from bayesmf.kernels.row_draws import standard_normals
from bayesmf.kernels.simd import aligned_zeros
from bayesmf.model.blocks import Side
from bayesmf.model.spec import Spec
from bayesmf.runtime.threads import in_parallel

SINGLE = np.float32


def draw_side(
    spec: Spec, side: Side, overshoot: float, at: Position, rng: Any, settled: bool
) -> None:
    """Draw each whole row.

    Until the chain has settled, the logistic link's proposals are all accepted. Far from the
    posterior the Metropolis test would refuse nearly every one, however much better it is.
    """
    rows, evidence = whole_rows(spec, side, at), evidence_of(spec, side, at)
    priors = priors_of(spec, side, at, rng)
    pieces, axes = _pieces(side), _principal_axes(spec, side, priors)
    if axes is not None:
        priors.precision[0] = np.diag(np.diagonal(axes.T @ priors.precision[0] @ axes))
        for matrix in (evidence.design, priors.mean, rows):
            matrix @= axes[: matrix.shape[1], : matrix.shape[1]]

    def draw(task: tuple[slice, np.random.Generator]) -> int:
        piece, own_rng = task
        count = piece.stop - piece.start
        noise = standard_normals(own_rng, (count, rows.shape[1]))
        arguments = piece.start, side.groups, evidence, priors, rows, noise
        if spec.layout.link.is_linear:
            row_draws.draw_rows(*arguments, overshoot * settled)
            return count
        inertia, thresholds = 0.95 * own_rng.random(count), -own_rng.exponential(size=count)
        return row_draws.propose_rows(*arguments, inertia, thresholds - (0 if settled else np.inf))

    seeds = rng.integers(2**63, size=len(pieces))
    moved = in_parallel(draw, zip(pieces, map(np.random.default_rng, seeds), strict=True))
    if axes is not None:
        rows @= axes.T[: rows.shape[1], : rows.shape[1]]
    set_rows(spec, side, at, rows, sum(moved))


def whole_rows(spec: Spec, side: Side, at: Position) -> np.ndarray:
    """Return a side's factors and biases, side by side."""
    return np.hstack([prior.rows(at.values) for prior in spec.priors_of(side)], dtype=SINGLE)


def set_rows(spec: Spec, side: Side, at: Position, rows: np.ndarray, moved: int) -> None:
    """Undo `whole_rows`, for new rows of which so many have moved."""
    places = spec.score.blocks(side.name)
    if not np.isfinite(rows.sum()):
        raise FitError(
            "The sampler's state is no longer finite. Use a larger penalty or a lower rank."
        )
    at.values |= {name: rows[:, place].astype(float) for name, place in places.items()}
    at.scores = None
    at.stats["row_acceptance_rate"] += moved / side.size / 2


def _is_sparse(spec: Spec, side: Side) -> bool:
    """Return whether most of a side's rows have far fewer ratings than factors."""
    return bool(np.mean(2 * side.counts < spec.layout.rank) > 0.5)


def _principal_axes(spec: Spec, side: Side, priors: row_draws.Priors) -> np.ndarray | None:
    """Return a rotation that makes a full prior diagonal, if that would speed up most rows."""
    (precision, *others), rank = priors.precision, spec.layout.rank
    is_full = np.count_nonzero(precision) > rank and not others
    if not is_full or not spec.layout.link.is_linear or not _is_sparse(spec, side):
        return None
    axes = np.eye(len(precision), dtype=SINGLE)
    axes[:rank, :rank] = np.linalg.eigh(precision[:rank, :rank].astype(float)).eigenvectors
    return axes


def _pieces(side: Side) -> list[slice]:
    return side.groups.pieces(cost_of_a_row=60, cost_of_a_piece=200_000)


def evidence_of(spec: Spec, side: Side, at: Position) -> row_draws.Evidence:
    state, score, facing = at.values, spec.score, side.facing
    design = aligned_zeros(facing.size, score.width(side.name) + 1, np.empty(0, SINGLE))
    precision = state["noise_precision"] * spec.layout.link.span**2

    def by_pair(values: Any) -> np.ndarray:
        return np.asarray(values if np.ndim(values) else (), SINGLE)

    return row_draws.Evidence(
        score.design(side.name, state, design),
        np.full(facing.size, score.rest(side.name, state), SINGLE),
        own=(precision * spec.noise.weights(state, side)).astype(SINGLE),
        other=spec.noise.weights(state, facing).astype(SINGLE),
        target=at.working.target,
        extra=by_pair(at.others(spec)),
        weight=by_pair(at.working.weight),
    )


def _stride(spec: Spec, side: Side) -> int:
    return aligned_zeros(0, spec.score.width(side.name) + 1, np.empty(0, SINGLE)).shape[1]


def flat_priors(spec: Spec, side: Side) -> row_draws.Priors:
    """Return priors that add nothing to the ratings' sums."""
    zeros, stride = partial(np.zeros, dtype=SINGLE), _stride(spec, side)
    mean, none = zeros((side.size, spec.score.width(side.name))), zeros(side.size)
    return row_draws.Priors(zeros((1, stride, stride)), none.astype(np.intp), none, none, mean)


def priors_of(spec: Spec, side: Side, at: Position, rng: Any) -> row_draws.Priors:
    each = [x.spread.conditional(at.values, at.shift(x), rng) for x in spec.priors_of(side)]
    (factors, *biases), rank, stride = each, spec.layout.rank, _stride(spec, side)
    precision = np.zeros((len(factors.precision), stride, stride), SINGLE)
    precision[:, :rank, :rank] = factors.precision
    bias_precision = biases[0].diagonal()[:, 0] if biases else np.zeros(side.size)
    return row_draws.Priors(
        precision,
        factors.component,
        factors.scale.astype(SINGLE),
        bias_precision.astype(SINGLE),
        np.hstack([prior.mean for prior in each], dtype=SINGLE),
    )
