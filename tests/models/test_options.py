from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import bayesmf as bmf

pytestmark = pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")

TRAIN, TEST = bmf.datasets.simulate(users=80, items=50, ratings=2500, rank=2, seed=2).split()
PMF, CONSTRAINED, ADAPTIVE = bmf.PMF(rank=3), bmf.ConstrainedPMF(rank=3), bmf.AdaptivePMF(rank=3)
SHARED = [{"rank": 1}, {"link": "logistic"}, {"biases": False}]
PENALTIES = [{"lambda_user": 1.0}, {"lambda_item": 1.0}, {"count_power": 0}]


@cache
def usual_fit(model):
    return model.fit(TRAIN)


def gap(first, second):
    return np.abs(first.predict(TEST)["mean"] - second.predict(TEST)["mean"]).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "change"),
    [(PMF, change) for change in SHARED + PENALTIES]
    + [
        (CONSTRAINED, change)
        for change in [
            *PENALTIES,
            {"biases": False},
            {"lambda_similarity": 1},
            {"history_power": 1},
        ]
    ]
    + [(ADAPTIVE, change) for change in [*SHARED, {"adapt": "joint"}]]
    + [(ADAPTIVE, {"prior": prior}) for prior in ("spherical", "full", "mixture")]
    + [(replace(ADAPTIVE, prior="mixture"), {"components": 2})]
    + [(bmf.baselines.Biases(), change) for change in PENALTIES[:2]],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_every_model_option_changes_the_fit(model, change):
    assert gap(usual_fit(model), replace(model, **change).fit(TRAIN)) > 0.005


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"optimizer": "lbfgs"},
        {"max_iter": 5},
        {"tol": 10},
        {"validation": 0.2},
        {"batch_size": 100},
        {"learning_rate": 0.0005},
        {"momentum": 0},
    ],
    ids=str,
)
def test_every_fit_option_changes_the_fit(change):
    usual = {"optimizer": "sgd", "max_iter": 50}
    assert gap(PMF.fit(TRAIN, **usual), PMF.fit(TRAIN, **usual | change)) > 0.001


@pytest.mark.parametrize(
    "option", [{"momentum": 0.5}, {"batch_size": 9}, {"learning_rate": 1}, {"patience": 3}], ids=str
)
def test_an_option_that_does_not_apply_draws_a_warning(option):
    with pytest.warns(bmf.DataWarning, match=f"{next(iter(option))} is ignored"):
        assert gap(PMF.fit(TRAIN, **option), PMF.fit(TRAIN)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("model", [CONSTRAINED, bmf.HierarchicalPMF(rank=3)], ids=type)
def test_withheld_pairs_tell_about_a_user_who_has_no_ratings(model):
    frame = TRAIN.to_frame()
    counts = frame["user"].value_counts()
    user = counts.index[len(counts) // 2]
    own = frame[frame["user"] == user]
    others = bmf.Ratings.from_frame(frame[frame["user"] != user])
    blind, informed = model.fit(others), model.fit(others.with_withheld(own))
    assert informed.predict(own)["known_user"].all()
    assert np.abs(informed.predict(own)["mean"] - blind.predict(own)["mean"]).max() > 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bmf.PMF(rank=0), "rank"),
        (lambda: bmf.PMF(rank=1_000_000), "1,000"),
        (lambda: bmf.PMF(rank=2.5), "whole number"),
        (lambda: bmf.PMF(link="probit"), "'logistic'"),
        (lambda: bmf.PMF(lambda_user=-1), "lambda_user"),
        (lambda: bmf.ConstrainedPMF(lambda_similarity=np.nan), "lambda_similarity"),
        (lambda: bmf.AdaptivePMF(components=4), "mixture"),
        (lambda: bmf.HierarchicalPMF(likelihood="gamma"), "'ordinal'"),
        (lambda: PMF.fit(TRAIN, optimizer="adam"), "'lbfgs'"),
        (lambda: PMF.fit(TRAIN, validation=10), "share"),
        (lambda: PMF.fit(TRAIN, seed=-1), "seed"),
        (lambda: PMF.sample(TRAIN, draws=10, thin=20), "thin"),
        (lambda: PMF.sample(TRAIN, sampler="hmc"), "'gibbs'"),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises(bmf.DataError, match=message):
        make()
