"""A vector for each user and item, whose dot products are the scores."""

import numpy as np
import pandas as pd

from bayesmf.fit.predictors.base import BLOCK_ENTRIES
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.report.effects import terms_of
from bayesmf.model.blocks import FACING, SIDES
from bayesmf.ops.subspace import leading_directions
from bayesmf.runtime.threads import blocks, one_blas_thread

WIDER = 2
"""The mean of a posterior's matrices has a higher rank than any one. It gets so many times that."""

_SPARE_DIRECTIONS = 16
_PAIRS = 20_000


def vectors(record: Record) -> dict[str, pd.DataFrame]:
    ids = {side: getattr(record.train, f"{side}s").rename(side) for side in SIDES}
    if compact := record.compact:  # its last row and two columns are for unknown ids
        users, items = (compact.arrays[f"{x}_mean"][:-1, :-2].astype(float) for x in SIDES)
        link, shift, miss = compact.description.link, 0.0, 0.0
    else:
        predictor = terms_of(record, "factors")
        users, items, miss = _measured(predictor, {x: np.arange(len(ids[x])) for x in SIDES})
        link, shift = predictor.link, np.mean(predictor.usual_occasion())
    span, low = (link.span, link.low) if link.is_linear else (1.0, 0.0)
    found = {
        "user": np.column_stack([span * users, np.ones(len(users))]),
        "item": np.column_stack([items, np.full(len(items), low + span * shift)]),
    }
    tables = {x: pd.DataFrame(found[x], ids[x]).add_prefix("factor_") for x in SIDES}
    for table in tables.values():
        table.attrs["rmse"] = float(span * miss)
    return tables


def _measured(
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
    misses = np.vecdot(users[some[0]], items[some[1]])
    for draw in blocks(predictor.draws, 1):
        rows = (predictor.packed(side, x, draw)[0] for side, x in zip(SIDES, some, strict=True))
        misses -= np.vecdot(*rows) / predictor.draws
    return users, items, np.sqrt(np.mean(misses**2))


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
            own, facing = (
                np.hstack(list(predictor.packed(x, index[x], draws))) for x in (side, FACING[side])
            )
            total += own @ (facing.T @ matrix.astype(facing.dtype))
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
