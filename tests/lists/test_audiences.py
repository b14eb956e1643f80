"""A few items' best users are found without scoring everyone's whole catalogue."""

import numpy as np
import pytest

import bayesmf as bmf
from tests.lists.helpers import OVER_BIASES, in_time

RATINGS = bmf.datasets.simulate(users=400, items=5000, ratings=20_000)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ratings in time", "pairs"])
def test_they_are_the_best_of_all(kind):
    if kind == "pairs":
        fit = bmf.Recommender().fit(RATINGS.to_frame()[["user", "item"]])
    else:
        fit = OVER_BIASES.fit(in_time(RATINGS))
    items = RATINGS.to_frame()["item"].value_counts().index[[0, 30, 1000, -1]]
    scores = fit.recommend(candidates=items).sort_values("score", ascending=False)
    for asked in (items, items[:1], items[-1:]):
        for item, found in fit.recommend_users(asked, n=5).groupby("item"):
            best = scores[scores["item"] == item].set_index("user")["score"]
            np.testing.assert_allclose(found["score"], best[:5], rtol=1e-4)
            np.testing.assert_allclose(found["score"], best[found["user"]], rtol=1e-4)
