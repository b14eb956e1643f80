"""Find out how well a finished fit will predict, and say so if `baselines.Biases` does better."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, FitError
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.inference import yardstick
from bayesmf.inference.biases import FittedBiases
from bayesmf.inference.expected_error import Misses, with_expected_error
from bayesmf.inference.gibbs.chains import Plan, run_gibbs
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.estimate import Settings, fit_point
from bayesmf.inference.optimize.left_out import LeftOut
from bayesmf.inference.validation import Validation
from bayesmf.inference.yardstick import FEWEST_RATINGS, Excess, Trial
from bayesmf.model.spec import Spec
from bayesmf.runtime.threads import blocks

_CAUTION = 0.25
"""How much of what leaving out adds to the training error may have been missed, given factors."""

_MOST_FOR_A_POINT = 60_000
_MOST_FOR_A_POSTERIOR = 20_000
_FEWEST_DRAWS = 100
"""A run with fewer is a rehearsal, and has too few for `Fit.diagnose` to pass it."""


@dataclass(frozen=True)
class Audit:
    """Runs once a fit is made, and leaves its predictions alone.

    Attributes
    ----------
    spec_of
        The model on any ratings.
    cure
        What to do if it loses to the baseline, or None if it is not to be compared.
    """

    spec_of: Callable[[Ratings], Spec]
    label: str
    cure: str | None
    rng: np.random.Generator

    def validated(self, record: Record, fitted: Ratings, held: Validation) -> Record:
        """Judge a point fit of ``fitted`` by its validation ratings."""
        misses = Misses.held_out(fitted, held, record.predictor)
        record = with_expected_error(record, misses)
        if not self._applies(record):
            return record
        return self._told(record, yardstick.on_validation(fitted, held, misses))

    def point(
        self, record: Record, left_out: LeftOut, has_factors: bool, adapt: Adapt, settings: Settings
    ) -> Record:
        """Judge a point fit by its leave-one-out errors or, if those leave a doubt, by refits."""
        assert record.factor_model is not None
        ratings, sample = left_out.spec.layout.ratings, left_out.sample(record.factor_model)
        misses = Misses.left_out(ratings, sample.pairs, sample.errors)
        if isinstance(ratings, ShardedRatings) or len(ratings) < FEWEST_RATINGS:
            return with_expected_error(record, misses)
        # The baseline's errors are cheap to find for every rating. A ratio to them varies far
        # less from sample to sample than an RMSE does.
        baseline = FittedBiases.of(ratings).left_out() ** 2
        excess, in_sample = (
            Excess.of(x**2, baseline[sample.rows]) for x in (sample.errors, sample.fitted)
        )
        doubt = _CAUTION * has_factors * (excess.share - in_sample.share)

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            label = f"Checking {self.label}"
            outcome, _ = fit_point(self.spec_of(kept), adapt, None, settings, self.rng, label)
            if outcome.status == "interrupted":
                raise KeyboardInterrupt
            return [outcome.value.mean(pairs)]

        if self._applies(record) and excess.share + doubt > 0:
            record, found = self._tried(record, trial, _MOST_FOR_A_POINT)
            excess, misses = found or (excess, misses)
        return with_expected_error(record, misses, (1 + excess.share) * baseline.mean() ** 0.5)

    def posterior(self, record: Record, plan: Plan) -> Record:
        """Judge a posterior by short chains, each about a twelfth as long as its own in all."""
        if not self._applies(record) or plan.chains * plan.kept < _FEWEST_DRAWS:
            return record
        half = int(np.clip(plan.chains * plan.sweeps // 24, 24, 60))
        short = replace(plan, tune=half, draws=half, thin=2, chains=1)

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            draws = run_gibbs(self.spec_of(kept), short, self.rng, f"Checking {self.label}")
            if not draws.finished:
                raise KeyboardInterrupt
            return _means_of_halves(draws.predictor, pairs)

        return self._tried(record, trial, _MOST_FOR_A_POSTERIOR)[0]

    def _applies(self, record: Record) -> bool:
        """A fit that is not `Record.ok` already comes with a warning."""
        in_memory = record.totals is None
        return bool(self.cure) and record.ok and in_memory and len(record.train) >= FEWEST_RATINGS

    def _tried(
        self, record: Record, trial: Trial, most: int
    ) -> tuple[Record, tuple[Excess, Misses] | None]:
        """Return the record with the trials' verdict. No mishap in them may cost the fit itself."""
        try:
            found = yardstick.on_trials(
                record.train, record.predictor.columns, trial, most, self.rng
            )
        except KeyboardInterrupt:
            note = "The fit is whole, but its check against Biases was interrupted."
            return replace(record, status="interrupted", message=f"{record.message} {note}"), None
        except (DataError, FitError) as error:
            note = f"It could not be checked against Biases: {error}"
            return replace(record, message=f"{record.message} {note}"), None
        return self._told(record, found[0]), found

    def _told(self, record: Record, excess: Excess) -> Record:
        if not excess.matters:
            return record
        message = (
            f"{record.message} It predicts worse than user and item averages: on held-out "
            f"ratings its RMSE was {excess.share:.1%} above that of Biases. {self.cure}"
        )
        return replace(record, message=message, excess_error=excess.share)


def _means_of_halves(predictor: FactorPredictor, pairs: Pairs) -> list[np.ndarray]:
    parts = []
    for at in blocks(len(pairs), 1 << 14):
        halves = np.array_split(predictor.predictive(pairs[at]).expected, 2)
        parts.append([half.mean(0, dtype=float) for half in halves])
    return list(np.hstack(parts))
