"""Which test pairs a list is judged on."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.lists.helpers import PAIRS, TEST_PAIRS, TRAIN, fitted

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")

FRAME = pd.concat([PAIRS, TEST_PAIRS], ignore_index=True)
HOURS = FRAME.assign(rating=np.random.default_rng(0).lognormal(1, 2, len(FRAME)).round(1))


def test_lists_of_skewed_ratings_are_judged_at_the_threshold_that_they_are_fitted_at():
    train, test = bmf.Ratings.from_frame(HOURS).split()
    fits = {"popular": bmf.baselines.Popular().fit(train)}
    fits["ease"] = bmf.baselines.EASE(penalty=50).fit(train)
    threshold = fits["ease"].idata["choices"]["threshold"].item()
    assert np.mean(train.values >= threshold) == pytest.approx(0.2, abs=0.01)
    users = test.to_frame().query("rating >= @threshold")["user"].nunique()
    for name, fit in fits.items():
        found = fit.score_ranking(test)
        assert found.equals(fit.score_ranking(test, threshold=threshold))
        assert found["n_users"] == users > 100
        assert bmf.compare(fits, test, k=10).loc[name, "ndcg"] == pytest.approx(found["ndcg"])


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
def test_a_compact_fit_keeps_that_threshold(tmp_path):
    train, test = bmf.Ratings.from_frame(HOURS).split()
    fit = bmf.PMF(rank=2).sample(train, draws=10, tune=10)
    fit.compact().save(tmp_path / "model.nc")
    found = bmf.load(tmp_path / "model.nc").score_ranking(test)
    assert found["n_users"] == fit.score_ranking(test)["n_users"] > 100


def test_a_repeated_purchase_is_neither_a_hit_nor_a_miss():
    again, fit = pd.concat([PAIRS[::3], TEST_PAIRS]), fitted("ease of pairs")
    assert fit.score_ranking(again).equals(fit.score_ranking(TEST_PAIRS))
    fits = {"ease": fit, "popular": fitted("popular")}
    assert bmf.compare(fits, again).equals(bmf.compare(fits, TEST_PAIRS))
    with pytest.raises(bmf.DataError, match="is a training pair too"):
        fit.score_ranking(PAIRS)


def test_a_training_pair_is_still_remarked_where_it_can_count():
    with pytest.warns(bmf.DataWarning, match="trained on"):
        fitted("popular").score_ranking(TRAIN, among="test")
    fits = {"honest": fitted("popular"), "leaky": bmf.baselines.Popular().fit(FRAME)}
    with pytest.warns(bmf.DataWarning, match="'leaky' was trained on"):
        bmf.compare(fits, TEST_PAIRS)


@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
def test_ease_does_not_tune_on_a_repeat_of_a_training_pair():
    pairs = bmf.datasets.simulate(users=60, items=40, ratings=900).to_frame()[["user", "item"]]
    fit = bmf.baselines.EASE().fit(pairs.loc[pairs.index.repeat(1 + pairs.index % 2)])
    assert fit.history["validation_ndcg"].notna().all()
