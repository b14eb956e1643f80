"""Reduce a posterior to the moments that serving needs, and measure what that costs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.choice.logit import LogitChoices
from bayesmf.choice.signals import quality_in
from bayesmf.data import Ratings
from bayesmf.data.feedback import liking_threshold
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, FitWarning, warn
from bayesmf.fit import estimates
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.predictors import BLOCK_ENTRIES, CompactPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.report import diagnose
from bayesmf.fit.similarity import directions_of, of_the_mean
from bayesmf.kernels import leading_directions
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.model import Model
from bayesmf.runtime.threads import blocks, one_blas_thread

WIDTH = 64
"""The least number of columns for the mean of the scores, and the number for similarities."""

VARIANCE_WIDTH, ANCHORS = 8, 128
"""The log of the scores' variance gets so many columns, found from so many users and items."""

FAR = 0.1
"""A share of the predictive sd. A mean that is off by so much raises the RMSE by 0.5%."""

_PAIRS = 4000
_LEAST_VARIANCE = 1e-12

type Sides = dict[str, np.ndarray]


def compacted(record: Record) -> Record:
    predictor = record.factor_model
    if predictor is None or predictor.draws == 1:
        raise DataError("Only a posterior has draws to drop. Serve this fit as it is.")
    if len(predictor.averages) < len(predictor.score.others):
        raise DataError("This fit has a term of your own, which a compact fit cannot predict from.")
    rng, model = np.random.default_rng(0), predictor.model
    kept = Model(tuple(model.score.effects), model.likelihood)
    with one_blas_thread:
        arrays = _of_rows(record, predictor, rng) | _of_effects(predictor)
    for name in {*model.likelihood.start(), "cutpoints"} & predictor.values.keys():
        value = np.median(predictor.values[name], axis=0, keepdims=True)
        arrays[name] = ("one", f"{name}_entry")[: value.ndim], value
    group = kept.to_dataset().assign({x: (dims, np.float32(y)) for x, (dims, y) in arrays.items()})
    small = replace(
        record,
        predictor=CompactPredictor(kept, group),
        train=_stripped(record.train, for_choices=record.choices is not None),
        history=pd.DataFrame(),
        groups={},
        threshold=liking_threshold(record.train, None),
    )
    if isinstance(choices := record.choices, LogitChoices) and choices.unit:
        # The mean of an item's real ratings would give them away, where it has few.
        quality = quality_in(small.as_predicted(), choices.unit)[: len(choices.quality)]
        small = replace(small, choices=replace(choices, quality=quality))
    return _with_verdict(small, record, rng)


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
    assert wide is not None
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


def _stripped(train: Ratings, *, for_choices: bool) -> Ratings:
    """Return the pairs, which lists leave out. A model of choices reads their times too."""
    blank = {name: np.full(len(train), None, x.dtype) for name, x in train.context.items()}
    train = replace(train, context=blank, user_features=None, item_features=None)
    times = train.times if for_choices else None
    return replace(train, values=np.full(len(train), np.nan), times=times)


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
