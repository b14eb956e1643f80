"""Fold ratings into a fit: check them against it, and solve again for their users and items."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings, as_new_ratings, as_pairs, features, ids
from bayesmf.data.feedback import as_new_pairs, has_values
from bayesmf.data.levels import in_words
from bayesmf.data.pairs import Pairs, pair_table, weights_in
from bayesmf.data.units import standardised
from bayesmf.errors import DataError, DataWarning, FitWarning, show, warn
from bayesmf.fit.entries import Entries, at_hand, merged, with_entries
from bayesmf.fit.estimates import over_predictive
from bayesmf.fit.factors import FactorPredictor, FoldedPredictor, widened
from bayesmf.fit.newcomers import add_rows
from bayesmf.fit.predictors import IMPERSONAL
from bayesmf.fit.record import Record
from bayesmf.fit.rows import Histories, solved
from bayesmf.model.context import numbers
from bayesmf.model.model import Model
from bayesmf.runtime import memory

_DIMS_OF_THE_RATINGS = {"user", "obs", "pair", "withheld"}

_STRANGERS = 10
"""So many pairs are unlikely all to be by new users of new items."""

_SURPRISE = 4
"""The standard errors by which a new item's mean rating may differ from its mean prediction."""


def fold_in(
    record: Record, ratings: Any, withheld: Any, new_items: bool, rng: np.random.Generator
) -> Record:
    """Solve for any new items given the users, and then for the users given all items."""
    _check_foldable(record)
    users, items, new = new_entries(record, ratings, withheld, new_items)
    if new_items:
        record = add_rows(record, "item", pd.DataFrame(index=items[len(record.train.items) :]), rng)
    if (predictor := record.factor_model) is None:  # a model of choices needs only the pairs
        return _with_train(record, with_entries(record.train, users, new))
    if not new_items or not len(rows := _untrained(record, new)):
        return _with_users(record, predictor, users, new, rng)
    if record.units is not None:
        units = record.units.learned_from(with_entries(record.train, users, new), rows)
        record = replace(record, units=units)
    predictor = _with_items(record, predictor, users, new, rows, rng)
    record = _with_users(replace(record, predictor=predictor), predictor, users, new, rng)
    _warn_if_held_back(record, rows)
    return record


def _check_foldable(record: Record) -> None:
    """Refuse a fit that cannot take more ratings."""
    if isinstance(record.predictor, IMPERSONAL):
        return
    if (predictor := record.factor_model) is None or "user_factors" not in predictor.new_rows:
        raise DataError(
            f"{record.recipe} has no prior over users' factors, which a fold-in needs. "
            "Fit it again on all the ratings, or use a factor model."
        )
    if "extra_score" in predictor.columns:
        raise DataError(
            "This fit has an extra_score that only PyMC can work out, and a fold-in would leave it "
            "out. Build and sample the model again on all the ratings."
        )


def _with_users(
    record: Record, fitted: FactorPredictor, users: pd.Index, new: Entries, rng: np.random.Generator
) -> Record:
    """Add entries by ``users``, who are the fit's and then any new ones, and solve for those."""
    if not len(positions := np.unique(new.users)):
        return replace(record)
    train, returning = record.train, positions[positions < len(record.train.users)]
    size = 24 * len(positions) * fitted.draws * (fitted.rank + 2)
    if len(absent := record.absent(returning)):  # their ratings are fetched, and copied a few times
        size += 100 * record.counts("user")[absent].sum()
    memory.room_for(size, f"Folding in {len(positions):,} users", "Fold in fewer at a time.")
    own = at_hand(record, returning, required=False)
    old = Entries.of(own.train, returning).in_order()
    theirs = new.over(old).ratings(train, users)
    before, after = (
        Histories(fitted, standardised(x, record.units))
        for x in (old.ratings(train, users), theirs)
    )
    if len(lost := own.absent(returning)):
        _check_whole(record, after, returning)
    known = set(returning.tolist()) - set(lost.tolist())
    rows = solved(after, positions, rng if record.is_posterior else None, before, known)
    folded = FoldedPredictor(fitted, users, positions, rows)
    return _with_train(record, merged(train, returning, theirs), predictor=folded)


