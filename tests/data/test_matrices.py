"""A matrix keeps its order, and its row numbers are not mistaken for another's."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayesmf as bmf
from bayesmf import DataError, Ratings

SURVEY = pd.DataFrame(
    np.tile([1.0, 4, 8, 11], (3, 1)), ["r9", "r10", "r1"], ["Q1", "Q2", "Q10", "Q11"]
)
FIRST, SECOND = np.arange(12.0).reshape(4, 3), np.array([[1.0, 2, 3], [4, 5, 6]])


def test_a_matrix_keeps_its_own_order(write, tmp_path):
    path = write(SURVEY.to_csv())
    for ratings in (
        Ratings.from_dense(SURVEY),
        Ratings.from_sparse(sparse.csr_array(SURVEY), users=SURVEY.index, items=SURVEY.columns),
        bmf.read_ratings(path, layout="wide", scale=(0, 11)),
        bmf.read_ratings(path, layout="wide", scale=(0, 11), unrated=-1),
    ):
        fit = bmf.baselines.ItemMean().fit(ratings)
        fit.save(tmp_path / "fit.nc")
        dense = bmf.load(tmp_path / "fit.nc").to_dense().to_pandas()
        assert (list(dense.index), list(dense)) == (list(SURVEY.index), list(SURVEY))
        assert (np.diff(dense) > 0).all()


@pytest.mark.parametrize("method", ["fold_in", "update"])
@pytest.mark.parametrize(
    "make",
    [
        Ratings.from_dense,
        lambda x, **ids: Ratings.from_dense(pd.DataFrame(x), **ids),
        lambda x, **ids: Ratings.from_sparse(sparse.csr_array(x), **ids),
    ],
)
def test_the_rows_of_a_second_matrix_need_ids(make, method):
    add = getattr(bmf.baselines.Popular().fit(Ratings.from_dense(FIRST)), method)
    with pytest.raises(DataError, match=r"only numbered.*user 0 already.*users="):
        add(make(SECOND))
    with pytest.raises(DataError, match=r"only numbered.*item 0 already.*items="):
        add(make(SECOND[:, 1:], users=[4, 5]))
    values = add(make(SECOND, users=[4, 5])).ratings.to_frame().pivot(index="user", columns="item")
    np.testing.assert_array_equal(values, np.r_[FIRST, SECOND])


def test_parts_of_one_matrix_share_its_numbers():
    train, rest = Ratings.from_dense(FIRST).hold_out([(0, 1), (2, 2)])
    assert len(bmf.baselines.Popular().fit(train).fold_in(rest).ratings) == FIRST.size
