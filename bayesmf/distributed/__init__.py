"""All that knows of Dask, which is imported only once a client or a Dask table is given.

This file has the form in which a worker holds or sends ratings.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bayesmf.errors import DataError


class Triples(NamedTuple):
    """Ratings, and withheld pairs as ratings of NaN.

    A shard has its ratings in order of user, and then its withheld pairs. Its ``user_index`` counts
    from its first user.
    """

    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray

    def take(self, rows: np.ndarray | slice, first: int = 0) -> "Triples":
        """Return some rows, for users who are counted from ``first``."""
        users = self.user_index[rows] + np.int32(first) if first else self.user_index[rows]
        return Triples(users, self.item_index[rows], self.values[rows])

    def of_shard(self) -> tuple["Triples", "Triples"]:
        """Return views of a shard's ratings and of its withheld pairs."""
        count = bisect_left(range(len(self.values)), True, key=lambda k: np.isnan(self.values[k]))
        return self.take(slice(count)), self.take(slice(count, None))

    def apart(self) -> tuple["Triples", "Triples"]:
        """Like `of_shard`, for rows in any order."""
        withheld = np.isnan(self.values)
        return self.take(~withheld), self.take(withheld)


def fields(rated: Triples, withheld: Triples) -> dict[str, Any]:
    """Return the arrays that `Ratings` holds of these pairs."""
    pairs = {"withheld_user_index": withheld.user_index, "withheld_item_index": withheld.item_index}
    return rated._asdict() | pairs


def of_users(first: int, users: np.ndarray, part: Triples) -> Triples:
    return part.take(np.isin(part.user_index, users - first, kind="table"), first)


def joined(parts: Iterable[Triples]) -> Triples:
    """Return the ratings of any number of parts as one."""
    none = Triples(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))
    return Triples(*map(np.concatenate, zip(none, *parts, strict=True)))


def refuse(what: str, cure: str) -> NoReturn:
    raise DataError(f"{what} is not supported on sharded ratings.", cure)
