"""Learn the error that a point fit should expect, from ratings that it missed without seeing."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import nnls

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit import estimates
from bayesmf.fit.record import ErrorProfile, Record, novelty
from bayesmf.fit.scoring import clipped_error
from bayesmf.inference.validation import Validation, some_rows
from bayesmf.model.blocks import SIDES

_LEAST_ERROR = 0.01
"""As a share of the ratings' sd. A fit that expected none would find every rating impossible."""

MOST_MISSES = 1 << 20
"""More would cost memory, and tell nothing more."""

_HALVES = (1.0, 3.0, 10.0, 30.0, 100.0)
_LEAST_FLOOR = 0.1
_FEWEST_FOR_A_PROFILE = 50
_NEWCOMERS = 2000
_WELL_KNOWN = 10


class Misses(NamedTuple):
    """Errors on unseen ratings, with how many ratings the fit had of each one's user and item."""

    errors: np.ndarray
    user_counts: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def of(cls, fitted: Ratings, pairs: Pairs, errors: np.ndarray, less: int = 0) -> Self:
        users, items = (np.append(fitted._counts[side] - less, 0) for side in SIDES)
        return cls(errors, users[pairs.users], items[pairs.items])

    @classmethod
    def left_out(cls, fitted: Ratings, pairs: Pairs, errors: np.ndarray) -> Self:
        """For training ratings, each of which does not count towards its own user and item."""
        return cls.of(fitted, pairs, errors, less=1)

    @classmethod
    def held_out(cls, fitted: Ratings, held: Validation, means: np.ndarray) -> Self:
        return cls.of(fitted, held.pairs, held.missed_by(means))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.errors, dtype=float))))


def with_expected_error(record: Record, misses: Misses, rmse: float | None = None) -> Record:
    """Return a point fit that expects these errors, or errors like them with this ``rmse``."""
    least = _LEAST_ERROR * float(record.train._sd)
    record = replace(record, error_sd=max(misses.rmse if rmse is None else rmse, least))
    if len(misses.errors) < _FEWEST_FOR_A_PROFILE or misses.rmse <= least:
        return record
    size = min(len(misses.errors) // 4, _NEWCOMERS)
    profile = _profile(Misses.joined([misses, *_as_newcomers(record, size)]))
    average = float(profile.at(misses.user_counts, misses.item_counts).mean())
    sizes = {x: getattr(profile, x) / average for x in ("floor", "user_excess", "item_excess")}
    return replace(record, error_profile=profile._replace(**sizes))


def _as_newcomers(record: Record, size: int) -> list[Misses]:
    """Predict some training ratings with the user hidden, and then with the item hidden.

    Where every user has many ratings, nothing else shows what a new one costs. The side that
    stays known has enough ratings that this one barely moved it.
    """
    train = record.train
    rows = some_rows(train, size)
    pairs, values = record.training_pairs[rows], train.values[rows]
    counts = dict(zip(SIDES, record.counts_of(pairs), strict=True))
    parts = []
    for hidden, known in (SIDES, SIDES[::-1]):
        if len(at := np.flatnonzero(counts[known] >= _WELL_KNOWN)):
            unknown = {f"{hidden}s": np.full_like(pairs.users[at], -1)}
            means = estimates.means(record, replace(pairs[at], **unknown))  # type: ignore[arg-type]
            seen = {f"{hidden}_counts": 0 * at, f"{known}_counts": counts[known][at]}
            parts.append(Misses(clipped_error(means, values[at], train.scale), **seen))
    return parts


def _profile(misses: Misses) -> ErrorProfile:
    """Return the profile under which Gaussian errors like these are most likely."""
    squares = (misses.errors / misses.rmse) ** 2
    # Ratings with similar counts share a cell, so the search takes no longer for many.
    users, items = (np.rint(2 * np.log2(x + 1)).astype(int) for x in misses[1:])
    cell = users * (items.max() + 1) + items
    sizes = np.bincount(cell)
    squares, users, items = (
        np.bincount(cell, x)[sizes > 0] / sizes[sizes > 0] for x in (squares, *misses[1:])
    )
    sizes, found = sizes[sizes > 0], {}
    for user_half, item_half in product(_HALVES, repeat=2):
        design = np.c_[np.ones(len(sizes)), novelty(users, user_half), novelty(items, item_half)]
        variance = np.ones(len(sizes))
        for _ in range(3):  # a square's own sd is in proportion to its mean
            weight = np.sqrt(sizes) / variance
            terms, _ = nnls(design * weight[:, None], (squares - _LEAST_FLOOR) * weight)
            variance = _LEAST_FLOOR + design @ terms
        floor, user, item = terms.tolist()
        profile = ErrorProfile(_LEAST_FLOOR + floor, user, user_half, item, item_half)
        found[profile] = sizes @ (np.log(variance) + squares / variance)
    return min(found, key=found.__getitem__)
