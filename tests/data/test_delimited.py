import csv
import io
import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayesmf.data import read_pairs, read_ratings
from bayesmf.errors import DataError
from tests.data.helpers import rows

HEADER = "userId,movieId,rating\n"
BODY = "1,Amélie,4.5\n1,Up,3\n20,Up,0.5\n"
CLEAN = HEADER + BODY
EXPECTED = [(1, "Amélie", 4.5), (1, "Up", 3), (20, "Up", 0.5)]

SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
    "rows of spaces": CLEAN.replace("\n", "\n  \n"),
    "title": "User movie ratings\nExported,2024\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "stray spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",Up,", ', "Up" ,'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and no header": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("4.5", '"4,5"'),
    "ids with a point": CLEAN.replace("1,", "1.0,"),
    "split accents": unicodedata.normalize("NFD", CLEAN),
    "other names and order": "Stars,Note,FILM,Customer ID\n4.5,,Amélie,1\n3,,Up,1\n.5,,Up,20\n",
    "an index column": ",user,item,rating\n0,1,Amélie,4.5\n1,1,Up,3\n2,20,Up,5e-1\n",
    "long notes": 'user,item,rating,note\n1,Amélie,4.5,"a,\nb"\n1,Up,3,5" disc\n20,Up,.5,\n',
    **{f"{mark!r}": CLEAN.replace(",", mark) for mark in ["\t", ";", "|", "::", " ", "   "]},
    **{f"{mark!r} and no header": BODY.replace(",", mark) for mark in [",", "\t", "::", " "]},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(write, form):
    path = write(SAVED[form])
    assert rows(read_ratings(path)) == EXPECTED
    assert rows(read_pairs(path)) == [row[:2] for row in EXPECTED]


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("latin-1"), "line 2: this is not utf-8.*encoding=", {"encoding": "latin-1"}),
        (CLEAN.encode("utf-16"), "line 1: this is not utf-8.*encoding=", {"encoding": "utf-16"}),
        (CLEAN.replace(",", "~"), "separator=", {"separator": "~"}),
        (CLEAN.replace(",", "¦"), "separator=", {"separator": "¦"}),
        ("a,b,c\n" + BODY, "no user column.*user=", {"user": "a", "item": "b", "rating": "c"}),
        (
            BODY.replace("\n", ",1,2\n"),
            "5 columns, and none has a usual name.*rating=",
            {"rating": 2},
        ),
        (CLEAN + "3,Up,NA\n", "line 5.*'NA'.*missing=", {"missing": "NA"}),
        (CLEAN + "3,Up,\n", "line 5.*empty.*missing=''", {"missing": ""}),
        (CLEAN + "1,Up,2\n", "line 3 and at line 5.*duplicates=", {"duplicates": "first"}),
    ],
)
def test_the_option_that_an_error_names_settles_it(write, content, message, options):
    path = write(content)
    with pytest.raises(DataError, match=f"ratings.csv.*{message}"):
        read_ratings(path)
    assert rows(read_ratings(path, **options)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (HEADER + "1,2,3.5\n1,3,\n", {}, "line 3, column 'rating': the rating is empty"),
        ("5,1,2798\n", {"scale": (0, 1)}, "line 1, column 2.*2798 is outside the scale 0 to 1"),
        ("Title\n\n" + CLEAN + "\n,,\n2,Up,inf\n", {}, "line 9.*'inf' is not a finite"),
        (HEADER + '1,"a\nb",2\n1,c,NaN\n', {}, "line 4.*'NaN' is not a finite"),
        (CLEAN + "2,Up,NA\n3,Up,x\n", {"missing": "NA"}, "line 6.*'x' is not"),
        ("1,2,n/a\n" + BODY, {}, "line 1.*'n/a'"),
        ("ann,up,n/a\n" + BODY, {"rating": 2}, "line 1 could be a header or data.*header="),
        (CLEAN + "2,Up, again,4\n", {}, "line 5 has 4 fields, but line 1 has 3"),
        ("1,2,3,881250949\n1,4,881250949\n", {}, "line 2 has 3 fields"),
        (CLEAN + "Total,,8\n", {}, "line 5.*the item is empty"),
        (BODY + CLEAN, {}, "line 1 looks like data"),
        (CLEAN + CLEAN, {}, "line 5.*'rating' is not"),
        ('user,item,rating,note\n1,1,1,"a\n1,2,2,b\n', {}, "line 2: a field does not end"),
        ("1,1,1,\n" * 60 + '1,2,2,"a\n1,3,2,"b\n1,4,2,\n', {}, "line 61: a field does not end"),
        (CLEAN + "1.23457E+18,Up,2\n", {}, "line 5.*rounded by a spreadsheet"),
        ("1,1,1\n1,2,1\n", {}, "ratings must vary"),
        ("1,1\n1,2\n", {}, "no rating column"),
        (CLEAN, {"encoding": "utf-9"}, "the encoding 'utf-9'"),
        (HEADER, {}, "holds no ratings"),
        ("\n \n", {}, "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(write, content, options, message):
    with pytest.raises(DataError, match=f"ratings.csv.*{message}"):
        read_ratings(write(content), **options)


def test_a_row_that_looks_like_a_header_is_kept_or_dropped_on_request(write):
    path = write("ann,Song\nbo,Up\n")
    assert rows(read_pairs(path, header=False)) == [("ann", "Song"), ("bo", "Up")]
    assert rows(read_pairs(path, header=True, user=0, item=1)) == [("bo", "Up")]


@pytest.mark.parametrize(("decimal", "value"), [(".", 1234), (",", 1.234)])
def test_thousands_or_decimals_is_never_guessed(write, decimal, value):
    path = write("1;1;5\n1;2;1,234\n")
    with pytest.raises(DataError, match=r"line 2.*'1,234'.*decimal="):
        read_ratings(path)
    assert read_ratings(path, decimal=decimal).values.tolist() == [5, value]


def test_one_plain_decimal_comma_settles_the_others(write):
    assert read_ratings(write("1;1;-2,5\n1;2;1,234\n")).values.tolist() == [-2.5, 1.234]


@pytest.mark.parametrize(
    "users",
    [
        ["007", "7"],
        ["NA", "null", "nan", "é"],
        ["1.10", "1.1", "1"],
        ["9223372036854775808", "1"],
        [9223372036854775807, 9223372036854775806, -1],
    ],
)
def test_ids_keep_their_form(write, users):
    path = write("".join(f"{user},x,{n}\n" for n, user in enumerate(users)))
    assert [row[0] for row in rows(read_ratings(path))] == users


@pytest.mark.parametrize(
    ("header", "mark"), [("", "\t"), ("", "::"), ("userId,movieId,rating,timestamp\n", ",")]
)
def test_movielens_layouts(write, header, mark):
    ratings = read_ratings(write(header + "3 8 4.5 900\n2 8 1 800\n".replace(" ", mark)))
    assert (rows(ratings), ratings.times.tolist()) == ([(3, 8, 4.5), (2, 8, 1)], [900, 800])


def test_book_crossing_layout(write):
    text = '"User-ID";"ISBN";"Book-Rating"\n"1";"012X";"0"\n"2";"0123";"5"\n"2";"9°";"8"\n'
    path = write(text.encode("latin-1"))
    ratings = read_ratings(path, encoding="latin-1", missing=0)
    assert rows(ratings) == [(2, "0123", 5), (2, "9°", 8)]


def test_amazon_layouts(write):
    expected = [("A1AAAAAAAAAAA", "0000000001", 5), ("A2BBBBBBBBBBB", "B00000000X", 2)]
    user_first = write("".join(f"{u},{i},{r}.0,1400000000\n" for u, i, r in expected))
    assert rows(read_ratings(user_first)) == expected
    item_first = write("".join(f"{i},{u},{r}.0,1400000000\n" for u, i, r in expected))
    assert rows(read_ratings(item_first, user=1, item=0)) == expected


# A letter at each end keeps the id apart from what the readers tidy: spaces and 12.0.
_INSIDE = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=6)
_TEXT = (_INSIDE | st.text(',;|:"\t\n {', max_size=4)).map(
    lambda text: unicodedata.normalize("NFC", f"x{text}y")
)
_IDS = st.sampled_from([st.integers(-(2**63), 2**63 - 1), _TEXT])


@settings(
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data(), mark=st.sampled_from([",", "\t", ";", "|", "json"]))
def test_any_ids_and_values_survive_a_file(write, data, mark):
    pairs = st.tuples(data.draw(_IDS), data.draw(_IDS))
    drawn = data.draw(st.dictionaries(pairs, st.floats(-1e9, 1e9), min_size=1, max_size=6))
    triples = [(*pair, value) for pair, value in drawn.items()]
    names, text = ("user", "item", "rating"), io.StringIO()
    if mark == "json":
        text.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in triples)
    else:
        csv.writer(text, delimiter=mark).writerows([names, *triples])
    assert rows(read_ratings(write(text.getvalue()), scale=(-1e9, 1e9))) == triples


@pytest.mark.parametrize("last", ["007", "-0", "+7", "0x7", "7.5", "9" * 20])
def test_an_odd_id_far_down_a_column_of_integers_keeps_its_form(write, last):
    text = "".join(f"{n},1,{n % 5}\n" for n in range(2000)) + f"{last},1,2.5\n"
    assert rows(read_ratings(write(text)))[-2:] == [("1999", 1, 4), (last, 1, 2.5)]
