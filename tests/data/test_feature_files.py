"""Files of features, and the context of ratings."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bayesmf import DataError, DataWarning, Ratings, read_features, read_pairs, read_ratings

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")

FILMS = pd.DataFrame(
    {
        "movieId": [3, 1, 2],
        "year": [1995.5, None, 2009],
        "studio": ["Fox, Inc", "MGM", None],
        "job": [7, None, 12],
        "genres": ["Crime|Sci-Fi", None, "Comedy"],
        "plot": ['A "big" shark; a BOAT.', "Été à Paris", None],
    }
)
KINDS = {"tags": ["genres"], "text": ["plot"], "categories": ["job"]}
EXPECTED = {
    3: [1995.5, "Fox, Inc", "7", ["Crime", "Sci-Fi"], ["a", "big", "shark", "a", "boat"]],
    1: [None, "MGM", None, None, ["été", "à", "paris"]],
    2: [2009, None, "12", ["Comedy"], None],
}
CSV = FILMS.to_csv(index=False)


def cells(frame):
    plain = frame.astype(object).where(frame.notna(), None)
    return dict(zip(frame.index, plain.to_numpy().tolist(), strict=True))


def workbook(frame):
    frame.to_excel(file := io.BytesIO(), index=False, startrow=2)
    return file.getvalue()


FORMS = {
    "csv": CSV,
    "row numbers": FILMS.to_csv(),
    "title": "\ufeffFilms,2024,,,,\r\n\r\n" + CSV.replace("\n", "\r\n"),
    "tsv": FILMS.to_csv(sep="\t", index=False),
    "european": FILMS.to_csv(sep=";", decimal=",", index=False)
    .replace("7,0", "7")
    .replace("2,0", "2"),
    "id last": FILMS.iloc[:, [1, 2, 3, 4, 5, 0]].to_csv(index=False),
    "unnamed index": FILMS.set_index("movieId").rename_axis(None).to_csv(),
    "jsonl": FILMS.to_json(orient="records", lines=True),
    "parquet": FILMS.set_axis([5, 9, 7]).to_parquet(),
    "parquet index": FILMS.set_index("movieId").rename_axis(None).to_parquet(),
    "xlsx": workbook(FILMS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(write, form):
    films = read_features(write(FORMS[form]), **KINDS)
    assert (list(films), cells(films)) == (list(FILMS)[1:], EXPECTED)


@pytest.mark.parametrize("mark", ["::", "|", "\t"])
def test_a_file_with_no_header_or_quoting_has_the_ids_of_its_ratings(write, mark):
    lines = [["0012", '"Up (2009)', "Comedy, Drama"], ["3400", 'Jaws 12"', ""]]
    path = write("".join(mark.join(line) + "\n" for line in lines), "movies.dat")
    with pytest.raises(DataError, match=r"line 1 does not look like a header.*names="):
        read_features(path)
    films = read_features(path, names=["film", "title", "genres"], tags="genres")
    assert cells(films) == {"0012": ['"Up (2009)', ["Comedy", "Drama"]], "3400": ['Jaws 12"', None]}
    assert films.index.equals(read_ratings(write("1::0012::5\n1::3400::2\n")).items)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1", "NA", "?", r"\N", "-2.5"], [1, None, None, None, -2.5]),
        (["1,5", "2"], [1.5, 2]),
        (["81 minutes", "", "104 minutes"], [81, None, 104]),
        (["$3.50", "$12"], [3.5, 12]),
        (["1\xa0200,5", "3"], [1200.5, 3]),
        (
            ["31/01/2024", "NA", "02/03/2024"],
            [*pd.to_datetime(["2024-01-31"]), None, pd.Timestamp("2024-03-02")],
        ),
        (["01-Feb-1995"], [pd.Timestamp("1995-02-01")]),
        (["2D", "3D"], ["2D", "3D"]),
        (["02460", "55117"], ["02460", "55117"]),
        (["NA", "EU", " EU "], ["NA", "EU", "EU"]),
        (["2024-01-31", ""], [pd.Timestamp("2024-01-31"), None]),
        (["['a', \"b's\"]", "[]", ""], [["a", "b's"], [], None]),
    ],
)
def test_a_column_is_typed_by_its_cells(write, written, expected):
    path = write(pd.DataFrame({"id": range(len(written)), "x": written}).to_csv(index=False))
    assert [row[0] for row in cells(read_features(path)).values()] == expected


@pytest.mark.parametrize("form", ["parquet", "ndjson", "csv"])
def test_lists_are_tags_or_embeddings(tmp_path, form):
    columns = {"item": [1, 2, 3], "words": [["é", "b c"], None, ["a"]], "codes": [[4], [4, 5], []]}
    columns["vector"] = [[0.5, -1.0], [1e-3, 2.0], None]
    if form == "csv":
        pd.DataFrame(columns).to_csv(tmp_path / "f", index=False)
    else:
        getattr(pl.DataFrame(columns), f"write_{form}")(tmp_path / "f")
    table = read_features(tmp_path / "f")
    assert table["words"].tolist() == columns["words"]
    assert table["codes"].tolist() == [["4"], ["4", "5"], []]
    assert np.stack(table["vector"].dropna()).tolist() == columns["vector"][:2]
    ratings = Ratings.from_frame([(1, 1, 5), (1, 2, 3)]).with_features(items=table)
    assert list(ratings.describe()["item_features"].values()) == ["tags", "tags", "embedding"]


def test_words_keep_their_vowel_marks(write):
    assert cells(read_features(write("id,t\n1,हिंदी फ़िल्म\n"), text="t")) == {1: [["हिंदी", "फ़िल्म"]]}


def test_columns_chooses_beside_the_named_kinds(write):
    assert list(read_features(write(CSV), columns=["Year"], tags=[4])) == ["year", "genres"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,x\n7,a\n8,b\n7.0,c\n", {}, "the id 7 is at line 2 and again at line 4.*id="),
        ("id,x\n7,a\n,b\n", {}, "line 3.*the id is empty"),
        ("id,x\n-,-\n7,2\n", {}, "line 2.*row of units"),
        ("id,x\n9.78E+12,a\n", {}, "rounded by a spreadsheet"),
        ("id,x\n1,inf\n2,3\n", {}, "line 2, column 'x'.*not finite"),
        ('id,x\n1,"1,234"\n2,3\n', {}, "line 2, column 'x'.*decimal="),
        ("id,x\n1,\n2,02/03/2024\n", {}, "line 3, column 'x'.*day or the month.*categories="),
        ("id,x,x\n1,2,3\n", {}, "two columns named 'x'"),
        ("id,x,\n1,2,3\n", {}, "column 2 .* has no name.*columns="),
        ("id,x\n", {}, "no features"),
        (",code,x\n0,b7,1\n1,c2,2\n", {}, "ids or row numbers.*id="),
        ("B01,Up\nB02,Jaws\n", {}, "names=.*header=True"),
        (CSV, {"tags": "kind"}, "no column 'kind'.*tags="),
        (CSV, {"tags": "plot", "text": "plot"}, "two kinds"),
        ("1,a,b\n", {"names": ["id", "x"]}, "3 columns, but 2 names"),
    ],
)
def test_what_is_unusable_or_unclear_is_refused(write, text, options, message):
    with pytest.raises(DataError, match=message):
        read_features(write(text), **options)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["a|b", "c"], "line 2.*one label.*tags="),
        (["1", "2", "3", "l2"], "line 5.*categories="),
        (["tv", "TV."], "two labels"),
    ],
)
def test_an_unlikely_category_draws_a_warning(write, written, message):
    path = write(pd.DataFrame({"id": range(len(written)), "x": written}).to_csv(index=False))
    with pytest.warns(DataWarning, match=message) as caught:
        assert read_features(path)["x"].tolist() == written
    assert caught[0].filename == __file__
    assert read_features(path, categories="x")["x"].tolist() == written


def test_a_row_of_totals_draws_a_warning(write):
    with pytest.warns(DataWarning, match="line 4: 'Total' is read as an id"):
        read_features(write("id,x\n1,2\n2,3\nTotal,5\n"))


def test_context_may_have_a_unit(write):
    path = write("user,item,rating,price\n1,1,5,$3.50\n1,2,2,$12\n")
    assert read_ratings(path, context="price").context["price"].tolist() == [3.5, 12]


VISITS = pd.DataFrame(
    [
        (1, 1, 0, "tv", 1.0, 7),
        (1, 2, 5, "tv", 2.5, 7),
        (1, 3, -1, "tv", 3.0, 7),
        (2, 1, 4, None, None, 8),
        (1, 2, 2, "phone", 5.0, 9),
    ],
    columns=["user", "item", "rating", "Device", "price", "shop"],
)


@pytest.mark.parametrize("form", ["frame", "csv", "json", "parquet"])
def test_context_stays_with_its_rating_when_rows_are_left_out(tmp_path, form):
    options = {"context": ["device", 4, "shop"], "missing": 0, "unrated": -1, "duplicates": "last"}
    if form == "frame":
        ratings = Ratings.from_frame(VISITS.astype({"shop": "category"}), **options)
    else:
        more = {"orient": "records"} if form == "json" else {"index": False}
        getattr(VISITS, f"to_{form}")(tmp_path / "r", **more)
        ratings = read_ratings(tmp_path / "r", categories="shop", **options)
    assert list(cells(ratings.to_frame()).values()) == [
        [2, 1, 4, None, None, "8"],
        [1, 2, 2, "phone", 5, "9"],
    ]
    assert ratings.context["Device"][0] is None
    kinds = {"Device": "category", "price": "number", "shop": "category"}
    assert ratings.describe()["context"] == kinds


def test_context_is_not_also_taken_for_the_time(write):
    named = read_ratings(write("user,item,rating,Date\n1,1,5,3\n1,2,2,4\n"), context="Date")
    unnamed = read_ratings(write("1,1,5,3\n1,2,2,4\n"), context=3)
    assert (named.times, named.context["Date"].tolist()) == (None, [3, 4])
    assert (unnamed.times, unnamed.context["3"].tolist()) == (None, [3, 4])


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("x", [1, np.inf], "row 1, column 'x'.*not finite"),
        ("x", [[1], [2]], "one number or label"),
        ("x", pd.to_datetime(["2024-01-01"] * 2), "holds times.*time="),
        ("time", ["day", "night"], "another name"),
    ],
)
def test_unusable_context_is_refused(name, column, message):
    frame = pd.DataFrame({"user": [1, 2], "item": 1, "rating": [1, 5], name: column})
    with pytest.raises(DataError, match=message):
        Ratings.from_frame(frame, context=[name])
    with pytest.raises(DataError, match=r"no column 'other'.*context="):
        Ratings.from_frame(frame, context=["other"])


def test_pairs_come_with_the_time_and_context_that_are_asked_for(write):
    path = write("user,item,when,shop,price\n1,2,2024-01-31,7,\n")
    assert list(read_pairs(path)) == ["user", "item"]
    pairs = read_pairs(path, time="when", context="price", categories="shop")
    assert list(pairs) == ["user", "item", "time", "price", "shop"]
    assert cells(pairs) == {0: [1, 2, pd.Timestamp("2024-01-31"), None, "7"]}


def test_true_and_false_are_numbers_in_a_file_as_in_a_table(write):
    path = write("user,item,rating,gift\n1,1,5,TRUE\n1,2,3,false\n2,1,4,\n")
    np.testing.assert_array_equal(
        read_ratings(path, context="gift").context["gift"], [1, 0, np.nan]
    )


def test_times_in_the_place_of_ratings_are_pointed_out(write):
    with pytest.warns(DataWarning, match="looks like a time.*read_pairs"):
        read_ratings(write("1,1,881250949\n1,2,891717742\n2,1,878887116\n"))


@pytest.mark.parametrize(
    "written",
    [
        ["175,000.5", "1,200", "3"],
        ["175.000,5", "1.200", "3"],
        ["175'000.5", "1200", "3"],
        ["1,75,000.5", "1,200", "3"],
        ["175000,5", "1.200", "3"],
    ],
)
def test_one_number_that_shows_the_decimal_mark_settles_its_column(write, written):
    path = write(pd.DataFrame({"id": [1, 2, 3], "x": written}).to_csv(index=False))
    assert read_features(path)["x"].tolist() == [175_000.5, 1200, 3]


@pytest.mark.parametrize(
    "written", [["18-24", "25-34"], ["1990s", "2000s"], ["1.2.3", "1.2.4"], ["May", "June"]]
)
def test_labels_that_resemble_dates_stay_labels(write, written):
    path = write(pd.DataFrame({"id": [1, 2], "x": written}).to_csv(index=False))
    assert read_features(path)["x"].tolist() == written


def test_an_id_may_have_a_row_for_each_tag(write):
    text = "shop,town,sells\n9,Ely,tea\n4,Rye,\n9,Ely,jam\n5,,jam\n9,Ely,tea\n5,,ale|pie\n"
    assert cells(read_features(write(text), tags="sells")) == {
        9: ["Ely", ["tea", "jam"]],
        4: ["Rye", None],
        5: [None, ["jam", "ale", "pie"]],
    }
    with pytest.raises(DataError, match=r"line 2 and again at line 4.*tags="):
        read_features(write(text), categories="sells")
    with pytest.raises(DataError, match="the id 9 is at line 2 and again at line 8"):
        read_features(write(text + "9,Rye,ale\n"), tags="sells")


@pytest.mark.parametrize(
    "convert",
    [pa.Table.to_pandas, lambda x: x.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow, None],
)
def test_a_feature_has_its_kind_whatever_holds_it(tmp_path, convert):
    table = pa.table(
        {
            "item": [1, 2],
            "price": [Decimal("1.50"), None],
            "day": [datetime.date(1970, 1, 11), None],
            "cast": [["a", "b"], None],
            "plot": [[0.5, 1.0], None],
            "new": [True, None],
        }
    )
    pq.write_table(table, tmp_path / "f")
    given = read_features(tmp_path / "f") if convert is None else convert(table)
    found = Ratings.from_frame([(1, 1, 5), (1, 2, 3)]).with_features(items=given).item_features
    assert [np.asarray(x).tolist() for x in found.loc[1]] == [1.5, 10, ["a", "b"], [0.5, 1], 1]
    assert found.loc[2].isna().all()


def test_ids_that_lost_their_leading_zeros_are_refused():
    padded, bare = ["0012", "3400"], [12, 3400]
    for rated, described in ((padded, bare), (bare, padded)):
        ratings = Ratings.from_frame({"user": [1, 1], "item": rated, "rating": [1, 5]})
        with pytest.raises(DataError, match="12 seems to be '0012' without its leading zeros"):
            ratings.with_features(items=pd.DataFrame({"year": [1990, 2000]}, described))
    with pytest.raises(DataError, match="leading zeros"):
        Ratings.from_frame([(1, "0012", 5), (1, "3400", 3)]).with_withheld([(2, 12)])
