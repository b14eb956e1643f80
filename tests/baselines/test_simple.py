import numpy as np
import pytest

import bayesmf as bmf

TRAIN = bmf.datasets.simulate(users=30, items=20, ratings=300, seed=0)
FRAME = TRAIN.to_frame()


def test_global_mean():
    predicted = bmf.baselines.GlobalMean().fit(TRAIN).predict(TRAIN)["mean"]
    np.testing.assert_allclose(predicted, FRAME["rating"].mean())


def test_item_mean_falls_back_to_the_global_mean():
    fit = bmf.baselines.ItemMean().fit(TRAIN)
    np.testing.assert_allclose(
        fit.predict(TRAIN)["mean"], FRAME.groupby("item")["rating"].transform("mean")
    )
    assert fit.predict([(FRAME["user"][0], "new")])["mean"].item() == pytest.approx(
        FRAME["rating"].mean()
    )


def test_biases_solve_the_ridge_regression():
    design = np.hstack([np.eye(30)[TRAIN.user_index], np.eye(20)[TRAIN.item_index]])
    penalty, mean = np.diag([2.0] * 30 + [7.0] * 20), TRAIN.values.mean()
    biases = np.linalg.solve(design.T @ design + penalty, design.T @ (TRAIN.values - mean))
    fit = bmf.baselines.Biases(lambda_user=2, lambda_item=7).fit(TRAIN)
    np.testing.assert_allclose(
        fit.predict(TRAIN)["mean"], np.clip(mean + design @ biases, 1, 5), atol=1e-3
    )


def test_svd_stops_itself_before_it_overfits():
    fit = bmf.baselines.SVD(rank=10).fit(bmf.datasets.simulate(seed=0), learning_rate=0.05)
    errors = fit.history["validation_rmse"]
    assert fit.status == "early_stopped"
    assert errors.iloc[-1] > errors.min()


@pytest.mark.parametrize("method", ["sample", "sample_prior"])
def test_svd_has_no_prior_to_sample(method):
    with pytest.raises(bmf.DataError, match="no prior"):
        getattr(bmf.baselines.SVD(rank=2), method)(bmf.datasets.simulate())
