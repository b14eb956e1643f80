"""The numerics, against dense calculations."""

from itertools import islice

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import bayesmf as bmf
from bayesmf.completion.solvers import Palm, Point, WholeMatrix, shrink

SAFE = np.ones(2)
BOTH_P = pytest.mark.parametrize("p", [1 / 2, 2 / 3])


@pytest.fixture(scope="module")
def small():
    return bmf.datasets.simulate(users=30, items=12, ratings=200)


@pytest.fixture(scope="module")
def prox():
    inputs = [pt.dmatrix(), pt.dvector(), pt.dscalar()]
    return pytensor.function(inputs, shrink(*inputs), mode="FAST_COMPILE")


def sigma(matrix):
    return np.linalg.svdvals(matrix)


def dense(ratings, gaps=np.nan):
    matrix = np.full((len(ratings.users), len(ratings.items)), gaps)
    matrix[ratings.user_index, ratings.item_index] = ratings.values
    return matrix


def residual(matrix, ratings):
    return np.nan_to_num(matrix - dense(ratings))


def soft(matrix, thresholds):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left * np.maximum(values - thresholds, 0) @ right


def norm(a, b, weights, p):
    if p == 1 / 2:
        return (weights @ sigma(a) + weights @ sigma(b)) / 2
    return (2 * weights @ sigma(a) + np.sum(b**2)) / 3


@pytest.mark.parametrize(
    ("thresholds", "ridge"), [([0.1, 1, 2, 3, 9], 0), ([2, 2, 2, 2, 2], 0), ([0, 0, 0, 0, 0], 0.7)]
)
def test_proximal_point_matches_a_dense_svd_and_beats_perturbations(prox, thresholds, ridge):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(20, 5))
    point, values = prox(matrix, thresholds, ridge)
    np.testing.assert_allclose(point, soft(matrix, thresholds) / (1 + ridge), atol=1e-12)
    np.testing.assert_allclose(values, sigma(point), atol=1e-12)

    def cost(x):
        return np.sum((x - matrix) ** 2) / 2 + thresholds @ sigma(x) + ridge / 2 * np.sum(x**2)

    for size in np.geomspace(1e-4, 1, 200):
        assert cost(point + size * rng.normal(size=point.shape)) > cost(point)


def test_rounding_in_the_gram_matrix_adds_no_rank(prox):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(50, 2)) * [1e4, 1] @ rng.normal(size=(2, 6))
    point, values = prox(matrix, np.zeros(6), 0)
    assert np.count_nonzero(values) == 2
    np.testing.assert_allclose(point, matrix, atol=1e-6)


def test_start_is_the_svd_of_the_mean_filled_matrix(train):
    filled = dense(train, train.values.mean())
    left, right = WholeMatrix(train, 6, weighted=False).start
    np.testing.assert_allclose(np.linalg.norm(left, axis=0), sigma(filled)[:6], rtol=1e-3)
    best = np.linalg.norm(sigma(filled)[6:])
    assert np.linalg.norm(filled - left @ right.T) == pytest.approx(best, rel=1e-3)


@BOTH_P
def test_palm_step_matches_the_dense_algorithm(small, p):
    solver = Palm(small, 6, p)
    strength, weights = 1.5 * solver.unit, solver.weights
    point, (a, b) = solver.start, solver.start
    for _ in range(30):
        point, row, _ = solver.step(1.5, point, point, 0.0, SAFE)
        first = sigma(b)[0] ** 2
        a = soft(a - residual(a @ b.T, small) @ b / first, p * strength * weights / first)
        second = sigma(a)[0] ** 2
        b = b - residual(a @ b.T, small).T @ a / second
        if p == 1 / 2:
            b = soft(b, strength * weights / (2 * second))
        else:
            b *= second / (second + 2 * strength / 3)
    error = residual(a @ b.T, small)
    np.testing.assert_allclose(point.left, a, atol=1e-8)
    np.testing.assert_allclose(point.right, b, atol=1e-8)
    assert row["objective"] == pytest.approx(
        np.sum(error**2) / 2 + strength * norm(a, b, weights, p)
    )
    assert row["train_mae"] == pytest.approx(np.abs(error).sum() / len(small))
    assert (row["user_lipschitz"], row["item_lipschitz"]) == pytest.approx((first, second))
    assert row["effective_rank"] == np.linalg.matrix_rank(a @ b.T, tol=1e-8) < 6


@pytest.mark.parametrize("weighted", [False, True])
def test_whole_matrix_step_matches_dense_thresholding(small, weighted):
    solver = WholeMatrix(small, 12, weighted)
    thresholds = 0.7 * solver.unit * solver.weights
    point = solver.step(0.7, solver.start, solver.start, 0.0, SAFE).value
    new, row, _ = solver.step(0.7, point, solver.start, 0.4, SAFE)
    first = soft(dense(small, small.values.mean()), thresholds)
    ahead = first + 0.4 * (first - dense(small, small.values.mean()))
    expected = soft(ahead - residual(ahead, small), thresholds)
    np.testing.assert_allclose(new.left @ new.right.T, expected, atol=1e-9)
    loss = np.sum(residual(expected, small) ** 2) / 2
    assert row["objective"] == pytest.approx(loss + thresholds @ sigma(expected))


@BOTH_P
def test_equal_weights_give_the_schatten_norm_at_the_balanced_factors(p):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(9, 4))
    solver = Palm(bmf.Ratings.from_dense(matrix), 4, p)
    solver.weights, schatten = np.ones(4), np.sum(sigma(matrix) ** p)

    def penalty(a, b):
        point = Point(a, b)  # a step this short only measures the objective
        return solver.step(1 / solver.unit, point, point, 0.0, 1e12 * SAFE).row["objective"]

    a, b = solver.start
    assert penalty(a, b) == pytest.approx(schatten)
    for _ in range(20):
        mix = np.eye(4) + 0.2 * rng.normal(size=(4, 4))
        assert penalty(a @ mix, b @ np.linalg.inv(mix).T) > schatten


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize(
    ("kind", "option"), [(Palm, 1 / 2), (Palm, 2 / 3), (WholeMatrix, False), (WholeMatrix, True)]
)
def test_objective_never_rises(train, kind, option, accelerate):
    points = islice(kind(train, 8, option).iterates(0.7, accelerate), 400)
    objective = np.array([point.row["objective"] for point in points])
    assert np.all(np.diff(objective) <= 1e-12 * objective[1:])
    assert objective[-1] < 0.95 * objective[0]


@BOTH_P
def test_acceleration_needs_a_fifth_of_the_iterations(train, p):
    def objective(accelerate, iterations):
        model = bmf.WSNM(rank=10, p=p, penalty=0.7, accelerate=accelerate)
        return model.fit(train, max_iter=iterations, tol=None).history["objective"].iloc[-1]

    assert objective(True, 200) <= objective(False, 1000)
