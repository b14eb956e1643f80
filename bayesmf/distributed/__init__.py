"""All that knows of Dask, which is imported only once a client or a Dask table is given.

This file has the form in which a worker holds or sends ratings, and the client's hold on them.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from bayesmf.distributed import cluster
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


def joined(parts: Iterable[Triples]) -> Triples:
    """Return the ratings of any number of parts as one."""
    none = Triples(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))
    return Triples(*map(np.concatenate, zip(none, *parts, strict=True)))


@dataclass(frozen=True)
class Parts:
    """A future of the `Triples` of each of the ``runs`` of users.

    ``reshard`` makes the shards again, with one more table of withheld pairs. They were cut for a
    cluster of so many ``threads``.
    """

    runs: list[slice]
    futures: list[Any]
    reshard: Any = None
    threads: int = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.runs, [])  # the rest belongs to one client

    @property
    def is_reachable(self) -> bool:
        return bool(self.futures) and all(
            x.client.status == "running" and not x.cancelled() for x in self.futures
        )

    def reached(self) -> Self:
        """Return the parts, or say why they can no longer be had."""
        if not self.is_reachable:
            cause = "The Dask client that held these ratings was closed or restarted."
            if not self.futures:
                cause = "These ratings were on a cluster, which a pickled copy does not reach."
            raise DataError(cause, "Call Ratings.from_dask again.")
        return self

    def by_thread(self) -> "Parts":
        """Return one part for each thread, by joining neighbours."""
        if len(self.runs) <= self.threads:
            return self
        runs, futures = [], []
        for some in np.array_split(range(len(self.runs)), self.threads):
            runs.append(slice(self.runs[some[0]].start, self.runs[some[-1]].stop))
            task = partial(_as_one, [self.runs[k].start - runs[-1].start for k in some])
            futures.append(
                cluster.submit(self.futures[0].client, task, *(self.futures[k] for k in some))
            )
        return Parts(runs, futures)

    def request(self, users: np.ndarray) -> list[Any]:
        """Start to collect the pairs of the users at these positions.

        `cluster.gather` gives their `Triples`, and a task that is given the request gets them.
        """
        return [
            cluster.submit(part.client, partial(_of_users, run.start, own), part)
            for part, run in zip(self.reached().futures, self.runs, strict=True)
            if len(own := users[(users >= run.start) & (users < run.stop)])
        ]


def _as_one(firsts: list[int], *parts: Triples) -> Triples:
    each = list(zip(parts, firsts, strict=True))
    return joined(x.of_shard()[k].take(slice(None), first) for k in (0, 1) for x, first in each)


def _of_users(first: int, users: np.ndarray, part: Triples) -> Triples:
    return part.take(np.isin(part.user_index, users - first, kind="table"), first)


def refuse(what: str, cure: str) -> NoReturn:
    raise DataError(f"{what} is not supported on sharded ratings.", cure)
