"""Reduce a fit to what serving needs: no ratings, fewer digits, and moments in place of draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bayesmf.choice.ease import EaseChoices
from bayesmf.choice.logit import LogitChoices
from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values, liking_threshold
from bayesmf.data.pairs import Pairs
from bayesmf.data.units import standardised
from bayesmf.errors import FitWarning, warn
from bayesmf.fit import estimates
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.predictors import (
    BLOCK_ENTRIES,
    BlendPredictor,
    CompactPredictor,
    NoRatings,
    Predictor,
)
from bayesmf.fit.record import Record
from bayesmf.fit.report import diagnose
from bayesmf.fit.similarity import directions_of, of_the_mean
from bayesmf.kernels import coarse, leading_directions
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.model import Model
from bayesmf.runtime.threads import blocks, one_blas_thread

WIDTH = 64
"""The least number of columns for the mean of the scores, and the number for similarities."""

VARIANCE_WIDTH, ANCHORS = 8, 128
"""The log of the scores' variance gets so many columns, found from so many users and items."""

FAR = 0.1
"""A share of the predictive sd. A mean that is off by so much raises the RMSE by 0.5%."""

_FEW, _FINE, _ROUGH = 100_000, 1 / 16, 1 / 4
"""Arrays of more entries are rounded by `coarse`: finely for scores, roughly for similarities."""

_PAIRS, _EXAMPLES, _ROUNDS = 4000, 2000, 5
_LEAST_VARIANCE = 1e-12

type Sides = dict[str, np.ndarray]


def compacted(record: Record) -> Record:
    rng = np.random.default_rng(0)
    small = replace(
        record,
        predictor=_smaller(record, record.predictor, rng),
        choices=record.choices and record.choices.rounded(),
        history=pd.DataFrame(),
        groups={},
        threshold=liking_threshold(record.train, None),
    )
    return _with_verdict(_stripped(small), record, rng) if small.compact else _stripped(small)


def _smaller(record: Record, predictor: Predictor, rng: np.random.Generator) -> Predictor:
    if isinstance(predictor, BlendPredictor):
        members = [_smaller(record, x, rng) for x in predictor.members]
        return BlendPredictor(predictor.posterior, members)
    if not isinstance(predictor, FactorPredictor):
        return predictor
    if predictor.draws > 1 and len(predictor.averages) >= len(predictor.score.others):
        return _of_draws(record, predictor, rng)
    # Moments cannot stand for a term of the user's own, so such a posterior keeps its draws.
    rows = {name: x for name, x in predictor.posterior.items() if x.ndim == 4 and x.size > _FEW}
    rounded = {name: x.copy(data=coarse(x.to_numpy(), _FINE)) for name, x in rows.items()}
    return predictor.with_posterior(predictor.posterior.assign(rounded))


def _of_draws(
    record: Record, predictor: FactorPredictor, rng: np.random.Generator
) -> CompactPredictor:
    model = predictor.model
    kept = Model(tuple(model.score.effects), model.likelihood)
    with one_blas_thread:
        arrays = _of_rows(record, predictor, rng) | _of_effects(predictor)
    for name in {*model.likelihood.start(), "cutpoints"} & predictor.values.keys():
        value = np.median(predictor.values[name], axis=0, keepdims=True)
        arrays[name] = ("one", f"{name}_entry")[: value.ndim], value
    group = kept.to_dataset().assign({x: (dims, np.float32(y)) for x, (dims, y) in arrays.items()})
    return CompactPredictor(kept, group)


