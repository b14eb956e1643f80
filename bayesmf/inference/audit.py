"""Find out how well a finished fit will predict, and say so if `baselines.Biases` does better."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.inference import yardstick
from bayesmf.inference.biases import FittedBiases
from bayesmf.inference.expected_error import Misses, with_expected_error
from bayesmf.inference.gibbs.chains import run_gibbs
from bayesmf.inference.optimize.adaptation import Adapt
from bayesmf.inference.optimize.estimate import Settings, fit_point
from bayesmf.inference.optimize.left_out import LeftOut
from bayesmf.inference.plan import Plan
from bayesmf.inference.trials import FOLDS
from bayesmf.inference.validation import Validation
from bayesmf.inference.yardstick import FEWEST_RATINGS, Excess
from bayesmf.model.spec import Spec
from bayesmf.runtime.threads import blocks

_CAUTION = {False: 0.1, True: 0.25}
"""How much of what leaving out adds to the training error may have been missed, given factors.
It is more if the priors adapt, since they too have seen the rating that is left out."""

_MOST_INFLATION = 1.4
"""If leaving out multiplies the training RMSE by more, one Newton step is too short to trust."""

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
        What to do if it loses to the baseline, or nothing if it is not to be compared.
    """

    spec_of: Callable[[Ratings], Spec]
    label: str
    cure: str
    rng: np.random.Generator

    def validated(self, record: Record, fitted: Ratings, held: Validation) -> Record:
        """Judge a point fit of ``fitted`` by its validation ratings."""
        misses = Misses.held_out(fitted, held, record.predictor.mean(held.pairs))
        record = with_expected_error(replace(record, groups=record.groups | held.groups), misses)
        if not self._applies(record):
            return record
        return yardstick.judged(record, yardstick.on_validation(fitted, held, misses), self.cure)

    def point(
        self, record: Record, left_out: LeftOut, has_factors: bool, adapt: Adapt, settings: Settings
    ) -> Record:
        """Judge a point fit by its leave-one-out errors or, if those leave a doubt, by refits."""
        assert record.factor_model is not None
        ratings, sample = left_out.spec.layout.ratings, left_out.sample(record.factor_model)
        misses = Misses.left_out(ratings, sample.pairs, sample.errors)
        if isinstance(ratings, ShardedRatings) and not record.factor_model.likelihood.is_bounded:
            # The training error of all shards shows how typical the client's sample of them is.
            own = ratings._local.values[sample.rows] - record.predictor.mean(sample.pairs)
            correction = record.history["train_rmse"].iloc[-1] / np.sqrt(np.mean(own**2))
            return with_expected_error(record, misses, correction * misses.rmse)
        if isinstance(ratings, ShardedRatings) or len(ratings) < FEWEST_RATINGS:
            return with_expected_error(record, misses)
        biases = FittedBiases.of(ratings)
        baseline = biases.left_out(sample.rows) ** 2
        excess, in_sample = (Excess.of(x**2, baseline) for x in (sample.errors, sample.fitted))
        doubt = _doubt(excess.share, in_sample.share, adapt) if has_factors else 0

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            label = f"Checking {self.label}"
            outcome, _ = fit_point(self.spec_of(kept), adapt, None, settings, self.rng, label)
            if outcome.status == "interrupted":
                raise KeyboardInterrupt
            return [outcome.value.mean(pairs)]

        if self._applies(record):
            # Without factors, leaving out errs only in the fit's favour, so a loss needs no trial.
            if not has_factors and excess.matters and excess.is_clear:
                record = yardstick.judged(record, excess, self.cure)
            elif excess.share + excess.se + doubt > yardstick.MARGIN:
                record, found = yardstick.tried(record, trial, self.rng, self.cure)
                excess, misses = found or (excess, misses)
        return with_expected_error(record, misses, excess.rmse_on(biases))

    def posterior(self, record: Record, plan: Plan) -> Record:
        """Judge a posterior by short chains, which have a fifth of its sweeps between them.

        Each holds the posterior's priors, so it needs little warm-up. Its rows start from zero,
        since the posterior's have seen the ratings that it is judged on.
        """
        if not self._applies(record) or plan.chains * plan.kept < _FEWEST_DRAWS:
            return record
        assert record.factor_model is not None
        last = record.factor_model.posterior.isel(draw=-1, drop=True)
        short = replace(plan, tune=16, draws=24, thin=1, chains=1, room=1, tuning=0)
        made = plan.chains * plan.sweeps - (plan.chains - 1) * (plan.tuning or 0)

        def trial(kept: Ratings, pairs: Pairs) -> list[np.ndarray]:
            spec, label = self.spec_of(kept), f"Checking {self.label}"
            shared = [x for x, y in last.items() if x in spec.hyperparameters or y.ndim == 1]
            draws = run_gibbs(spec, short, self.rng, label, last=last[shared])
            if not draws.finished:
                raise KeyboardInterrupt
            return means_of_halves(draws.predictor, pairs)

        trials = max(made // (5 * short.sweeps), 1)
        most = min(_MOST_FOR_A_POSTERIOR, trials * (len(record.train) // FOLDS))
        return yardstick.tried(record, trial, self.rng, self.cure, most)[0]

    def _applies(self, record: Record) -> bool:
        return bool(self.cure) and yardstick.applies(record)


def _doubt(left_out: float, fitted: float, adapt: Adapt) -> float:
    """Return how far the leave-one-out excess of a fit with factors may be below the true one."""
    if 1 + left_out > _MOST_INFLATION * (1 + fitted):
        return np.inf
    return _CAUTION[bool(adapt)] * (left_out - fitted)


def means_of_halves(predictor: FactorPredictor, pairs: Pairs) -> list[np.ndarray]:
    parts = []
    for at in blocks(len(pairs), 1 << 14):
        halves = np.array_split(predictor.predictive(pairs[at]).expected, 2)
        parts.append([half.mean(0, dtype=float) for half in halves])
    return list(np.hstack(parts))
