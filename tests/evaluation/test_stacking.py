import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import norm

import bayesmf as bmf
from bayesmf.evaluation.comparison import stacking_weights
from tests.fit.helpers import all_pairs, by_hand


def mixed(size, shares, means):
    """Log scores, under each of several unit Gaussians, of draws from a mixture of them."""
    rng = np.random.default_rng(0)
    return norm.logpdf(rng.normal(rng.choice(means, size, p=shares))[:, None], means)


@pytest.mark.parametrize("size", [30, 1_000_000])
def test_two_close_fits_get_the_weights_of_a_line_search(size):
    scores = mixed(size, [0.8, 0.2], [0.0, 0.2])
    chances = np.exp(scores)
    best = minimize_scalar(lambda w: -np.log(chances @ [w, 1 - w]).mean(), bounds=(0, 1)).x
    np.testing.assert_allclose(stacking_weights(scores), [best, 1 - best], atol=1e-4)


def test_they_recover_a_mixture_and_leave_out_a_stranger():
    shares = [0.6, 0.3, 0.1, 0.0]
    weights = stacking_weights(mixed(200_000, shares, [0.0, 1.0, -2.0, 9.0]))
    np.testing.assert_allclose(weights, shares, atol=0.01)


@pytest.mark.slow
def test_compare_finds_the_mixture_that_made_a_million_ratings():
    rng, frame = np.random.default_rng(0), all_pairs(range(1100), range(1000))
    frame["rating"] = rng.normal(rng.choice([3.0, 3.4], len(frame), p=[0.25, 0.75]), 0.5)
    train, test = bmf.Ratings.from_frame(frame).split(10 / 11)
    users, items = np.ones((1, 1100, 1)), np.ones((1, 1000, 1))
    fits = {
        mean: by_hand(train, {"user_factors": mean * users, "item_factors": items})
        for mean in (3.0, 5.0, 3.4)
    }
    weights = bmf.compare(fits, test)["weight"].to_dict()
    assert weights == pytest.approx({3.4: 0.75, 3.0: 0.25, 5.0: 0}, abs=0.005)


def test_equal_fits_share_a_weight():
    scores = mixed(500, [0.7, 0.3], [0.0, 2.0])
    first, second = stacking_weights(scores)
    np.testing.assert_allclose(
        stacking_weights(scores[:, [0, 1, 0]]), [first / 2, second, first / 2], atol=1e-4
    )


def test_a_fit_that_alone_allows_a_rating_keeps_that_ratings_share():
    scores = np.r_[np.tile([0, -np.inf], (999, 1)), [[-np.inf, -5000]], [[-np.inf, -np.inf]]]
    np.testing.assert_allclose(stacking_weights(scores), [0.999, 0.001], atol=1e-6)
