"""Every move of every model keeps the distribution that the PyMC model declares."""

import numpy as np
import pytest

from bayesmf.inference.gibbs import draws, sides, translation
from bayesmf.model.conditionals import metropolis
from tests.inference.exactness import against_logp
from tests.tiny import MODELS

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _every_shift(monkeypatch):
    """So few ratings would otherwise not be worth all the moves."""
    monkeypatch.setattr(translation, "WELL_RATED", 0)


@pytest.mark.parametrize("name", MODELS)
def test_each_move_agrees_with_the_models_logp(name):
    assert against_logp(name) == {}


def uncorrected(rows, approximate, rng, exact):
    """Take every proposal, as if the likelihood were conjugate."""
    return approximate(rows).step(rows, None, np.zeros(len(rows)))[0], np.ones(len(rows), bool)


def overconfident(rows, approximate, rng, exact):
    """Count the ratings twice in the test."""

    def doubled(at):
        found = approximate(at)
        found.log_likelihood *= 2
        return found

    return metropolis(rows, doubled, rng, exact)


@pytest.mark.parametrize(
    ("module", "broken", "name"),
    [(sides, uncorrected, "negative_binomial"), (draws, overconfident, "new-term")],
    ids=["rows", "an effect"],
)
def test_a_broken_metropolis_step_is_noticed(module, broken, name, monkeypatch):
    monkeypatch.setattr(module, "metropolis", broken)
    assert against_logp(name) != {}
