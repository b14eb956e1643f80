"""Add ratings to a record, and solve again for the users who gave them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_new_ratings, as_pairs, ids
from bayesmf.data.distributed.parts import joined
from bayesmf.data.tables.checks import pair_keys
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fold_in.row import solve_user
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.predictors.folded import FoldedPredictor
from bayesmf.fit.record import Record
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import share_out

_DIMS_OF_THE_RATINGS = {"user", "obs", "pair", "withheld"}


def fold_in(record: Record, ratings: Any, withheld: Any, seed: int | None) -> Record:
    predictor = record.predictor
    if not isinstance(predictor, FactorPredictor) or "user_factors" not in predictor.populations:
        raise DataError(
            f"{record.model} has no prior over users' factors, which a fold-in needs. "
            "Fit it again on all the ratings, or use a factor model."
        )
    new = _new_pairs(record.train, predictor, ratings, withheld)
    if new.empty:
        return replace(record)
    users = ids.extend(record.train.users, new["user"])
    new["user"] = ids.locate(users, new["user"])
    positions = np.unique(new["user"])
    size = 24 * len(positions) * predictor.draws * (predictor.rank + 2)
    if record.totals is not None:  # their earlier ratings are fetched, and copied a few times
        size += 100 * record.counts("user")[record.absent(positions)].sum()
    memory.room_for(size, f"Folding in {len(positions):,} users", "Fold in fewer at a time.")
    if parts := record.request(positions):
        earlier = dict(zip(new.columns, joined(part.result() for part in parts), strict=True))
        new = pd.concat([new, pd.DataFrame(earlier)])
    train, histories = _merge(record.train, users, positions, new)
    if parts is None:
        _check_whole(record, histories)
    root = int(options.generator(seed).integers(1 << 62))

    def solve(task: tuple[int, np.ndarray, np.ndarray]) -> dict[str, np.ndarray]:
        user, items, values = task
        # A user's draws do not depend on who else is folded in.
        rng = np.random.default_rng([root, user]) if record.is_posterior else None
        return solve_user(predictor, items, values, rng)

    solved = share_out(solve, histories)
    rows = {name: np.stack([each[name] for each in solved], axis=1) for name in solved[0]}
    # What was worked out for the old ratings, such as a log-likelihood, is out of date.
    groups = {
        name: group
        for name, group in record.groups.items()
        if _DIMS_OF_THE_RATINGS.isdisjoint(group.dims)
    }
    folded = FoldedPredictor(predictor, users, positions, rows)
    return replace(record, predictor=folded, train=train, groups=groups)


def _new_pairs(
    train: Ratings, predictor: FactorPredictor, ratings: Any, withheld: Any
) -> pd.DataFrame:
    """Return a user's id, a known item's position and a rating, which is NaN if withheld."""
    if ratings is None and withheld is None:
        raise DataError("Give ratings to fold in, or withheld pairs, or both.")
    parts = []
    if ratings is not None:
        ratings = as_new_ratings(ratings)
        _check_values(ratings.values, train.scale, predictor)
        users, items = (
            ratings.users[np.r_[ratings.user_index, ratings.withheld_user_index]],
            ratings.items[np.r_[ratings.item_index, ratings.withheld_item_index]],
        )
        values = np.r_[ratings.values, np.full(len(users) - len(ratings), np.nan)]
        parts.append(pd.DataFrame({"user": users, "item": items, "rating": values}))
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
    return new.assign(item=items)[~unknown]


def _check_values(
    values: np.ndarray, scale: tuple[float, float], predictor: FactorPredictor
) -> None:
    if len(outside := values[(values < scale[0]) | (values > scale[1])]):
        raise DataError(
            f"The rating {outside[0]:.15g} is outside the model's scale, {scale[0]:.15g} to "
            f"{scale[1]:.15g}.",
            "Correct it, or refit with {scale:(low, high)} wide enough for it.",
        )
    if predictor.shared("cutpoints") is not None:
        levels = predictor.population.attrs["levels"]
        if len(between := values[~np.isin(values, levels)]):
            raise DataError(
                f"The rating {between[0]:g} is not one of this ordinal model's levels: "
                f"{', '.join(f'{level:g}' for level in levels)}."
            )


def _check_whole(record: Record, histories: list[tuple[int, np.ndarray, np.ndarray]]) -> None:
    """Away from the cluster, all that is known of a user's earlier ratings is their number."""
    totals = record.counts("user")
    for user, _, values in histories:
        if user < len(totals) and np.isfinite(values).sum() < totals[user]:
            raise DataError(
                f"The user {show(record.train.users[user])} had {totals[user]:,} training ratings, "
                "on a cluster that this fit no longer reaches. Give them all, with the new ones."
            )
    warn(
        "This fit no longer reaches the cluster that held its training ratings, so the ratings "
        "that you give for a known user are taken to include all of their earlier ones.",
        DataWarning,
    )


def _merge(
    train: Ratings, users: pd.Index, positions: np.ndarray, new: pd.DataFrame
) -> tuple[Ratings, list[tuple[int, np.ndarray, np.ndarray]]]:
    """Return all the ratings, and the items and values of each user at ``positions``.

    New users come last and nothing is sorted again, so the cost is one copy of the ratings.
    """
    returning = positions[positions < len(train.users)]
    mine = np.flatnonzero(np.isin(train.user_index, returning))
    held = np.isin(train.withheld_user_index, returning)
    who = np.r_[new["user"], train.user_index[mine], train.withheld_user_index[held]]
    what = np.r_[new["item"], train.item_index[mine], train.withheld_item_index[held]]
    values = np.r_[new["rating"], train.values[mine], np.full(held.sum(), np.nan)]
    # For each pair, a rating beats a withheld one, and then the new beats the old.
    order = np.argsort(np.isnan(values), kind="stable")
    keep = order[np.unique(pair_keys(who, what)[order], return_index=True)[1]]
    who, what, values = who[keep], what[keep], values[keep]
    rated = ~np.isnan(values)

    def renewed(old: np.ndarray, added: np.ndarray) -> np.ndarray:
        return np.concatenate([np.delete(old, mine) if len(mine) else old, added[rated]])

    merged = Ratings(
        users=users,
        items=train.items,
        user_index=renewed(train.user_index, who),
        item_index=renewed(train.item_index, what),
        values=renewed(train.values, values),
        scale=train.scale,
        withheld_user_index=np.r_[train.withheld_user_index[~held], who[~rated]],
        withheld_item_index=np.r_[train.withheld_item_index[~held], what[~rated]],
    )
    starts = np.searchsorted(who, positions[1:])
    each = positions.tolist(), np.split(what, starts), np.split(values, starts)
    return merged, list(zip(*each, strict=True))
