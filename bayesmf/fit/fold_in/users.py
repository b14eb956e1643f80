"""Add ratings to a record, and solve again for the users who gave them."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmf.data import Ratings
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries, merged
from bayesmf.fit.predictors.folded import FoldedPredictor
from bayesmf.fit.predictors.impersonal import IMPERSONAL
from bayesmf.fit.record import Record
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
    rows = solving.solved(after, positions, rng if record.is_posterior else None, before, known)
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
