"""What a model can learn from: ratings, or pairs alone, such as clicks and purchases.

Pairs alone are held as `Ratings` of 1 on a scale from 1 to 1, so that they are split, counted
and saved as ratings are. Unlike ratings they may repeat, with a row for each time.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.ratings import Ratings, ShardedRatings, as_new_ratings, as_ratings
from bayesmf.data.table import candidates, has_ids, to_pandas
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.runtime import options

_PAIR = {"user": None, "item": None}


def has_values(ratings: Ratings) -> bool:
    """Return whether these are ratings, and not pairs alone."""
    return ratings.scale[0] < ratings.scale[1]


def as_feedback(data: Any, *, new: bool = False, context: Collection[str] = ()) -> Ratings:
    """Like `as_ratings`, or `as_new_ratings` if ``new``, but also take a table of pairs."""
    if not isinstance(data, Ratings):
        data = to_pandas(data, "(user, item, rating)")
        if _holds_only_pairs(data):
            return Ratings.from_pairs(data)
    return as_new_ratings(data, context) if new else as_ratings(data)


def as_new_pairs(data: Any) -> Ratings:
    """Return more pairs for a fit to pairs alone, which would have to ignore any ratings."""
    if has_values(pairs := as_feedback(data, new=True)):
        raise DataError("This model was fitted to pairs alone. Give it pairs, without ratings.")
    return pairs


def training_feedback(train: Any) -> Ratings:
    """Return ``train`` as ratings that vary, or as pairs alone."""
    train = as_feedback(train)
    if has_values(train):
        check_varied(train.values)
    return train


def default_threshold(scale: tuple[float, float]) -> float:
    """Return the lowest rating that counts as liked: three quarters of the way up the scale."""
    return scale[0] + 0.75 * (scale[1] - scale[0])


def liking_threshold(train: Ratings, given: float | None) -> float:
    """Return the lowest rating that counts as liked, to fit or to judge a model of ``train``.

    On a skewed scale, such as hours played, almost nothing would reach `default_threshold`.
    """
    if not has_values(train):
        refuse_threshold(given)
        return train.scale[0]
    if given is not None:
        options.number("threshold", given, *train.scale)
        return float(given)
    top_fifth = np.quantile(train.values, 0.8, method="lower")
    above_the_least = train.values[train.values > train.values.min()].min(initial=np.inf)
    # A compact fit's ratings are NaN.
    return float(np.fmin(default_threshold(train.scale), max(top_fifth, above_the_least)))


def refuse_threshold(threshold: float | None) -> None:
    """Refuse a threshold that was given for pairs alone."""
    if threshold is not None:
        raise DataError("Pairs alone have no rating to reach.", "Leave out {threshold}.")


def _holds_only_pairs(frame: pd.DataFrame) -> bool:
    """Any other column than a time may be meant as a rating, and must not be dropped unasked."""
    names = list(frame.columns)
    others = len(names) - len(candidates(names, "time"))
    return names == [0, 1] or (others == 2 and has_ids(names, _PAIR))


def training_ratings(train: Any) -> Ratings:
    """Return ``train`` as `Ratings` that a model can be fitted to."""
    train = as_ratings(train)
    check_varied(train.values)
    return train


def training_or_sharded(train: Any) -> Ratings:
    """Like `training_ratings`, for a model that can also be fitted on a cluster."""
    if not isinstance(train, ShardedRatings):
        return training_ratings(train)
    train.parts.reached()  # a closed client is named before any work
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
