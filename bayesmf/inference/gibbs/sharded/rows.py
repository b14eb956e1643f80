"""The draw of a side's rows. Users' are drawn on their shards, and items' from the shards' sums."""

from functools import partial
from typing import Any

import numpy as np

from bayesmf.inference.gibbs import sides
from bayesmf.inference.gibbs.position import Position, drop_scores
from bayesmf.inference.gibbs.sharded.position import ShardedPosition
from bayesmf.kernels import row_draws
from bayesmf.kernels.row_draws import standard_normals
from bayesmf.model.blocks import Side
from bayesmf.model.spec import Spec
from bayesmf.runtime import cluster
from bayesmf.runtime.threads import blocks

MESSAGE = 1 << 22
"""The most numbers that a shard sends at a time."""


def draw_side(
    spec: Spec, side: Side, overshoot: float, at: ShardedPosition, rng: Any, settled: bool
) -> None:
    if side is spec.layout.user:
        at.each(spec, side, _draw_users, overshoot, rng, settled)
        at.stats["row_acceptance_rate"] += 0.5
        return
    rows, priors = sides.whole_rows(spec, side, at), sides.priors_of(spec, side, at, rng)
    noise, drawn = standard_normals(rng, rows.shape), []
    for run in blocks(side.size, MESSAGE // row_draws.packed_size(rows.shape[1])):
        own = [priors.precision, *(x[run] for x in priors[1:])]
        finish = partial(_draw_items, own, rows[run], noise[run], overshoot * settled)
        drawn.append(cluster.add_up(at.map(_item_sums, run), finish))
    sides.set_rows(spec, side, at, np.concatenate(cluster.gather(drawn)), side.size)
    at.each(spec, side.facing, drop_scores)


def _draw_users(spec: Spec, at: Position, overshoot: float, rng: Any, settled: bool) -> None:
    sides.draw_side(spec, spec.layout.user, overshoot, at, rng, settled)


def _item_sums(spec: Spec, at: Position, run: slice) -> np.ndarray:
    side = spec.layout.item
    size = row_draws.packed_size(spec.score.width(side.name))
    sums, evidence = (
        np.empty((run.stop - run.start, size), sides.SINGLE),
        sides.evidence_of(spec, side, at),
    )
    row_draws.sum_rows(run.start, side.groups, evidence, sides.flat_priors(spec, side), sums)
    return sums


def _draw_items(
    priors: list[np.ndarray], rows: np.ndarray, noise: np.ndarray, overshoot: float, sums: Any
) -> np.ndarray:
    own, rows = row_draws.Priors(*map(cluster.usual, priors)), rows.copy()
    row_draws.draw_summed_rows(cluster.usual(sums), own, rows, cluster.usual(noise), overshoot)
    return rows
