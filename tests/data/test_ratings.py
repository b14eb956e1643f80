import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from bayesmf.data import Ratings, as_pairs, as_ratings
from bayesmf.data.pairs import count_seen
from bayesmf.datasets import simulate
from bayesmf.errors import DataError
from tests.data.helpers import rows, withheld

TRIPLES = [("b", 20, 5.0), ("a", 10, 1.0), ("b", 10, 4.0)]
COLUMNS = {"Stars": [5, 1, 4], "Movie ID": [20, 10, 10], "userId": ["b", "a", "b"]}
REPEATED = [("a", "x", 1), ("a", "x", 5), ("b", "x", 3)]


@pytest.mark.parametrize(
    "table",
    [
        TRIPLES,
        COLUMNS,
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).to_dict("records"),
        pd.DataFrame(COLUMNS).astype("category"),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS).set_index(["userId", "Movie ID"]),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"userId": pl.Categorical, "Stars": pl.Decimal(3, 1)}),
        pa.table(COLUMNS),
    ],
    ids=lambda table: type(table).__module__,
)
def test_every_kind_of_table_gives_the_same_ratings(table):
    ratings = as_ratings(table)
    assert rows(ratings) == TRIPLES
    assert (ratings.users.tolist(), ratings.users.dtype) == (["a", "b"], "str")
    assert (ratings.items.tolist(), ratings.items.dtype) == ([10, 20], np.int64)
    assert (ratings.user_index.tolist(), ratings.user_index.dtype) == ([1, 0, 1], np.int32)
    assert ratings.scale == (1, 5)
    assert rows(as_pairs(table)) == [triple[:2] for triple in TRIPLES]


def test_columns_are_chosen_by_name_or_position():
    frame = pd.DataFrame(COLUMNS).set_axis(["r", "what", "who"], axis=1)
    assert rows(Ratings.from_frame(frame, user="WHO", item="what", rating=0)) == TRIPLES


@pytest.mark.parametrize(
    "clone", [lambda r: r, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_ratings_never_change(clone):
    frame = pd.DataFrame(TRIPLES)
    ratings = clone(Ratings.from_frame(frame))
    frame.iloc[0, 2] = 2.0
    out = ratings.to_frame()
    out.iloc[0] = ["a", 10, 3.0]
    with pytest.raises(ValueError, match="read-only"):
        ratings.values[0] = 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        ratings.scale = (0, 1)
    assert rows(ratings) == TRIPLES


def test_ids_keep_their_form():
    users = ["007", "7", "NA", "é", "9223372036854775807", " 7"]
    triples = [(user, 2**62 + n, float(n)) for n, user in enumerate(users)]
    assert rows(as_ratings(triples)) == triples


def test_one_id_in_three_types_is_one_user():
    assert as_ratings([(1, "a", 1), (1.0, "b", 2), ("1", "c", 3)]).users.tolist() == ["1"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ratings.from_dense([[0, 4], [np.nan, 2]]),
        lambda: Ratings.from_dense([[0, 4], [None, 2]]),
        lambda: Ratings.from_dense([[0, 4], [99, 2]], missing=99),
        lambda: Ratings.from_dense(np.ma.masked_equal([[0, 4], [7, 2]], 7)),
        lambda: Ratings.from_dense(pd.DataFrame([[0, 4], [None, 2]], dtype="Int64")),
        lambda: Ratings.from_sparse(sparse.csr_array(([0, 4, 2], ([0, 0, 1], [0, 1, 1])))),
    ],
)
def test_zero_is_a_rating(make):
    assert rows(make()) == [(0, 0, 0), (0, 1, 4), (1, 1, 2)]


def test_a_matrix_takes_labels():
    frame = pd.DataFrame([[1, np.nan], [3, 2]], index=["b", "a"], columns=[20, 10])
    expected = [("b", 20, 1), ("a", 20, 3), ("a", 10, 2)]
    assert rows(Ratings.from_dense(frame)) == expected
    matrix = sparse.coo_array([[1, 0], [3, 2]])
    assert rows(Ratings.from_sparse(matrix, users=["b", "a"], items=[20, 10])) == expected
    with pytest.raises(DataError, match="users= has 1 ids, but the matrix has 2"):
        Ratings.from_sparse(matrix, users=["b"])


def test_each_matrix_constructor_points_to_the_other():
    with pytest.raises(DataError, match="from_sparse"):
        Ratings.from_dense(sparse.eye_array(2))
    with pytest.raises(DataError, match="from_dense"):
        Ratings.from_sparse(np.eye(2))


@pytest.mark.parametrize(("how", "value"), [("first", 1), ("last", 5), ("mean", 3)])
def test_repeated_pairs_are_settled_on_request(how, value):
    ratings = Ratings.from_frame(REPEATED, duplicates=how)
    assert rows(ratings) == [("a", "x", value), ("b", "x", 3)]


def test_a_given_scale_admits_a_single_rating():
    ratings = as_ratings([("a", "x", 4)], scale=(1, 5))
    assert (rows(ratings), ratings.scale) == ([("a", "x", 4)], (1, 5))
    assert as_ratings(ratings) is ratings


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            REPEATED,
            {},
            "1 repeated pair: user 'a' rates item 'x' at row 0 and at row 1.*duplicates=",
        ),
        (REPEATED, {"duplicates": "sum"}, "duplicates must be"),
        ([(1, 1, 1), (1, 2, 1)], {}, "ratings must vary"),
        ([*TRIPLES, ("c", 1, np.nan)], {}, "row 3.*empty or NaN"),
        ([*TRIPLES, ("c", 1, -np.inf)], {}, "row 3.*-inf is not a finite number"),
        ([*TRIPLES, ("c", 1, 2e12)], {}, "row 3.*past the limit of 1e.12"),
        ([("a", 1, 0), ("b", 1, 1e-13)], {}, "only 1e-13 wide"),
        ([("a", 1, 0)], {"scale": (0, 1e-13)}, "only 1e-13 wide"),
        ([*TRIPLES, ("c", 1, "good")], {}, "row 3.*'good' is not"),
        ([*TRIPLES, (None, 1, 2)], {}, "row 3.*the user is empty"),
        ([*TRIPLES, (" ", 1, 2)], {}, "row 3.*the user is empty"),
        ([*TRIPLES, ("a\0b", 1, 2)], {}, "row 3.*NUL"),
        ([*TRIPLES, (["c"], 1, 2)], {}, "user column cannot be used"),
        (TRIPLES, {"scale": (1, 4)}, "row 0.*5.0 is outside the scale 1 to 4"),
        (TRIPLES, {"scale": (5, 1)}, "low then high"),
        (TRIPLES, {"scale": 5}, "low then high"),
        (TRIPLES, {"user": 1}, "both the user and the item"),
        (COLUMNS, {"time": "when"}, "no column 'when'"),
        (COLUMNS | {"rating": [1, 2, 3]}, {}, "2 columns that could be the rating.*rating="),
        ({"a": [1], "b": [2], "c": [3]}, {}, "no user column.*'a', 'b', 'c'.*user="),
        ({"user": [1], "item": [2, 3], "rating": [3]}, {}, "same length"),
        ([], {}, "no ratings"),
        ("ratings.csv", {}, "read_ratings"),
        (np.eye(3), {}, "from_dense"),
    ],
)
def test_bad_input_is_refused_with_its_place(data, options, message):
    with pytest.raises(DataError, match=message):
        Ratings.from_frame(data, **options)


