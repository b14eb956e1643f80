import bz2
import datetime
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesmf import read_features, read_pairs, read_ratings
from bayesmf.data.read import formats
from bayesmf.errors import DataError
from tests.data.helpers import rows, withheld

NAMES = ["user", "item", "rating"]
EXPECTED = [(1, "007", 4.5), (1, "7", 0), (20, "7", 3)]
FRAME = pd.DataFrame(EXPECTED, columns=NAMES)
CSV = FRAME.to_csv(index=False).encode()
JSON_LINES = FRAME.to_json(orient="records", lines=True)
MARKET = "%%MatrixMarket matrix coordinate real general\n% a comment\n"


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


FILES = {
    "r.csv.gz": gzip.compress(CSV),
    "r.csv.BZ2": bz2.compress(CSV),
    "r.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "one.zip": zipped({"r.csv": CSV, "__MACOSX/._r.csv": "x"}),
    "many.zip": zipped({"ml/movies.csv": "x", "ml/ratings.csv": CSV}),
    "r.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "mixed.txt": JSON_LINES.replace('"user":20', '"note":[1],"user":"20"'),
    "array.json": FRAME.to_json(orient="records", indent=2),
    "r.parquet": FRAME.to_parquet(),
    "indexed.parquet": FRAME.set_index(["user", "item"]).to_parquet(),
    "r.xlsx": workbook(data=[NAMES, *EXPECTED]),
    "bare.xlsx": workbook(data=EXPECTED),
    "offset.xlsx": workbook(
        notes=[["About"]], data=[[], ["Title"], *([None, *row] for row in [NAMES, [], *EXPECTED])]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_ratings(write, name):
    path = write(FILES[name], name)
    assert rows(read_ratings(path)) == EXPECTED
    assert rows(read_pairs(path)) == [row[:2] for row in EXPECTED]


BAD_FILES = {
    "cut.csv.gz": (gzip.compress(CSV)[:-9], "cannot be read"),
    "cut.zip": (FILES["one.zip"][:-30], "cannot be read"),
    "cut.parquet": (FILES["r.parquet"][:-30], "cannot be read as Parquet"),
    "cut.xlsx": (FILES["r.xlsx"][:-30], "cannot be read as a workbook"),
    "cut.jsonl": (JSON_LINES[:-5], "line 3: this is not JSON"),
    "cut.mtx": (MARKET + "2 2 3\n1 1 1\n", "MatrixMarket"),
    "huge.mtx": (MARKET + "2 2 9999999999\n1 1 1\n", "declares 9,999,999,999 entries"),
    "two.zip": (zipped({"a.csv": CSV, "b.csv": CSV}), "holds 2 files.*a.csv"),
    "gap.jsonl": (JSON_LINES + '\n{"user": 3, "item": 7}', "line 5.*rating is empty"),
    "list.jsonl": (JSON_LINES + "[3, 7, 1]", "line 4: expected an object"),
    "gap.parquet": (FRAME.assign(rating=[1, None, 2]).to_parquet(), "row 2.*rating is empty"),
    "gap.xlsx": (workbook(a=[[], NAMES, [1, 2, None]]), "sheet 'a', row 3.*rating is empty"),
    "long.xlsx": (workbook(a=[NAMES, [10**18 + 1, 2, 3]]), "row 2.*rounded by a spreadsheet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_damaged_file_is_refused_by_name(write, name):
    content, message = BAD_FILES[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_ratings(write(content, name))


def test_a_path_must_lead_to_ratings(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv cannot be read"):
        read_ratings(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="empty folder"):
        read_ratings(tmp_path)
    with pytest.raises(DataError, match="from_frame"):
        read_ratings(FRAME)


@pytest.mark.parametrize(
    ("name", "pack"),
    [("r.csv", bytes), ("r.gz", gzip.compress), ("r.zip", lambda b: zipped({"r": b}))],
)
def test_contents_past_the_limit_are_refused(write, monkeypatch, name, pack):
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="more than the limit"):
        read_ratings(write(pack(b"1,1,1\n" * 200), name))


def test_one_of_several_sheets_must_be_chosen(write):
    day = datetime.date(2024, 1, 31)
    later = [[*NAMES, "date"], [5, 6, 1, day], [5, 7, 2, day]]
    path = write(workbook(old=[NAMES, *EXPECTED], new=later), "r.xlsx")
    with pytest.raises(DataError, match=r"2 sheets.*'old', 'new'.*sheet="):
        read_ratings(path)
    ratings = read_ratings(path, sheet="new")
    assert (rows(ratings), ratings.times[0]) == ([(5, 6, 1), (5, 7, 2)], np.datetime64(day))


def test_matrix_market_keeps_its_coordinates_and_stored_zeros(write):
    path = write(MARKET + "3 4 3\n1 1 0\n1 4 4\n3 4 2\n", "r.mtx")
    assert rows(read_ratings(path)) == [(1, 1, 0), (1, 4, 4), (3, 4, 2)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("user,007,7\n1,4.5,0\n20,,3\n", {}),
        ("Survey\n\n;007;7;\n1;4,5;0;\n20; ;3;\n", {}),
        ("id,007,7\n1,4.5,0\n20,99.00,3\n", {"header": True, "missing": 99}),
        ("when,Person,007,7\nMay,1,4.5,0\nJune,20,-,3\n", {"item": "007", "missing": "-"}),
        (workbook(a=[[None, "007", 7], [1, 4.5, 0], [20, None, 3]]), {}),
        (FRAME.pivot(index="user", columns="item", values="rating").to_parquet(), {}),
    ],
    ids=range(6),
)
def test_wide_tables(write, content, options):
    assert rows(read_ratings(write(content), layout="wide", **options)) == EXPECTED


def test_jester_has_no_ids_and_starts_each_row_with_a_count(write):
    path = write("2,-10,9.5\n1,99,0\n")
    with pytest.raises(DataError, match=r"line 1.*header="):
        read_ratings(path, layout="wide")
    ratings = read_ratings(path, layout="wide", header=False, item=1, missing=99)
    assert (rows(ratings), ratings.scale) == ([(0, 1, -10), (0, 2, 9.5), (1, 2, 0)], (-10, 9.5))


def test_faults_in_a_wide_table_are_named(write):
    path = write("user,Up,Jaws\nann,1,2\nbo,3,good\n")
    with pytest.raises(DataError, match="layout='wide'"):
        read_ratings(path)
    with pytest.raises(DataError, match="line 3, column 'Jaws': the rating 'good'"):
        read_ratings(path, layout="wide")


FILMS = ["1:\n30,3,2005-09-06\n40,5,2005-05-13\n", "2:\n30,1,2004-01-01\n50,4,2004-02-01\n"]


@pytest.mark.parametrize("in_a_folder", [True, False])
def test_netflix_prize(write, in_a_folder):
    if in_a_folder:
        paths = [write(text, f"training_set/mv_{n}.txt") for n, text in enumerate(FILMS)]
        everything = read_ratings(paths[0].parent)
    else:
        everything = read_ratings(write("".join(FILMS), "combined_data_1.txt"))
    train, probe = everything.hold_out(read_pairs(write("1:\n40\n\n2:\n30\n", "probe.txt")))
    train = train.with_withheld(read_pairs(write("1:\n50,2005-12-19\n", "qualifying.txt")))
    assert rows(train) == [(30, 1, 3), (50, 2, 4)]
    assert rows(probe) == [(40, 1, 5), (30, 2, 1)]
    assert withheld(train) == [(50, 1)]
    assert train.times[0] == np.datetime64("2005-09-06")


def test_a_fault_in_a_netflix_folder_names_its_file(write):
    write(FILMS[0], "set/a.txt")
    folder = write(FILMS[1].replace(",4,", ",?,"), "set/b.txt").parent
    with pytest.raises(DataError, match=r"b\.txt, line 3.*'\?'"):
        read_ratings(folder)


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    FRAME[:2].to_parquet(tmp_path / "part.0.parquet")
    FRAME[2:].to_parquet(tmp_path / "part.1.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert rows(read_ratings(tmp_path)) == EXPECTED
    (tmp_path / "part.2.parquet").write_text("not Parquet")
    with pytest.raises(DataError, match=r"part\.2\.parquet"):
        read_ratings(tmp_path)


def test_an_empty_column_a_counts_as_it_does_in_a_csv(write):
    cells = [[None, 9, *row] for row in EXPECTED]
    for content in (workbook(a=cells), pd.DataFrame(cells).to_csv(header=False, index=False)):
        assert rows(read_ratings(write(content), user=2, item=3, rating=4)) == EXPECTED
    assert rows(read_ratings(write(workbook(a=[[None, *x] for x in EXPECTED])))) == EXPECTED
    wide = write(workbook(a=[[None, "who", "007", 7], [None, 1, 4.5, 0], [None, 20, None, 3]]))
    assert rows(read_ratings(wide, layout="wide")) == EXPECTED
    assert read_features(wide, header=True).index.tolist() == [1, 20]


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_a_formula_that_failed_is_refused_by_its_cell(write, error):
    path = write(workbook(a=[[], ["user", "Q1", "Q2"], [1, 4, "#N/A"], [2, 5, error]]), "r.xlsx")
    with pytest.raises(DataError, match=f"sheet 'a', row 4, column 'Q2': '{error}'"):
        read_ratings(path, layout="wide")
    with pytest.raises(DataError, match=f"sheet 'a', row 4, column 'Q2': '{error}'"):
        read_features(path)
    with pytest.raises(DataError, match=f"row 2, column 'item': '{error}'"):
        read_pairs(write(workbook(a=[NAMES, [1, error, 3]])))


@pytest.mark.filterwarnings("error")
def test_a_chart_sheet_is_passed_over(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(FILES["r.xlsx"]))
    book.create_chartsheet("chart", 0).add_chart(openpyxl.chart.BarChart())
    book.save(tmp_path / "r.xlsx")
    assert rows(read_ratings(tmp_path / "r.xlsx")) == EXPECTED


def test_numbers_in_the_names_of_partitions_are_numbers(tmp_path):
    for (user, item, rating), price in zip(EXPECTED, ["1", "2.5", "3.50"], strict=True):
        (folder := tmp_path / f"price={price}").mkdir()
        pd.DataFrame([[user, item, rating]], columns=NAMES).to_parquet(folder / "0.parquet")
    assert read_ratings(tmp_path, context="price").context["price"].tolist() == [1, 2.5, 3.5]


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "extra",
    [{"clicked": [0, 1, 0], "slot": [1, 2, 3]}, {"y": [False, True, False]}, {"plays": [0, 7, 0]}],
)
def test_rows_that_were_only_shown_are_not_taken_for_clicks(tmp_path, form, extra):
    path, name = tmp_path / "log", next(iter(extra))
    options = {"orient": "records"} if form == "json" else {"index": False}
    getattr(FRAME[["user", "item"]].assign(**extra), f"to_{form}")(path, **options)
    with pytest.raises(DataError, match=f"column '{name}'.*rating=.*only the chosen rows"):
        read_pairs(path)
    assert read_pairs(path, context=name).query(f"{name} > 0")["item"].tolist() == ["7"]
