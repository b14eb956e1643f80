"""Ratings to try models on: public data sets, and simulated ones."""

import os
from pathlib import Path

from bayesmf.data import Ratings, read_ratings
from bayesmf.data.simulation import simulate
from bayesmf.errors import DataError

__all__ = ["load", "simulate"]

_FILES = {"ml-100k": "u.data", "ml-1m": "ratings.dat", "movietweetings-100k": "ratings.dat"}
_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_CHECKSUMS = {
    "ml-100k": "md5:0e33842e24a9c977be4e0107933c0723",
    "ml-1m": "md5:c4d9eecfca2ab87c1945afe126590906",
}


def load(name: str) -> Ratings:
    """Load a public data set.

    It comes from the folder ``$BAYESMF_DATA/<name>`` if that exists. Otherwise MovieLens is
    downloaded once into your cache folder and checked. GroupLens's terms of use apply to it.

    Parameters
    ----------
    name : {"ml-100k", "ml-1m", "movietweetings-100k"}
        MovieTweetings is never downloaded.

    Returns
    -------
    Ratings
    """
    if name not in _FILES:
        raise DataError(f"There is no data set {name!r}. Choose from {', '.join(_FILES)}.")
    if (folder := os.environ.get("BAYESMF_DATA")) and Path(folder, name).is_dir():
        return read_ratings(Path(folder, name, _FILES[name]))
    cure = f"Set BAYESMF_DATA to a folder that holds {name}/{_FILES[name]}."
    if name not in _CHECKSUMS:
        raise DataError(f"{name} is not downloaded automatically. {cure}")

    import pooch

    url, cache = f"{_GROUPLENS}/{name}.zip", pooch.os_cache("bayesmf")
    try:
        archive = pooch.retrieve(url, _CHECKSUMS[name], fname=f"{name}.zip", path=cache)
    except (OSError, ValueError) as error:
        raise DataError(f"Downloading {url} failed: {error}\n{cure}") from error
    return read_ratings(archive)
