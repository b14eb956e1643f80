"""Fold ratings in, and let items that the model was not trained on learn from them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data.pairs import Pairs
from bayesmf.data.tables.table import show
from bayesmf.errors import FitWarning, warn
from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.arrivals import arrivals
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries
from bayesmf.fit.fold_in.unrated import add_bare
from bayesmf.fit.fold_in.users import check_foldable, with_users
from bayesmf.fit.predict.estimates import over_predictive
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.folded import widened
from bayesmf.fit.record import Record

_SURPRISE = 4
"""The standard errors by which a new item's mean rating may differ from its mean prediction."""


def fold_in(
    record: Record, ratings: Any, withheld: Any, new_items: bool, rng: np.random.Generator
) -> Record:
    """Solve for any new items given the users, and then for the users given all items."""
    check_foldable(record)
    users, items, new = arrivals(record, ratings, withheld, new_items)
    if new_items:
        record = add_bare(record, "item", items[len(record.train.items) :], rng)
    if not new_items or record.factor_model is None or not len(rows := _untrained(record, new)):
        return with_users(record, users, new, rng)
    record = with_users(_with_items(record, users, new, rows, rng), users, new, rng)
    _warn_if_held_back(record, rows)
    return record


def _untrained(record: Record, new: Entries) -> np.ndarray:
    """Return the items that only a fold-in, now or earlier, has given ratings."""
    rated = np.flatnonzero(np.bincount(np.r_[new.items, record.train.item_index]))
    return rated[record.learned_item_counts()[rated] == 0]


def _with_items(
    record: Record, users: pd.Index, new: Entries, positions: np.ndarray, rng: np.random.Generator
) -> Record:
    """Return the record with new rows for these items, and its old ratings."""
    # New users are first placed by their other ratings. Those who have none say nothing here.
    train, fitted, untrained = record.train, record.factor_model, np.isin(new.items, positions)
    placing = new.take((new.users >= len(train.users)) & ~untrained)
    placed = with_users(record, users, placing, rng).factor_model
    assert fitted is not None
    assert placed is not None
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


def _warn_if_held_back(record: Record, positions: np.ndarray) -> None:
    """An item unlike any in training would widen the priors, which a fold-in holds fixed."""
    train = record.train
    if not len(theirs := Entries.of(train, positions, "item").ratings(train, train.users)):
        return
    pairs = Pairs.of(theirs, record.predictor.columns)
    found = over_predictive(record, pairs, lambda x, _: {"mean": x.mean(), "var": x.sd() ** 2})
    each = pd.DataFrame(found | {"rating": theirs.values}).groupby(pairs.items)
    item = each.mean()
    surprise = (item["rating"] - item["mean"]).abs() / np.sqrt(item["var"] / each.size())
    if count := (surprise > _SURPRISE).sum():
        worst = item.loc[at := surprise.idxmax()]
        warn(
            f"The model's priors keep {count:,} of the new items far from their ratings. "
            f"{show(train.items[at])} averages {worst['rating']:.3g}, and is predicted at "
            f"{worst['mean']:.3g}.",
            FitWarning,
            "Update the fit, so that the priors learn from them too.",
        )
