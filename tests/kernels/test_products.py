import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.gradient import verify_grad

from bayesmf.kernels import graph, leading_directions, products
from bayesmf.kernels.groups import group


def problem(width=3, pairs=20, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (
        rng.normal(size=(5, width)).astype(dtype),
        rng.normal(size=(7, width)).astype(dtype),
    )
    rows, columns = (
        rng.integers(5, size=pairs, dtype=np.int32),
        rng.integers(7, size=pairs, dtype=np.int32),
    )
    return left, right, rows, columns, rng.normal(size=pairs)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 70), st.integers(0, 40), st.sampled_from([np.float32, np.float64]))
@pytest.mark.parametrize("in_order", ["", "rows", "columns"])
def test_kernels_match_dense_products_at_any_width(in_order, width, pairs, dtype):
    left, right, rows, columns, values = problem(width, pairs, dtype)
    if in_order:
        (rows if in_order == "rows" else columns).sort()
    dense = np.zeros((5, 7))
    np.add.at(dense, (rows, columns), values)
    tolerance = {"atol": 300 * np.finfo(dtype).eps}
    sampled = products.sampled_dot(left, right, rows, columns)
    np.testing.assert_allclose(sampled, (left @ right.T)[rows, columns], **tolerance)
    np.testing.assert_allclose(
        products.sparse_dot(values, right, rows, columns, 5), dense @ right, **tolerance
    )


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_index_out_of_range_is_an_error(bad):
    left, right, rows, columns, values = problem()
    rows[3] = bad
    with pytest.raises(IndexError):
        products.sampled_dot(left, right, rows, columns)
    with pytest.raises(IndexError):
        products.sparse_dot(values, right, rows, columns, 5)


def test_first_and_second_derivatives_match_finite_differences():
    left, right, rows, columns, values = problem()

    def gradient(a, b):
        return pytensor.grad(pt.sin(graph.sampled_dot(a, b, rows, columns)).sum(), a)

    for function, point in [
        (lambda a, b: graph.sampled_dot(a, b, rows, columns), [left, right]),
        (lambda v, b: graph.sparse_dot(v, b, rows, columns, 5), [values, right]),
        (lambda b: graph.pair_sum(b, rows, columns, 5), [right]),
        (gradient, [left, right]),
    ]:
        with pytensor.config.change_flags(mode="FAST_COMPILE"):
            verify_grad(function, point, rng=np.random.default_rng(0), mode="FAST_COMPILE")


def test_pieces_cover_every_row_once():
    _, _, rows, columns, _ = problem(pairs=500)
    groups = group(rows, columns, 9)
    assert np.array_equal(groups.positions, np.argsort(rows, kind="stable"))
    assert np.array_equal(groups.columns, columns[groups.positions])
    for size in (1, 100, 10_000):
        assert [i for piece in groups.pieces(2, size) for i in range(9)[piece]] == list(range(9))


def test_leading_directions_recover_a_low_rank_matrix():
    left, right, *_ = problem(width=2)
    dense = left @ right.T
    p, s, q = leading_directions(dense.dot, dense.T.dot, dense.shape, 4, np.random.default_rng(0))
    np.testing.assert_allclose(s, np.linalg.svd(dense, compute_uv=False)[:2])
    np.testing.assert_allclose(p * s @ q.T, dense, atol=1e-10)