def _of_rows(
    record: Record, predictor: FactorPredictor, rng: np.random.Generator
) -> dict[str, Any]:
    index = {side: np.arange(len(getattr(record.train, f"{side}s"))) for side in SIDES}
    users, items = of_the_mean(predictor, index, rng, least_width=WIDTH)
    items[:, -1] += np.mean(predictor.usual_occasion())
    padded = {side: np.append(index[side], -1) for side in SIDES}
    cold = {side: _with_a_stranger(predictor, side, padded[side]) for side in SIDES}
    log_variance = _log_variance_factors(record, predictor, index, rng)
    found = {
        "mean": _bordered(users, items, {x: cold[x][0] for x in SIDES}),
        "log_variance": _bordered(*log_variance, {x: cold[x][1] for x in SIDES}),
        "noise": {side: _noise(predictor, side, padded[side]) for side in SIDES},
        "direction": {side: _directions(record, predictor, side, rng) for side in SIDES},
    }
    if users.size + items.size > _FEW:
        for side in SIDES:  # the last three columns hold whole ratings, and need their digits
            found["mean"][side][:, :-3] = coarse(found["mean"][side][:, :-3], _FINE)
            found["direction"][side] = coarse(found["direction"][side], _ROUGH)
            found["log_variance"][side] = coarse(found["log_variance"][side][..., None], 2**-9)[
                ..., 0
            ]
    return {
        f"{side}_{name}": ((f"{side}_row", f"{side}_{name}_column"), rows)
        for name, sides in found.items()
        for side, rows in sides.items()
    }


def _with_a_stranger(predictor: FactorPredictor, side: str, index: np.ndarray) -> np.ndarray:
    """Return the mean and the log variance of these rows' scores with an unknown id."""
    found = np.empty((2, len(index)))
    for at in blocks(len(index), 256):
        ids = {side: index[at], OTHER[side]: np.full_like(index[at], -1)}
        pairs = Pairs(ids["user"], ids["item"])
        scores = predictor.scores(pairs, spread=False)
        variance = scores.var(0) + predictor.cold_variance(pairs).mean(0)
        found[:, at] = scores.mean(0), np.log(variance)
    return found


def _bordered(users: np.ndarray, items: np.ndarray, cold: Sides) -> Sides:
    """Add a row for the unknown id and two columns, so that its products are those in ``cold``."""
    users, items = (np.pad(x, ((0, 1), (0, 2))) for x in (users, items))
    users[:, -2], items[-1, -2] = cold["user"], 1
    items[:-1, -1], users[-1, -1] = cold["item"][:-1], 1
    return {"user": users, "item": items}


