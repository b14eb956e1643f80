"""Rows for users and items that have no ratings yet, from their features alone.

The prior at no ratings would be the wrong guess. It describes a row that stays unrated, and in a
model with history it has handed most of what the features say over to that history. So the fitted
rows are regressed on the features, each weighted by the ratings that newcomers like it will get.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import inv
from scipy.optimize import minimize
from scipy.sparse import csr_array, hstack

from bayesmf.choice.logit import LogitChoices
from bayesmf.data import Ratings, features, ids
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.fit.factors import FactorPredictor, widened
from bayesmf.fit.predictors import IMPERSONAL, ItemMeans
from bayesmf.fit.record import Record
from bayesmf.model.blocks import OTHER, SIDES, Side
from bayesmf.model.means import Features, Labels
from bayesmf.model.parts import State
from bayesmf.runtime import memory
from bayesmf.runtime.threads import blocks

EXAMPLES = 6000
"""The most fitted rows that are regressed on: those with the greatest weights."""

_PAIRS_A_COLUMN = 10
"""The audience's shift is halved when there are only this many pairs for each of its entries."""

_STEPS = 12
_ENTRIES_AT_ONCE = 1 << 22


def add_unrated(record: Record, side: str, given: Any, rng: np.random.Generator) -> Record:
    """Keep a table of features that the user gives, and add its unrated ids as new arrivals."""
    predictor, known = record.factor_model, getattr(record.train, f"{side}s")
    if predictor is None and not isinstance(record.predictor, IMPERSONAL):
        raise DataError(f"{record.recipe} has no row for each {side}, so it cannot add new ones.")
    table = features.checked(given, side, known)
    encodings = predictor.model.features(side).encodings if predictor else ()
    if isinstance(record.choices, LogitChoices):
        encodings = encodings or getattr(record.choices.features, side)
    used = [encoding.column for encoding in encodings]
    if unused := ", ".join(show(name) for name in table if name not in used):
        cause = f"The model learned nothing from the {side} features {unused}, so they are ignored."
        warn(cause, DataWarning)
    at = ids.locate(known, table.index)
    rated = np.append(Side(side, record.train).history_counts > 0, False)[at]
    if rated.any():
        warn(
            f"{rated.sum():,} of the {len(table):,} {side}s have ratings already, such as "
            f"{show(table.index[rated][0])}, and stay as they are.",
            DataWarning,
            "Update the fit, so that it learns from their new features.",
        )
    if (trained := record.train._features(side)) is None:
        return add_rows(record, side, table.loc[~rated, []], rng)
    # A column that taught nothing is kept too, since with these rows it may teach an update.
    table = features.conformed(table[[name for name in trained if name in table]], trained)
    for encoding in encodings:
        if isinstance(encoding, Labels) and (name := encoding.column) in table:
            labels = table.loc[~rated, name].explode().dropna()
            features.warn_of_strangers(labels, encoding.labels, f"{side} feature {show(name)}")
    # An id keeps any old values in the columns that are not given.
    old = features.rows_for(trained.drop(columns=table.columns), table.index).set_axis(table.index)
    new = table[~rated].join(old[~rated].dropna(axis=1, how="all"))
    lacking = ", ".join(show(name) for name in used if name not in new)
    if lacking and len(table.columns) and len(new):
        warn(f"The new {side}s lack the features {lacking}, so they go without.", DataWarning)
    grown = add_rows(record, side, new[[name for name in used if name in new]], rng)
    whole = features.joined(trained, table.join(old))
    return replace(grown, train=replace(grown.train, **{f"{side}_features": whole}))


def with_catalogues(record: Record, rng: np.random.Generator) -> Record:
    """Add the ids that are only in the training ratings' tables of features."""
    for side in SIDES:
        if len(table := _catalogue(record.train, side)):
            weights = _future_ratings(record.counts(side), len(table))
            record = add_rows(record, side, table, rng, weights)
    return record


def check_room(train: Ratings, entries_a_row: int) -> None:
    """Refuse before a fit, and not after it, catalogues whose rows would not fit in memory."""
    if count := sum(len(_catalogue(train, side)) for side in SIDES):
        cure = "Keep fewer in the table, and give the others to fold_in as you need them."
        memory.room_for(8 * count * entries_a_row, f"{count:,} ids that only have features", cure)


def _catalogue(train: Ratings, side: str) -> pd.DataFrame:
    if (table := train._features(side)) is None:
        return pd.DataFrame()
    rows = Side(side, train)
    rated = ids.locate(rows.ids[rows.history_counts > 0], table.index) >= 0
    return table[~rated] if rated.any() else pd.DataFrame()  # ids that match nothing are a slip


