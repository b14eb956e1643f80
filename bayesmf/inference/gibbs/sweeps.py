"""One sweep of the blocked Gibbs sampler.

A chain that is not yet ``settled`` takes bolder steps, which find the posterior but do not
preserve it.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs.basis import draw_basis
from bayesmf.inference.gibbs.columns import draw_columns, has_own_precisions
from bayesmf.inference.gibbs.effects import FEW_GROUPS, draw_effect, draw_with_biases
from bayesmf.inference.gibbs.levels import draw_levels, draw_without_rows, shared_factors
from bayesmf.inference.gibbs.noise import draw_likelihood, draw_noise, draw_working
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.priors import draw_spread, draw_weights
from bayesmf.inference.gibbs.sides import draw_side, is_sparse
from bayesmf.inference.gibbs.stretches import draw_balance
from bayesmf.inference.gibbs.trades import draw_trade, trades
from bayesmf.inference.gibbs.trends import draw_trends
from bayesmf.model.blocks import Side
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec

OVERSHOOT = 0.5
"""How far over-relaxed draws land beyond their conditional mean. See `ops.row_draws.draw_rows`."""

TUNE = 150
"""The default number of sweeps of warm-up."""

PLAIN_SWEEPS = 50
"""Shortcuts start after so many sweeps. A shorter chain is for predictions, which need none."""

STATS = ("data_log_density", "train_rmse", "row_acceptance_rate")


class Move(NamedTuple):
    """A draw of some variables given the rest: ``draw(position, rng, settled)``, in place.

    An extra move only speeds the chain up: it can be left out, and cannot stand in for the others.
    A shortcut is an extra move for the sake of the priors' parameters. It ``spares`` any moves that
    it includes. The costly ones take turns, on even sweeps or on odd ones: that mixes as well in
    less time.
    """

    names: set[str]
    draw: Callable[[Position, np.random.Generator, bool], None]
    is_extra: bool = False
    is_shortcut: bool = False
    spares: tuple["Move", ...] = ()
    turn: int | None = None


_shortcut = partial(Move, is_extra=True, is_shortcut=True)


def moves(spec: Spec) -> list[Move]:
    """Return the moves of one sweep, in order."""
    sweep = []
    for side in spec.layout.sides:
        priors = spec.priors_of(side)
        rows = Move({x.block.name for x in priors}, partial(draw_side, spec, side, OVERSHOOT))
        of_factors, *of_biases = (_moves_of(spec, prior) for prior in priors)
        sweep.append(rows)
        if spec.layout.link.is_linear and len(priors[0].spread.stretches) > 1 and of_biases:
            names = {"offset", *_variables(Prior(priors[0].spread)), *_variables(priors[1])}
            draw, spared = partial(draw_without_rows, spec, side), (rows, *of_biases[0])
            turn = None if is_sparse(spec, side) else 0  # sparse rows need it most, and cost least
            sweep.append(_shortcut(names, draw, spares=spared, turn=turn))
        sweep += chain(of_factors, *of_biases)
    sweep += [move for name in spec.effects for move in _effect_moves(spec, spec.prior_of(name))]
    sweep += [move for side in spec.layout.sides for move in _shortcuts(spec, side)]
    factors = [spec.priors_of(side)[0] for side in spec.layout.sides]
    names = set().union(*map(_variables, factors))
    if all(has_own_precisions(x.spread) for x in factors):
        sweep.append(_shortcut(names, partial(draw_basis, factors)))
    if all(len(x.spread.stretches) for x in factors):
        sweep.append(_shortcut(names, partial(draw_balance, factors)))
    sweep += [Move({x.coarse, x.fine}, partial(draw_trade, spec, x), True) for x in trades(spec)]
    sweep.append(Move(set(spec.noise.start()), partial(draw_noise, spec)))
    # This comes last, since it leaves the latent ratings out of date.
    sweep.append(Move(set(spec.likelihood.start()), partial(draw_likelihood, spec)))
    return [move for move in sweep if move.names]


def due(moves: list[Move], sweeps: int) -> list[Move]:
    """Return the moves to make after so many sweeps."""
    if sweeps < PLAIN_SWEEPS:
        return [move for move in moves if not move.is_shortcut]
    moves = [move for move in moves if move.turn in (None, sweeps % 2)]
    spared = {other.draw for move in moves for other in move.spares}
    return [move for move in moves if move.draw not in spared]


def is_settled(sweeps: int, tune: int) -> bool:
    """Return whether a chain is past the first few sweeps of its warm-up."""
    return sweeps >= min(tune // 2, 10)


def sweep(
    spec: Spec, moves: list[Move], start: Position, rng: Any, *, settled: bool = True
) -> Position:
    """Draw the latent ratings, and make each move once. A full sweep leaves each of `STATS`."""
    at = start.following()
    at.each(spec, spec.layout.user, draw_working, rng)
    for move in moves:
        move.draw(at, rng, settled)
    return at


def _moves_of(spec: Spec, prior: Prior) -> list[Move]:
    rng = np.random.default_rng(0)
    weights = [Move({x.spread.block.name}, partial(draw_weights, prior, x)) for x in prior.shifts]
    owners = [prior, *(Prior(shift.spread) for shift in prior.shifts)]
    return weights + [Move(set(x.spread.start(rng)), partial(draw_spread, spec, x)) for x in owners]


def _shortcuts(spec: Spec, side: Side) -> list[Move]:
    """Return the extra moves that let a side's learned priors cross their posterior quickly."""
    (factors, *biases), found = spec.priors_of(side), []
    of_levels = {"offset", *_variables(biases[0])} if biases else set()
    if spec.layout.link.is_linear and has_own_precisions(factors.spread):
        draw = partial(draw_columns, spec, side)
        found.append(_shortcut(_variables(factors) | of_levels, draw, turn=1))
    elif factors.shifts and len(factors.spread.stretches):
        found.append(_shortcut(_variables(factors), partial(draw_trends, factors)))
    if spec.layout.link.is_linear and biases and len(biases[0].spread.stretches):
        names = of_levels.union(shared_factors(spec, side))
        found.append(_shortcut(names, partial(draw_levels, spec, side)))
    return found


def _variables(prior: Prior) -> set[str]:
    return set(prior.start(np.random.default_rng(0)))


def _effect_moves(spec: Spec, prior: Prior) -> list[Move]:
    name = prior.block.name
    own = [Move({name, f"{name}_precision"}, partial(draw_effect, spec, prior))]
    if prior.block.axis.size > FEW_GROUPS or not spec.layout.link.is_linear:
        return own
    return own + [
        Move({name, bias.block.name}, partial(draw_with_biases, spec, name, side, bias), True)
        for side in spec.layout.sides
        for bias in spec.priors_of(side)[1:]
    ]
