"""The arrays that ratings are made of, their subsets, and the ways to choose a test set."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import ids
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.runtime import options


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RatingArrays:
    """The fields of `Ratings`. Sharded ratings have no arrays, and are told the cached facts."""

    users: pd.Index
    items: pd.Index
    user_index: np.ndarray
    item_index: np.ndarray
    values: np.ndarray
    scale: tuple[float, float]
    times: np.ndarray | None = None
    weights: np.ndarray | None = None
    withheld_user_index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    withheld_item_index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    context: dict[str, np.ndarray] = field(default_factory=dict)
    user_features: pd.DataFrame | None = None
    item_features: pd.DataFrame | None = None
    source_columns: dict[str, Hashable] = field(default_factory=dict)
    _bounds: tuple[float, float] | None = None
    """The `bounds`, unless they are the scale."""

    _numbering: dict[str, int] = field(default_factory=dict)
    """For a side whose ids only count a matrix's rows or columns, a token of that matrix."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, np.ndarray):
                view = value.view()  # the caller's array stays writeable
                view.flags.writeable = False
                vars(self)[name] = view

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # copying or pickling an array makes it writeable

    def __len__(self) -> int:
        return len(self.values)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest possible rating. An open end is at minus or plus 1e12."""
        return self._bounds or self.scale

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        """What is known of each rating besides its user, its item and its value."""
        own = {"time": self.times, "weight": self.weights}
        return {name: x for name, x in own.items() if x is not None} | self.context

    @cached_property
    def _usual_weight(self) -> float | None:
        """Their median. A noise, and a penalty, are those of a rating with this weight."""
        return None if self.weights is None else float(np.median(self.weights))

    @property
    def _relative_weights(self) -> Any:
        return 1.0 if self.weights is None else self.weights / self._usual_weight

    def _features(self, side: str) -> pd.DataFrame | None:
        return self.user_features if side == "user" else self.item_features

    @cached_property
    def _mean(self) -> float:
        return float(self.values.mean())

    @cached_property
    def _sd(self) -> float:
        return float(self.values.std())

    @cached_property
    def _counts(self) -> dict[str, np.ndarray]:
        return self._count(self.user_index, self.item_index)

    @cached_property
    def _withheld_counts(self) -> dict[str, np.ndarray]:
        return self._count(self.withheld_user_index, self.withheld_item_index)

    def _count(self, user_index: np.ndarray, item_index: np.ndarray) -> dict[str, np.ndarray]:
        sides = {"user": (user_index, self.users), "item": (item_index, self.items)}
        return {side: np.bincount(at, minlength=len(known)) for side, (at, known) in sides.items()}

    @cached_property
    def _distinct_values(self) -> np.ndarray:
        """All the values that occur, or else more than can be levels."""
        return pd.unique(self.values)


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
        weights=None if ratings.weights is None else ratings.weights[rows],
        context={name: x[rows] for name, x in ratings.context.items()},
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
    options.choice("by", by, ("random", "user", "time", "user_time"))
    rng, size = np.random.default_rng(seed), len(ratings)
    if by == "user":
        quota = _quota(ratings.user_index, test_size, rng)
        held = _places(ratings.user_index, rng.permutation(size)) < quota
    elif by == "user_time":
        held = last_of_each_user(ratings.user_index, _by_time(ratings, by, seed), test_size, rng)
    else:
        order = rng.permutation(size) if by == "random" else _by_time(ratings, by, seed)
        held = np.ones(size, dtype=bool)
        # In fractions, because int((1 - 0.9) * 10) is 0 in floats.
        held[order[: int((1 - Fraction(str(test_size))) * size)]] = False
    if by.endswith("time"):
        held &= _dated(ratings)
    if held.all() or not held.any():
        raise DataError(
            f"Splitting {size:,} ratings by={by!r} with test_size={test_size} leaves the "
            f"{'train' if held.all() else 'test'} part empty. Change test_size= or by=."
        )
    warn_if_cold(count_cold(ratings, ~held, held), int(held.sum()), by)
    return _parts(ratings, held)


def fold(
    ratings: RatingArrays, index: int, folds: int, seed: int, by: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows train, and which test, in one of so many folds.

    In time, all the ratings or each user's are cut into ``folds + 1`` periods. A fold tests on
    one, and trains on those before it.
    """
    size, users = len(ratings), ratings.user_index
    if by == "random":
        held = np.random.default_rng(seed).permutation(size) % folds == index
        return ~held, held
    groups = users if by == "user_time" else np.zeros_like(users)
    places = _places(groups, _by_time(ratings, by, seed))
    period = places * (folds + 1) // np.bincount(groups)[groups] * _dated(ratings)
    return period <= index, period == index + 1


