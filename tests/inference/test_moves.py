"""The extra moves, at sizes beyond those of the sampler's exact tests."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.state import Position
from bayesmf.inference.start import dispersed, start

# More ratings than a block of the scale move, fewer users than factors, and a user with none.
RATINGS = bmf.datasets.simulate(users=30, items=150, ratings=1500).with_withheld([(999, 0)])
FILMS = pd.DataFrame({"year": np.arange(150) % 9})


@pytest.mark.parametrize("ratings", [RATINGS, RATINGS.with_features(items=FILMS)], ids=["", "x"])
@pytest.mark.parametrize("name", ["draw_scales", "draw_translation"])
def test_a_move_leaves_true_what_it_keeps_up_to_date(name, ratings):
    spec, rng = bmf.HierarchicalPMF(rank=33)._model(ratings), np.random.default_rng(0)
    moves, at = sweeps.moves(spec), Position(dispersed(spec, start(spec, rng), rng))
    before = sweeps.sweep(spec, moves, at, rng)
    after = sweeps.sweep(spec, [x for x in moves if x.draw.func.__name__ == name], before, rng)
    assert not np.allclose(after.values["user_factors"], before.values["user_factors"], atol=0.01)
    for prior in spec.priors:
        np.testing.assert_allclose(after.shift(prior), prior.shift(after.values), atol=1e-5)
    np.testing.assert_allclose(after.scores_of(spec), spec.products(after.values), atol=1e-5)


def test_a_translation_under_the_logistic_link_changes_no_score():
    spec, rng = bmf.AdaptivePMF(rank=3, link="logistic")._model(RATINGS), np.random.default_rng(0)
    moves = [x for x in sweeps.moves(spec) if x.draw.func.__name__ == "draw_translation"]
    before = Position(dispersed(spec, start(spec, rng), rng))
    after = sweeps.sweep(spec, moves, before, rng)
    assert not np.allclose(after.values["item_factors"], before.values["item_factors"], atol=0.001)
    np.testing.assert_allclose(spec.products(after.values), spec.products(before.values), atol=1e-9)


@pytest.mark.parametrize("held", [False, True])
def test_every_sweep_draws_all_that_is_not_held_and_each_extra_move_has_its_turn(held):
    model = bmf.HierarchicalPMF(rank=2)
    moves = sweeps.moves(spec := model._model(RATINGS), held=held)
    free = {rv.name for rv in model.build(RATINGS).free_RVs}
    free -= set(spec.hyperparameters) if held else set()
    each = [sweeps.due(moves, sweep) for sweep in range(6)]
    for due in each:
        assert set().union(*(x.names for x in due)) | {"offset"} == free
    assert {move.draw for due in each for move in due} == {move.draw for move in moves}
