"""Whole sweeps agree with PyMC's simulations and with NUTS, and each check can fail."""

import numpy as np
import pytest

from bayesmf.inference.gibbs import sides
from bayesmf.inference.gibbs.stretch import draw_stretch
from tests.inference.exactness import LIMIT, against_logp, against_nuts, every_move, geweke

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "fixed",
        "full",
        "mixture",
        "ordinal",
        "student",
        "censored",
        "lognormal",
        "negative_binomial",
    ],
)
def test_a_sweep_preserves_the_joint_distribution(name):
    """These have each simulator that we wrote, and each kind of step on all kinds of ratings."""
    assert geweke(name) < LIMIT


@pytest.mark.parametrize("near", [0, 1])
def test_a_stretch_about_either_end_preserves_the_joint_distribution(near):
    def stretch(model):
        object.__setattr__(model.likelihood, "centre", near)
        return [x for x in every_move(model) if x.draw.func is draw_stretch]

    assert geweke("ordinal", stretch) < LIMIT


def test_predictions_agree_with_nuts():
    assert against_nuts("fixed") < LIMIT


def test_every_check_fails_when_a_conditional_is_broken(monkeypatch):
    right = sides.targets_of

    def overconfident(*args):
        targets = right(*args)
        return targets._replace(own=targets.own * np.float32(1.5))

    monkeypatch.setattr(sides, "targets_of", overconfident)
    assert "draw_side" in {move for _, move, _ in against_logp("fixed")}
    assert geweke("fixed") > LIMIT
    assert against_nuts("fixed") > LIMIT