def _future_ratings(counts: np.ndarray, unrated: int) -> np.ndarray:
    """Return the future ratings of so many unrated rows that each fitted row stands for.

    Some were on offer and went unrated by chance. Chao's estimate says how many, and by Good and
    Turing's they resemble the rows with one rating. Any beyond those are new, like any row.
    """
    once, twice = np.sum(counts == 1), np.sum(counts == 2)
    missed = once * (once - 1) / (2 * twice + 2)
    obscure = min(unrated, missed)
    return obscure / max(missed, 1) * (counts == 1) + (unrated - obscure) / len(counts) * counts


def add_rows(
    record: Record,
    side: str,
    table: pd.DataFrame,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
) -> Record:
    """Add the ids of a table of features, which may have no columns.

    Each fitted row counts by its ``weights``, or else by its number of ratings.
    """
    if not len(table):
        return record
    train, known = record.train, getattr(record.train, f"{side}s")
    everyone = ids.extend(known, table.index)
    grown = replace(record, train=replace(train, **{f"{side}s": everyone}))
    if side == "item" and isinstance(record.predictor, ItemMeans):
        return replace(grown, predictor=record.predictor.widened(everyone))
    if (predictor := record.factor_model) is None:
        return grown
    size = 12 * len(table) * predictor.draws * (predictor.rank + 2)
    memory.room_for(size, f"Adding {len(table):,} {side}s", "Add fewer at a time.")
    weights = record.counts(side) if weights is None else weights
    regression = _Regression(record, predictor, side, weights)
    given = tuple(x for x in predictor.model.features(side).encodings if x.column in table)
    mean = Features(given)

    def design(source: Any, wanted: pd.Index) -> csr_array:
        ones = csr_array(np.ones((len(wanted), 1)))
        return hstack([ones, mean.matrix(source, wanted)], format="csr") if given else ones

    old, new = design(train._features(side), known[regression.examples]), design(table, table.index)
    group = np.r_[0, 1 + mean.groups]
    shared = np.flatnonzero((group == 0) | (old.count_nonzero(axis=0) > 2))
    rows = regression.rows(old[:, shared], group[shared], new[:, shared], rng)
    at = ids.locate(everyone, table.index)
    posterior = widened(predictor.posterior, side, everyone, at, rows)
    groups = {name: x.drop_dims(side, errors="ignore") for name, x in record.groups.items()}
    return replace(grown, predictor=predictor.with_posterior(posterior), groups=groups)


