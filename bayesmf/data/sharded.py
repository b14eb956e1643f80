"""Ratings that stay on the workers of a Dask cluster."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from bayesmf.data.ratings import Ratings
from bayesmf.errors import DataError
from bayesmf.runtime import cluster


class Part(NamedTuple):
    """Ratings in order of user. In a shard, ``user_index`` counts from the shard's first user."""

    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray


def refuse(what: str, cure: str) -> NoReturn:
    raise DataError(f"{what} is not supported on sharded ratings. {cure}")


def _elsewhere(*_: Any) -> NoReturn:
    refuse(
        "This",
        "They stay on the workers, and can only be given to the fit method of PMF, AdaptivePMF or "
        "ConstrainedPMF. For anything else, use Ratings.from_frame(frame.compute()) on a part of "
        "the Dask table that fits in memory.",
    )


class ShardedRatings(Ratings):
    """What `Ratings.from_dask` returns. Asking for an array of all the ratings is an error.

    Attributes
    ----------
    sample
        A few thousand of the ratings, with all the ids.
    counts
        How many ratings each ``"user"`` and each ``"item"`` has.
    distinct_values
        All the values that occur, or else more than can be levels.
    runs
        Each shard's run of users.
    """

    sample: Ratings
    counts: dict[str, np.ndarray]
    mean: float
    sd: float
    distinct_values: np.ndarray
    runs: list[slice]
    _parts: list[Any]

    user_index = item_index = values = property(_elsewhere)

    def __init__(self, sample: Ratings, parts: list[Any], **facts: Any) -> None:
        vars(self).update(vars(sample), sample=sample, _parts=parts, **facts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": []}  # a future means nothing to another client

    @property
    def is_reachable(self) -> bool:
        return bool(self._parts) and all(
            part.client.status == "running" and not part.cancelled() for part in self._parts
        )

    @property
    def parts(self) -> list[Any]:
        """A future of each shard's `Part`."""
        if not self.is_reachable:
            raise DataError(
                "The Dask client that held these ratings was closed or restarted. "
                "Call Ratings.from_dask again."
            )
        return self._parts

    def request(self, users: np.ndarray) -> list[Any]:
        """Return futures of the `Part`s that hold the ratings of the users at these positions."""
        return [
            cluster.submit(part.client, partial(_of_users, run.start, own), part)
            for part, run in zip(self.parts, self.runs, strict=True)
            if len(own := users[(users >= run.start) & (users < run.stop)])
        ]

    def describe(self) -> pd.Series:
        facts = self._facts(self.mean, self.sd, self.counts)
        return pd.Series(facts | {"shards": len(self.runs)}, dtype=object)

    def split(self, *_: Any, **__: Any) -> NoReturn:
        refuse("Splitting", "Split the Dask table first, as with its random_split.")

    def hold_out(self, pairs: Any) -> NoReturn:
        self.split()

    def with_withheld(self, pairs: Any) -> NoReturn:
        refuse("Adding withheld pairs", "Fit without them, and give them to Fit.fold_in.")

    def __len__(self) -> int:
        return int(self.counts["item"].sum())

    def _repr_html_(self) -> str:
        return f"<p>{self._headline()}</p>"

    def _headline(self) -> str:
        return f"{super()._headline()}, in {len(self.runs):,} shard{'s' * (len(self.runs) > 1)}"


def _of_users(first: int, users: np.ndarray, part: Part) -> Part:
    wanted = np.zeros(part.user_index[-1] + 1, bool)
    wanted[users - first] = True
    rows = wanted[part.user_index]
    return Part(part.user_index[rows] + np.int32(first), part.item_index[rows], part.values[rows])


def joined(parts: Iterable[Part]) -> Part:
    """Return the ratings of any number of parts as one."""
    none = Part(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))
    return Part(*map(np.concatenate, zip(none, *parts, strict=True)))
