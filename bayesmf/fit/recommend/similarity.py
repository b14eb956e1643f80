"""Items that appeal to the same users."""

from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.tables.table import show
from bayesmf.errors import DataError
from bayesmf.fit.choices.logit import LogitChoices
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.recommend.top import request, top
from bayesmf.fit.record import Record
from bayesmf.runtime import memory, options


def similar_items(record: Record, item: Any, n: int) -> pd.DataFrame:
    predictor, known = record.factor_model, record.train.items
    if predictor is not None and predictor.rank:
        directions, draws = _directions(predictor), predictor.draws
    elif isinstance(record.choices, LogitChoices):
        added = len(known) - len(record.choices.directions)  # these resemble nothing
        directions, draws = np.pad(record.choices.directions, ((0, added), (0, 0))), 1
    else:
        raise DataError(f"{record.model} has no item factors to compare. Fit a factor model.")
    asked, items = request(known, item, "item")
    if len(unknown := asked[items < 0]):
        raise DataError(
            f"The model has no item {show(unknown[0])}. Its ids look like {show(known[0])}."
        )
    options.whole("n", n)

    def scores_of(rows: slice) -> np.ndarray:
        scores = np.clip(directions[items[rows]] @ directions.T / draws, -1, 1)
        scores[np.arange(len(scores)), items[rows]] = -np.inf
        return scores

    picks = top(scores_of, (len(items), len(known)), n)
    return pd.DataFrame(
        {
            "item": asked[picks.row],
            "rank": picks.rank,
            "similar_item": known[picks.column],
            "similarity": picks.score.astype(float),
        }
    )


def _directions(predictor: FactorPredictor) -> np.ndarray:
    """Return a row an item, holding a unit vector for each draw.

    Two of those multiply to the correlation, over users, of the items' scores. Unlike the cosine
    of the factors, that depends only on what the model predicts.
    """
    users, items = predictor.values["user_factors"], predictor.values["item_factors"]
    memory.room_for(items.nbytes, "Comparing items", "Sample with fewer draws.")
    directions = np.empty((items.shape[1], predictor.draws, predictor.rank), items.dtype)
    for draw in range(predictor.draws):
        centred = users[draw] - users[draw].mean(0)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        rows = items[draw] @ (axes * np.sqrt(variances.clip(0)))
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        directions[:, draw] = rows / np.where(lengths > 0, lengths, 1)
    return directions.reshape(len(directions), -1)
