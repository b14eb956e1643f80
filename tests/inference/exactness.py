"""Three independent checks of the Gibbs sampler.

Each reduces to z-scores that are standard normal if the sampler is right. Tests also break the
sampler on purpose, and the checks must notice.
"""

from dataclasses import replace
from functools import cache

import arviz as az
import numpy as np
from scipy.stats import rankdata

from bayesmf.data.pairs import Pairs
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.draws import draw_likelihood
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.gibbs.translation import offset_shifts
from tests.tiny import MODELS, RATINGS, density, prior_draws

LIMIT = 4.5


def mean_and_error(draws):
    """Return the mean over axes (chain, draw), and ArviZ's Monte Carlo error of it."""
    return draws.mean((0, 1)), az.mcse(draws, chain_axis=0, draw_axis=1, method="mean")


def every_move(model):
    """Return those of a sweep, their forms under held hyperparameters, and those of `Gibbs`."""
    moves = gibbs.moves(model)
    held = gibbs.moves(model, model.hyperparameters)
    held = [x for x in held if x.names not in [y.names for y in moves]]
    found = [*held, *map(gibbs.shift_move, offset_shifts(model)), *moves]
    # The moves that leave the latent ratings out of date stay last.
    return sorted(found, key=lambda x: x.draw.func in (gibbs.draw_stretch, draw_likelihood))


def against_logp(name):
    """Return the moves whose fresh draws disagree with the gradient of the PyMC model's ``logp``.

    Each move runs in whole sweeps. One that draws from a conditional also runs alone, where a fault
    shows far more clearly. Among thousands of z-scores a short chain can give a large one by
    chance, so such a chain is run four times as long, which doubles that of a true fault.
    """
    target, rng = density(name), np.random.default_rng(0)
    moves, at = every_move(target.model), ChainState(target.model, target.model.start())
    assert set().union(*(move.names for move in moves)) == set(target.names)
    for _ in range(50):
        at = gibbs.sweep(moves, at, rng)
    chains = dict(enumerate([moves, *([x] for x in moves if not x.is_extra)]))
    suspects = {k: chains[k] for k, _, _ in faults(target, chains, at.values, 500, rng)}
    return suspects and faults(target, suspects, at.values, 2000, rng)


def faults(target, chains, start, sweeps, rng):
    """Under any density p, the gradient g of log p in x has E[g] = 0 and E[g (x - c)] = -1.

    Those are Stein's identities. They are asked of each entry, and of a variable's together.
    """
    runs, states, found = [], [], {}
    note = gibbs.Move(set(), lambda at, *_: states.append(dict(at.values)))
    for k, moves in chains.items():
        at, first = ChainState(target.model, start), len(states)
        for _ in range(sweeps):
            at = gibbs.sweep([x for move in moves for x in (move, note)], at, rng)
        runs += [(k, x, slice(first + n, len(states), len(moves))) for n, x in enumerate(moves)]
    points, gradients = target.gradients(states)
    for k, move, own in runs:
        for variable in sorted(move.names):
            x, gradient = points[variable][own], gradients[variable][own]
            second = gradient * (x - x.mean(0)) + 1
            mean, error = mean_and_error(np.c_[gradient, second, second.mean(1)][None])
            # A chain that is stuck or has run away could hide behind its own Monte Carlo error.
            if not ((z := np.abs(mean / error).max()) < LIMIT and error[-1] < 1):
                found[k, move.draw.func.__name__, variable] = {"z": z, "error": error[-1]}
    return found


def geweke(name, moves_of=gibbs.moves):
    """Parameters drawn with their ratings stay so distributed after a sweep."""
    values, names = RATINGS.values.copy(), density(name).names
    model = MODELS[name]._model(replace(RATINGS, values=values))
    if model.likelihood.noise:  # a jitter is a further prior on it, which simulation leaves out
        model = replace(model, likelihood=replace(model.likelihood, jitter=0.0))
    moves, rng, before, after = moves_of(model), np.random.default_rng(0), [], []

    def features(state):
        own = [np.ravel(state[name]) for name in names if any(name in x.names for x in moves)]
        # Squares, since the mean of a simplex is constant, and its ranks would be of rounding.
        sizes = [np.square(x).mean() for x in own] + [model.expansion(state).value.mean()]
        return np.concatenate([*own, np.abs(np.concatenate(own)), sizes])

    for drawn in prior_draws(name, 2000):
        values[:], state = drawn["rating"], {name: drawn[name] for name in names}
        before.append(features(state))
        after.append(features(gibbs.sweep(moves, ChainState(model, state), rng).values))
    change = np.subtract(*np.split(rankdata(before + after, axis=0), 2))
    return np.abs(change.mean(0) / change.std(0)).max() * np.sqrt(len(change))


def identified(fit):
    """Return draws of every pair's expected rating, its square and the noise."""
    predictor = fit._record.predictor
    users, items = np.indices((len(RATINGS.users), len(RATINGS.items))).reshape(2, -1)
    # Clipped as predictions are, which also tames tails too heavy for an error estimate.
    expected = np.clip(predictor.predictive(Pairs(users, items, {})).expected, 1, 5)
    draws = np.column_stack([expected, (expected - 3) ** 2, np.log(predictor.values["sigma"])])
    return mean_and_error(draws.reshape(2, -1, draws.shape[1]).astype(float))


@cache
def by_nuts(name):
    return identified(
        MODELS[name].sample(RATINGS, sampler="nuts", draws=1500, tune=500, progress=False)
    )


def against_nuts(name):
    (ours, our_error), (theirs, their_error) = (
        identified(MODELS[name].sample(RATINGS, draws=1000)),
        by_nuts(name),
    )
    return np.abs((ours - theirs) / np.hypot(our_error, their_error)).max()
