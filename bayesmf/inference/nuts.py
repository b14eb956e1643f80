"""Sample a model's own ``logp`` with NUTS."""

from importlib.util import find_spec

import numpy as np
import pymc as pm

from bayesmf.errors import FitError
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import dispersed, start
from bayesmf.inference.traces import draws_in
from bayesmf.model.declaration import build
from bayesmf.model.spec import Spec
from bayesmf.runtime import memory


def run_nuts(spec: Spec, plan: Plan, rng: np.random.Generator, label: str) -> Draws:
    """Sample through nutpie if it is installed, and otherwise through PyMC."""
    # Both hold every iteration in double precision until the end, and then copy them.
    memory.room_for(
        20 * spec.entries * plan.chains * (plan.tune + plan.draws),
        "NUTS, which thins only once it has finished,",
        "Use sampler='gibbs', or fewer draws.",
    )
    rough = start(spec, rng)
    nutpie = find_spec("nutpie") is not None
    # nutpie takes one start, and scatters the chains around it itself.
    starts = rough if nutpie else [dispersed(spec, rough, rng) for _ in range(plan.chains)]
    trace = pm.sample(
        plan.draws,
        tune=plan.tune,
        chains=plan.chains,
        cores=None if nutpie else 1,  # PyMC would fork, which is unsafe beside threads
        initvals=starts,
        nuts_sampler="nutpie" if nutpie else "pymc",
        random_seed=rng,
        model=build(spec),
        compute_convergence_checks=False,
        quiet=plan.progress is False,
    )
    made = trace["posterior"].sizes["draw"]
    if not made:
        raise FitError("NUTS was interrupted in its warm-up, so there are no draws.")
    kept = trace.isel(draw=slice(min(plan.thin, made) - 1, None, plan.thin), missing_dims="ignore")
    return draws_in(spec, kept)._replace(finished=made == plan.draws)