class _Regression:
    """Regresses the rows of each draw apart, since factors rotate from one draw to the next.

    The bias is taken as the row's whole main effect, which a rotation does not change.
    """

    def __init__(
        self, record: Record, predictor: FactorPredictor, side: str, weights: np.ndarray
    ) -> None:
        examples = np.argsort(-weights, kind="stable")[: min(EXAMPLES, np.count_nonzero(weights))]
        self.side, self.draws = side, predictor.draws
        self.shares = weights[examples] / weights[examples].sum()
        self.values, self.examples = predictor.values, examples
        self.blocks = predictor.score.blocks(side)
        self.targets = {name: np.atleast_3d(self.values[name][:, examples]) for name in self.blocks}
        self.audience = Audience(Side(side, record.train), examples, self.shares)
        self.other = self.values.get(f"{OTHER[side]}_factors", ())
        self.average = None
        if len(self.blocks) > 1:
            (factors, bias), counts = self.targets.values(), record.counts(OTHER[side])
            self.average = (counts / counts.sum() @ self.other)[..., None]
            bias += factors @ self.average

    def rows(self, old: csr_array, group: np.ndarray, new: csr_array, rng: Any) -> State:
        """Return each variable of the new rows: its mean, or that plus a fitted row's error."""
        # Each error is used twice running, with opposite signs, and so leaves the mean alone.
        like = rng.choice(len(self.shares), (-(-self.draws // 2), new.shape[0]), p=self.shares)
        like, signs = like.repeat(2, 0)[: self.draws], (-1) ** np.arange(self.draws)[:, None, None]
        rows, errors = {}, {}
        for name in self.blocks:
            rows[name], errors[name] = self._regress(name, old, group, new)
            if self.draws > 1:
                rows[name] += signs * np.take_along_axis(errors[name], like[..., None], 1)
        self._suit_audience(rows, errors)
        if self.average is not None:
            factors, bias = rows.values()
            bias -= factors @ self.average
        for name in self.blocks:
            if (variance := f"{name}_variance") in self.values:
                rows[variance] = np.full_like(rows[name], self.shares @ errors[name][0] ** 2)
        if (noise := f"{self.side}_noise_weight") in self.values:
            each = self.values[noise][:, self.examples]
            typical = np.full(like.shape, 1 / (self.shares @ (1 / each[0])))
            rows[noise] = np.take_along_axis(each, like, 1) if self.draws > 1 else typical
        return rows

    def _regress(
        self, name: str, old: csr_array, group: np.ndarray, new: csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a block's new rows, and the examples' leave-one-out errors, under each draw."""
        targets, is_bias = self.targets.pop(name), self.values[name].ndim == 2
        some = targets.mean(0) if is_bias else np.hstack([*targets[:: max(self.draws // 3, 1)]])
        ridge = Ridge(old, np.unique(group, return_inverse=True)[1], self.shares, some)
        width = targets.shape[2]
        means = np.empty((self.draws, new.shape[0], width), targets.dtype)
        errors = targets  # which are large, and not needed again
        for at in blocks(self.draws, _ENTRIES_AT_ONCE // max(targets[0].size, means[0].size)):
            coefficients, missed = ridge.solve(np.hstack([*targets[at]]))
            means[at], errors[at] = (
                x.reshape(len(x), -1, width).swapaxes(0, 1) for x in (new @ coefficients, missed)
            )
        return means, errors

    def _suit_audience(self, rows: State, errors: State) -> None:
        """Shift the new rows by what the regression misses on the pairs that get rated."""
        for draw, factors in enumerate(self.other):
            design = factors
            if self.average is not None:
                design = np.c_[factors - self.average[draw].T, np.ones(len(factors))]
            shift = self.audience.shift(design, np.hstack([x[draw] for x in errors.values()]))
            for name, at in self.blocks.items():
                rows[name][draw] += shift[at]


class Ridge:
    """Minimises ``sum_j weights[j] |y_j - design[j] B|^2 + sum_k penalty[group[k]] |B_k|^2``.

    The first group is barely penalised. The others' penalties are those with the least weighted
    leave-one-out error on ``examples``, which have a row for each of the design's.
    """

    def __init__(
        self, design: csr_array, group: np.ndarray, weights: np.ndarray, examples: np.ndarray
    ) -> None:
        self._design, self._group = design.astype(np.float32), group
        self._weights = (weights / weights.mean()).astype(np.float32)
        self._weighted = csr_array(self._design.T * self._weights)
        self._gram = (self._weighted @ self._design).toarray()
        logs = np.full(group.max(), np.log(30.0))
        if len(logs) and (size := examples.std()):
            options = {"maxfun": _STEPS, "ftol": 1e-4}
            bounds = [(-1, 14)] * len(logs)
            arguments = ((examples / size).astype(np.float32),)
            logs = minimize(self._loss, logs, arguments, jac=True, bounds=bounds, options=options).x
        self._penalise(logs)

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``B``, and each row's error when it is left out of the regression."""
        coefficients = self._inverse @ (self._weighted @ targets)
        return coefficients, (targets - self._design @ coefficients) / self._free[:, None]

    def _penalise(self, logs: np.ndarray) -> None:
        self._penalty = np.r_[1e-6, np.exp(logs)][self._group]
        gram = self._gram + np.diag(self._penalty.astype(np.float32))
        self._inverse = np.ascontiguousarray(inv(gram, assume_a="pos"))
        self._solved = self._design @ self._inverse
        leverage = self._weights * self._design.multiply(self._solved).sum(1)
        self._free = np.maximum(1 - leverage, 1e-3)

    def _loss(self, logs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the leave-one-out error, and its gradient in the log penalties."""
        self._penalise(logs)
        coefficients, errors = self.solve(targets)
        scaled = errors * (self._weights / self._free)[:, None]
        by_fit = np.vecdot(self._solved.T @ scaled, coefficients)
        by_leverage = (self._weights * np.vecdot(scaled, errors)) @ self._solved**2
        gradient = np.bincount(self._group, 2 * self._penalty * (by_fit - by_leverage))[1:]
        # In units that make L-BFGS's first step about one in the log penalties.
        unit = 100 / targets.size
        return unit * float(self._weights @ np.vecdot(errors, errors)), unit * gradient


class Audience:
    """Who rated each of some ``examples`` of a side, and the ``shares`` of those rows."""

    def __init__(self, side: Side, examples: np.ndarray, shares: np.ndarray) -> None:
        pairs = (side.other.index, side.index)
        rated = csr_array((np.ones(len(side.index)), pairs), (side.other.size, side.size))
        each = shares / np.maximum(side.counts[examples], 1)
        self._weights = csr_array(rated[:, examples] * each, dtype=np.float32)
        self._totals = self._weights.sum(1)

    def shift(self, design: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the row ``d`` that minimises ``sum_ij w_ij (design_i . (errors_j - d))^2``.

        The sum is over rated pairs. Over all pairs, ``d`` would be the mean error, which is zero.
        """
        missed = np.vecdot(design, self._weights @ errors)
        best = np.linalg.lstsq(design.T * self._totals @ design, design.T @ missed, 1e-6)[0]
        return best * self._weights.nnz / (self._weights.nnz + _PAIRS_A_COLUMN * len(best))
