"""Three independent checks of the Gibbs sampler, for every prior, link and likelihood.

Each reduces to z-scores that are standard normal if the sampler is right. One test breaks the
sampler on purpose, and all three must notice.
"""

from dataclasses import replace
from functools import cache

import arviz as az
import numpy as np
import pytest
from scipy.stats import rankdata

from bayesmf.data.pairs import Pairs
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.state import Position
from bayesmf.model.declaration import build
from tests.tiny import MODELS, RATINGS, density, prior_draws

LIMIT = 4.5


def models(*always):
    """Return all models, of which only these run without ``--exhaustive``."""
    return [x if x in always else pytest.param(x, marks=pytest.mark.exhaustive) for x in MODELS]


def mean_and_error(draws):
    """Return the mean over axes (chain, draw), and ArviZ's Monte Carlo error of it."""
    return draws.mean((0, 1)), az.mcse(draws, chain_axis=0, draw_axis=1, method="mean")


def against_logp(name):
    """Run each move alone, and hold its draws to the differences of the model's ``logp``.

    Under any density p, the slope g of log p along x has E[g] = 0 and E[g (x - c)] = -1.
    """
    target, rng, worst = density(name), np.random.default_rng(0), {}
    moves = sweeps.moves(target.spec)
    assert set().union(*(move.names for move in moves)) == {rv.name for rv in target.model.free_RVs}
    held = [
        x for x in sweeps.moves(target.spec, held=True) if x.names not in [y.names for y in moves]
    ]
    for move in moves + held:
        # An extra move may keep to one line, so it needs the draws of its terms beside it.
        chosen = [m for m in moves if m.names & move.names and not m.is_extra]
        chosen = [move] if move in held and not move.is_extra else chosen
        chosen += [move] * move.is_extra
        names, seen = set().union(*(m.names for m in chosen)), []
        at = Position(prior_draws(name)[0])
        for _ in range(1100):
            at = sweeps.sweep(target.spec, chosen, at, rng)
            seen.append(target.slopes(at.values, names))
        x, slope = np.array(seen[100:]).transpose(1, 0, 2)
        mean, error = mean_and_error(np.hstack([slope, slope * (x - x.mean(0)) + 1])[None])
        worst[" ".join(sorted(move.names))] = np.abs(mean / error).max()
    return worst


def geweke(name):
    """Parameters drawn with their ratings stay so distributed after any number of sweeps."""
    values = RATINGS.values.copy()
    spec = MODELS[name]._model(replace(RATINGS, values=values))
    build(spec)  # settles all that the priors take from the ratings, before those are swapped
    moves, rng, before, after = sweeps.moves(spec), np.random.default_rng(0), [], []

    def features(state):
        own = [np.ravel(state[rv.name]) for rv in density(name).model.free_RVs]
        errors = values - spec.layout.link(spec.products(state) + spec.by_pair(state))
        sizes = [np.abs(x).mean() for x in own] + [np.mean((errors / spec.noise_sd(state)) ** 2)]
        return np.concatenate([*own, np.abs(np.concatenate(own)), sizes])

    for state in prior_draws(name):
        # The blur on ratings acts as a further prior on the noise, which simulation leaves out.
        if rng.exponential() < density(name).cost_of_blur(state):
            continue
        values[:] = state["rating"]
        vars(spec.layout).pop("unit_ratings", None)
        before.append(features(state))
        at = Position(state)
        for _ in range(2):
            at = sweeps.sweep(spec, moves, at, rng)
        after.append(features(at.values))
    change = np.subtract(*np.split(rankdata(before + after, axis=0), 2))
    return np.abs(change.mean(0) / change.std(0)).max() * np.sqrt(len(change))


def identified(fit):
    """Return draws of every pair's expected rating, its square and the noise."""
    predictor = fit._record.predictor
    users, items = np.indices((len(RATINGS.users), len(RATINGS.items))).reshape(2, -1)
    # Clipped as predictions are, which also tames tails too heavy for an error estimate.
    expected = np.clip(
        predictor.predictive(
            Pairs(users, items, {"item": items, "time": np.cos(users + items)})
        ).expected,
        1,
        5,
    )
    draws = np.column_stack([expected, (expected - 3) ** 2, np.log(predictor.values["sigma"])])
    return mean_and_error(draws.reshape(2, -1, draws.shape[1]).astype(float))


@cache
def by_nuts(name):
    return identified(
        MODELS[name].sample(RATINGS, sampler="nuts", draws=1500, tune=500, progress=False)
    )


def against_nuts(name):
    (ours, our_error), (theirs, their_error) = (
        identified(MODELS[name].sample(RATINGS, draws=2000)),
        by_nuts(name),
    )
    return np.abs((ours - theirs) / np.hypot(our_error, their_error)).max()
