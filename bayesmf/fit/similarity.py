"""Vectors for users and items: those whose products are scores, and those that compare rows."""

from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmf.choice.logit import LogitChoices
from bayesmf.choice.signals import unit_rows
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.effects import terms_of
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.predictors import BLOCK_ENTRIES
from bayesmf.fit.record import Record
from bayesmf.fit.top import Top, look_up_known, top
from bayesmf.kernels import leading_directions
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, one_blas_thread

DOUBT = 10.0
"""Where only pairs are compared, each row is taken to have so many more that match nothing."""

_NEGLIGIBLE = 0.01
"""Factor terms are not compared if their sd is below this share of the noise's."""

WIDER = 2
"""The mean of a posterior's matrices has a higher rank than any one. It gets so many times that."""

_SPARE_DIRECTIONS = 16
_PAIRS = 20_000
_TASTES: WeakKeyDictionary[Record, Any] = WeakKeyDictionary()


def similar(record: Record, side: str, wanted: Any, n: int) -> pd.DataFrame:
    known = getattr(record.train, f"{side}s")
    asked, index = look_up_known(record, wanted, side)
    options.whole("n", n)
    vectors = _comparable(record, side)

    def scores_of(rows: slice) -> np.ndarray:
        scores = np.clip(_products(vectors[index[rows]], vectors), -1, 1)
        scores[np.arange(len(scores)), index[rows]] = -np.inf
        return scores

    picks = top(scores_of, (len(index), len(known)), n)
    head = {side: asked[picks.row], "rank": picks.rank, f"similar_{side}": known[picks.column]}
    return pd.DataFrame(head | {"similarity": picks.score.astype(float)})


def _products(left: Any, right: Any) -> np.ndarray:
    return found.toarray() if sparse.issparse(found := left @ right.T) else found


def _comparable(record: Record, side: str) -> Any:
    """Return a dense or sparse vector for each row, whose products are the similarities."""
    if compact := record.compact:
        return compact.arrays[f"{side}_direction"][:-1]
    predictor = record.factor_model
    if predictor is not None and predictor.rank:
        if (directions := directions_of(record, predictor, side)) is not None:
            directions /= predictor.draws**0.5
            return directions
        if record.choices is None:
            shared = "users who rated them" if side == "item" else "items that they rated"
            warn(f"This fit has no factors, so {side}s are compared by the {shared}.", DataWarning)
    elif record.choices is None:
        raise DataError(f"{record.recipe} has no {side} factors to compare. Fit a factor model.")
    return _by_pairs(record, side)


def _by_pairs(record: Record, side: str) -> sparse.csr_array:
    if record.totals is not None:
        raise DataError("This fit has no factors to compare, and its ratings were on a cluster.")
    chosen = record.interactions.chosen[:-1]
    chosen = (chosen if side == "user" else chosen.T).tocsr()
    return chosen.multiply((chosen.sum(1) + DOUBT)[:, None] ** -0.5).tocsr()


def tastes_of(record: Record) -> Any:
    """Return the items' vectors by which lists are varied: from choices, or else from factors."""
    if record not in _TASTES:
        if isinstance(choices := record.choices and record.serving[0], LogitChoices):
            _TASTES[record] = unit_rows(choices.embedding * np.sqrt(choices.energy))
        elif record.compact or (record.factor_model and record.factor_model.rank):
            _TASTES[record] = _comparable(record, "item")
        else:
            _TASTES[record] = _by_pairs(record, "item")
    return _TASTES[record]


def varied(picks: Top, vectors: Any, items: np.ndarray, n: int, diversity: float) -> Top:
    """Keep ``n`` of each row's picks, by maximal marginal relevance.

    Each place goes to the greatest ``(1 - diversity) * merit - diversity * nearness``. Merit falls
    with the log of the rank, and nearness is the greatest similarity to an earlier place. Both run
    from 0 to 1 among the picks, so one setting suits any kind of score.
    """
    kept = []
    for start, stop in pairwise([*np.flatnonzero(picks.rank == 1), len(picks.rank)]):
        pool = vectors[items[picks.column[start:stop]]]
        similarity = _products(pool, pool)
        merit = -np.log(picks.rank[start:stop]) / np.log(max(stop - start, 2))
        order, nearness = [0], similarity[0]
        left = np.arange(1, stop - start)
        while len(left) and len(order) < n:
            near = nearness[left] / max(np.ptp(nearness[left]), 1e-9)
            order.append(left[best := np.argmax((1 - diversity) * merit[left] - diversity * near)])
            left, nearness = np.delete(left, best), np.maximum(nearness, similarity[order[-1]])
        kept += [start + x for x in order]
    return Top(picks.row[kept], picks.rank[picks.rank <= n], picks.column[kept], picks.score[kept])


