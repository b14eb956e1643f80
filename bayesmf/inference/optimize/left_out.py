"""Approximate leave-one-out predictions of a point fit, from its curvature.

Leaving a rating out takes its pull off each entry that it touches. That entry then moves by one
Newton step, under the curvature that its prior and its other ratings give it. Entries are taken
to be independent, which is close for biases. Factors are allowed `_FEEDBACK`.
"""

from typing import NamedTuple

import numpy as np

from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.scoring import clipped_error
from bayesmf.inference.optimize import passes
from bayesmf.inference.optimize.adaptation import Geometry, prior_precision
from bayesmf.inference.validation import some_rows
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

_FEEDBACK = 1.4
"""A factor moves this much further than it would alone, since the factors facing it follow.
Validation slices of real ratings ask for 1.2 to 1.6."""

_MOST_RATINGS = 20_000
_MOST_ENTRIES = 1 << 20
_LEAST_CURVATURE = 1e-3
"""As a share of an entry's whole curvature. Without a penalty, one rating can be all of it."""


class Sample(NamedTuple):
    """Some ``rows`` of the ratings in this process, with their errors when fitted and left out."""

    rows: np.ndarray
    pairs: Pairs
    fitted: np.ndarray
    errors: np.ndarray


class LeftOut(NamedTuple):
    """A point where an optimiser stopped."""

    spec: Spec
    state: State
    geometry: Geometry

    def sample(self, predictor: FactorPredictor) -> Sample:
        """Leave out each of a sample of the ratings. ``predictor`` is that of ``state``."""
        ratings = self.spec.layout.local
        rows = some_rows(ratings, _MOST_RATINGS)
        parts = np.array_split(rows, -(-len(rows) * self.spec.layout.rank // _MOST_ENTRIES))
        shift = np.concatenate([self._shift(part) for part in parts])
        pairs = Pairs.of(ratings, predictor.columns)[rows]
        fitted, left_out = (
            clipped_error(
                predictor.predictive(pairs, x).mean(), ratings.values[rows], ratings.scale
            )
            for x in (0, shift)
        )
        return Sample(rows, pairs, fitted, left_out)

    def _shift(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each rating's score moves when it is left out."""
        spec, state = self.spec, self.state
        pull, weight = (x[:, None] for x in passes.local_pulls(spec, state, rows))
        before: State = {}
        after: State = {}
        for side in spec.layout.sides:
            design = self._design(side, state, rows, one=1)
            # A variational fit also charges a row for the variance of the factors that face it.
            blur = self._design(side, self.geometry.variances, rows, one=0)
            for name, at in spec.score.blocks(side.name).items():
                prior, index = spec.prior_of(name), side.index[rows]
                facing, variance = (x[:, at].reshape(len(rows), -1) for x in (design, blur))
                own = prior.rows(state)[index]
                step = (pull * facing - weight * variance * own) / self._rest(
                    name, index, weight * (facing**2 + variance)
                )
                step *= _FEEDBACK if prior.block.column_dims else 1
                shape = len(rows), *prior.block.shape[1:]
                before[name], after[name] = own.reshape(shape), (own - step).reshape(shape)
        shift = self._products(after) - self._products(before)
        for name, (groups, values) in spec.effects.items():
            squares = values[rows, None] ** 2
            shift -= (pull * squares / self._rest(name, groups[rows], weight * squares))[:, 0]
        return shift

    def _design(self, side: Side, values: State, rows: np.ndarray, one: int) -> np.ndarray:
        score, index = self.spec.score, side.facing.index[rows]
        facing = {name: values[name][index] for name in score.blocks(side.other)}
        return score.design(side.name, facing, np.empty((len(rows), score.width(side.name))), one)

    def _rest(self, name: str, index: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Return the curvature of these rows of a block, less one rating's ``own`` part of it."""
        whole = self.geometry.curvature[name][index]
        prior = prior_precision(self.spec.prior_of(name), self.state)[index]
        return np.maximum(whole - own, np.maximum(prior, _LEAST_CURVATURE * whole + 1e-30))

    def _products(self, values: State) -> np.ndarray:
        values = values | {"offset": np.zeros(())}
        users, items = (self.spec.score.packed(x.name, values) for x in self.spec.layout.sides)
        return np.einsum("pt,pt->p", users, items)
