"""Learn the error that a point fit should expect, from ratings that it missed without seeing."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from bayesmf.data.pairs import Pairs
from bayesmf.fit import estimates
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import ErrorProfile, Record, novelty
from bayesmf.fit.scoring import clipped_error
from bayesmf.inference.em import Geometry, prior_precision
from bayesmf.inference.holdout import Residuals, some_rows
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.model import Model
from bayesmf.model.parts import State

_FEEDBACK = 1.4
"""A factor moves this much further than it would alone, since those of the other side follow.
Validation slices of real ratings ask for 1.2 to 1.6."""

_MOST_RATINGS = 20_000
_MOST_ENTRIES = 1 << 20
_LEAST_CURVATURE = 1e-3
"""As a share of an entry's whole curvature. Without a penalty, one rating can be all of it."""


_LEAST_ERROR = 0.01
"""As a share of the ratings' sd. A fit that expected none would find every rating impossible."""

_HALVES = (1.0, 3.0, 10.0, 30.0, 100.0)
_LEAST_FLOOR = 0.1
_FEWEST_FOR_A_PROFILE = 50
_NEWCOMERS = 2000
_WELL_KNOWN = 10


def with_expected_error(record: Record, residuals: Residuals, rmse: float | None = None) -> Record:
    """Return a point fit that expects these errors, or errors like them with this ``rmse``."""
    least = _LEAST_ERROR * float(record.train._sd)
    record = replace(record, error_sd=max(residuals.rmse if rmse is None else rmse, least))
    if len(residuals.errors) < _FEWEST_FOR_A_PROFILE or residuals.rmse <= least:
        return record
    size = min(len(residuals.errors) // 4, _NEWCOMERS)
    profile = _profile(Residuals.joined([residuals, *_as_newcomers(record, size)]))
    average = float(profile.at(residuals.user_counts, residuals.item_counts).mean())
    sizes = {x: getattr(profile, x) / average for x in ("floor", "user_excess", "item_excess")}
    return replace(record, error_profile=profile._replace(**sizes))


def _as_newcomers(record: Record, size: int) -> list[Residuals]:
    """Predict some training ratings with the user hidden, and then with the item hidden.

    Where every user has many ratings, nothing else shows what a new one costs. The side that
    stays known has enough ratings that this one barely moved it.
    """
    train = record.train
    rows = some_rows(train, size)
    pairs, values = record.training_pairs[rows], train.values[rows]
    counts = dict(zip(SIDES, record.counts_of(pairs), strict=True))
    parts = []
    for hidden, known in (SIDES, SIDES[::-1]):
        if len(at := np.flatnonzero(counts[known] >= _WELL_KNOWN)):
            unknown = {f"{hidden}s": np.full_like(pairs.users[at], -1)}
            means = estimates.means(record, replace(pairs[at], **unknown))  # type: ignore[arg-type]
            seen = {f"{hidden}_counts": 0 * at, f"{known}_counts": counts[known][at]}
            errors = clipped_error(means, values[at], train.bounds)
            parts.append(Residuals(errors, errors**2, **seen))
    return parts


def _profile(residuals: Residuals) -> ErrorProfile:
    """Return the profile under which Gaussian errors like these are most likely."""
    squares = (residuals.errors / residuals.rmse) ** 2
    # Ratings with similar counts share a cell, so the search takes no longer for many.
    users, items = (np.rint(2 * np.log2(x + 1)).astype(int) for x in residuals[2:])
    cell = users * (items.max() + 1) + items
    sizes = np.bincount(cell)
    squares, users, items = (
        np.bincount(cell, x)[sizes > 0] / sizes[sizes > 0] for x in (squares, *residuals[2:])
    )
    sizes, found = sizes[sizes > 0], {}
    for user_half, item_half in product(_HALVES, repeat=2):
        design = np.c_[np.ones(len(sizes)), novelty(users, user_half), novelty(items, item_half)]
        variance = np.ones(len(sizes))
        for _ in range(3):  # a square's own sd is in proportion to its mean
            weight = np.sqrt(sizes) / variance
            terms, _ = nnls(design * weight[:, None], (squares - _LEAST_FLOOR) * weight)
            variance = _LEAST_FLOOR + design @ terms
        floor, user, item = terms.tolist()
        profile = ErrorProfile(_LEAST_FLOOR + floor, user, user_half, item, item_half)
        found[profile] = sizes @ (np.log(variance) + squares / variance)
    return min(found, key=found.__getitem__)


class Sample(NamedTuple):
    """Some ``rows`` of the ratings in this process, with their errors when fitted and left out."""

    rows: np.ndarray
    pairs: Pairs
    fitted: np.ndarray
    errors: np.ndarray


class LeftOut(NamedTuple):
    """A point where an optimiser stopped, and its approximate leave-one-out predictions.

    Leaving a rating out takes its gradient off each entry that it touches. That entry then moves by
    one Newton step, under the curvature that its prior and its other ratings give it. Entries are
    taken to be independent, which is close for biases. Factors are allowed `_FEEDBACK`.
    """

    model: Model
    state: State
    geometry: Geometry

    def sample(self, predictor: FactorPredictor) -> Sample:
        """Leave out each of a sample of the ratings. ``predictor`` is that of ``state``."""
        ratings = self.model.ratings._local
        rows = some_rows(ratings, _MOST_RATINGS)
        parts = np.array_split(rows, -(-len(rows) * self.model.score.rank // _MOST_ENTRIES))
        shift = np.concatenate([self._shift(part) for part in parts])
        pairs = Pairs.of(ratings, predictor.columns)[rows]
        fitted, left_out = (
            clipped_error(
                predictor.predictive(pairs, x).mean(), ratings.values[rows], ratings.bounds
            )
            for x in (0, shift)
        )
        return Sample(rows, pairs, fitted, left_out)

    def _shift(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each rating's score moves when it is left out."""
        model, state = self.model, self.state
        gradient, weight = (
            x[:, None] for x in np.broadcast_arrays(*model.on_some(rows).expansion(state)[1:])
        )
        before: State = {}
        after: State = {}
        for side in model.sides:
            design = self._design(side, state, rows, one=1)
            # A variational fit also charges a row for the variance of the factors that face it.
            doubt = self._design(side, self.geometry.variances, rows, one=0)
            for name, at in model.score.blocks(side.name).items():
                prior, index = model.prior_of[name], side.index[rows]
                other, variance = (x[:, at].reshape(len(rows), -1) for x in (design, doubt))
                own = prior.rows(state)[index]
                step = (gradient * other - weight * variance * own) / self._rest(
                    name, index, weight * (other**2 + variance)
                )
                step *= _FEEDBACK if prior.block.column_dims else 1
                shape = len(rows), *prior.block.shape[1:]
                before[name], after[name] = own.reshape(shape), (own - step).reshape(shape)
        shift = self._products(after) - self._products(before)
        for name, (groups, values) in model.effects.items():
            squares = values[rows, None] ** 2
            shift -= (gradient * squares / self._rest(name, groups[rows], weight * squares))[:, 0]
        return shift

    def _design(self, side: Side, values: State, rows: np.ndarray, one: int) -> np.ndarray:
        score, index = self.model.score, side.other.index[rows]
        other = {name: values[name][index] for name in score.blocks(side.other.name)}
        return score.design(side.name, other, np.empty((len(rows), score.width(side.name))), one)

    def _rest(self, name: str, index: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Return the curvature of these rows of a block, less one rating's ``own`` part of it."""
        whole = self.geometry.curvature[name][index]
        prior = prior_precision(self.model.prior_of[name], self.state)[index]
        return np.maximum(whole - own, np.maximum(prior, _LEAST_CURVATURE * whole + 1e-30))

    def _products(self, values: State) -> np.ndarray:
        values = values | {"offset": np.zeros(())}
        users, items = (self.model.score.packed(x.name, values) for x in self.model.sides)
        return np.einsum("pt,pt->p", users, items)