def directions_of(record: Record, predictor: FactorPredictor, side: str) -> np.ndarray | None:
    """Return a vector for each row and draw, side by side, or None if the factors are negligible.

    Two of those multiply to the correlation, over the other side, of the rows' interactions,
    attenuated by their `reliability`. That depends only on the predictions, unlike a cosine.
    """
    own, other = (predictor.values[f"{x}_factors"] for x in (side, OTHER[side]))
    memory.room_for(own.nbytes, f"Comparing {side}s", "Sample with fewer draws.")
    directions = np.empty((own.shape[1], predictor.draws, predictor.rank), own.dtype)
    counts, noise = record.counts(side), _noise_variance(record, predictor)
    mean, ids = predictor.model.features(side), getattr(record.train, f"{side}s")
    features = mean.matrix(record.train._features(side), ids) if mean.encodings else None
    for draw in range(predictor.draws):
        centred = other[draw] - other[draw].mean(0)
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        whiten = axes * np.sqrt(variances.clip(0))
        rows = _centred(own[draw], counts) @ whiten  # what all share is the other side's effect
        lengths, of_features = np.linalg.norm(rows, axis=1), np.zeros_like(rows)
        if counts @ lengths**2 < _NEGLIGIBLE**2 * noise * counts.sum() and predictor.draws == 1:
            return None
        if features is not None:
            of_features = features @ (predictor.values[f"{side}_factors_features"][draw] @ whiten)
            of_features = _centred(of_features, counts)
        trust = np.sqrt(reliability(rows, of_features, counts, noise))
        directions[:, draw] = rows * (trust / np.where(lengths > 0, lengths, 1))[:, None]
    return directions.reshape(len(directions), -1)


def reliability(
    rows: np.ndarray, of_features: np.ndarray, counts: np.ndarray, noise: float
) -> np.ndarray:
    """Return the share of the variance of each row's scores that its features and ratings reveal.

    The other side is white here. So along an axis on which features leave the variance ``s``,
    ``n`` ratings leave ``1 / (1/s + n / noise)``.
    """
    shares, own = counts / counts.sum(), rows - of_features
    variances = np.linalg.eigvalsh(own.T * shares @ own).clip(0)
    unknown = np.sum(variances / (1 + np.outer(counts, variances) / noise), axis=1)
    whole = variances.sum() + shares @ np.sum(of_features**2, axis=1)
    return (1 - unknown / (whole or 1)).clip(0)


def _centred(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return rows - counts @ rows / counts.sum()


def _noise_variance(record: Record, predictor: FactorPredictor) -> float:
    """Return it in units of the score."""
    if record.error_sd:
        return (record.error_sd / predictor.likelihood.unit) ** 2
    return float(np.mean(predictor.likelihood.precision(predictor.values) ** -0.5) ** 2)


def vectors(record: Record) -> dict[str, pd.DataFrame]:
    ids = {side: getattr(record.train, f"{side}s").rename(side) for side in SIDES}
    if compact := record.compact:  # its last row and two columns are for unknown ids
        users, items = (compact.arrays[f"{x}_mean"][:-1, :-2].astype(float) for x in SIDES)
        likelihood, shift, error = compact.model.likelihood, 0.0, 0.0
    else:
        predictor = terms_of(record, "factors")
        users, items, error = _vectors_and_error(
            predictor, {x: np.arange(len(ids[x])) for x in SIDES}
        )
        likelihood, shift = predictor.likelihood, np.mean(predictor.usual_occasion())
    link = getattr(likelihood, "link", None)
    span, low = (link.span, link.low) if link and link.is_linear else (1.0, 0.0)
    each = np.arange(len(items))
    level = record.restored(np.full(len(items), low + span * shift), each)
    found = {
        "user": np.column_stack([span * users, np.ones(len(users))]),
        "item": np.column_stack([(items.T * record.spread(each)).T, level]),
    }
    tables = {x: pd.DataFrame(found[x], ids[x]).add_prefix("factor_") for x in SIDES}
    for table in tables.values():
        table.attrs["rmse"] = float(span * error * np.sqrt(np.mean(record.spread(each) ** 2)))
    return tables


def _vectors_and_error(
    predictor: FactorPredictor, index: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return both sides' vectors, and how far their products typically are from the scores."""
    rng = np.random.default_rng(0)
    if predictor.draws == 1:
        users, items = (predictor.packed(side, index[side])[0].astype(float) for side in SIDES)
    else:
        with one_blas_thread:
            users, items = of_the_mean(predictor, index, rng)
    some = [rng.integers(len(index[side]), size=_PAIRS) for side in SIDES]
    errors = np.vecdot(users[some[0]], items[some[1]])
    for draw in blocks(predictor.draws, 1):
        rows = (predictor.packed(side, x, draw)[0] for side, x in zip(SIDES, some, strict=True))
        errors -= np.vecdot(*rows) / predictor.draws
    return users, items, np.sqrt(np.mean(errors**2))


def of_the_mean(
    predictor: FactorPredictor,
    index: dict[str, np.ndarray],
    rng: np.random.Generator,
    least_width: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the truncated SVD of the mean of the scores. Factors themselves cannot be averaged.

    The last column holds the overall level for the items, and ones for the users.
    """
    shape = len(index["user"]), len(index["item"])
    runs = blocks(predictor.draws, BLOCK_ENTRIES // (max(shape) * (predictor.rank + 2)))

    def times(side: str, matrix: np.ndarray) -> np.ndarray:
        total = np.zeros((len(index[side]), matrix.shape[1]))
        for draws in runs:
            own, other = (
                np.hstack(list(predictor.packed(x, index[x], draws))) for x in (side, OTHER[side])
            )
            total += own @ (other.T @ matrix.astype(other.dtype))
        return total / predictor.draws

    # The overall level would swamp the rest in a Gram matrix, so it is taken out and put back.
    level = times("user", np.ones((shape[1], 1))).mean() / shape[1]
    width = max(WIDER * (predictor.rank + 2), least_width)
    left, singular, right = leading_directions(
        lambda x: times("user", x) - level * x.sum(0),
        lambda x: times("item", x) - level * x.sum(0),
        shape,
        width + _SPARE_DIRECTIONS,
        rng,
    )
    users, items = ((x * singular**0.5)[:, :width] for x in (left, right))
    return np.c_[users, np.ones(shape[0])], np.c_[items, np.full(shape[1], level)]
