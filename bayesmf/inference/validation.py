"""The ratings on which a fit is stopped."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings, as_new_ratings, splits
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.fit.scoring import average_errors, clipped_error, validation_group
from bayesmf.runtime import options


class Validation(NamedTuple):
    """Held-out ratings, and the scale that their predictions are clipped to.

    ``groups`` is what a fit keeps of them. It needs nothing of a share of its own ratings.
    """

    pairs: Pairs
    values: np.ndarray
    scale: tuple[float, float]
    groups: dict[str, xr.Dataset]

    @classmethod
    def of(cls, train: Ratings, held: Ratings, columns: Collection[str] = ()) -> Self:
        return cls(Pairs.locate(train, held, columns), held.values, train.scale, {})

    def missed_by(self, predictions: np.ndarray) -> np.ndarray:
        return clipped_error(predictions, self.values, self.scale)

    def errors(self, predictions: np.ndarray) -> dict[str, float]:
        """Return the columns that these ratings add to a row of history."""
        errors = average_errors(self.missed_by(predictions))
        return {f"validation_{name}": float(value) for name, value in errors.items()}


def some_rows(ratings: Ratings, most: int) -> np.ndarray:
    """Return the positions of a random sample, in order, which is the same for every seed."""
    size = len(ratings)
    return np.sort(np.random.default_rng(0).choice(size, min(size, most), replace=False))


def hold_out(
    train: Ratings, validation: Any, rng: np.random.Generator, columns: Collection[str] = ()
) -> tuple[Ratings, Validation | None]:
    """Return the ratings to fit, with the ids of ``train``, and those to stop on.

    ``validation`` is None, ratings, or the share of ``train`` to set aside.
    """
    if validation is None:
        return train, None
    if isinstance(validation, int | float | np.floating):
        options.number("validation, as a share,", validation, 0, 1, ends=False)
        held = np.zeros(len(train), dtype=bool)
        held[rng.permutation(len(train))[: max(1, round(validation * len(train)))]] = True
        if held.all() or np.ptp(train.values[~held]) == 0:
            raise DataError(
                f"{len(train)} ratings are too few to set a share of {validation} aside. "
                "Pass other ratings as validation=."
            )
        rest, aside = (splits.take(train, np.flatnonzero(x), compact=False) for x in (~held, held))
        return rest, Validation.of(rest, aside, columns)
    given = Validation.of(train, as_new_ratings(validation, train.context), columns)
    return train, given._replace(groups=validation_group(given.pairs))
