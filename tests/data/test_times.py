"""Times in their usual spellings, with gaps and ties."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf import DataError, Ratings, read_pairs, read_ratings
from bayesmf.cli import main
from tests.data.helpers import rows


def table(times, name="time"):
    count = np.arange(len(times))
    return pd.DataFrame({"user": 1, "item": count, "rating": count, name: times})


def dates(*written):
    return np.array(written, "datetime64[us]")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "meanings",
    [
        {"2024-01-01 10:00:07.25 UTC": "2024-01-01T10:00:07.25", "2024-01-02": "2024-01-02"},
        {"2/13/24": "2024-02-13", "2/3/24": "2024-02-03"},
        {"13.2.24": "2024-02-13", "2.3.24 9:05": "2024-03-02T09:05", "2024-01-02": "2024-01-02"},
        {"05-Jan-24": "2024-01-05", "06-Feb-99": "1999-02-06"},
        {"29 May 2009": "2009-05-29", "3 Jun 2009": "2009-06-03", "July 4, 2009": "2009-07-04"},
        {"2/13/2024 1:05 PM": "2024-02-13T13:05", "2/1/2024 11:59:30 AM": "2024-02-01T11:59:30"},
        {"1/13/2024 9:05 am": "2024-01-13T09:05", "1/14/2024 12:05 am": "2024-01-14T00:05"},
        {"Tue 13/02/2024": "2024-02-13", "10:30 01/03/2024": "2024-03-01T10:30"},
        {
            "Tue Feb 13 2024 10:20:30 GMT+0100": "2024-02-13T09:20:30",
            "Tue Feb 13 10:20:30 +0000 2024": "2024-02-13T10:20:30",
            "2024-02-13T10:20:30+05:30": "2024-02-13T04:50:30",
        },
        {"2024/01/02": "2024-01-02", "31.01.2024": "2024-01-31"},
        {"": "NaT", "NULL": "NaT", "2024-01-31": "2024-01-31"},
    ],
    ids=range(11),
)
def test_a_spelling_is_read_in_any_row_order(write, meanings, header, step):
    path = write(table(list(meanings)[::step]).to_csv(index=False, header=header))
    np.testing.assert_array_equal(read_ratings(path).times, dates(*meanings.values())[::step])


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024' could have the day or the month first"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "'02/15/2024' has its day and month in"),
        (["24/01/15", "24/02/03", "23/12/30"], "'24/01/15' could have the year first"),
        (["2024-01-02", "soon"], "'soon' is not a time"),
        (["soon", "881250949", "881250950"], "'soon' is not a time"),
        (["2024-01-02", "now"], "'now' is not a time"),
        (["2024-01-02", "2024-02-30"], "'2024-02-30' is not a time"),
        (["9:05 am", "12:05 am"], "'9:05 am' is not a time"),
    ],
)
def test_an_unclear_time_is_refused_unless_times_are_left_out(write, times, message, header):
    path = write(table(times).to_csv(index=False, header=header))
    line = times.index(message.split("'")[1]) + 1 + header
    with pytest.raises(DataError, match=f"line {line}, .*{message}.*time=False"):
        read_ratings(path)
    assert read_ratings(path, time=False).times is None


def test_the_command_line_can_leave_times_out(write, tmp_path):
    path = write(table(["day", "night"]).to_csv(index=False))
    flags = ["--time-column", "false", "--model", "globalmean", "--out", str(tmp_path / "m.nc")]
    assert main(["fit", str(path), *flags]) == 0


def test_a_fourth_column_of_words_is_no_time(write):
    assert read_ratings(write("1,1,5,Best of 2009\n1,2,3,Dull\n")).times is None


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_date_and_a_time_of_day_are_joined(write, form):
    frame = table(["9:05 am", "12:05 am"]).assign(date=["2024-01-13", "2024-01-14"])
    text = frame.to_csv(index=False) if form == "csv" else frame.to_json(orient="records")
    expected = dates("2024-01-13T09:05", "2024-01-14T00:05")
    np.testing.assert_array_equal(read_ratings(write(text)).times, expected)


def test_serial_numbers_are_dates_where_the_column_says_so(write):
    named, plain = (table([45292, 45322.5], x).to_csv(index=False) for x in ("date", "time"))
    expected = dates("2024-01-01", "2024-01-31T12")
    np.testing.assert_array_equal(read_ratings(write(named)).times, expected)
    assert read_ratings(write(plain)).times.tolist() == [45292, 45322.5]
    films = bmf.read_features(write("id,release_date,updates\n1,45292,45292\n2,45322.5,45293\n"))
    np.testing.assert_array_equal(films["release_date"], expected)
    assert films["updates"].tolist() == [45292, 45293]


@pytest.mark.parametrize("dtype", [float, "Int64", "int64[pyarrow]", object, str])
def test_a_gap_among_numbers_is_a_gap(dtype):
    ratings = Ratings.from_frame(table(pd.Series([7, None, 5], dtype="Int64").astype(dtype)))
    np.testing.assert_array_equal(ratings.times, [7, np.nan, 5])
    assert ratings.describe()[["first_time", "last_time", "without_time"]].tolist() == [5, 7, 1]


@pytest.mark.filterwarnings("ignore:.*are cold")
@pytest.mark.parametrize("by", ["time", "user_time"])
@pytest.mark.parametrize("times", [[3, None, 1, 4], dates("2003", "NaT", "2001", "2004")])
def test_a_rating_with_no_time_is_never_among_the_latest(times, by):
    ratings = Ratings.from_frame(table(times))
    assert ratings.split(0.5, by=by)[1].items.tolist() == [0, 3]
    assert ratings.split(0.75, by=by)[0].items.tolist() == [1]


@pytest.mark.parametrize("by", ["time", "user_time"])
def test_the_seed_breaks_ties_and_row_order_does_not(by):
    frame = bmf.datasets.simulate(users=100, items=40, ratings=2000).to_frame().assign(time=1)
    up, down = (Ratings.from_frame(frame.sort_values("rating", ascending=x)) for x in (True, False))
    train, test = up.split(by=by)
    assert test.values.mean() == pytest.approx(train.values.mean(), abs=0.15)
    assert set(rows(test)) == set(rows(down.split(by=by)[1]))
    assert set(rows(test)) != set(rows(up.split(by=by, seed=1)[1]))


def test_a_repeated_click_keeps_its_latest_time():
    clicks = pd.DataFrame({"user": [1, 1, 1, 2], "item": [1, 1, 1, 2], "time": [9, 3, None, 5]})
    fit = bmf.baselines.Popular().fit(clicks)
    assert fit._record.interactions.times.data.tolist() == [9, 5]
    more = fit.fold_in(pd.DataFrame({"user": [1, 2, 3], "item": [1, 2, 2], "time": [4, 6, 1]}))
    assert more._record.interactions.times.data.tolist() == [9, 6, 1]


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [0, 2, 1]])
def test_dates_are_not_taken_for_ids(write, order):
    frame = pd.DataFrame([(7, "2024-01-31", 20, 5), (8, "2024-02-01", 21, 3)])
    assert rows(read_pairs(write(frame[order].to_csv(header=False, index=False)))) == [
        (7, 20, pd.Timestamp("2024-01-31")),
        (8, 21, pd.Timestamp("2024-02-01")),
    ]
    ratings = read_ratings(write(frame[[*order, 3]].to_csv(header=False, index=False)))
    assert rows(ratings) == [(7, 20, 5), (8, 21, 3)]
    np.testing.assert_array_equal(ratings.times, dates("2024-01-31", "2024-02-01"))


def test_pairs_keep_their_times_as_ratings_do(write):
    path = write("user,item,date\n7,20,2024-01-31\n")
    assert rows(read_pairs(path)) == [(7, 20, pd.Timestamp("2024-01-31"))]
    assert rows(read_pairs(path, time=False)) == [(7, 20)]
    assert rows(read_pairs(write("7,20,5\n8,21,3\n"))) == [(7, 20), (8, 21)]


def test_dates_before_several_columns_leave_the_item_unclear(write):
    path = write("7,2010-10-19T23:55:27Z,30.2,-97.7,22847\n")
    with pytest.raises(DataError, match=r"column 1 holds dates.*item="):
        read_pairs(path)
    assert rows(read_pairs(path, item=4)) == [(7, 22847, pd.Timestamp("2010-10-19T23:55:27"))]
    assert read_ratings(path, item=4, rating=2, scale=(0, 90)).times == dates("2010-10-19T23:55:27")
