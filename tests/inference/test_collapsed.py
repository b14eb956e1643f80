"""Rows that are integrated out, at ranks beyond those of the sampler's exact tests."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import bayesmf as bmf
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.position import Position
from bayesmf.inference.gibbs.sides import reduced_side
from bayesmf.inference.start import dispersed, start
from bayesmf.ops.collapsed import log_evidence, without_factors

# Some users have fewer ratings than factors, some have more than a chunk, and one has none.
RATINGS = bmf.datasets.simulate(users=40, items=150, ratings=1500).with_withheld([(999, 0)])


@pytest.mark.parametrize("rank", [1, 15, 40])
def test_the_evidence_of_reduced_rows_is_the_density_of_their_ratings(rank):
    spec, rng = bmf.HierarchicalPMF(rank=rank)._spec(RATINGS), np.random.default_rng(0)
    at = Position(dispersed(spec, start(spec, rng), rng))
    at = sweeps.sweep(spec, sweeps.due(sweeps.moves(spec), 0), at, rng)
    (users, items), state, at.weights = spec.layout.sides, at.values, None
    factors, bias = (x.spread.conditional(state, at.shift(x)) for x in spec.priors_of(users))
    design = np.column_stack([state["item_factors"], np.ones(items.size)])[items.index]
    means = np.hstack([factors.mean, bias.mean])[users.index]
    errors = at.working.target - state["offset"] - state["item_bias"][items.index]
    errors -= np.sum(design * means, axis=1)

    def dense(multiplier, variance):
        total = 0.0
        for i in np.unique(users.index):
            own = users.index == i
            prior = np.append(1 / (multiplier[i] * factors.diagonal()[i]), variance[i])
            covariance = design[own] * prior @ design[own].T + np.diag(1 / at.weights_of(spec)[own])
            total += multivariate_normal(cov=covariance).logpdf(errors[own])
        return total

    def reduced(multiplier, variance):
        evidence, bend, slope = without_factors(
            reduced_side(spec, users, at), multiplier * factors.scale
        )
        return evidence + log_evidence(bend, slope, variance, 1.0)

    priors = [(rng.lognormal(x, 1, users.size), rng.lognormal(-4, 1, users.size)) for x in (-4, 3)]
    ours, theirs = (density(*priors[0]) - density(*priors[1]) for density in (reduced, dense))
    assert abs(theirs) > 10
    assert ours == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize("name", ["draw_basis", "draw_columns"])
def test_a_move_leaves_true_what_it_keeps_up_to_date(name):
    spec, rng = bmf.HierarchicalPMF(rank=7)._spec(RATINGS), np.random.default_rng(0)
    moves, at = sweeps.moves(spec), Position(dispersed(spec, start(spec, rng), rng))
    before = sweeps.sweep(spec, sweeps.due(moves, 0), at, rng)
    after = sweeps.sweep(spec, [x for x in moves if x.draw.func.__name__ == name], before, rng)
    assert not np.allclose(after.values["user_factors"], before.values["user_factors"], atol=0.01)
    for prior in spec.priors:
        np.testing.assert_allclose(after.shift(prior), prior.shift(after.values), atol=1e-5)
    scores = [spec.products(x.values) for x in (before, after)]
    assert np.allclose(*scores) == (name == "draw_basis")


def test_shortcuts_start_late_and_every_variable_is_drawn_before_and_after():
    moves = sweeps.moves(bmf.HierarchicalPMF(rank=2)._spec(RATINGS))
    early, late = (sweeps.due(moves, sweeps.PLAIN_SWEEPS + x) for x in (-1, 0))
    assert [any(move.is_shortcut for move in x) for x in (early, late)] == [False, True]
    assert [{"user_factors", "user_bias"} in (x.names for x in y) for y in (early, late)] == [1, 0]
    odd = sweeps.due(moves, sweeps.PLAIN_SWEEPS + 1)
    assert {move.draw for move in late + odd} == {move.draw for move in moves}
    for due in (early, late, odd):
        assert set().union(*(x.names for x in due)) == set().union(*(x.names for x in moves))
