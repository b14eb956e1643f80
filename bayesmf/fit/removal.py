"""Forget users or items, by fitting a record's model afresh to what is left.

Cutting their rows out would not do. Totals and associations would still count them, and the other
rows' distance from their optimum would give their ratings away. So would a warm start.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, ids, splits
from bayesmf.data.feedback import has_values
from bayesmf.data.training import check_varied
from bayesmf.errors import DataError
from bayesmf.fit import updating
from bayesmf.fit.recommend.top import known_request
from bayesmf.fit.record import Record
from bayesmf.model.blocks import SIDES, Side


def without(record: Record, users: Any, items: Any, options: dict[str, Any]) -> Record:
    if users is None and items is None:
        raise DataError("Give the users or the items to take out.")
    model = updating.model_of(record, "without those ids", as_asked=True)
    train, gone = replace(record.train), {}
    for side, given in zip(SIDES, (users, items), strict=True):
        known = getattr(train, f"{side}s")
        gone[side] = np.zeros(len(known), bool)
        gone[side][known_request(known, [] if given is None else given, side)[1]] = True
    return updating.learned(record, model, _rest(train, gone), _run_of(record, options), options)


def _run_of(record: Record, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a run as long as the record's. A cold start needs the whole warm-up."""
    if record.method == "nuts":
        return {"sampler": "nuts"}
    if updating.STATE not in record.groups or "draws" in options:
        return {}
    facts = record.groups[updating.STATE].attrs
    return {"draws": int(facts["draws"]), "thin": int(facts["thin"])}


def _rest(train: Ratings, gone: dict[str, np.ndarray]) -> Ratings:
    """Return the ratings as they would have been read, had these ids never been there."""
    rated = ~(gone["user"][train.user_index] | gone["item"][train.item_index])
    held = ~(gone["user"][train.withheld_user_index] | gone["item"][train.withheld_item_index])
    if not rated.any():
        raise DataError("That would leave the model with no ratings.")
    rest = replace(
        splits.take(train, np.flatnonzero(rated), compact=False),
        withheld_user_index=train.withheld_user_index[held],
        withheld_item_index=train.withheld_item_index[held],
    )
    changes: dict[str, Any] = {
        "context": {name: x for name, x in rest.context.items() if pd.notna(x).any()}
    }
    if has_values(train):
        check_varied(rest.values)
        if tuple(train.scale) == _ends(train):  # as it is when it was inferred
            changes["scale"] = _ends(rest)
    numbering: list[Any] = []
    for side in SIDES:
        before, after = Side(side, train), Side(side, rest)
        # An id that only their pairs made known goes too. One that never had a pair stays.
        idle = (before.history_counts == 0) & ~gone[side]
        if (table := train._features(side)) is not None:
            table = table[ids.locate(before.ids[gone[side]], table.index) < 0]
            table = table.dropna(axis=1, how="all")
            changes[f"{side}_features"] = table if len(table.columns) else None
            idle &= ids.locate(table.index, before.ids) < 0  # the fit adds these from the table
        stays = idle | (after.history_counts > 0)
        numbering += before.ids[stays], np.cumsum(stays, dtype=np.int32) - 1
    return splits.renumber(replace(rest, **changes), *numbering)


def _ends(ratings: Ratings) -> tuple[float, float]:
    return float(ratings.values.min()), float(ratings.values.max())
