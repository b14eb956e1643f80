"""Take users or items out of a record, with all that is held about them."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.data import Ratings, ids, splits
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.predictors.base import Predictor
from bayesmf.fit.recommend.top import known_request
from bayesmf.fit.record import Record
from bayesmf.model.blocks import SIDES
from bayesmf.model.description import Description
from bayesmf.model.score import Score
from bayesmf.model.terms.time import Periods
from bayesmf.runtime import memory

type Masks = dict[str, np.ndarray]
"""Which members of each dimension stay."""


def without(record: Record, users: Any, items: Any) -> Record:
    if users is None and items is None:
        raise DataError("Give the users or the items to take out.")
    train, kept = record.train, {}
    for side, gone in zip(SIDES, (users, items), strict=True):
        known = getattr(train, f"{side}s")
        kept[side] = np.ones(len(known), bool)
        kept[side][known_request(known, [] if gone is None else gone, side)[1]] = False
    kept["obs"] = kept["user"][train.user_index] & kept["item"][train.item_index]
    if not kept["obs"].any():
        raise DataError("That would leave the model with no ratings.")
    _warn_if_sharded(record, kept)
    groups, train = record.predictor.groups(), _ratings(train, kept)
    memory.room_for(
        sum(x.nbytes for x in groups.values()), "A copy of the fit", "Free some memory."
    )
    tree = xr.DataTree.from_dict(_sliced(groups, kept))
    tree.attrs["predictor"] = record.predictor.kind
    return replace(
        record,
        predictor=Predictor.of(tree, train),
        train=train,
        choices=record.choices and record.choices.among(kept["item"]),
        fitted_item_counts=record.learned_item_counts()[kept["item"]],
        totals=record.totals and {side: record.counts(side)[kept[side]] for side in SIDES},
        sharded=None,
        groups={name: x for name, x in record.groups.items() if name == "sample_stats"},
    )


def _warn_if_sharded(record: Record, kept: Masks) -> None:
    """The cluster still holds what is taken out, so the smaller fit must not reach it."""
    if not len(record.absent(np.flatnonzero(kept["user"]))):
        return
    if not kept["item"].all():
        warn(
            "This fit's ratings were on a cluster, so it cannot tell who rated those items. Their "
            "counts stay as they were, and a fold-in will find their ratings too few.",
            DataWarning,
            "To keep the items off lists instead, give the others as {candidates}.",
        )
    if record.sharded is not None and record.sharded.is_reachable:
        warn(
            "The smaller fit does not reach the cluster's ratings, as if it had been saved and "
            "loaded. Its lists need each user's ratings to be folded in.",
            DataWarning,
        )


def _ratings(train: Ratings, kept: Masks) -> Ratings:
    held = kept["user"][train.withheld_user_index] & kept["item"][train.withheld_item_index]
    changes: dict[str, Any] = {}
    for side in SIDES:
        changes[f"withheld_{side}_index"] = getattr(train, f"withheld_{side}_index")[held]
        if (table := train._features(side)) is not None:
            gone = getattr(train, f"{side}s")[~kept[side]]
            changes[f"{side}_features"] = table[ids.locate(gone, table.index) < 0]
    train = replace(splits.take(train, np.flatnonzero(kept["obs"]), compact=False), **changes)
    users, items = (_positions(kept[side]) for side in SIDES)
    return splits.renumber(
        train, train.users[kept["user"]], users, train.items[kept["item"]], items
    )


def _sliced(groups: dict[str, xr.Dataset], kept: Masks) -> dict[str, xr.Dataset]:
    """Return a predictor's groups with only the kept rows, and only those rows' periods."""
    new = {name: x.isel(kept, missing_dims="ignore") for name, x in groups.items()}
    for name in (name for name in groups if name.endswith("population")):
        description, posterior = (
            Description.from_dataset(new[name]),
            name.replace("population", "posterior"),
        )
        terms = list(description.score.terms)
        for k, term in enumerate(terms):
            if isinstance(term, Periods) and term.side is not None:
                stays = kept[term.side][term.rows]
                terms[k] = term.among(stays, _positions(kept[term.side]))
                dim = f"{term.name}_group"
                new[posterior] = (
                    new[posterior].isel({dim: stays}).assign_coords({dim: np.arange(stays.sum())})
                )
        written = replace(description, score=Score(tuple(terms))).to_dataset()
        rest = new[name].drop_vars(list(written.coords), errors="ignore")
        new[name] = rest.assign_coords(written.coords).assign_attrs(written.attrs)
    return new


def _positions(stays: np.ndarray) -> np.ndarray:
    return np.cumsum(stays, dtype=np.int32) - 1
