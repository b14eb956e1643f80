"""Which moves a sweep of sharded ratings makes."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from bayesmf.inference.gibbs import priors, sides, sweeps
from bayesmf.inference.gibbs.sharded import history, rows
from bayesmf.inference.gibbs.sweeps import Move
from bayesmf.model.spec import Spec

_TWINS: dict[Any, Callable[..., None]] = {
    sides.draw_side: rows.draw_side,
    priors.draw_weights: history.draw_weights,
}


def moves(spec: Spec, *, held: bool = False) -> list[Move]:
    """Return the usual moves, each in its form for shards if it has one."""
    usual = [(x, cast(partial[None], x.draw)) for x in sweeps.moves(spec, held=held)]
    return [
        move._replace(draw=partial(_TWINS.get(draw.func, draw.func), *draw.args, **draw.keywords))
        for move, draw in usual
    ]
