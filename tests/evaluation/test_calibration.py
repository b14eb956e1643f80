import numpy as np
import pytest
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.evaluation import inside
from tests.fit.helpers import all_pairs, by_hand

CLAIMED = np.array([0.2, 0.5, 0.89])


def forecast(seen_as, noise):
    """A fit that knows the true means and expects an error of 0.5, and new ratings."""
    rng = np.random.default_rng(0)
    means = np.linspace(2, 5.2, 200)
    frame = all_pairs(range(200), range(200))
    frame["rating"] = seen_as(rng.normal(means[frame["user"]], noise))
    train, test = bmf.Ratings.from_frame(frame, scale=(1, 5)).split(0.5)
    values = {"user_factors": means[None, :, None], "item_factors": np.ones((1, 200, 1))}
    return by_hand(train, values)._record, test


@pytest.mark.parametrize(
    "seen_as", [lambda x: x.round().clip(1, 5), lambda x: x.clip(1, 5)], ids=["stars", "clipped"]
)
def test_a_right_forecast_covers_what_it_claims(seen_as):
    np.testing.assert_allclose(inside(*forecast(seen_as, 0.5), CLAIMED).mean(1), CLAIMED, atol=0.01)
    assert np.all(inside(*forecast(seen_as, 0.8), CLAIMED).mean(1) < CLAIMED - 0.03)


def test_a_level_counts_by_the_share_of_it_that_is_covered():
    record, test = forecast(lambda x: x.round().clip(1, 5), 0.5)
    means, edges = np.linspace(2, 5.2, 200)[test.user_index], np.r_[-np.inf, 1.5:5:1, np.inf]
    low, high = (norm.cdf(edges[test.values.astype(int) - k], means, 0.5) for k in (1, 0))
    overlap = np.maximum(np.minimum(high, 0.75) - np.maximum(low, 0.25), 0)
    np.testing.assert_allclose(inside(record, test, [0.5])[0], overlap / (high - low), atol=1e-5)
