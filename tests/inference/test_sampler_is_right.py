"""The sampler's moves keep the distribution that the PyMC model declares."""

import pytest

from tests.inference.exactness import LIMIT, against_logp, geweke, models
from tests.tiny import MODELS

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def every_move(monkeypatch):
    """So few ratings would otherwise not be worth all the moves."""
    monkeypatch.setattr("bayesmf.inference.gibbs.trades.WELL_RATED", 0)


@pytest.mark.parametrize("name", models("fixed", "hierarchical"))
def test_each_conditional_agrees_with_the_models_logp(name):
    worst = against_logp(name)
    assert max(worst.values()) < LIMIT, worst


@pytest.mark.parametrize("name", MODELS)
def test_sweeps_preserve_the_joint_distribution(name):
    assert geweke(name) < LIMIT
