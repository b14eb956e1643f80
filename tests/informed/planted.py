"""Ratings with known effects of features, time and context."""

from dataclasses import replace

import numpy as np
import pandas as pd

import bayesmf as bmf

USERS, ITEMS, SIZE = 150, 240, 9000
SHORT = {"tune": 60, "draws": 100}

_rng = np.random.default_rng(0)
_user, _item = np.divmod(_rng.choice(USERS * ITEMS, SIZE, replace=False), ITEMS)
_taste, _vector = _rng.normal(size=USERS), _rng.normal(size=(ITEMS, 6))
_genre, _year = _rng.integers(3, size=ITEMS), _rng.normal(1990, 10, ITEMS)

FILMS = pd.DataFrame(
    {
        "year": _year,
        "genre": np.array(["drama", "comedy", "horror"])[_genre],
        "plot": list(_vector),
        "cast": [list(_rng.choice(list("abcdefgh"), 2)) for _ in range(ITEMS)],
    },
    pd.Index(np.arange(ITEMS), name="id"),
)
PEOPLE = pd.DataFrame({"age": 40 + 10 * _taste}, pd.Index(np.arange(USERS), name="id"))


def _ratings(score, **fields):
    values = 3 + score + np.random.default_rng(1).normal(0, 0.4, SIZE)
    frame = pd.DataFrame({"user": _user, "item": _item, "rating": values})
    return replace(bmf.Ratings.from_frame(frame, scale=(-3, 9)), **fields)


_own = _rng.normal(0, 0.2, ITEMS)[_item] + _taste[_user] * _rng.normal(0, 0.2, ITEMS)[_item]
BY_FEATURES = _ratings(
    _own
    + 0.05 * (_year - 1990)[_item]  # an sd of 0.5
    + 0.3 * _vector[_item, 0]
    + 0.49 * (_genre - 1)[_item] * _taste[_user]  # an sd of 0.4
)

_visit = _rng.integers(6, size=SIZE)
SECONDS = (86_400 * (30 * _visit + _user % 7) + _rng.integers(1200, size=SIZE)).astype(np.int64)
BY_TIME = _ratings(_own + _rng.normal(0, 0.5, (USERS, 6))[_user, _visit], times=SECONDS)

_phone, _price = _rng.random(SIZE) < 0.2, _rng.normal(10, 2, ITEMS)[_item]
_wait = _rng.normal(0, 3, SIZE)
BY_CONTEXT = _ratings(
    _own + 0.6 * _phone - 0.15 * (_price - 10) - 0.1 * _wait,
    context={
        "device": np.where(_phone, "phone", "tv").astype(object),
        "price / $": _price,
        "wait": _wait,
    },
)


def new_films(ratings):
    """Split off every rating of a fifth of the items."""
    frame = ratings.to_frame()
    return ratings.hold_out(frame[frame["item"] % 5 == 0])
