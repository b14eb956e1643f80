"""One sweep of the blocked Gibbs sampler.

A chain that is not yet ``settled`` takes bolder steps, which find the posterior but do not
preserve it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesmf.inference.gibbs import scales
from bayesmf.inference.gibbs.effects import FEW_GROUPS, draw_effect, draw_with_biases
from bayesmf.inference.gibbs.noise import draw_likelihood, draw_noise, draw_working
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.priors import draw_spread, draw_weights
from bayesmf.inference.gibbs.sides import draw_side
from bayesmf.inference.gibbs.trades import Trade, draw_trade, trades
from bayesmf.inference.gibbs.translation import Translation, draw_translation
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec

OVERSHOOT = 0.6
"""How far over-relaxed draws land beyond their conditional mean. See `row_draws.draw_rows`."""

STATS = ("data_log_density", "train_rmse", "row_acceptance_rate")


class Move(NamedTuple):
    """A draw of some variables given the rest: ``draw(position, rng, settled)``, in place.

    An extra move only speeds the chain up: it can be left out, and cannot stand in for the others.
    It is made in one sweep of each ``period``, the one that ``turn`` names.
    """

    names: set[str]
    draw: Callable[[Position, np.random.Generator, bool], None]
    is_extra: bool = False
    period: int = 1
    turn: int = 0


def moves(spec: Spec, *, held: bool = False) -> list[Move]:
    """Return the moves of one sweep, in order. They leave ``held`` hyperparameters alone."""
    fixed, sweep = set(spec.hyperparameters if held else ()), []
    # These come first, since they read the last sweep's scores and leave them out of date.
    for turn, side in enumerate(spec.layout.sides):
        if spec.priors_of(side.facing)[1:]:
            move = Translation.of(spec, side, held)
            names = {"offset", *move.blocks, *move.coefficients}
            sweep.append(Move(names, partial(draw_translation, spec, move), True, 3, turn))
    for side in spec.layout.sides:
        priors = spec.priors_of(side)
        rows = Move({x.block.name for x in priors}, partial(draw_side, spec, side, OVERSHOOT))
        sweep += [rows, *(move for prior in priors for move in _prior_moves(spec, prior))]
    for name in spec.effects:
        sweep += _effect_moves(spec, spec.prior_of(name), held)
    for side in spec.layout.sides:
        parts = scales.summands(spec, side)
        names = {x for part in parts for x in (part.name, part.spread.block.name)}
        draw, period = partial(scales.draw_scales, spec, side), _period(spec)
        sweep.append(Move(names, draw, True, period, period - 1))
    sweep += [trade_move(spec, trade) for trade in trades(spec)]
    sweep.append(Move(set(spec.noise.start()) - fixed, partial(draw_noise, spec, held)))
    # This comes last, since it leaves the latent ratings out of date.
    sweep.append(Move(set(spec.likelihood.start()), partial(draw_likelihood, spec)))
    return [move for move in sweep if move.names and move.names.isdisjoint(fixed)]


def trade_move(spec: Spec, trade: Trade) -> Move:
    return Move({trade.coarse, trade.fine}, partial(draw_trade, spec, trade), True)


def due(moves: list[Move], sweeps: int) -> list[Move]:
    """Return the moves to make after so many sweeps."""
    return [move for move in moves if sweeps % move.period == move.turn]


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


def _period(spec: Spec) -> int:
    """The scale move costs by the rating, and gains most where a row has few of them."""
    return max(3, len(spec.layout.ratings) // (4 * sum(x.size for x in spec.layout.sides)))


def _prior_moves(spec: Spec, prior: Prior) -> list[Move]:
    rng = np.random.default_rng(0)
    weights = [Move({x.spread.block.name}, partial(draw_weights, prior, x)) for x in prior.shifts]
    owners = [prior, *(Prior(shift.spread) for shift in prior.shifts)]
    return weights + [Move(set(x.spread.start(rng)), partial(draw_spread, spec, x)) for x in owners]


def _effect_moves(spec: Spec, prior: Prior, held: bool) -> list[Move]:
    name = prior.block.name
    names = {name} if held else {name, prior.spread.key("precision")}
    own = [Move(names, partial(draw_effect, spec, prior, held))]
    if prior.block.axis.size > FEW_GROUPS or not spec.layout.link.is_linear:
        return own
    return own + [
        Move({name, bias.block.name}, partial(draw_with_biases, spec, name, side, bias), True)
        for side in spec.layout.sides
        for bias in spec.priors_of(side)[1:]
    ]
