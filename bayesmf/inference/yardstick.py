"""Measure a fit against `baselines.Biases`, on training ratings that neither has seen."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, FitError
from bayesmf.fit.record import Record
from bayesmf.fit.scoring import average_errors
from bayesmf.inference.biases import FittedBiases
from bayesmf.inference.expected_error import Misses
from bayesmf.inference.trials import slices
from bayesmf.inference.validation import Validation, some_rows

MARGIN = 0.005
"""The excess that is reported. It is half of the 1% that matters, since it is only an estimate."""

FEWEST_RATINGS = 200
"""Fewer cannot tell two models apart."""

CURE = 'Use HierarchicalPMF(likelihood="auto").sample, or baselines.Biases().'

_SURE = 2.5
"""How many standard errors it takes to be sure, so that the trials can stop early."""

_PRECISE = 0.015
"""The standard error at which they may, since the error that a fit expects rests on them too."""

_MOST_FOR_A_LEVEL = 1 << 18

type Trial = Callable[[Ratings, Pairs], Sequence[np.ndarray]]
"""Fits the ratings and predicts the pairs: once, or from each half of a chain."""


class Excess(NamedTuple):
    """The share by which an RMSE is above the baseline's, and its standard error."""

    share: float
    se: float

    @classmethod
    def of(cls, squares: np.ndarray, baseline: np.ndarray) -> Self:
        """Compare squared errors on the same ratings."""
        unit = max(float(baseline.mean()), 1e-30)
        ratio = max(float(squares.mean()), 0) / unit
        se = np.std(squares - ratio * baseline) / unit / np.sqrt(len(squares))
        return cls(ratio**0.5 - 1, float(se) / 2 / max(ratio, 0.25) ** 0.5)

    @property
    def matters(self) -> bool:
        return self.share > max(MARGIN, self.se)

    @property
    def is_clear(self) -> bool:
        """Whether one that `matters` is surely a loss, or another is surely below the 1%."""
        room = self.share if self.matters else 2 * MARGIN - self.share
        return room > _SURE * self.se

    def rmse_on(self, biases: FittedBiases) -> float:
        """Return the RMSE that this implies on new ratings like the baseline's own.

        A ratio to the baseline varies far less from sample to sample than an RMSE does, and the
        baseline's own errors are cheap to find for many more ratings.
        """
        errors = biases.left_out(some_rows(biases.ratings, _MOST_FOR_A_LEVEL))
        return (1 + self.share) * float(average_errors(errors)["rmse"])


def applies(record: Record) -> bool:
    """Return whether a fit is to be measured. One that is not `Record.ok` has its warning."""
    return record.ok and record.totals is None and len(record.train) >= FEWEST_RATINGS


def judged(record: Record, excess: Excess, cure: str = CURE) -> Record:
    """Return the record, which says so and is no longer `Record.ok` if the excess matters."""
    if not excess.matters:
        return record
    message = (
        f"{record.message} It predicts worse than user and item averages: on held-out ratings "
        f"its RMSE was {excess.share:.1%} above that of Biases. {cure}"
    )
    return replace(record, message=message, excess_error=excess.share)


def on_validation(fitted: Ratings, held: Validation, misses: Misses) -> Excess:
    return Excess.of(misses.errors**2, _baseline_squares(fitted, held))


def tried(
    record: Record, trial: Trial, rng: np.random.Generator, cure: str = CURE, most: int = 60_000
) -> tuple[Record, tuple[Excess, Misses] | None]:
    """Return the record with the trials' verdict. No mishap in them may cost the fit itself."""
    try:
        found = _on_trials(record.train, record.predictor.columns, trial, most, rng)
    except KeyboardInterrupt:
        note = "The fit is whole, but its check against Biases was interrupted."
        return replace(record, status="interrupted", message=f"{record.message} {note}"), None
    except (DataError, FitError) as error:
        note = f"It could not be checked against Biases: {error}"
        return replace(record, message=f"{record.message} {note}"), None
    return judged(record, found[0], cure), found


def _on_trials(
    train: Ratings, columns: Sequence[str], trial: Trial, most: int, rng: np.random.Generator
) -> tuple[Excess, Misses]:
    """Run a trial on one slice after another, until the answer is clear or ``most`` are judged."""
    squares, baseline, misses = [], [], []
    for kept, rest in slices(train, most, rng):
        held = Validation.of(kept, rest, columns)
        errors = [held.missed_by(means) for means in trial(kept, held.pairs)]
        # The halves of a short chain have their own Monte Carlo errors, which drop out of this.
        squares.append(errors[0] * errors[-1])
        baseline.append(_baseline_squares(kept, held))
        misses.append(Misses.of(kept, held.pairs, np.mean(errors, axis=0)))
        excess = Excess.of(np.concatenate(squares), np.concatenate(baseline))
        judged = sum(map(len, squares))
        if judged >= FEWEST_RATINGS and excess.is_clear and excess.se < _PRECISE:
            break
    return excess, Misses.joined(misses)


def _baseline_squares(fitted: Ratings, held: Validation) -> np.ndarray:
    return held.missed_by(FittedBiases.of(fitted).means(held.pairs)) ** 2