def test_pairs_keep_values_order_repeats_and_index():
    frame = pd.DataFrame({"item_id": [2.0, 1.0, 2.0], "user_id": ["1", 3, "1"]}, index=[9, 4, 4])
    expected = pd.DataFrame({"user": frame["user_id"], "item": frame["item_id"]})
    pd.testing.assert_frame_equal(as_pairs(frame), expected)
    assert rows(as_pairs([])) == []
    with pytest.raises(DataError, match=r"row 1.*the item is empty"):
        as_pairs([(1, 2), (1, None)])


def test_withheld_pairs_add_ids_and_never_repeat_a_pair():
    more = [("a", "20"), ("a", 10), ("0", 15.0), ("a", 20)]
    ratings = as_ratings(TRIPLES).with_withheld(more).with_withheld([("0", 15), ("b", 5)])
    assert rows(ratings) == TRIPLES
    assert withheld(ratings) == [("a", 20), ("0", 15), ("b", 5)]
    assert (ratings.users.tolist(), ratings.items.tolist()) == (["0", "a", "b"], [5, 10, 15, 20])


def test_describe_shows_what_was_understood():
    facts = as_ratings(COLUMNS | {"time": [7, 3, 5]}).describe()
    shown = ["ratings", "users", "density", "scale", "user_ids", "item_ids", "first_time"]
    assert facts[shown].tolist() == [3, 2, 0.75, (1, 5), "text", "integer", 3]


def test_describe_names_the_columns_that_were_taken():
    columns = {"Reader": [1, 2], "Title": ["a", "b"], "Book Id": [3, 4], "Stars": [1, 2]}
    facts = as_ratings(columns | {"Date": ["2024-01-31", ""]}).describe().filter(like="_column")
    assert facts.tolist() == ["Reader", "Book Id", "Stars", "Date"]


def test_advice_names_only_options_that_the_caller_can_reach():
    with pytest.raises(DataError, match=r"Pass rating=.*an option of Ratings\.from_frame"):
        as_ratings({"user": [1], "item": [2], "points": [3]})
    with pytest.raises(DataError, match=r"'who', 'item'\. Name the two columns"):
        as_ratings(TRIPLES).with_withheld({"who": [1], "item": [2]})
    with pytest.raises(DataError, match="Unpack the split"):
        as_ratings(as_ratings(TRIPLES).split(0.4))


def test_ids_stay_text_in_a_notebook_and_in_messages():
    html = as_ratings([("<b>x</b>", "$x$", 1), ("[red]", "=1+1", 2)])._repr_html_()
    assert "&lt;b&gt;x" in html
    assert "$x$" not in html
    with pytest.raises(DataError) as error:
        as_ratings([("\x1b[31m", "{0}", 1), ("\x1b[31m", "{0}", 2)])
    assert r"user '\x1b[31m' rates item '{0}'" in str(error.value)


def test_importing_the_data_layer_loads_no_parser_or_compiler():
    code = "import sys, bayesmf.datasets; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"pymc", "numba", "pooch", "python_calamine"} & set(run.stdout.split())


@pytest.mark.parametrize("size", [16, 17, 256, 257, 65_536, 65_537])
def test_repeats_are_told_from_distinct_pairs_at_any_size(size):
    ids = np.arange(size)
    frame = pd.DataFrame({"user": ids, "item": ids[::-1], "rating": ids})
    assert len(as_ratings(frame)) == size
    with pytest.raises(DataError, match="1 repeated pair"):
        as_ratings(pd.concat([frame, frame.tail(1)]))


def test_the_pairs_that_were_trained_on_are_counted_exactly():
    train = simulate(users=2000, items=300, ratings=300_000)  # more than one block
    users, items = np.random.default_rng(0).integers(-1, 300, (2, 3000)) * [[6], [1]]
    rated = set(zip(train.user_index.tolist(), train.item_index.tolist(), strict=True))
    assert count_seen(train, users, items) == len(rated & set(zip(users, items, strict=True))) > 0
