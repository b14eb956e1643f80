import hashlib
import threading
import tracemalloc
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

from bayesmf import datasets
from bayesmf.errors import DataError
from tests.data.helpers import rows


@pytest.mark.parametrize(
    ("users", "items", "count"), [(300, 200, 12_000), (7, 5, 35), (100, 9, 20), (1, 50, 49)]
)
def test_simulate_gives_exactly_that_many_distinct_pairs(users, items, count):
    ratings = datasets.simulate(users=users, items=items, ratings=count)
    assert len({row[:2] for row in rows(ratings)}) == len(ratings) == count
    assert set(ratings.values) <= {1, 2, 3, 4, 5}
    assert ratings.users.max() < users
    assert ratings.items.max() < items


def test_simulate_follows_its_seed_and_rank():
    first = rows(datasets.simulate(seed=1))
    assert first == rows(datasets.simulate(seed=1))
    assert first != rows(datasets.simulate(seed=2))
    assert first != rows(datasets.simulate(seed=1, rank=2))


def test_simulated_users_are_long_tailed_and_choose_what_they_like():
    ratings = datasets.simulate(users=1000, items=1000, ratings=30_000)
    for positions in (ratings.user_index, ratings.item_index):
        counts = np.sort(np.bincount(positions))
        assert counts[-100:].sum() > 0.25 * len(ratings)
    everything = datasets.simulate(users=200, items=200, ratings=40_000)
    assert ratings.values.mean() > everything.values.mean() + 0.3


def test_simulate_makes_no_array_of_users_by_items():
    tracemalloc.start()
    datasets.simulate(users=50_000, items=50_000, ratings=100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"users": 3, "items": 3, "ratings": 10}, "only 9 pairs"),
        ({"users": 0}, "users must be"),
        ({"rank": 10**8}, "limit"),
        ({"users": 10**6, "items": 10**6, "ratings": 10**10}, "limit"),
    ],
)
def test_an_impossible_simulation_is_refused(options, message):
    with pytest.raises(DataError, match=message):
        datasets.simulate(**options)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A made-up ml-100k.zip on a loopback server, with an empty cache."""
    path = tmp_path / "ml-100k.zip"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("ml-100k/README", "Made up.")
        file.writestr("ml-100k/u.data", "1\t2\t3\t10\n4\t2\t5\t20\n")
        file.writestr("ml-100k/u.user", "1|20|M|cook|01234\n4|30|F|poet|A1B2C\n")
        file.writestr("ml-100k/u.item", f"2|Café (1950)||||0|1{'|0' * 16}|1\n".encode("latin-1"))
    checksum = hashlib.md5(path.read_bytes()).hexdigest()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.delenv("BAYESMF_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "_GROUPLENS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(datasets._CHECKSUMS, "ml-100k", f"md5:{checksum}")
        monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
        yield path
        server.shutdown()


def test_movielens_is_downloaded_once(archive):
    first = datasets.load("ml-100k")
    archive.unlink()
    assert rows(first) == rows(datasets.load("ml-100k")) == [(1, 2, 3), (4, 2, 5)]


def test_a_download_with_another_checksum_is_not_kept(archive):
    archive.write_bytes(b"something else")
    with pytest.raises(DataError, match="MD5"):
        datasets.load("ml-100k")
    assert not list(archive.parent.glob("cache/*"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("ml-1m", "404.*\n.*BAYESMF_DATA"), ("movietweetings-100k", "BAYESMF_DATA"), ("ml", "ml-1m")],
)
@pytest.mark.usefixtures("archive")
def test_what_cannot_be_loaded_says_what_to_do(name, message):
    with pytest.raises(DataError, match=message):
        datasets.load(name)


@pytest.mark.parametrize(
    ("name", "size", "scale"),
    [
        ("ml-100k", (100_000, 943, 1682), (1, 5)),
        ("ml-1m", (1_000_209, 6040, 3706), (1, 5)),
        ("movietweetings-100k", (100_000, 16_554, 10_506), (0, 10)),
    ],
)
@pytest.mark.usefixtures("data_folder")
def test_real_data_sets_have_their_published_sizes(name, size, scale):
    ratings = datasets.load(name)
    assert (len(ratings), len(ratings.users), len(ratings.items)) == size
    assert ratings.scale == scale
    assert len(ratings.split()[0]) == int(0.8 * size[0])


def test_features_come_from_the_same_download(archive):
    ratings = datasets.load("ml-100k", features=True)
    assert ratings.user_features.loc[4].tolist() == [30, "F", "poet"]
    assert ratings.item_features.loc[2].tolist() == [["Action", "Western"], 1950]


@pytest.mark.parametrize(
    ("name", "genres", "jobs"),
    [("ml-100k", 18, 21), ("ml-1m", 18, 21), ("movietweetings-100k", 25, None)],
)
@pytest.mark.usefixtures("data_folder")
def test_real_features_cover_every_rated_id(name, genres, jobs):
    ratings = datasets.load(name, features=True)
    users, films = ratings.user_features, ratings.item_features
    assert ratings.items.isin(films.index).all()
    assert films["genres"].explode().nunique() == genres
    assert films["year"].between(1880, 2014).sum() >= len(films) - 1
    assert jobs is None or (users.index.equals(ratings.users) and users["job"].nunique() == jobs)
