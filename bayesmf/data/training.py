"""What ratings must be like for a model to learn from them."""

from typing import Any

import numpy as np

from bayesmf.data import Ratings, ShardedRatings, as_ratings
from bayesmf.errors import DataError, DataWarning, warn


def training_ratings(train: Any) -> Ratings:
    """Return ``train`` as `Ratings` that a model can be fitted to."""
    train = as_ratings(train)
    check_varied(train.values)
    return train


def training_or_sharded(train: Any) -> Ratings:
    """Like `training_ratings`, for a model that can also be fitted on a cluster."""
    if not isinstance(train, ShardedRatings):
        return training_ratings(train)
    _ = train.parts  # a closed client is named before any work
    check_varied(train._distinct_values)
    return train


def warn_of_unread(train: Ratings, reader: str) -> None:
    """Say that a model which users might expect to learn from features and context does not."""
    if train.context or train.user_features is not None or train.item_features is not None:
        warn(f"{reader} learns nothing from features or context.", DataWarning)


def check_varied(values: np.ndarray) -> None:
    if np.ptp(values) == 0:
        raise DataError(
            f"Every training rating is {values[0]:g}, but ratings must vary. "
            "For clicks or purchases, give a Recommender the pairs alone."
        )
