"""Find out how well a completed matrix will predict, and whether `baselines.Biases` does better."""

from typing import NamedTuple, Self

import numpy as np

from bayesmf.completion.descent import Solver
from bayesmf.completion.runs import Run, predictor_of
from bayesmf.fit.record import Record
from bayesmf.inference import yardstick
from bayesmf.inference.biases import FittedBiases
from bayesmf.inference.expected_error import Misses, with_expected_error
from bayesmf.inference.validation import Validation
from bayesmf.inference.yardstick import Excess


class Validated(NamedTuple):
    """How a run did on validation ratings, which are the user's own or a slice of ``train``."""

    excess: Excess
    misses: Misses
    is_slice: bool

    @classmethod
    def of(cls, solver: Solver, run: Run, held: Validation, is_slice: bool) -> Self:
        means = predictor_of(solver, held.pairs)(run.outcome.value)
        misses = Misses.held_out(solver.ratings, held, means)
        return cls(yardstick.on_validation(solver.ratings, held, misses), misses, is_slice)


def audited(
    record: Record,
    validated: Validated | None,
    trial: yardstick.Trial | None,
    rng: np.random.Generator,
) -> Record:
    """Return the record with its expected error and, if there is a ``trial``, its verdict.

    Trials run unless the validation ratings leave no doubt. Leaving out is no short cut here: on
    sparse ratings these models all but interpolate, and it finds as little as half the error.
    """
    found = None
    if trial is not None and yardstick.applies(record):
        if validated is not None and validated.excess.is_clear:
            record = yardstick.judged(record, validated.excess)
        else:
            record, found = yardstick.tried(record, trial, rng)
    if validated is not None and not validated.is_slice:  # they are what the user expects to meet
        return with_expected_error(record, validated.misses)
    if (evidence := found or validated) is None:
        return record
    excess, misses = evidence[:2]
    return with_expected_error(record, misses, excess.rmse_on(FittedBiases.of(record.train)))
