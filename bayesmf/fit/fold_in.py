"""Fold ratings into a fit: solve again for their users, and for any new items."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError, DataWarning, FitWarning, show, warn
from bayesmf.fit.arrivals import Entries, arrivals, merged
from bayesmf.fit.estimates import over_predictive
from bayesmf.fit.factors import FactorPredictor, FoldedPredictor, widened
from bayesmf.fit.newcomers import add_bare
from bayesmf.fit.predictors import IMPERSONAL
from bayesmf.fit.record import Record
from bayesmf.fit.rows import Histories, solved
from bayesmf.runtime import memory

_DIMS_OF_THE_RATINGS = {"user", "obs", "pair", "withheld"}


def check_foldable(record: Record) -> None:
    """Refuse a fit that cannot take more ratings."""
    if isinstance(record.predictor, IMPERSONAL):
        return
    if (predictor := record.factor_model) is None or "user_factors" not in predictor.populations:
        raise DataError(
            f"{record.model} has no prior over users' factors, which a fold-in needs. "
            "Fit it again on all the ratings, or use a factor model."
        )
    if "extra_score" in predictor.columns:
        raise DataError(
            "This fit has an extra_score that only PyMC can work out, and a fold-in would leave it "
            "out. Build and sample the model again on all the ratings."
        )


def with_users(record: Record, users: pd.Index, new: Entries, rng: np.random.Generator) -> Record:
    """Add entries by ``users``, who are the fit's and then any new ones."""
    predictor, train = record.factor_model, record.train
    if predictor is None:  # a model of choices needs only the pairs
        theirs = new.then(Entries.of(train, new.users)).ratings(train, users)
        return _with_train(record, merged(train, new.users, theirs))
    if not len(positions := np.unique(new.users)):
        return replace(record)
    returning = positions[positions < len(train.users)]
    size = 24 * len(positions) * predictor.draws * (predictor.rank + 2)
    if record.totals is not None:  # their earlier ratings are fetched, and copied a few times
        size += 100 * record.counts("user")[record.absent(positions)].sum()
    memory.room_for(size, f"Folding in {len(positions):,} users", "Fold in fewer at a time.")
    parts = record.request(positions)
    fetched = [Entries._make((*part.result(), {})) for part in parts or []]
    old = Entries.of(train, returning).then(*fetched)
    theirs = new.then(old).ratings(train, users)
    before, after = Histories(predictor, old.ratings(train, users)), Histories(predictor, theirs)
    if parts is None:
        _check_whole(record, after, returning)
        returning = np.setdiff1d(returning, record.absent(positions))
    known = set(returning.tolist())
    rows = solved(after, positions, rng if record.is_posterior else None, before, known)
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
    counts = record.learned_item_counts()
    return replace(record, train=train, groups=groups, fitted_item_counts=counts)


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
    rows = solved(histories, positions, rng if record.is_posterior else None)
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
