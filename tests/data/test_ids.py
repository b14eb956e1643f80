from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from bayesmf.data import ids
from bayesmf.errors import DataError


@pytest.mark.parametrize("index", [pd.Index([1, 7]), pd.Index(["1", "7"])])
@pytest.mark.parametrize(
    "values",
    [
        [7, 1, 2],
        [7.0, 1.0, 1.5],
        ["7", "1", "007"],
        ["7", 1.0, None],
        [Decimal("7.0"), b"1", np.nan],
        np.array([7, 1, 2], dtype=np.uint8),
        np.array([7, 1, np.nan], dtype=np.float32),
        np.array(["7", "1", "x"]),
        pd.Series([7, 1, None], dtype="Int64"),
        pd.Series([7, 1, None], dtype="int32[pyarrow]"),
        pd.Series(["7", "1", "x"], dtype="category"),
    ],
)
def test_an_id_is_found_in_any_type(index, values):
    positions = ids.locate(index, values)
    assert positions.tolist() == [1, 0, -1]
    assert positions.dtype == np.int32


def test_long_integers_keep_every_digit_beside_floats():
    index = pd.Index([1, 2**62, 2**62 + 1])
    assert ids.locate(index, [2**62 + 1, 1.0]).tolist() == [2, 0]


def test_integers_past_int64_become_text():
    _, index = ids.encode(np.array([2**64 - 1, 1], dtype=np.uint64))
    assert index.tolist() == ["1", "18446744073709551615"]


@pytest.mark.parametrize("values", [np.array([1e18]), np.array([2e7], dtype=np.float32)])
def test_a_float_that_lost_digits_is_refused(values):
    with pytest.raises(DataError, match="last digits"):
        ids.encode(values)


def test_a_split_accent_finds_the_joined_one():
    assert ids.locate(pd.Index(["\xe9"]), ["e\u0301"]).tolist() == [0]


@pytest.mark.parametrize(
    ("old", "values", "expected"),
    [
        ([5, 9], ["10", 5.0, 2, 2], [5, 9, 2, 10]),
        ([5, 9], ["007", 9], ["5", "9", "007"]),
        (["b"], [1.0, "b"], ["b", "1"]),
        ([5], [], [5]),
    ],
)
def test_extend_keeps_old_positions(old, values, expected):
    assert ids.extend(pd.Index(old), values).tolist() == expected
