"""Fold ratings in, and let items that the model was not trained on learn from them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.arrivals import arrivals
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries
from bayesmf.fit.fold_in.unrated import add_bare
from bayesmf.fit.fold_in.users import check_foldable, with_users
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.folded import widened
from bayesmf.fit.record import Record


def fold_in(
    record: Record, ratings: Any, withheld: Any, new_items: bool, rng: np.random.Generator
) -> Record:
    """Solve for any new items given the users, and then for the users given all items."""
    check_foldable(record)
    users, items, new = arrivals(record, ratings, withheld, new_items)
    if new_items:
        record = add_bare(record, "item", items[len(record.train.items) :], rng)
        untrained = record.learned_item_counts()[new.items] == 0
        if record.factor_model is not None and untrained.any():
            record = _with_items(record, users, new, untrained, rng)
    return with_users(record, users, new, rng)


def _with_items(
    record: Record, users: pd.Index, new: Entries, untrained: np.ndarray, rng: np.random.Generator
) -> Record:
    """Return the record with new rows for the ``untrained`` entries' items, and its old ratings."""
    # New users are first placed by their other ratings. Those who have none say nothing here.
    train, fitted = record.train, record.factor_model
    placing = new.take((new.users >= len(train.users)) & ~untrained)
    placed = with_users(record, users, placing, rng).factor_model
    assert fitted is not None
    assert placed is not None
    positions = np.unique(new.items[untrained])
    entries = new.take(untrained).then(Entries.of(train, positions, "item"))
    entries = entries.take(np.argsort(entries.items, kind="stable"))
    entries = entries.take(
        (entries.users < len(train.users)) | np.isin(entries.users, placing.users)
    )
    whole = FactorPredictor(placed.posterior, placed.population)  # with all users' history weights
    histories = Histories(whole, entries.ratings(train, users), "item")
    rows = solving.solved(histories, positions, rng if record.is_posterior else None)
    posterior = widened(fitted.posterior, "item", train.items, positions, rows)
    return replace(record, predictor=FactorPredictor(posterior, fitted.population))
