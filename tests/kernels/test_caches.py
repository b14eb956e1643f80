"""Code that has just been compiled gives what it gives when it is loaded."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import hashlib
import bayesmf as bmf
train = bmf.datasets.simulate(users=300, items=120, ratings=11_000)
fit = bmf.HierarchicalPMF().sample(train, tune=8, draws=2, chains=1, progress=False)
print(hashlib.sha256(fit.idata["posterior"]["user_factors"].to_numpy().tobytes()).hexdigest())
"""


@pytest.mark.slow
def test_a_seed_gives_the_same_draws_with_cold_and_warm_caches(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold, warm = (subprocess.check_output([sys.executable, "-c", SCRIPT], env=env) for _ in "12")
    assert cold == warm
