"""Trial fits, each judged on a slice of the training ratings that it did not see."""

from collections.abc import Iterator

import numpy as np

from bayesmf.data import Ratings, splits

FOLDS = 8


def slices(
    train: Ratings, wanted: int, rng: np.random.Generator
) -> Iterator[tuple[Ratings, Ratings]]:
    """Yield ratings to fit and a fold to judge on, until ``wanted`` ratings or all are judged."""
    fold = rng.permutation(len(train)) % FOLDS
    for k in range(min(-(-wanted * FOLDS // len(train)), FOLDS, len(train))):
        kept, held = np.flatnonzero(fold != k), np.flatnonzero(fold == k)
        if np.ptp(train.values[kept]):
            yield splits.take(train, kept), splits.take(train, held)
