"""A table that pandas, Polars or NumPy writes reads back equal, or is refused."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayesmf import DataError, read_ratings
from tests.data.helpers import rows

seeded = settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
)
SCALE = (-1000, 1000)
VALUES = st.integers(-5, 5) | st.integers(-99_999, 99_999).map(lambda n: n / 100)
NUMBERS = st.integers(0, 10**14) | st.integers(0, 5)
# A letter at each end keeps an id apart from what the readers tidy: spaces and 12.0.
TEXT = st.text(",;|:\"'\t\n\\ {#=1é\N{SNOWMAN}", max_size=4).map(
    lambda text: unicodedata.normalize("NFC", f"x{text}y")
)
NOTES = st.text(',;"\t\n a', max_size=5)


def polars(frame):
    return pl.DataFrame(frame.to_dict("list"), strict=False)


LONG = {
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "pandas.csv.gz": lambda frame, path: frame.to_csv(path, index=False, quoting=2),
    "pandas.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "pandas.txt": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    "pandas.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda frame, path: frame.set_index("user").to_parquet(path),
    "pandas.xlsx": lambda frame, path: frame.to_excel(path),
    "polars.csv": lambda frame, path: polars(frame).write_csv(path),
    "polars.tsv": lambda frame, path: polars(frame).write_csv(path, separator="\t"),
    "polars.json": lambda frame, path: polars(frame).write_json(path),
    "polars.parquet": lambda frame, path: polars(frame).write_parquet(path),
}
WIDE = {
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "pandas.tsv": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="NA"),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.xlsx": lambda frame, path: frame.to_excel(path),
    "polars.csv": lambda frame, path: polars(frame.reset_index()).write_csv(path),
    "polars.parquet": lambda frame, path: polars(frame.reset_index()).write_parquet(path),
}


@st.composite
def tables(draw, ids=(NUMBERS, TEXT)):
    pairs = st.tuples(draw(st.sampled_from(ids)), draw(st.sampled_from(ids)))
    drawn = draw(st.dictionaries(pairs, VALUES, min_size=1, max_size=6))
    triples = [(*pair, float(value)) for pair, value in drawn.items()]
    return pd.DataFrame(triples, columns=["user", "item", "rating"])


@pytest.mark.parametrize("name", LONG)
@seeded
@given(frame=tables(), data=st.data())
def test_long_tables(tmp_path, name, frame, data):
    noted = frame.assign(note=[data.draw(NOTES) for _ in frame.index])
    LONG[name](noted[data.draw(st.permutations(list(noted)))], tmp_path / name)
    try:
        assert rows(read_ratings(tmp_path / name, scale=SCALE)) == rows(frame)
    except DataError:
        # Only a TSV field with both tabs and line ends can be taken for several rows.
        text = "".join(map(str, noted.to_numpy().ravel()))
        if not (name.endswith("tsv") and "\t" in text and "\n" in text):
            raise


@pytest.mark.parametrize("name", WIDE)
@seeded
@given(frame=tables(ids=(NUMBERS, st.text('ab," ', max_size=3).map("x{}y".format))))
def test_wide_tables(tmp_path, name, frame):
    wide = frame.pivot(index="user", columns="item", values="rating").rename(columns=str)
    WIDE[name](wide, tmp_path / name)
    ratings = read_ratings(tmp_path / name, layout="wide", scale=SCALE)
    written = [(user, str(item), value) for user, item, value in rows(frame)]
    assert sorted((u, str(i), x) for u, i, x in rows(ratings)) == sorted(written)


@seeded
@given(frame=tables(ids=[NUMBERS]), mark=st.sampled_from(" ,\t"), named=st.booleans())
def test_arrays(tmp_path, frame, mark, named):
    path = tmp_path / "array.txt"
    np.savetxt(path, frame.to_numpy(), delimiter=mark, header=mark.join(frame) * named)
    assert rows(read_ratings(path, scale=SCALE)) == rows(frame)
