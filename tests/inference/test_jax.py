"""JAX's samplers take a built model. They run in a process of their own, since JAX cannot fork."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

START = """
import numpy as np, pymc as pm, bayesmf as bmf
train = bmf.datasets.simulate(users=12, items=8, ratings=60, rank=1)
"""


def run(code):
    done = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_jax_gradient_is_that_of_our_own_ops():
    run("""
import jax, pytensor
from pymc.sampling.jax import get_jaxified_logp
from pytensor.compile import Mode
rng = np.random.default_rng(0)
for kind, options in [
    (bmf.HierarchicalPMF, {"likelihood": "student"}),
    (bmf.ConstrainedPMF, {"likelihood": "ordinal", "link": "logistic"}),
    (bmf.AdaptivePMF, {"likelihood": "censored", "prior": "mixture"}),
    (bmf.AdaptivePMF, {"prior": "full"}),
]:
    model = kind(rank=2, **options).build(train)
    point = {name: x + rng.normal(0, 0.1, x.shape) for name, x in model.initial_point().items()}
    value, gradient = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))([*point.values()])
    logp = sum(x.sum() for x in model.logp(sum=False))  # Python mode adds at most 32 at once
    outputs = [logp, *pytensor.grad(logp, model.value_vars)]
    usual = pytensor.function(model.value_vars, outputs, mode=Mode("py", "merge"))(**point)
    for found, expected in zip([value, *gradient], usual, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7)
""")


def test_the_posteriors_of_its_samplers_are_that_of_gibbs():
    run("""
model = bmf.ConstrainedPMF(rank=1, lambda_user=0.5, lambda_item=0.5)
gibbs = model.sample(train, draws=400).predict(train)["mean"]
for sampler in ("numpyro", "blackjax"):
    with model.build(train):
        trace = pm.sample(1000, tune=300, chains=1, nuts_sampler=sampler, random_seed=0,
                          progressbar=False, compute_convergence_checks=False)
    found = model.from_trace(train, trace).predict(train)["mean"]
    np.testing.assert_allclose(found, gibbs, atol=0.15, err_msg=sampler)
""")
