"""Files as other programs write them, and the slips that people make in them."""

import gzip
import io
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import io as scipy_io
from scipy import sparse

import bayesmf as bmf
from bayesmf import DataError, DataWarning, Ratings, read_pairs, read_ratings
from bayesmf.cli import main
from bayesmf.data.read import formats
from bayesmf.runtime import memory
from tests.data.helpers import rows, withheld

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")

CASES = Path(__file__).with_name("cases")
FOUR = [(1, 10, 5), (1, 11, 2), (2, 10, 4), (2, 12, 3)]
FRAME = pd.DataFrame(FOUR, columns=["user", "item", "rating"])
CSV = FRAME.to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("savetxt.txt", {}, FOUR),
        ("mixed-blanks.txt", {}, FOUR),
        ("spark-out", {}, FOUR),
        ("typed-header.inter", {}, [(1, 10, 4), (1, 11, 2), (2, 10, 5), (2, 12, 3)]),
        ("r-write-table-long.txt", {}, [(11, 101, 5), (11, 102, 2), (12, 101, 4), (12, 103, 3)]),
        (
            "review-text.tsv",
            {},
            [(1, "B01", 5), (1, "B02", 2), (2, "B01", 4), (2, "B03", 1), (3, "B02", 3)],
        ),
        (
            "rounded-isbn.csv",
            {"missing": 0},
            [
                (1, "111111111X", 7),
                (1, "2222222222", 4),
                (2, "111111111X", 9),
                (3, "2222222222", 6),
            ],
        ),
        ("one-person-books.csv", {"as_user": "me", "missing": 0}, [("me", 101, 5), ("me", 103, 2)]),
        (
            "one-person-books.csv",
            {"as_user": "7", "missing": 0, "item": "ISBN"},
            [(7, "0111111111", 5), (7, "0333333333", 2)],
        ),
    ],
)
def test_exports(name, options, expected):
    assert rows(read_ratings(CASES / name, **options)) == expected


def test_a_typed_header_names_the_times():
    assert read_ratings(CASES / "typed-header.inter").times[-1] == 900000400


@pytest.mark.parametrize(
    "text",
    [
        'user\titem\trating\ta\tb\n1\t10\t5\t"Meh\t12"\n\n'
        '1\t11\t2\t"\t\n2\t10\t4\t"A" b\t"\n2\t12\t3\t\t',
        '"user"\t"item"\t"rating"\t"a"\n"1"\t10\t5\t"x\ty"\n'
        '1\t11\t2\t"x\n""y"""\n2\t10\t4\t\n2\t12\t3\t',
        '"user","item","rating"\n"9",1,10,5\n"4",1,11,2\n"7",2,10,4\n"2",2,12,3\n',
        "user\titem\trating\n1\t1\t10\t5\n2\t1\t11\t2\n3\t2\t10\t4\n4\t2\t12\t3\n",
        "# Made by a script\n#\n1 10 5\n1 11 2\n2 10 4\n2 12 3\n",
        "# Notes\n# item,user,rating\n1e+01,1,5\n11,1,2\n1.0E+01,2,4\n12,2,3\n",
        "1 10\t5\t97\n1 11\t2\t75\n2 10\t4\t76\n2 12\t3\t87\n",
        "user item rating\n1\t10\t5\n1 11 2\n2\t10\t4\n 2 \t12  3\n",
        f'user,item,rating,review\n1,10,5,"{"long, " * 50_000}"\n1,11,2,\n2,10,4,\n2,12,3,\n',
    ],
    ids=range(9),
)
def test_quotes_row_names_comments_and_blanks(write, text):
    assert rows(read_ratings(write(text))) == FOUR
    assert rows(read_pairs(write(text))) == [row[:2] for row in FOUR]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('user\titem\trating\ta\n1\t1\t5\t"x\n1\t2\t4\ty"\n1\t3\t4\t"\t\n', "line 2.*whole rows"),
        ("user,item,rating\n7,1,5,881250949\n9,1,3,881250950\n", "line 2 has 4 fields"),
        ("1.23e+04 1 5\n1.00e+00 1 3\n", "line 1.*rounded"),
        ("1,1,1\n" + "2," * 20_000, "line 2 has 20,001 fields; the limit is 10,000"),
        ("1,1,1\n" + "x" * 30_000_000, "line 2 is past the limit of 16 MiB"),
        ("Title,My Rating\nUp,5\nJaws,2\n", "no user column.*as_user="),
    ],
    ids=range(6),
)
def test_what_is_unclear_or_too_large_is_refused(write, text, message):
    with pytest.raises(DataError, match=message):
        read_ratings(write(text))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (CSV + "3,9.78E+12,1\n,10,2\n3,10,good\n3,11\n3,12,4,5\n", 5),
        (FRAME.to_json(orient="records", lines=True) + '{"user": 3, "it\n[]\n{"user": 3}\n', 3),
    ],
)
def test_damaged_rows_are_skipped_on_request(write, text, count):
    with pytest.raises(DataError, match="bad_rows='skip'"):
        read_ratings(write(text))
    with pytest.warns(DataWarning, match=f"Skipped {count} damaged rows.*line"):
        assert rows(read_ratings(write(text), bad_rows="skip")) == FOUR


