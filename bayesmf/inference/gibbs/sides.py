"""The update of all rows of one side, which are independent given the other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bayesmf.errors import FitError
from bayesmf.inference.gibbs.state import SINGLE, ChainState, forget
from bayesmf.kernels.rows import RowPriors, Targets, draw_rows, standard_normals, step_rows
from bayesmf.kernels.simd import aligned_zeros
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import metropolis
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.noise import side_weights
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.shards import ByUser
from bayesmf.runtime.threads import in_parallel

RELAXATION = 0.6
"""How far over-relaxed draws land beyond their conditional mean. See `kernels.rows.draw_rows`."""

_REACH = 3.0
"""How far one rating may move its score in a sweep that is not exact, in sds of the scores."""


def draw_side(name: str, at: ChainState, rng: Any, exact: bool) -> None:
    side = at.model.user.named(name)
    rows, priors, moved = whole_rows(at, side), row_priors(at, side, rng), np.ones(1)
    if at.model.likelihood.is_conjugate:
        _draw_exactly(side, targets_of(at, side), priors, rows, rng, RELAXATION * exact)
    else:
        approximate = partial(_Approximation, at, side, priors, rng, exact)
        rows, moved = metropolis(rows, approximate, rng, exact)
    set_rows(at, side, rows)
    at.accepted += moved.mean() / 2


def _draw_exactly(
    side: Side, targets: Targets, priors: RowPriors, rows: np.ndarray, rng: Any, relaxation: float
) -> None:
    axes = _principal_axes(side, priors)
    if axes is not None:
        priors.precision[0] = np.diag(np.diagonal(axes.T @ priors.precision[0] @ axes))
        for matrix in (targets.design, priors.mean, rows):
            matrix @= axes[: matrix.shape[1], : matrix.shape[1]]

    def draw(piece: slice, noise: np.ndarray) -> None:
        draw_rows(piece.start, side.groups, targets, priors, rows, noise, relaxation)

    _in_pieces(side, draw, rows.shape[1], rng)
    if axes is not None:
        rows @= axes.T[: rows.shape[1], : rows.shape[1]]


def _principal_axes(side: Side, priors: RowPriors) -> np.ndarray | None:
    """Return a rotation that makes a full prior diagonal, if that would speed up most rows."""
    (precision, *others), rank = priors.precision, np.count_nonzero(priors.precision[0].diagonal())
    if others or np.count_nonzero(precision) == rank or np.mean(2 * side.counts < rank) <= 0.5:
        return None
    axes = np.eye(len(precision), dtype=SINGLE)
    axes[:rank, :rank] = np.linalg.eigh(precision[:rank, :rank].astype(float)).eigenvectors
    return axes


def _in_pieces(side: Side, task: Callable[[slice, np.ndarray], None], width: int, rng: Any) -> None:
    """Share the rows out among threads, with standard normal noise if there is an ``rng``."""
    pieces = side.groups.pieces(cost_of_a_row=60, cost_of_a_piece=200_000)
    seeds = rng and rng.integers(2**63, size=len(pieces))

    def run(k: int) -> None:
        shape = pieces[k].stop - pieces[k].start, width
        noise = (
            standard_normals(np.random.default_rng(seeds[k]), shape)
            if rng
            else np.empty((0, width), SINGLE)
        )
        task(pieces[k], noise)

    in_parallel(run, range(len(pieces)))


class _Approximation:
    """The `conditionals.Approximation` of a side, in kernels."""

    def __init__(
        self, at: ChainState, side: Side, priors: RowPriors, rng: Any, exact: bool, rows: Any
    ) -> None:
        model, self.side, self.priors, self.rng = at.model, side, priors, rng
        values = model.by_user(at.values | _named(model, side, rows))
        found = model.shards.total(_expanded, values, at.working, at.others, side.name, exact)
        self.log_likelihood, target, weight = found
        own, other = (np.ones(x.size, SINGLE) for x in (side, side.other))
        self.targets = targets_of(at, side)._replace(
            own=own, other=other, target=target, weight=weight
        )

    def step(self, start: Any, end: Any, inertia: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends, densities = np.empty_like(start) if end is None else end, np.empty(len(start))
        given = self.side.groups, self.targets, self.priors, start, ends

        def step(piece: slice, noise: np.ndarray) -> None:
            step_rows(piece.start, *given, noise, inertia, densities[piece])

        _in_pieces(self.side, step, start.shape[1], self.rng if end is None else None)
        return ends, densities


def _expanded(
    shard: Model, values: State, working: Working, others: Any, name: str, exact: bool
) -> Any:
    """Return each row's log-likelihood, and each rating's working response and weight."""
    *own, others = (x[shard.user.positions] if np.ndim(x) else x for x in (*working, others))
    side, scores = shard.user.named(name), shard.products(values, SINGLE) + others
    with np.errstate(all="ignore"):
        expansion = shard.likelihood.expansion(
            values, Working(*own), scores, shard.noise_weight(values)
        )
        # Far below a large count, Newton's step is so long that every proposal is refused.
        least = (
            1e-20
            if exact
            else np.abs(expansion.gradient) / _REACH / shard.likelihood.score_sd + 1e-20
        )
        weight = np.maximum(expansion.curvature, least, dtype=SINGLE)
        target = np.divide(expansion.gradient, weight, dtype=SINGLE)
        target += scores
    return (
        side.marked(np.bincount(side.index, expansion.value, side.size)),
        ByUser(target),
        ByUser(weight),
    )


def whole_rows(at: ChainState, side: Side) -> np.ndarray:
    """Return a side's factors and biases, side by side."""
    return np.hstack([prior.rows(at.values) for prior in at.model.priors_of(side)], dtype=SINGLE)


