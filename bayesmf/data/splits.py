"""Subsets of ratings, and the three ways to choose a test set."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.data.arrays import RatingArrays
from bayesmf.data.tables import checks
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError


def take[R: RatingArrays](ratings: R, rows: np.ndarray | slice, *, compact: bool = True) -> R:
    """Return the ratings at these row positions, with the same scale and withheld pairs.

    With ``compact``, users and items that are left with no rating and no withheld pair go.
    """
    part = replace(
        ratings,
        user_index=ratings.user_index[rows],
        item_index=ratings.item_index[rows],
        values=ratings.values[rows],
        times=None if ratings.times is None else ratings.times[rows],
    )
    if not compact:
        return part
    users, user_at = _in_use(part.users, part.user_index, part.withheld_user_index)
    items, item_at = _in_use(part.items, part.item_index, part.withheld_item_index)
    return renumber(part, users, user_at, items, item_at)


def renumber[R: RatingArrays](
    ratings: R, users: pd.Index, user_at: np.ndarray, items: pd.Index, item_at: np.ndarray
) -> R:
    """Move to other indexes of ids, given each old id's position in them."""
    return replace(
        ratings,
        users=users,
        items=items,
        user_index=user_at[ratings.user_index],
        item_index=item_at[ratings.item_index],
        withheld_user_index=user_at[ratings.withheld_user_index],
        withheld_item_index=item_at[ratings.withheld_item_index],
    )


def split[R: RatingArrays](ratings: R, test_size: float, seed: int | None, by: str) -> tuple[R, R]:
    """Return the train and test parts, each in the order of the input."""
    if not 0 < test_size < 1:
        raise DataError(f"test_size must be a share between 0 and 1, not {test_size!r}.")
    rng = np.random.default_rng(seed)
    if by == "user":
        held = _share_of_each_user(ratings.user_index, test_size, rng)
    elif by in ("random", "time"):
        order = rng.permutation(len(ratings)) if by == "random" else _by_time(ratings)
        held = np.ones(len(ratings), dtype=bool)
        # In fractions, because int((1 - 0.9) * 10) is 0 in floats.
        held[order[: int((1 - Fraction(str(test_size))) * len(ratings))]] = False
    else:
        raise DataError(f"by must be 'random', 'user' or 'time', not {by!r}.")
    if held.all() or not held.any():
        raise DataError(
            f"Splitting {len(ratings):,} ratings by={by!r} with test_size={test_size} leaves the "
            f"{'train' if held.all() else 'test'} part empty. Change test_size= or by=."
        )
    return _parts(ratings, held)


def hold_out[R: RatingArrays](ratings: R, pairs: pd.DataFrame) -> tuple[R, R]:
    """Return the ratings of all other pairs, and those of these pairs."""
    rated = pd.Index(checks.pair_keys(ratings.user_index, ratings.item_index))
    users = ids.locate(ratings.users, pairs["user"])
    items = ids.locate(ratings.items, pairs["item"])
    asked = pd.Index(checks.pair_keys(users, items))
    held = rated.isin(asked)
    if (unrated := ~asked.isin(rated[held])).any():
        user, item = (show(pairs[role].iloc[unrated.argmax()]) for role in ("user", "item"))
        raise DataError(
            f"No rating to hold out for {unrated.sum():,} of the pairs, such as user {user} and "
            f"item {item}. For pairs whose ratings are unknown use with_withheld."
        )
    if held.all() or not held.any():
        raise DataError("The pairs to hold out must be some of the ratings, not all or none.")
    return _parts(ratings, held)


def _parts[R: RatingArrays](ratings: R, held: np.ndarray) -> tuple[R, R]:
    none = np.empty(0, dtype=np.int32)
    rated = replace(ratings, withheld_user_index=none, withheld_item_index=none)
    return take(ratings, np.flatnonzero(~held)), take(rated, np.flatnonzero(held))


def _by_time(ratings: RatingArrays) -> np.ndarray:
    if ratings.times is None:
        raise DataError(
            "by='time' needs a time for every rating, and these have none.",
            "Pass {time} when you read them.",
        )
    return np.argsort(ratings.times, kind="stable")


def _share_of_each_user(users: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    counts = np.bincount(users)
    # Rounding at random keeps the overall share right when most users have few ratings.
    quota = np.minimum(np.floor(counts * share + rng.random(len(counts))), counts - 1)
    order = rng.permutation(len(users))
    order = order[np.argsort(users[order], kind="stable")]
    held = np.empty(len(users), dtype=bool)
    held[order] = np.arange(len(users)) < (counts.cumsum() - counts + quota)[users[order]]
    return held


def _in_use(index: pd.Index, *positions: np.ndarray) -> tuple[pd.Index, np.ndarray]:
    used = np.zeros(len(index), dtype=bool)
    for some in positions:
        used[some] = True
    return index[used], used.cumsum(dtype=np.int32) - 1