def test_skipping_never_settles_what_is_ambiguous(write):
    with pytest.raises(DataError, match="decimal="):
        read_ratings(write("1;1;5\n1;2;3\n1;3;1,234\n"), bad_rows="skip")
    with pytest.raises(DataError, match="day or the month"):
        read_ratings(write("1,1,5,01/02/2024\n1,2,3,13 May 2024\n"), bad_rows="skip")


def test_places_count_the_rows_that_were_left_out(write):
    path = write("user,item,rating\n1,1,0\n1,2,-1\n1,3,4\n1,3,5\n")
    with pytest.raises(DataError, match="line 4 and at line 5"):
        read_ratings(path, missing=0, unrated=-1)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_folder_is_read_in_its_writers_order_without_its_clutter(tmp_path, write, suffix):
    for n in range(12):
        part = pd.DataFrame({"user": [1, 2], "item": [7, n], "rating": [n, 3]})
        getattr(part, f"to_{suffix}")(tmp_path / f"part.{n}.{suffix}", index=False)
    write((tmp_path / f"part.0.{suffix}").read_bytes(), "old/b.bak")
    write("About", "README.txt"), write("x", ".part.0.crc"), write("x", "_temporary/0.csv")
    ratings = read_ratings(tmp_path, duplicates="last")
    assert (len(ratings), rows(ratings)[-2]) == (13, (1, 7, 11))


def test_a_list_of_files_is_one_table(write):
    paths = [write("item,rating,user\n10,5,1\n11,2,1\n", "b.csv"), write(CSV[:17], "empty.csv")]
    paths.append(write(gzip.compress(b"user;item;rating\n2;10;4.0\n2;12;3\n"), "a.csv.gz"))
    assert rows(read_ratings(paths)) == FOUR
    with pytest.raises(DataError, match=r"films\.csv has the columns.*b\.csv has"):
        read_ratings([*paths, write("item,title\n10,Up\n", "films.csv")])


@pytest.mark.parametrize("columns", [["user"], ["rating"], ["user", "item"]])
def test_partitioned_parquet_gets_its_columns_back(tmp_path, columns):
    FRAME.to_parquet(tmp_path, partition_cols=columns)
    assert sorted(rows(read_ratings(tmp_path))) == FOUR


@pytest.mark.parametrize("name", ["user", "respondent", None])
@pytest.mark.parametrize("users", [range(101, 104), range(3), [7, 3, 5], ["x", "y", "z"]])
def test_the_index_of_a_wide_parquet_file_is_the_users(write, users, name):
    frame = pd.DataFrame({"a": [5.0, 3, 1], "b": [2, None, 4]}, pd.Index(users, name=name))
    assert rows(read_ratings(write(frame.to_parquet()), layout="wide")) == rows(
        Ratings.from_dense(frame)
    )


def test_a_range_of_users_in_a_long_parquet_file(write):
    frame = pd.DataFrame({"item": [1, 1], "rating": [2, 5]}, pd.RangeIndex(7, 9, name="user"))
    assert rows(read_ratings(write(frame.to_parquet()))) == [(7, 1, 2), (8, 1, 5)]


