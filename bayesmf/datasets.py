"""Ratings to try models on: public data sets, and simulated ones."""

import os
import zipfile
from functools import partial
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bayesmf.data import Ratings, read_features, read_ratings
from bayesmf.data.simulation import simulate
from bayesmf.errors import DataError

__all__ = ["load", "simulate"]

_FILES = {"ml-100k": "u.data", "ml-1m": "ratings.dat", "movietweetings-100k": "ratings.dat"}
_PROFILES = {
    "ml-100k": ("u.user", ["user", "age", "sex", "job", "postcode"]),
    "ml-1m": ("users.dat", ["user", "sex", "age", "job", "postcode"]),
}
_GENRES = [
    *("Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
]
_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_CHECKSUMS = {
    "ml-100k": "md5:0e33842e24a9c977be4e0107933c0723",
    "ml-1m": "md5:c4d9eecfca2ab87c1945afe126590906",
}


def load(name: str, *, features: bool = False) -> Ratings:
    """Load a public data set.

    It comes from the folder ``$BAYESMF_DATA/<name>`` if that exists. Otherwise MovieLens is
    downloaded once into your cache folder and checked. GroupLens's terms of use apply to it.

    Parameters
    ----------
    name : {"ml-100k", "ml-1m", "movietweetings-100k"}
        MovieTweetings is never downloaded.
    features : bool
        Whether to add each film's genres and year and, for MovieLens, each user's age, sex and job.

    Returns
    -------
    Ratings
    """
    if name not in _FILES:
        raise DataError(f"There is no data set {name!r}. Choose from {', '.join(_FILES)}.")
    if (folder := os.environ.get("BAYESMF_DATA")) and Path(folder, name).is_dir():
        return _read(name, Path(folder, name), features)
    cure = f"Set BAYESMF_DATA to a folder that holds {name}/{_FILES[name]}."
    if name not in _CHECKSUMS:
        raise DataError(f"{name} is not downloaded automatically. {cure}")

    import pooch

    url, cache = f"{_GROUPLENS}/{name}.zip", pooch.os_cache("bayesmf")
    try:
        archive = pooch.retrieve(url, _CHECKSUMS[name], fname=f"{name}.zip", path=cache)
    except (OSError, ValueError) as error:
        raise DataError(f"Downloading {url} failed: {error}\n{cure}") from error
    with zipfile.ZipFile(archive) as file, TemporaryDirectory() as scratch:
        file.extractall(scratch)
        return _read(name, Path(scratch, name), features)


def _read(name: str, folder: Path, features: bool) -> Ratings:
    ratings = read_ratings(folder / _FILES[name])
    return ratings.with_features(**_features(name, folder)) if features else ratings


def _features(name: str, folder: Path) -> dict[str, pd.DataFrame]:
    read = partial(read_features, encoding="latin-1")  # no letter outside ASCII is kept
    if name == "ml-100k":
        names = ["item", "title", "released", "on video", "url", "unknown", *_GENRES]
        films = read(folder / "u.item", names=names, columns=["title", *_GENRES])
        films["genres"] = [list(compress(_GENRES, row)) for row in films[_GENRES].to_numpy()]
    else:
        films = read(folder / "movies.dat", names=["item", "title", "genres"], tags="genres")
    year = films["title"].str.extract(r".*\((\d{4})\)")[0].astype(float)
    tables = {"items": films[["genres"]].assign(year=year)}
    if name in _PROFILES:
        file, names = _PROFILES[name]
        users = read(folder / file, names=names, columns=["age", "sex"], categories="job")
        tables["users"] = users[["age", "sex", "job"]]
    return tables
