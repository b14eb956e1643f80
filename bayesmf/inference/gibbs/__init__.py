"""The blocked Gibbs sampler, and the moves of one sweep.

A chain's first steps are not ``exact``: they are bolder, and find the posterior but do not preserve
it.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from bayesmf.inference.gibbs import draws, scales
from bayesmf.inference.gibbs.sides import draw_side
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.gibbs.stretch import can_stretch, draw_stretch
from bayesmf.inference.gibbs.translation import (
    Shift,
    Translation,
    draw_shift,
    draw_translation,
    shifts,
)
from bayesmf.model.model import Model
from bayesmf.model.priors.base import Prior

BOLD = 10
"""The most sweeps that are not exact, after a chain's rows were scattered."""

_FEW_GROUPS = 64


class Move(NamedTuple):
    """A draw of some variables given the rest: ``draw(state, rng, exact)``, in place.

    An extra move only speeds the chain up: it can be left out, and cannot stand in for the others.
    It is made in one sweep of each ``period``, the one that ``turn`` names.
    """

    names: set[str]
    draw: partial[None]
    is_extra: bool = False
    period: int = 1
    turn: int = 0


def moves(model: Model, held: Collection[str] = ()) -> list[Move]:
    """Return the moves of one sweep, in order. They leave the ``held`` variables alone."""
    held, likelihood, found = set(held), model.likelihood, []
    # These come first, since they read the last sweep's scores and leave them out of date.
    for turn, side in enumerate(model.sides):
        if model.priors_of(side.other)[1:]:
            move = Translation.of(model, side, held)
            names = {"offset", *move.blocks, *move.coefficients}
            found.append(Move(names, partial(draw_translation, move), True, 3, turn))
    for side in model.sides:
        found.append(Move(set(model.score.blocks(side.name)), partial(draw_side, side.name)))
        for prior in model.priors_of(side):
            found += [Move({x.name}, partial(draws.draw_weights, prior, x)) for x in prior.means]
            owners = prior, *(mean.prior for mean in prior.means)
            found += [Move(set(x.variables), partial(draws.draw_prior, x)) for x in owners]
    for name in model.effects:
        found += _effect_moves(model, model.prior_of[name], held)
    # The scale move costs by the rating, and gains most where a row has few of them.
    period = max(3, len(model.ratings) // (4 * sum(side.size for side in model.sides)))
    for side in model.sides:
        names = {y for x in scales.summands(model, side) for y in (x.name, x.owner.block.name)}
        found.append(Move(names, partial(scales.draw_scales, side), True, period, period - 1))
    found += map(shift_move, shifts(model))
    if noise := likelihood.noise:
        names = set(noise.start(model.user)) - held
        found.append(Move(names, partial(draws.draw_noise, noise, names)))
    # These come last, since they leave the latent ratings out of date.
    if held and can_stretch(model):  # until the priors are held, they stretch along with it
        names = {"offset", "noise_precision", *likelihood.start()}
        found.append(Move(names, partial(draw_stretch), True))
    found.append(Move(set(likelihood.start()), partial(draws.draw_likelihood)))
    return [move for move in found if move.names and move.names.isdisjoint(held)]


def shift_move(shift: Shift) -> Move:
    return Move({shift.coarse, shift.fine}, partial(draw_shift, shift), True)


def _effect_moves(model: Model, prior: Prior, held: set[str]) -> list[Move]:
    name, is_held = prior.block.name, prior.key("precision") in held
    own = [Move({name, *prior.variables} - held, partial(draws.draw_effect, prior, is_held))]
    if prior.block.axis.size > _FEW_GROUPS or not model.likelihood.is_conjugate:
        return own
    return own + [
        Move({name, bias.block.name}, partial(draws.draw_with_biases, name, side, bias), True)
        for side in model.sides
        for bias in model.priors_of(side)[1:]
    ]


def due(moves: list[Move], sweeps: int) -> list[Move]:
    """Return the moves to make after so many sweeps."""
    return [move for move in moves if sweeps % move.period == move.turn]


def is_exact(sweeps: int, tune: int) -> bool:
    """Return whether a chain is past the first few sweeps of its warm-up."""
    return sweeps >= min(tune // 2, BOLD)


def sweep(moves: list[Move], start: ChainState, rng: Any, *, exact: bool = True) -> ChainState:
    """Draw the latent ratings, and make each move once."""
    at = start.copy()
    at.accepted = 0.0
    at.lead(_make, moves, rng, exact)
    return at


def _make(at: ChainState, moves: list[Move], rng: Any, exact: bool) -> None:
    at.each(at.model.user, draws.draw_working, rng)
    for move in moves:
        move.draw(at, rng, exact)