def test_empty_rows_and_columns_stay_in_the_matrix(write):
    path = CASES / "empty-row-and-column.csv"
    frame, market = pd.read_csv(path, index_col=0), io.BytesIO()
    stored = sparse.coo_array(frame.fillna(0).to_numpy())
    scipy_io.mmwrite(market, stored)
    for ratings in (
        read_ratings(path, layout="wide"),
        read_ratings(write(frame.to_csv(header=False, index=False)), layout="wide", header=False),
        read_ratings(write(market.getvalue())),
        Ratings.from_dense(frame),
        Ratings.from_sparse(stored),
    ):
        whole = bmf.baselines.GlobalMean().fit(ratings).to_dense()
        assert (len(ratings), whole.shape, ratings.user_index[-1]) == (8, (4, 4), 3)


def test_a_sparse_matrix_of_raw_ids_keeps_only_those_in_use():
    matrix = sparse.coo_array(([5, 2], ([0, 1], [3, 978_000_000_000])))
    assert Ratings.from_sparse(matrix).items.tolist() == [3, 978_000_000_000]


def test_the_items_of_a_wide_file_may_be_listed(tmp_path, capsys):
    path = CASES / "survey-trailing-columns.csv"
    ratings = read_ratings(path, layout="wide", item=["Q1", "q2", 3])
    assert (len(ratings), ratings.items.tolist(), ratings.scale) == (7, ["Q1", "Q2", "Q3"], (1, 6))
    flags = "--layout wide --item-column Q1 --item-column Q3 --model globalmean --out"
    assert main(["fit", str(path), *flags.split(), str(tmp_path / "model.nc")]) == 0
    assert "2 items" in capsys.readouterr().out


def test_one_number_among_the_names_leaves_a_header_a_header(write):
    path = CASES / "drug-matrix.csv"
    with pytest.raises(DataError, match=r"Its columns are 'Cell Line'.*layout='wide'"):
        read_ratings(path)
    with pytest.raises(DataError, match=r"line 2, column 'Cancer Type'.*item="):
        read_ratings(path, layout="wide")
    ratings = read_ratings(path, layout="wide", item="drugA")
    assert (len(ratings), ratings.items[0], "681" in ratings.items) == (9, "drugA", True)
    gaps = write("user,a,b\n1,nan,2\n2,5,NA\n")
    assert rows(read_ratings(gaps, layout="wide")) == [(1, "b", 2), (2, "a", 5)]


def test_thousands_of_columns(write):
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (3, 12_000)))
    ratings = read_ratings(write(frame.to_csv()), layout="wide")
    assert np.array_equal(ratings.values, frame.to_numpy().ravel())


@pytest.mark.parametrize("marker", [pd.NA, "", np.nan])
def test_gaps_in_a_table_are_left_out_on_request(marker):
    frame = pd.read_csv(CASES / "nan-rating.csv")
    with pytest.raises(DataError, match=r"row 3.*pass missing=''"):
        Ratings.from_frame(frame)
    assert rows(Ratings.from_frame(frame, missing=marker)) == [(1, 1, 5), (1, 2, 3), (2, 1, 4)]


def test_the_constructor_points_to_from_frame():
    with pytest.raises(DataError, match="from_frame"):
        Ratings(FRAME)


def test_seen_items_become_withheld_pairs_and_are_not_recommended():
    path = CASES / "minus-one-unrated.csv"
    with pytest.warns(DataWarning, match=r"line 3.*-1.* lies apart.*missing=.*unrated="):
        read_ratings(path)
    frame, ratings = pd.read_csv(path), read_ratings(path, unrated=-1)
    assert withheld(ratings) == rows(frame[frame["rating"] == -1].iloc[:, :2])
    assert rows(ratings) == rows(frame[frame["rating"] != -1])
    assert 3 not in set(bmf.baselines.ItemMean().fit(ratings).recommend(1)["item"])


