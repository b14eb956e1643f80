"""Sample a model's own ``logp`` with NUTS."""

from contextlib import nullcontext
from importlib.util import find_spec
from threading import Event

import numpy as np
import pymc as pm

from bayesmf.errors import FitError
from bayesmf.inference.plan import Draws, Plan
from bayesmf.inference.start import dispersed, start
from bayesmf.inference.traces import as_draws
from bayesmf.model.declaration import build
from bayesmf.model.spec import Spec
from bayesmf.runtime import memory
from bayesmf.runtime.progress import deferred_interrupt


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
    with nullcontext(Event()) if nutpie else deferred_interrupt() as pressed:

        def stop(**_: object) -> None:
            if pressed.is_set():  # PyMC ends only the chain under way, so each one must be told
                raise KeyboardInterrupt

        try:
            trace = pm.sample(
                plan.draws,
                tune=plan.tune,
                chains=plan.chains,
                cores=None if nutpie else 1,  # PyMC would fork, which is unsafe beside threads
                initvals=starts,
                nuts_sampler="nutpie" if nutpie else "pymc",
                random_seed=rng,
                model=build(spec),
                callback=None if nutpie else stop,
                compute_convergence_checks=False,
                quiet=plan.progress is False,
            )
        except ValueError:
            if not pressed.is_set():
                raise
            trace = None
    if trace is None or not (made := trace["posterior"].sizes["draw"]):
        raise FitError("NUTS was interrupted in its warm-up, so there are no draws.")
    kept = trace.isel(draw=slice(min(plan.thin, made) - 1, None, plan.thin), missing_dims="ignore")
    finished = made == plan.draws and trace["posterior"].sizes["chain"] == plan.chains
    return as_draws(spec, kept)._replace(finished=finished)