def _with_train(record: Record, train: Ratings, **changes: Any) -> Record:
    # What was worked out for the old ratings, such as a log-likelihood, is out of date.
    groups = {
        name: group
        for name, group in record.groups.items()
        if _DIMS_OF_THE_RATINGS.isdisjoint(group.dims)
    }
    counts = record.learned_item_counts()
    return replace(record, train=train, groups=groups, fitted_item_counts=counts, **changes)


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
        "If they had withheld pairs, give those again too, with {withheld}.",
    )


def _untrained(record: Record, new: Entries) -> np.ndarray:
    """Return the items that only a fold-in, now or earlier, has given ratings."""
    rated = np.flatnonzero(np.bincount(np.r_[new.items, record.train.item_index]))
    return rated[record.learned_item_counts()[rated] == 0]


def _with_items(
    record: Record,
    fitted: FactorPredictor,
    users: pd.Index,
    new: Entries,
    positions: np.ndarray,
    rng: np.random.Generator,
) -> FactorPredictor:
    """Return the predictor with new rows for these items."""
    # New users are first placed by their other ratings. Those who have none say nothing here.
    train, untrained = record.train, np.isin(new.items, positions)
    placing = new.take((new.users >= len(train.users)) & ~untrained)
    placed = _with_users(record, fitted, users, placing, rng).factor_model
    assert placed is not None
    entries = new.take(untrained).over(Entries.of(train, positions, "item"))
    entries = entries.take(
        (entries.users < len(train.users)) | np.isin(entries.users, placing.users)
    )
    by_item = entries.take(np.argsort(entries.items, kind="stable")).ratings(train, users)
    by_item = standardised(by_item, record.units)
    whole = placed.with_posterior(placed.posterior)  # with all users' history weights
    rows = solved(
        Histories(whole, by_item, "item"), positions, rng if record.is_posterior else None
    )
    posterior = widened(fitted.posterior, "item", train.items, positions, rows)
    return fitted.with_posterior(posterior)


def _warn_if_held_back(record: Record, positions: np.ndarray) -> None:
    """An item unlike any in training would widen the priors, which a fold-in holds fixed."""
    train = record.train
    if not len(theirs := Entries.of(train, positions, "item").ratings(train)):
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


def new_entries(
    record: Record, given: Any, withheld: Any, new_items: bool, *, may_change: bool = False
) -> tuple[pd.Index, pd.Index, Entries]:
    """Return the fit's users and its items, with any new ones after them, and the entries.

    If the likelihood ``may_change``, they need not be values that it can give.
    """
    train, parts, columns = record.train, [], record.train._columns
    if given is None and withheld is None:
        return train.users, train.items, Entries.of(train, np.array([], int))
    if given is not None:
        ratings = as_new_ratings(given) if has_values(train) else as_new_pairs(given)
        _check_values(record, ratings, None if may_change else record.predictor.model)
        _check_numbering(train, ratings)
        users = ratings.users[np.r_[ratings.user_index, ratings.withheld_user_index]]
        items = ratings.items[np.r_[ratings.item_index, ratings.withheld_item_index]]
        values = np.r_[ratings.values, np.full(len(users) - len(ratings), np.nan)]
        parts.append(pd.DataFrame({"user": users, "item": items, "rating": values}))
        columns = (
            _context(train, given) | _times(record, ratings) | _weights(record, given, ratings)
        )
    if withheld is not None:
        parts.append(as_pairs(withheld).assign(rating=np.nan))
    new = parts[0]
    if len(parts) > 1:  # as objects, since pandas would round a long integer joined to floats
        new = pd.concat([part.astype({"user": object, "item": object}) for part in parts])
    if new_items:
        _warn_if_unconnected(train, new)
    catalogue = ids.extend(train.items, new["item"]) if new_items else train.items
    items = ids.locate(catalogue, new["item"])
    if (unknown := items < 0).any():
        warn(
            f"{unknown.sum():,} of the {len(new):,} pairs were left out, since the model does not "
            f"know their items, such as {show(new['item'][unknown].iloc[0])}. A user with no other "
            "pair stays unknown.",
            DataWarning,
            "Add the items with {new_items} or {item_features}, or refit.",
        )
    # A withheld pair's time and context are not kept, so any will do.
    columns = {name: np.resize(x[: len(new)], len(new))[~unknown] for name, x in columns.items()}
    users = ids.extend(train.users, (new := new[~unknown])["user"])
    positions = ids.locate(users, new["user"])
    return users, catalogue, Entries(positions, items[~unknown], new["rating"].to_numpy(), columns)