def last_of_each_user(
    users: np.ndarray, order: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Return which rows are in the last ``share`` of their user's, in this order. One is left."""
    return _places(users, order[::-1]) < _quota(users, share, rng)


def count_cold(ratings: RatingArrays, train: np.ndarray, test: np.ndarray) -> int:
    """Return how many of the test rows have a user or an item that training would not know."""
    users = _used(ratings.users, ratings.user_index[train], ratings.withheld_user_index)
    items = _used(ratings.items, ratings.item_index[train], ratings.withheld_item_index)
    return int(np.sum(~(users[ratings.user_index[test]] & items[ratings.item_index[test]])))


def warn_if_cold(cold: int, total: int, by: str) -> None:
    """Warn if most test ratings are of users or items that training would not know."""
    if cold > total / 2:
        warn(
            f"{cold:,} of the {total:,} test ratings are cold: their user or their item has no "
            "training rating. Scores will mostly measure what a model says of strangers.",
            DataWarning,
            "{by:'user_time'} keeps every user in training." if by == "time" else "",
        )


def hold_out[R: RatingArrays](ratings: R, pairs: pd.DataFrame) -> tuple[R, R]:
    """Return the ratings of all other pairs, and those of these pairs."""
    rated = pd.Index(ids.pair_keys(ratings.user_index, ratings.item_index))
    users = ids.locate(ratings.users, pairs["user"])
    items = ids.locate(ratings.items, pairs["item"])
    asked = pd.Index(ids.pair_keys(users, items))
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


def _by_time(ratings: RatingArrays, by: str, seed: int | None) -> np.ndarray:
    """Return the rows with no time, and then the others from the earliest."""
    if ratings.times is None:
        raise DataError(
            f"by={by!r} needs the ratings' times, and these have none.",
            "Pass {time} when you read them.",
        )
    # Files are often sorted by rating or by item, so row order must not break ties.
    by_pair = np.argsort(ids.pair_keys(ratings.user_index, ratings.item_index))
    order = np.random.default_rng(seed).spawn(1)[0].permutation(by_pair)
    order = order[np.argsort(ratings.times[order], kind="stable")]
    return np.roll(order, np.count_nonzero(~_dated(ratings)))  # gaps sort last


def _dated(ratings: RatingArrays) -> np.ndarray:
    return pd.notna(np.asarray(ratings.times))


def _quota(users: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return, for each row, how many of its user's rows to hold out."""
    counts = np.bincount(users)
    # Rounding at random keeps the overall share right when most users have few ratings.
    return np.minimum(np.floor(counts * share + rng.random(len(counts))), counts - 1)[users]


def _places(users: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return how many of its user's rows come before each row, in this order."""
    counts, places = np.bincount(users), np.empty(len(users), dtype=np.int64)
    order = order[np.argsort(users[order], kind="stable")]
    places[order] = np.arange(len(users)) - (counts.cumsum() - counts)[users[order]]
    return places


def _used(index: pd.Index, *positions: np.ndarray) -> np.ndarray:
    used = np.zeros(len(index), dtype=bool)
    for some in positions:
        used[some] = True
    return used


def _in_use(index: pd.Index, *positions: np.ndarray) -> tuple[pd.Index, np.ndarray]:
    used = _used(index, *positions)
    return index[used], used.cumsum(dtype=np.int32) - 1
