"""Judge fits on training ratings that they did not see."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings, as_new_ratings, ids, splits
from bayesmf.data.levels import levels_or_quantiles
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import Units, standardised
from bayesmf.errors import DataError
from bayesmf.fit.scoring import average_errors, clipped_error, validation_group
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.runtime import options

FEWEST_RATINGS = 200
"""Fewer cannot tell two models apart."""

MARGIN = 0.005
"""The excess that is reported. It is half of the 1% that matters, since it is only an estimate."""

_SURE = 2.5
"""How many standard errors it takes to be sure, so that the trials can stop early."""

type Forecast = Sequence[np.ndarray] | Predictive
"""Means, from one fit or from each half of a chain, or else whole distributions."""

type Trial = Callable[[Ratings, Pairs], Forecast]
"""Fits the ratings and predicts the pairs."""


class Residuals(NamedTuple):
    """Errors on unseen ratings, with how many ratings the fit had of each one's user and item.

    ``squares`` are products of the errors of a chain's halves, free of its Monte Carlo error. Of
    whole distributions they are the CRPS.
    """

    errors: np.ndarray
    squares: np.ndarray
    user_counts: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def of(cls, fitted: Ratings, pairs: Pairs, errors: Sequence[np.ndarray], less: int = 0) -> Self:
        """``less`` is 1 for training ratings, which do not count towards their own rows."""
        users, items = (np.append(fitted._counts[side] - less, 0) for side in SIDES)
        return cls(
            np.mean(errors, 0), errors[0] * errors[-1], users[pairs.users], items[pairs.items]
        )

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.errors, dtype=float))))


class Excess(NamedTuple):
    """The share by which an RMSE is above another, and its standard error."""

    share: float
    se: float

    @classmethod
    def of(cls, squares: np.ndarray, other: np.ndarray) -> Self:
        """Compare squared errors on the same ratings."""
        unit = max(float(other.mean()), 1e-30)
        ratio = max(float(squares.mean()), 0) / unit
        se = np.std(squares - ratio * other) / unit / np.sqrt(len(squares))
        return cls(ratio**0.5 - 1, float(se) / 2 / max(ratio, 0.25) ** 0.5)

    @property
    def matters(self) -> bool:
        return self.share > max(MARGIN, self.se)

    @property
    def is_clear(self) -> bool:
        """Whether one that `matters` is surely a loss, or another is surely below the 1%."""
        room = self.share if self.matters else 2 * MARGIN - self.share
        return room > _SURE * self.se


class Validation(NamedTuple):
    """Held-out ratings, and the bounds that their predictions are clipped to.

    ``groups`` is what a fit keeps of them. It needs nothing of a share of its own ratings.
    """

    pairs: Pairs
    values: np.ndarray
    bounds: tuple[float, float]
    groups: dict[str, xr.Dataset]

    @classmethod
    def of(cls, train: Ratings, held: Ratings, columns: Collection[str] = ()) -> Self:
        return cls(Pairs.locate(train, held, columns), held.values, train.bounds, {})

    def missed_by(self, predictions: np.ndarray) -> np.ndarray:
        return clipped_error(predictions, self.values, self.bounds)

    def residuals(self, fitted: Ratings, forecast: Forecast) -> Residuals:
        if isinstance(forecast, Predictive):
            crps = forecast.crps(self.values, levels_or_quantiles(fitted))
            return self.residuals(fitted, [forecast.mean()])._replace(squares=crps)
        return Residuals.of(fitted, self.pairs, list(map(self.missed_by, forecast)))

    def errors(self, predictions: np.ndarray) -> dict[str, float]:
        """Return the columns that these ratings add to a row of history."""
        errors = average_errors(self.missed_by(predictions))
        return {f"validation_{name}": float(value) for name, value in errors.items()}


def some_rows(ratings: Ratings, most: int) -> np.ndarray:
    """Return the positions of a random sample, in order, which is the same for every seed."""
    size = len(ratings)
    return np.sort(np.random.default_rng(0).choice(size, min(size, most), replace=False))


def set_aside(
    train: Ratings,
    validation: Any,
    rng: np.random.Generator,
    units: Units | None,
    columns: Collection[str] = (),
) -> tuple[Ratings, Validation | None]:
    """Return the ratings to fit, with the ids of ``train``, and those to stop on.

    ``validation`` is None, ratings, or the share of ``train`` to set aside. ``units`` are any that
    ``train`` has been standardised from.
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
    ratings = as_new_ratings(validation, train.context)
    ratings = standardised(ratings, units, ids.locate(train.items, ratings.items))
    given = Validation.of(train, ratings, columns)
    return train, given._replace(groups=validation_group(given.pairs))


def hold_out[K](
    train: Ratings,
    trials: dict[K, Trial],
    columns: Collection[str],
    folds: int,
    most: int,
    rng: Any,
) -> Iterator[dict[K, Residuals]]:
    """Run the trials on one fold after another, and after each yield their residuals so far.

    It ends once ``most`` ratings or all are judged.
    """
    fold, found = rng.permutation(len(train)) % folds, dict[K, Residuals]()
    for k in range(min(-(-most * folds // len(train)), folds, len(train))):
        if not np.ptp(train.values[fold != k]):
            continue
        kept, rest = (splits.take(train, np.flatnonzero(x)) for x in (fold != k, fold == k))
        held = Validation.of(kept, rest, columns)
        for name, trial in trials.items():
            new = held.residuals(kept, trial(kept, held.pairs))
            found[name] = Residuals.joined([found[name], new]) if name in found else new
        yield found
    if not found:
        raise DataError("Nearly all the ratings are equal.")
