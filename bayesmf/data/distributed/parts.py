"""The ratings that one worker holds or sends."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import numpy as np

from bayesmf.errors import DataError


class Part(NamedTuple):
    """Ratings in order of user. In a shard, ``user_index`` counts from the shard's first user."""

    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray


def of_users(first: int, users: np.ndarray, part: Part) -> Part:
    rows = np.isin(part.user_index, users - first, kind="table")
    return Part(part.user_index[rows] + np.int32(first), part.item_index[rows], part.values[rows])


def joined(parts: Iterable[Part]) -> Part:
    """Return the ratings of any number of parts as one."""
    none = Part(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))
    return Part(*map(np.concatenate, zip(none, *parts, strict=True)))


def refuse(what: str, cure: str) -> NoReturn:
    raise DataError(f"{what} is not supported on sharded ratings.", cure)
