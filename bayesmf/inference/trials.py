"""Trial fits, each judged on a slice of the training ratings that it did not see."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayesmf.data import Ratings, splits

FOLDS = 8


def slices(
    train: Ratings, wanted: int, rng: np.random.Generator, folds: int = FOLDS
) -> Iterator[tuple[Ratings, Ratings]]:
    """Yield ratings to fit and a fold to judge on, until ``wanted`` ratings or all are judged."""
    fold = rng.permutation(len(train)) % folds
    for k in range(min(-(-wanted * folds // len(train)), folds, len(train))):
        kept, held = np.flatnonzero(fold != k), np.flatnonzero(fold == k)
        if np.ptp(train.values[kept]):
            yield splits.take(train, kept), splits.take(train, held)


def corner(train: Ratings, size: int, rng: np.random.Generator) -> Ratings:
    """Return about ``size`` ratings: all those of some users on some items.

    A sample of the ratings themselves would leave each row with too few to show its noise. The
    side with the longer rows gives up more of their length.
    """
    if (share := size / len(train)) >= 1:
        return train
    users, items = train.user_index, train.item_index
    of_user, of_item = (np.log(np.bincount(x)[x]).mean() for x in (users, items))
    user_share = np.clip(np.sqrt(share * np.exp(of_user - of_item)), share, 1)
    rows = np.flatnonzero(_some(items, share / user_share, rng))
    rows = rows[_some(users[rows], size / max(len(rows), size), rng)]
    part = splits.take(train, rows, compact=False)
    withheld = np.isin(train.withheld_user_index, part.user_index) & np.isin(
        train.withheld_item_index, part.item_index
    )
    part = replace(
        part,
        withheld_user_index=train.withheld_user_index[withheld],
        withheld_item_index=train.withheld_item_index[withheld],
    )
    return splits.take(part, slice(None))


def _some(index: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return which ratings are in a random set of rows that has at least this share of them."""
    counts = np.bincount(index)
    order, chosen = rng.permutation(len(counts)), np.zeros(len(counts), bool)
    chosen[order] = counts[order].cumsum() - counts[order] < share * len(index)
    return chosen[index]