def _log_variance_factors(
    record: Record, predictor: FactorPredictor, index: Sides, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return factors of the log of the scores' variance, from some of its rows and columns.

    Half of those anchors are drawn by their ratings, so that both well and little known ones count.
    """
    anchors = {}
    for side, counts in ((side, record.counts(side)) for side in SIDES):
        often = rng.choice(index[side], ANCHORS // 2, p=counts / counts.sum())
        anchors[side] = np.union1d(often, rng.permutation(index[side])[: ANCHORS // 2])
    rows = _log_variance(predictor, anchors["user"], index["item"])
    items = np.linalg.svd(rows, full_matrices=False).Vh[:VARIANCE_WIDTH].T
    columns = _log_variance(predictor, index["user"], anchors["item"])
    return columns @ np.linalg.pinv(items[anchors["item"]]).T, items


def _log_variance(predictor: FactorPredictor, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    usual = np.broadcast_to(predictor.usual_occasion(), (predictor.draws, 1))
    mean, squares = np.zeros((2, len(users), len(items)))
    for seen, draw in enumerate(blocks(predictor.draws, 1), 1):  # Welford's method
        left, right = predictor.packed("user", users, draw), predictor.packed("item", items, draw)
        step = left[0] @ right[0].T + usual[draw] - mean
        mean += step / seen
        squares += step**2 * (1 - 1 / seen)
    return np.log(squares / predictor.draws + _LEAST_VARIANCE)


def _noise(predictor: FactorPredictor, side: str, index: np.ndarray) -> np.ndarray:
    """Return the mean and variance of each row's share of the log sd. Users carry the common sd."""
    has_common = side == "user" and predictor.likelihood.noise
    common = predictor.values["sigma"][:, None] if has_common else 1
    found = np.empty((len(index), 2))
    for at in blocks(len(index), BLOCK_ENTRIES // predictor.draws):
        logs = np.log(common / np.sqrt(predictor.noise_weight(side, index[at])))
        found[at] = np.c_[logs.mean(0), logs.var(0)]
    return found


def _directions(
    record: Record, predictor: FactorPredictor, side: str, rng: np.random.Generator
) -> np.ndarray:
    """Return short vectors whose products are nearest to the rows' similarities."""
    wide = directions_of(record, predictor, side)
    if wide is None:
        return np.zeros((len(record.counts(side)) + 1, 1))
    left, singular, _ = leading_directions(
        lambda x: wide @ x.astype(wide.dtype) / np.sqrt(float(predictor.draws)),
        lambda x: wide.T @ x.astype(wide.dtype) / np.sqrt(float(predictor.draws)),
        (wide.shape[0], wide.shape[1]),
        WIDTH,
        rng,
    )
    return np.pad(left * singular, ((0, 1), (0, 0)))


def _of_effects(predictor: FactorPredictor) -> dict[str, Any]:
    """Return each group's mean, and its variance around the average, which the rows carry."""
    arrays: dict[str, Any] = {}
    for effect in predictor.score.effects:
        usual, variance = predictor.averages[effect.name]
        index, found = np.r_[: effect.groups, -1], np.empty((effect.groups + 1, 2))
        for at in blocks(len(index), BLOCK_ENTRIES // predictor.draws):
            rows = predictor.rows(effect.name, index[at])
            found[at] = np.c_[rows.mean(0), (rows - usual).var(0)]
        found[-1, 1] += predictor.moments[effect.name][1].mean()
        arrays[f"{effect.name}_moments"] = (f"{effect.name}_row", "moment"), found
        arrays[f"{effect.name}_average"] = ("moment",), [usual.mean(), variance.mean()]
    return arrays


def _stripped(record: Record) -> Record:
    """Drop the ratings, and all else of the pairs that no part of the record reads."""
    train, choices = record.train, record.choices
    if not has_values(train):
        return record
    values = np.full(len(train), np.nan)
    if isinstance(choices, EaseChoices):  # it must know which pairs were not liked
        values[train.values < choices.threshold] = train.scale[0]
    train = replace(train, values=values)
    if record.compact:
        blank = {name: np.full(len(train), None, x.dtype) for name, x in train.context.items()}
        train = replace(train, context=blank, times=train.times if choices else None)
        if not (isinstance(choices, LogitChoices) and choices.encodings):
            train = replace(train, user_features=None, item_features=None)
    return replace(record, train=train)


def opened(record: Record) -> Record:
    """Return a record to fold users into. Moments take no part, until it is `closed`."""
    return replace(record, predictor=NoRatings()) if record.compact else record


def closed(before: Record, after: Record) -> Record:
    """Return the result of a fold-in, as compact as the record was ``before`` it."""
    if not before.is_compact or not has_values(before.train):
        return after
    # A fold-in takes a known user's dropped ratings for withheld pairs.
    then, now = (x.train._withheld_counts["user"] for x in (before, after))
    if np.any((now[: len(then)] != then) & (before.counts("user") > 0)):
        before.whole("Folding in a user who has ratings")
    if predictor := before.compact:
        after = replace(after, predictor=_with_users(before, predictor, after.train))
    return _stripped(after)


def _with_users(record: Record, old: CompactPredictor, train: Ratings) -> CompactPredictor:
    """Return the predictor with rows for those who have values in ``train``, or are new in it.

    A user's mean and direction have a Gaussian prior, like the rows of the users of random ratings.
    Their variance and noise are those of the users with the nearest numbers of ratings.
    """
    names = [f"user_{x}" for x in ("mean", "direction", "log_variance", "noise")]
    known, counts = len(record.train.users), record.counts("user")
    stranger = np.r_[:known, np.full(len(train.users) - known + 1, -1)]
    arrays = {name: old.arrays[name][stranger] for name in names}
    rows = {name: (old.group[name].dims, x) for name, x in arrays.items()}
    trial = CompactPredictor(old.model, old.group.drop_dims("user_row").assign(rows))
    arrays = trial.arrays  # which are filled in below
    some = np.random.default_rng(0).choice(known, _EXAMPLES, p=counts / counts.sum())
    examples = np.hstack([arrays[name][some] for name in names[:2]], dtype=float)
    centre, width = examples.mean(0), arrays["user_mean"].shape[1]
    root = np.linalg.qr((examples - centre) / np.sqrt(_EXAMPLES), mode="r")
    rated = np.flatnonzero(~np.isnan(train.values))
    everyone, values = Pairs.of(train, old.columns), standardised(train, record.units).values
    for user, own in pd.Series(rated).groupby(train.user_index[rated]):
        pairs = everyone[at := own.to_numpy()]
        alike = np.argsort(np.abs(counts - len(at)) + len(train) * (counts == 0), kind="stable")[
            :50
        ]
        for name in names[2:]:
            arrays[name][user] = arrays[name][alike].mean(0)
        design = old.arrays["item_mean"][pairs.items] @ root[:, :width].T
        position = np.zeros(len(root))
        for _ in range(_ROUNDS):  # Gauss-Newton, for likelihoods that are not linear
            arrays["user_mean"][user] = (centre + position @ root)[:width]
            slope, mean, sd = _linearised(trial, pairs)
            scaled = design * (slope / sd)[:, None]
            target = scaled.T @ ((values[at] - mean) / sd + scaled @ position)
            position = np.linalg.solve(scaled.T @ scaled + np.eye(len(root)), target)
        row = centre + position @ root
        arrays["user_mean"][user], arrays["user_direction"][user] = row[:width], row[width:]
    return trial


def _linearised(predictor: CompactPredictor, pairs: Pairs) -> tuple[np.ndarray, ...]:
    """Return the slope of each pair's expected rating in its score, that rating, and its sd."""
    predictive, (low, high) = predictor.predictive(pairs), ndtr([-1.0, 1.0])
    ends = predictor.credible(pairs, predictive, [low, high])
    rise = np.sign(predictive.expected[-1] - predictive.expected[0]) * (ends[1] - ends[0])
    return rise / (2 * np.sqrt(predictor._moments(pairs)[1])), predictive.mean(), predictive.sd()


def _with_verdict(small: Record, whole: Record, rng: np.random.Generator) -> Record:
    """Say in the message how near the predictions are, on pairs like those that are rated."""
    first, second = rng.integers(len(whole.train), size=(2, _PAIRS))
    pairs = replace(whole.training_pairs[first], items=whole.train.item_index[second])
    found, exact = (
        estimates.over_predictive(x, pairs, lambda p, _: {"mean": p.mean(), "sd": p.sd()})
        for x in (small, whole)
    )
    errors = {name: np.sqrt(np.mean((found[name] - exact[name]) ** 2)) for name in exact}
    nearness = (
        f"Compacted from {whole.predictor.draws:,} draws: typically, means differ from theirs by "
        f"{errors['mean']:.2g} and sds by {errors['sd']:.2g}."
    )
    if max(errors.values()) > FAR * (sd := np.sqrt(np.mean(exact["sd"] ** 2))):
        warn(
            f"{nearness} That is much for ratings whose sd is {sd:.2g}.",
            FitWarning,
            "Score both fits on held-out ratings before you serve this one.",
        )
    verdict = diagnose(whole)
    assert small.compact is not None
    small.compact.group.attrs["ok"] = int(verdict.ok)
    return replace(small, message=f"{verdict.message} {nearness}")
