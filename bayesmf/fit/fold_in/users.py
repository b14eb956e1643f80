"""Add ratings to a record, and solve again for the users who gave them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_new_ratings, as_pairs, ids
from bayesmf.data.feedback import as_new_pairs, has_values
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries, merged, times_of
from bayesmf.fit.predictors.base import Predictor
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.folded import FoldedPredictor
from bayesmf.fit.predictors.impersonal import IMPERSONAL
from bayesmf.fit.record import Record
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import share_out

_DIMS_OF_THE_RATINGS = {"user", "obs", "pair", "withheld"}


def fold_in(record: Record, ratings: Any, withheld: Any, seed: int | None) -> Record:
    if isinstance(record.predictor, IMPERSONAL):
        return _with_histories(record, ratings, withheld)
    predictor, train = record.factor_model, record.train
    if predictor is None or "user_factors" not in predictor.populations:
        raise DataError(
            f"{record.model} has no prior over users' factors, which a fold-in needs. "
            "Fit it again on all the ratings, or use a factor model."
        )
    if "extra_score" in predictor.columns:
        raise DataError(
            "This fit has an extra_score that only PyMC can work out, and a fold-in would leave it "
            "out. Build and sample the model again on all the ratings."
        )
    new = _new_pairs(record, ratings, withheld)
    if new.empty:
        return replace(record)
    users = ids.extend(train.users, new["user"])
    new["user"] = ids.locate(users, new["user"])
    positions = np.unique(new["user"])
    returning = positions[positions < len(train.users)]
    size = 24 * len(positions) * predictor.draws * (predictor.rank + 2)
    if record.totals is not None:  # their earlier ratings are fetched, and copied a few times
        size += 100 * record.counts("user")[record.absent(positions)].sum()
    memory.room_for(size, f"Folding in {len(positions):,} users", "Fold in fewer at a time.")
    parts = record.request(positions)
    fetched = [
        Entries._make((*x, np.zeros(len(x.values)))) for x in (y.result() for y in parts or [])
    ]
    old = Entries.of(train, returning).then(*fetched)
    theirs = Entries(*(new[name].to_numpy() for name in new)).then(old).ratings(train, users)
    before, after = Histories(predictor, old.ratings(train, users)), Histories(predictor, theirs)
    if parts is None:
        _check_whole(record, after, returning)
        returning = np.setdiff1d(returning, record.absent(positions))
    root, known = int(options.generator(seed).integers(1 << 62)), set(returning.tolist())

    def solve(user: int) -> dict[str, np.ndarray]:
        if record.is_posterior:  # a user's draws do not depend on who else is folded in
            return solving.draws(after, user, np.random.default_rng([root, user]))
        return solving.optimum(after, user, before if user in known else None)

    solved = share_out(solve, positions.tolist())
    rows = {name: np.stack([each[name] for each in solved], axis=1) for name in solved[0]}
    train = merged(train, positions[positions < len(train.users)], theirs)
    folded = FoldedPredictor(predictor, users, positions, rows)
    return replace(_with_train(record, train), predictor=folded)


def _with_train(record: Record, train: Ratings) -> Record:
    # What was worked out for the old ratings, such as a log-likelihood, is out of date.
    groups = {
        name: group
        for name, group in record.groups.items()
        if _DIMS_OF_THE_RATINGS.isdisjoint(group.dims)
    }
    return replace(record, train=train, groups=groups)


def _with_histories(record: Record, ratings: Any, withheld: Any) -> Record:
    """Add the pairs to the training ratings, which is all that a model of choices needs."""
    train, new = record.train, _new_pairs(record, ratings, withheld)
    if new.empty:
        return replace(record)
    users = ids.extend(train.users, new["user"])
    new["user"] = ids.locate(users, new["user"])
    returning = np.unique(new["user"][new["user"] < len(train.users)])
    theirs = Entries(*(new[name].to_numpy() for name in new)).then(Entries.of(train, returning))
    return _with_train(record, merged(train, returning, theirs.ratings(train, users)))


def _new_pairs(record: Record, ratings: Any, withheld: Any) -> pd.DataFrame:
    """Return a user's id, a known item's position, a rating that is NaN if withheld, and a time."""
    if ratings is None and withheld is None:
        raise DataError("Give ratings to fold in, or withheld pairs, or both.")
    train, parts, times = record.train, [], np.empty(0)
    if ratings is not None:
        ratings = as_new_ratings(ratings) if has_values(train) else as_new_pairs(ratings)
        _check_values(ratings.values, train.scale, record.factor_model)
        users, items = (
            ratings.users[np.r_[ratings.user_index, ratings.withheld_user_index]],
            ratings.items[np.r_[ratings.item_index, ratings.withheld_item_index]],
        )
        values = np.r_[ratings.values, np.full(len(users) - len(ratings), np.nan)]
        parts.append(pd.DataFrame({"user": users, "item": items, "rating": values}))
        times = _times(train, record.predictor, ratings)
    if withheld is not None:
        parts.append(as_pairs(withheld).assign(rating=np.nan))
    # As objects, since pandas would round a long integer that is joined to floats.
    new = (
        parts[0]
        if len(parts) == 1
        else pd.concat([part.astype({"user": object, "item": object}) for part in parts])
    )
    items = ids.locate(train.items, new["item"])
    if (unknown := items < 0).any():
        warn(
            f"{unknown.sum():,} of the {len(new):,} pairs were left out, since the model does not "
            f"know their items, such as {show(new['item'][unknown].iloc[0])}. A user with no other "
            "pair stays unknown. Only a refit adds items.",
            DataWarning,
        )
    # A withheld pair's time is not kept, so any will do.
    times = np.resize(times if len(times) else times_of(train, np.zeros(1, int)), len(new))
    return new.assign(item=items, time=times)[~unknown]


def _times(train: Ratings, predictor: Predictor, ratings: Ratings) -> np.ndarray:
    """Return the ratings' times or, if they have none like those of ``train``, its latest."""
    if train.times is None:
        return np.zeros(len(ratings))
    if ratings.times is not None and (ratings.times.dtype.kind == "M") == (
        train.times.dtype.kind == "M"
    ):
        return ratings.times
    if "time" in predictor.columns:
        raise DataError("This model needs each rating's time, written like its training ratings'.")
    return np.full(len(ratings), train.times.max())


def _check_values(
    values: np.ndarray, scale: tuple[float, float], predictor: FactorPredictor | None
) -> None:
    if len(outside := values[(values < scale[0]) | (values > scale[1])]):
        raise DataError(
            f"The rating {outside[0]:.15g} is outside the model's scale, {scale[0]:.15g} to "
            f"{scale[1]:.15g}.",
            "Correct it, or refit with {scale:(low, high)} wide enough for it.",
        )
    levels = None if predictor is None else predictor.likelihood.support
    if levels is not None and len(between := values[~np.isin(values, levels)]):
        raise DataError(
            f"The rating {between[0]:g} is not one of this ordinal model's levels: "
            f"{', '.join(f'{level:g}' for level in levels)}."
        )


def _check_whole(record: Record, histories: Histories, users: np.ndarray) -> None:
    """Away from the cluster, all that is known of a user's earlier ratings is their number."""
    totals = record.counts("user")
    for user in users:
        if histories.side.counts[user] < totals[user]:
            raise DataError(
                f"The user {show(record.train.users[user])} had {totals[user]:,} training ratings, "
                "on a cluster that this fit no longer reaches. Give them all, with the new ones."
            )
    warn(
        "This fit no longer reaches the cluster that held its training ratings, so the ratings "
        "that you give for a known user are taken to include all of their earlier ones.",
        DataWarning,
    )