def table_of(values):
    return {"user": np.arange(len(values)) // 5, "item": np.arange(len(values)), "rating": values}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([1, 2, 3, 4, 5] * 30_000, [1_000_000]),
        ([1, 2, 3, 4, 5] * 4, [55]),
        ([1, 2, 3, 4, 5] * 4, [-999, -998]),
        (np.linspace(-10, 10, 90), [99] * 200),
        (range(1, 11), [-1] * 3),
        (range(101), [-1] * 20),
        ([1, 2, 3, 4, 5] * 9, [-2, -1] * 3),
        ([*range(1, 11), 8, 8], [0] * 40),
    ],
)
def test_a_rating_that_lies_apart_draws_a_warning(usual, odd):
    table = table_of([*usual, *odd])
    with pytest.warns(DataWarning, match=f"row {len(usual)}, .*{odd[0]}.* lies apart.*missing="):
        Ratings.from_frame(table)
    assert len(Ratings.from_frame(table, scale=(-1e6, 1e6))) == len(usual) + len(odd)


@pytest.mark.parametrize(
    "values",
    [
        [-1, 0, 1] * 9,
        [-2, -1, 0, 1, 2] * 9,
        [1, 3, 4, 5] * 9,
        [-3, -2, -1, 1, 2, 3] * 9,
        [0] * 500 + [1] * 20 + [2] * 9 + [3, 4, 5],
        np.random.default_rng(0).normal(size=500).clip(None, 0.1),
    ],
)
def test_usual_scales_draw_none(values):
    assert len(Ratings.from_frame(table_of(values))) == len(values)


def test_row_numbers_in_place_of_users_draw_a_warning():
    path = CASES / "row-numbers-no-header.csv"
    with pytest.warns(DataWarning, match="every user has one rating, and they are 1 to 24"):
        read_ratings(path)
    assert rows(read_ratings(path, user=1, item=2, rating=3))[0] == (11, 101, 1)


def test_a_shuffled_index_draws_that_warning_and_one_rating_a_user_does_not(write):
    frame = bmf.datasets.simulate(users=40, items=30, ratings=300).to_frame()
    frame = frame.sample(frac=0.8, random_state=0)
    with pytest.warns(DataWarning, match="like row numbers"):
        read_ratings(write(frame.to_csv(header=False)))
    last = frame.drop_duplicates("user").assign(time=lambda x: 10**9 + x.index)
    with warnings.catch_warnings(action="error"):
        assert rows(read_ratings(write(last.to_csv(header=False, index=False)))) == rows(
            last.iloc[:, :3]
        )


def test_a_tab_and_a_space_may_part_the_fields_of_every_row(write):
    assert rows(read_ratings(write("1\t10 5\n1\t11 2\n2\t10 4\n"))) == [
        (1, 10, 5),
        (1, 11, 2),
        (2, 10, 4),
    ]


def test_pairs_in_place_of_ratings_are_told_what_they_lack():
    with pytest.raises(DataError, match=r"needs a rating: \[\(user, item, rating\)"):
        bmf.baselines.ItemMean().fit([(7, 1), (7, 2)])


def test_a_file_that_memory_cannot_hold_is_refused_with_its_size(write, monkeypatch):
    path = write(gzip.compress(b"1,1,1\n" * 10**6) * 200, "r.csv.gz")
    monkeypatch.setattr(memory, "free_memory", lambda: 0.3e9)
    with pytest.raises(DataError, match=r"at least 0\.1 GB.*0\.3 GB is free"):
        read_ratings(path)
    monkeypatch.setattr(formats, "load", lambda *_: bytearray(2**60))
    with pytest.raises(DataError, match=r"r\.csv\.gz needs more than the 0\.3 GB"):
        read_ratings(path)


def test_a_stray_cell_far_down_a_workbook_costs_nothing(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "r.xlsx"
    for row in [list(FRAME), *FOUR]:
        book.active.append(row)
    notes = book.create_sheet("notes")
    notes["A1"] = notes["XFD1048576"] = "x"  # 17 billion cells, if they were filled in
    book.save(path)
    tracemalloc.start()
    assert rows(read_ratings(path)) == FOUR
    assert tracemalloc.get_traced_memory()[1] < 30e6
    tracemalloc.stop()
    book.active["Z1048576"] = "x"
    book.save(path)
    with pytest.raises(DataError, match="1048576"):
        read_ratings(path)
