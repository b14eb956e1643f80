"""The extra moves, at sizes beyond those of the sampler's exact tests."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.start import dispersed, start

# More ratings than a block of the scale move, fewer users than factors, and a user with none.
RATINGS = bmf.datasets.simulate(users=30, items=150, ratings=1500).with_withheld([(999, 0)])
FILMS = pd.DataFrame({"year": np.arange(150) % 9})


def started(model, rng):
    return ChainState(model, dispersed(model, start(model, rng), rng))


@pytest.mark.parametrize("ratings", [RATINGS, RATINGS.with_features(items=FILMS)], ids=["", "x"])
@pytest.mark.parametrize("name", ["draw_scales", "draw_translation"])
def test_a_move_leaves_true_what_it_keeps_up_to_date(name, ratings):
    model, rng = (
        bmf.HierarchicalPMF(rank=33, likelihood="normal")._model(ratings),
        np.random.default_rng(0),
    )
    before = gibbs.sweep(moves := gibbs.moves(model), started(model, rng), rng)
    after = gibbs.sweep([x for x in moves if x.draw.func.__name__ == name], before, rng)
    assert not np.allclose(after.values["user_factors"], before.values["user_factors"], atol=0.01)
    for prior in model.priors:
        np.testing.assert_allclose(after.mean_term(prior), prior.mean_term(after.values), atol=1e-5)
    np.testing.assert_allclose(after.scores, model.scores(after.values), atol=1e-5)


@pytest.mark.parametrize("how", [{"link": "logistic"}, {"likelihood": "poisson"}], ids=str)
def test_a_translation_changes_no_score_unless_the_likelihood_is_conjugate(how):
    model, rng = bmf.AdaptivePMF(rank=3, **how)._model(RATINGS), np.random.default_rng(0)
    moves = [x for x in gibbs.moves(model) if x.draw.func.__name__ == "draw_translation"]
    after = gibbs.sweep(moves, before := started(model, rng), rng)
    assert not np.allclose(after.values["item_factors"], before.values["item_factors"], atol=0.001)
    np.testing.assert_allclose(model.scores(after.values), model.scores(before.values), atol=1e-9)


@pytest.mark.parametrize("held", [False, True])
def test_every_sweep_draws_all_that_is_not_held_and_each_extra_move_has_its_turn(held):
    preset = bmf.HierarchicalPMF(rank=2, likelihood="normal")
    held = set(preset._model(RATINGS).hyperparameters if held else ())
    moves = gibbs.moves(preset._model(RATINGS), held)
    free = {rv.name for rv in preset.build(RATINGS).free_RVs} - held
    each = [gibbs.due(moves, sweep) for sweep in range(6)]
    for due in each:
        assert set().union(*(x.names for x in due)) | {"offset"} == free
    assert {move.draw for due in each for move in due} == {move.draw for move in moves}


def test_cut_points_mix_when_one_end_of_the_scale_is_rare():
    frame, rng = RATINGS.to_frame(), np.random.default_rng(0)
    ranks = (frame["rating"] + rng.normal(0, 0.5, len(frame))).rank(pct=True)
    marks = np.digitize(ranks, [0.001, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 0.75, 0.88])
    fit = bmf.HierarchicalPMF(rank=2, likelihood="ordinal").sample(
        frame.assign(rating=marks), draws=250
    )
    assert fit.diagnose().table["ess_bulk"].filter(like="cutpoints").min() > 100