def _warn_if_unconnected(train: Ratings, new: pd.DataFrame) -> None:
    known = ids.locate(train.users, new["user"]), ids.locate(train.items, new["item"])
    if len(new) >= _STRANGERS and np.max(known) < 0:
        warn(
            f"The {len(new):,} new pairs share no user and no item with the model, whose ids look "
            f"like {show(train.users[0])} and {show(train.items[0])}. Are the columns swapped, or "
            "the ids written another way?",
            DataWarning,
        )


def _times(record: Record, ratings: Ratings) -> dict[str, np.ndarray]:
    """Return the ratings' times or, if they have none like the training ratings', the latest."""
    train = record.train
    if (old := train.times) is None:
        return {}
    if ratings.times is not None and (ratings.times.dtype.kind == "M") == (old.dtype.kind == "M"):
        return {"time": ratings.times}
    if ratings.times is None and "time" in ratings.source_columns:  # each is a gap
        return {"time": np.full(len(ratings), None, old.dtype if old.dtype.kind == "M" else float)}
    if "time" in record.predictor.columns or (record.choices and ratings.times is not None):
        raise DataError("This model needs each rating's time, written like its training ratings'.")
    return {"time": np.full(len(ratings), np.nanmax(old))}


def _check_numbering(train: Ratings, new: Ratings) -> None:
    """Row 0 of another matrix could be a new user. Its columns line up if none is lacking."""
    for side, matrix in new._numbering.items():
        known, given = getattr(train, f"{side}s"), getattr(new, f"{side}s")
        lined_up = side == "item" and len(given) >= len(known)
        if lined_up or train._numbering.get(side) == matrix:
            continue
        if len(shared := given[ids.locate(known, given) >= 0]):
            raise DataError(
                f"The new ratings' {side}s are only numbered by their place in a matrix, and the "
                f"model knows {side} {shared[0]} already. Give from_dense or from_sparse their ids "
                f"as {side}s=, or pass ratings.to_frame() if the numbers are the ids."
            )


def _weights(record: Record, given: Any, ratings: Ratings) -> dict[str, np.ndarray]:
    if (train := record.train).weights is None:
        if ratings.weights is not None:
            raise DataError(
                "The new ratings have weights, and the fit's have none. Give both some."
            )
        return {}
    if "weight" not in (table := pair_table(given, ["weight"])):
        warn(
            "The new ratings have no column 'weight', so each takes the median one.",
            DataWarning,
        )
        if record.units is not None:
            return {"weight": record.units.at(Pairs.locate(train, ratings).items).usual_weight}
        return {"weight": np.full(len(ratings), train._usual_weight)}
    return {"weight": weights_in(table)}


def _context(train: Ratings, given: Any) -> dict[str, np.ndarray]:
    if not train.context:
        return {}
    table = pair_table(given, train.context)
    if missing := ", ".join(show(name) for name in train.context if name not in table):
        warn(f"The new ratings have no context {missing}, so it is left as a gap.", DataWarning)
    table = table.reindex(columns=list(train.context))
    return {
        name: numbers(table[name].to_numpy(), name)
        if old.dtype.kind == "f"
        else features.labels(table[name]).to_numpy(object, na_value=None)
        for name, old in train.context.items()
    }


def _check_values(record: Record, ratings: Ratings, model: Model | None) -> None:
    if model:
        model.likelihood.check(ratings)
    values, (low, high) = ratings.values, record.bounds if model else record.train.bounds
    if len(outside := values[(values < low) | (values > high)]):
        raise DataError(
            f"The rating {outside[0]:.15g} is outside the model's scale, {in_words(low, high)}.",
            "Correct it, or refit with {scale:(low, high)} wide enough for it.",
        )
    levels = model.likelihood.support if model else None
    if levels is not None and len(between := values[~np.isin(values, levels)]):
        raise DataError(
            f"The rating {between[0]:g} is not one of this ordinal model's levels: "
            f"{', '.join(f'{level:g}' for level in levels)}. To allow it, fit the model with "
            'likelihood="censored".'
        )
