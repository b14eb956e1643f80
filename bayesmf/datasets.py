"""Ratings to try models on: public data sets, and simulated ones."""

import os
import zipfile
from functools import partial
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, checks, read_features, read_ratings, splits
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
_TASTE_GROUPS = 64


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


def simulate(
    *, users: int = 300, items: int = 200, ratings: int = 12_000, rank: int = 4, seed: int = 0
) -> Ratings:
    """Simulate ratings of 1 to 5 stars from biases, factors and noise.

    A few users rate much and a few items are rated often, and users mostly choose items that suit
    their taste. Time and memory grow with the number of ratings, not with users times items.

    Parameters
    ----------
    users, items : int
        How many there are, with ids from 0. One that draws no rating is left out.
    ratings : int
        The exact number of ratings, each of a different pair.
    rank : int
        The number of factors.
    seed : int
        The same seed gives the same ratings.

    Returns
    -------
    Ratings

    Examples
    --------
    >>> len(simulate(users=50, items=40, ratings=600))
    600
    """
    for name, size in {"users": users, "items": items, "ratings": ratings, "rank": rank}.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise DataError(f"{name} must be a positive integer, not {size!r}.")
    if ratings > users * items:
        raise DataError(
            f"{users:,} users and {items:,} items make only {users * items:,} pairs, "
            f"fewer than ratings={ratings:,}."
        )
    checks.check_size(ratings, "The simulation")
    if (users + items) * rank > checks.MAX_RATINGS:
        raise DataError(f"(users + items) * rank is past the limit of {checks.MAX_RATINGS:,}.")

    rng = np.random.default_rng(seed)
    counts = _activity(users, items, ratings, rng)
    item_factors = rng.normal(size=(items, rank)) / np.sqrt(rank)
    item_bias = rng.normal(0, 0.4, items)
    popularity = rng.normal(size=items) + item_bias
    user_index = np.repeat(np.arange(users, dtype=np.int32), counts)
    item_index, values = np.empty(ratings, dtype=np.int32), np.empty(ratings)
    starts = counts.cumsum() - counts

    # The users of a group share one ranking of the items, so none needs a row of all items.
    for group in np.array_split(np.arange(users), min(_TASTE_GROUPS, users)):
        taste = rng.normal(size=rank)
        user_factors = 0.8 * taste + 0.6 * rng.normal(size=(len(group), rank))
        user_bias = rng.normal(0, 0.35, len(group))
        who = np.repeat(np.arange(len(group)), counts[group])
        what = _choose(popularity + item_factors @ taste, counts[group], rng)
        liking = np.einsum("nk,nk->n", user_factors[who], item_factors[what])
        score = 2.9 + user_bias[who] + item_bias[what] + 0.8 * liking
        rows = slice(starts[group[0]], starts[group[0]] + len(who))
        item_index[rows] = what
        values[rows] = np.rint(rng.normal(score, 0.5)).clip(1, 5)

    everyone = Ratings(
        users=pd.Index(np.arange(users)),
        items=pd.Index(np.arange(items)),
        user_index=user_index,
        item_index=item_index,
        values=values,
        scale=(1.0, 5.0),
    )
    return splits.take(everyone, slice(None))


def _activity(users: int, items: int, ratings: int, rng: np.random.Generator) -> np.ndarray:
    """Share out the ratings: long-tailed, at most ``items`` each, and one each if possible."""
    weights = rng.lognormal(0, 0.9, users)
    counts = np.full(users, int(ratings >= users))
    while left := ratings - counts.sum():
        room = weights * (counts < items)
        counts = np.minimum(counts + rng.multinomial(left, room / room.sum()), items)
    return counts


def _choose(appeal: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw ``counts[u]`` distinct items for each user, with chances rising in ``appeal``."""
    best_first = np.argsort(-appeal)
    cumulative = np.exp(appeal[best_first]).cumsum()
    who = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(who)) - (counts.cumsum() - counts)[who]
    # Adding the user's number sorts the draws within each user.
    draws = np.sort(who + rng.random(len(who))) - who
    places = np.searchsorted(cumulative, draws * cumulative[-1])
    # A place that is taken gives way to the next one down the ranking.
    offset = who * 2 * len(appeal)
    skipped = np.maximum.accumulate(places - nth + offset) - offset
    return best_first[np.minimum(skipped, len(appeal) - counts[who]) + nth]
