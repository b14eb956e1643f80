"""Sample a model's own ``logp`` with NUTS."""

from importlib.util import find_spec

import numpy as np
import pymc as pm

from bayesmf.errors import FitError
from bayesmf.inference import labelling
from bayesmf.inference.gibbs.chains import Draws, Plan
from bayesmf.inference.start import dispersed, start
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
    draws = {name: kept["posterior"][name].to_numpy() for name in rough}
    single = {name: values.astype(np.float32) for name, values in draws.items()}
    stats = kept["sample_stats"].to_dataset().drop_attrs()
    stats = stats.rename({"logp": "lp"} if "logp" in stats else {}).assign_coords(
        draw=np.arange(stats.sizes["draw"])
    )
    scalars = [name for name, x in stats.items() if x.ndim == 2 and x.dtype.kind in "biuf"]
    return Draws(labelling.predictor(spec, single), stats[scalars], made == plan.draws)