def _named(model: Model, side: Side, rows: np.ndarray) -> State:
    return {name: rows[:, place] for name, place in model.score.blocks(side.name).items()}


def set_rows(at: ChainState, side: Side, rows: np.ndarray) -> None:
    """Undo `whole_rows`."""
    if not np.isfinite(rows.sum()):
        raise FitError(
            "The sampler's state is no longer finite. Use a larger penalty or a lower rank."
        )
    at.values |= {name: x.astype(float) for name, x in _named(at.model, side, rows).items()}
    at.each(at.model.user, forget, "scores")


def targets_of(at: ChainState, side: Side) -> Targets:
    state, score, other = at.values, at.model.score, side.other
    design = aligned_zeros(other.size, score.width(side.name) + 1, np.empty(0, SINGLE))

    def by_pair(values: Any) -> np.ndarray:
        return np.asarray(values if np.ndim(values) else (), SINGLE)

    return Targets(
        score.design(side.name, state, design),
        np.full(other.size, score.rest(side.name, state), SINGLE),
        own=(at.model.likelihood.precision(state) * side_weights(state, side)).astype(SINGLE),
        other=side_weights(state, other).astype(SINGLE),
        target=at.working.target,
        extra=by_pair(at.others),
        weight=by_pair(at.working.weight * at.model.weights),
    )


def row_priors(at: ChainState, side: Side, rng: Any) -> RowPriors:
    factors, *biases = each = [at.row_prior(x, rng) for x in at.model.priors_of(side)]
    rank = at.model.score.rank
    stride = aligned_zeros(0, rank + len(biases) + 1, np.empty(0, SINGLE)).shape[1]
    precision = np.zeros((len(factors.precision), stride, stride), SINGLE)
    precision[:, :rank, :rank] = factors.precision
    bias_precision = biases[0].diagonal()[:, 0] if biases else np.zeros(side.size)
    return RowPriors(
        precision,
        factors.component,
        factors.scale.astype(SINGLE),
        bias_precision.astype(SINGLE),
        np.hstack([prior.mean for prior in each], dtype=SINGLE),
    )
