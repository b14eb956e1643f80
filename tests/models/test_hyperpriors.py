"""A hyperprior is stated once, in the `Model`, and every engine follows a change to it.

Each is made so firm that it must hold its variables at known values, where they otherwise are not.
"""

from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.inference.objective import Transforms
from bayesmf.model.declaration import build
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")]

TRAIN = bmf.datasets.simulate(users=40, items=30, ratings=900, rank=2, seed=3)
INFORMED = replace(
    TRAIN.with_features(items=pd.DataFrame({"year": np.arange(30) % 9})),
    context={"price": np.sin(np.arange(len(TRAIN)))},
)
RUN = {"tune": 40, "draws": 10, "chains": 1, "progress": False}


def stating(preset, changes):
    """Return the preset, with new values for these fields of each part of their kind."""

    def changed(part):
        return replace(part, **changes.get(part.kind, {})) if part.kind in changes else part

    @dataclass(frozen=True, kw_only=True)
    class Changed(type(preset)):
        def _model(self, train):
            return super()._model(train).mapped(changed)

    return Changed(**{x.name: getattr(preset, x.name) for x in fields(preset)})


def log_priors(model, state):
    declared = build(model)
    names = [rv.name for rv in declared.free_RVs]
    terms = declared.logp(declared.free_RVs, jacobian=False, sum=False)
    point = Transforms(declared, names).to_point(state)
    found = tiny.interpreted(declared.value_vars, [x.sum() for x in terms])(*point.values())
    return dict(zip(names, found, strict=True))


def draws(fit):
    return {name: x.to_numpy()[0] for name, x in fit.idata["posterior"].data_vars.items()}


@cache
def engines(preset, train):
    return draws(preset.fit(train, max_iter=60)), draws(preset.sample(train, **RUN))


def check(preset, changes, holds, train=TRAIN):
    """``holds`` has a test of the draws of the variables whose names have each ending."""
    usual, firm = engines(preset, train), engines(stating(preset, changes), train)
    state = {name: np.array(x[0], float) for name, x in firm[1].items()}
    logps = [log_priors(x._model(train), state) for x in (preset, stating(preset, changes))]
    for ending, test in holds.items():
        names = [name for name in logps[0] if name.endswith(ending)]
        assert names, ending
        for name in names:
            assert logps[1][name] > logps[0][name] + 1, name
            for engine, before, after in zip(("fit", "sample"), usual, firm, strict=True):
                assert np.all(test(after[name])), (engine, name, after[name])
                assert not np.all(test(before[name])), (engine, name, before[name])


def near(value, within):
    return lambda x: np.abs(x - value) < within


@pytest.mark.parametrize("sd", [0.25, 0.5])
@pytest.mark.parametrize(
    ("preset", "train"),
    [(bmf.HierarchicalPMF(rank=2, likelihood="normal"), TRAIN), (bmf.PMF(rank=2), INFORMED)],
    ids=["hierarchical", "informed"],
)
def test_the_sd_and_the_strength_of_every_precision(preset, train, sd):
    firm = {"hyperprior": {"sd": sd, "strength": 1e8}}
    check(preset, firm, {"_precision": near(sd**-2, 0.01)}, train)


def test_the_offset_the_means_the_powers_and_the_shapes_of_the_noise():
    changes = {
        "offset": {"mean": 0.25, "sd": 1e-4},
        "activity": {"mean_weight": 1e10, "power_sd": 1e-5},
        "noise": {"least_shape": 2000},
    }
    holds = dict.fromkeys(("_mean", "_slope", "_power"), near(0, 1e-4))
    holds |= {"offset": near(0.25, 1e-3), "_shape": lambda x: x >= 2000}
    check(bmf.HierarchicalPMF(rank=2, likelihood="normal"), changes, holds)


def test_a_wisharts_sd_strength_and_mean():
    changes = {"hyperprior": {"sd": 0.5, "strength": 1e8}, "full": {"mean_weight": 1e10}}
    holds = {"factors_precision": near(4 * np.eye(2), 0.01), "_mean": near(0, 1e-4)}
    check(bmf.AdaptivePMF(rank=2, prior="full"), changes, holds)


def test_the_concentrations_of_a_mixture_and_of_the_levels():
    firm = {"concentration": 1e9}
    changes = {"mixture": firm | {"mean_weight": 1e10}, "ordinal": firm}
    holds = {"_share": near(1 / 2, 1e-4), "_widths": near(1 / 3, 1e-4), "_mean": near(0, 1e-4)}
    check(replace(tiny.MODELS["mixture"], likelihood="ordinal"), changes, holds)


def test_the_least_degrees_of_freedom():
    wild = replace(TRAIN, values=TRAIN.values + 9 * (np.arange(900) % 40 == 0), scale=(1, 14))
    changes, holds = {"student": {"least_nu": 50}}, {"nu": lambda x: x >= 50}
    check(bmf.PMF(rank=2, likelihood="student"), changes, holds, wild)


def test_the_dispersion_of_counts():
    changes = {"negative_binomial": {"log_alpha": (np.log(3), 1e-4)}}
    check(bmf.PMF(rank=2, likelihood="negative_binomial"), changes, {"alpha": near(3, 0.01)})


def test_nuts_follows_too():
    firm = stating(tiny.MODELS["fixed"], {"hyperprior": {"sd": 0.25, "strength": 1e4}})
    found = draws(firm.sample(tiny.RATINGS, sampler="nuts", **RUN | {"tune": 200}))
    np.testing.assert_allclose(found["sigma"], 0.25, atol=0.01)
