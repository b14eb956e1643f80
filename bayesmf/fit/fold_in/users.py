"""Add ratings to a record, and solve again for the users who gave them."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError, DataWarning, warn
from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.arrivals import arrivals
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries, merged
from bayesmf.fit.predictors.folded import FoldedPredictor
from bayesmf.fit.predictors.impersonal import IMPERSONAL
from bayesmf.fit.record import Record
from bayesmf.runtime import memory
from bayesmf.runtime.threads import share_out

_DIMS_OF_THE_RATINGS = {"user", "obs", "pair", "withheld"}


def fold_in(record: Record, ratings: Any, withheld: Any, rng: np.random.Generator) -> Record:
    if isinstance(record.predictor, IMPERSONAL):  # a model of choices needs only the pairs
        users, new = arrivals(record, ratings, withheld)
        theirs = new.then(Entries.of(record.train, new.users)).ratings(record.train, users)
        return _with_train(record, merged(record.train, new.users, theirs))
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
    users, new = arrivals(record, ratings, withheld)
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
    root, known = int(rng.integers(1 << 62)), set(returning.tolist())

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
    counts = None if record.error_profile is None else record.learned_item_counts()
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
    )
