"""The sampler agrees with NUTS, and each check of it can fail."""

import numpy as np
import pytest

from bayesmf.inference.gibbs import sides
from tests.inference.exactness import LIMIT, against_logp, against_nuts, geweke, models

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", models("fixed"))
def test_predictions_agree_with_nuts(name):
    assert against_nuts(name) < LIMIT


def test_every_check_fails_when_a_conditional_is_broken(monkeypatch):
    right = sides.evidence_of

    def overconfident(*args):
        evidence = right(*args)
        return evidence._replace(own=evidence.own * np.float32(1.5))

    monkeypatch.setattr(sides, "evidence_of", overconfident)
    assert max(against_logp("fixed").values()) > LIMIT
    assert geweke("fixed") > LIMIT
    assert against_nuts("fixed") > LIMIT
