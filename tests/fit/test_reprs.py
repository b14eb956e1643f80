"""Reprs are a few short lines, and what they leave out is at hand."""

import pytest

import bayesmf as bmf

TRAIN = bmf.datasets.simulate(users=60, items=40, ratings=1200)


@pytest.mark.parametrize(
    "call",
    [
        "PMF()",
        "PMF(rank=3, biases=False)",
        "WSNM(penalty=0.5)",
        "Recommender(rating_model=AdaptivePMF(priors=Priors(item_sd=0.1)))",
    ],
)
def test_a_model_shows_only_the_options_that_are_not_its_defaults(call):
    assert repr(eval(call, {name: getattr(bmf, name) for name in bmf.__all__})) == call


def test_a_posterior_names_its_likelihood_and_leaves_the_routine_to_diagnose():
    model = bmf.Recommender(rating_model=bmf.HierarchicalPMF(rank=2))
    fit = model.sample(TRAIN, draws=20, tune=20)
    assert repr(fit).splitlines() == [
        "<Fit of Recommender with HierarchicalPMF, rank 2, ordinal likelihood",
        " 40 draws by gibbs, from 1,200 ratings by 60 users of 40 items",
        " completed: kept 2 x 20 draws.",
        " It chose the ordinal likelihood and individual noise: the ratings are on 5 levels.>",
    ]
    diagnosis = fit.diagnose()
    for routine in ("40 sweeps", "held (empirical Bayes)", "validation pairs"):
        assert diagnosis.message.count(routine) == 1
    assert f"{diagnosis.table['r_hat'].max():.3f}" in repr(diagnosis).splitlines()[-1]
