"""Why a pair has its prediction: by the model's terms, or by the user's own ratings."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs, pair_table
from bayesmf.errors import DataError
from bayesmf.fit.choices.base import Choices
from bayesmf.fit.fold_in import solving
from bayesmf.fit.fold_in.histories import Histories
from bayesmf.fit.fold_in.merging import Entries
from bayesmf.fit.predict import estimates
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.recommend.top import BLOCK_ENTRIES, known_request
from bayesmf.fit.recommend.unrated import holding
from bayesmf.fit.record import Record
from bayesmf.fit.report.effects import MainEffects, terms_of
from bayesmf.runtime import options
from bayesmf.runtime.threads import blocks

type By = Literal["term", "rating"]


def explain(
    record: Record, user: Any, item: Any, by: By, n: int | None, context: Mapping[str, Any] | None
) -> pd.DataFrame:
    options.choice("by", by, ("term", "rating"))
    if n is not None:
        options.whole("n", n)
        if by == "term":
            raise DataError(
                "n counts the user's ratings, which are not listed.", "Pass {by:'rating'}."
            )
    if any(map(pd.api.types.is_list_like, (user, item))):
        raise DataError("explain takes one user and one item.")
    context = {} if context is None else context
    if not hasattr(context, "items") or not all(
        map(pd.api.types.is_scalar, dict(context).values())
    ):
        raise DataError("context must give one value for each column, such as {'device': 'tv'}.")
    columns, context = record.predictor.columns, dict(context)
    if unused := sorted(map(str, context.keys() - set(columns))):
        raise DataError(f"This model does not read {unused[0]!r}. Leave it out of context.")
    known_request(record.train.users, user, "user")
    known_request(record.train.items, item, "item")
    frame = pd.DataFrame([{"user": user, "item": item} | context])
    pair = estimates.locate(record, pair_table(frame, columns))
    return _by_term(record, pair) if by == "term" else _by_rating(record, pair).head(n or 10)


def _by_term(record: Record, pair: Pairs) -> pd.DataFrame:
    """Add the terms in turn. Under a link or a limit that bends, their order matters."""
    main = MainEffects(record, "terms")
    predictor, scores = main.predictor, main.predictor.scores(pair, spread=False)
    usual = predictor.usual_occasion()
    sums = {"average": main.overall + usual}
    sums["user"] = sums["average"] + main.of("user", pair.users)
    sums["item"] = sums["user"] + main.of("item", pair.items)
    if predictor.rank:
        sums["interaction"] = scores - predictor.effects(pair)[0] + usual
    if predictor.score.others:
        sums["occasion"] = scores
    totals = {name: predictor.expected(x).mean(dtype=float) for name, x in sums.items()}
    last, mean = (
        [*totals.values()][-1],
        estimates.estimates(record, pair, None, False)["mean"].item(),
    )
    if abs(mean - last) > 1e-5 * np.ptp(record.train.scale):
        totals["limits"] = mean
    total = np.append([*totals.values()][:-1], mean)  # exact, whatever the rounding
    return pd.DataFrame({"term": list(totals), "contribution": np.diff(total, prepend=0)})


def _by_rating(record: Record, pair: Pairs) -> pd.DataFrame:
    if (futures := record.request(pair.users)) is None:
        raise DataError("This user's ratings were on a cluster. Fold them all in first.")
    record = holding(record, [part.result() for part in futures])
    train = record.train
    own = record.interactions[pair.users].entries
    found = pd.DataFrame({"item": train.items[own.indices], "rating": own.data}, own.indices)
    if record.choices is None or _regresses(record.factor_model):
        influence = _on_the_rating(record, terms_of(record, "ratings that account for it"), pair)
        found["influence"] = influence.reindex(found.index, fill_value=0.0)
        order = found["influence"].abs()
    if record.choices is not None:
        order = found["lift"] = pd.Series(_lifts(record, record.choices, pair), found.index)
    found = found if has_values(train) else found.drop(columns="rating")
    return found.loc[order.sort_values(ascending=False, kind="stable").index].reset_index(drop=True)


def _regresses(predictor: FactorPredictor | None) -> bool:
    """Return whether each user's row is a known regression on their ratings."""
    if predictor is None:
        return False
    return "user_factors" in predictor.populations and "extra_score" not in predictor.columns


def _on_the_rating(record: Record, predictor: FactorPredictor, pair: Pairs) -> pd.Series:
    """Return how much higher the prediction is than with each of the user's ratings withheld."""
    if not _regresses(predictor):
        raise DataError(f"{record.model} has no regression of a user's factors on their ratings.")
    train, user = record.train, int(pair.users[0])
    histories = Histories(predictor, Entries.of(train, pair.users).ratings(train, train.users))
    scores = predictor.scores(pair, spread=False)
    without = scores - solving.influences(histories, user, pair.items)
    change = predictor.expected(scores) - predictor.expected(without)
    return pd.Series(change.mean(0, dtype=float), histories.ratings(user)[0].items)


def _lifts(record: Record, choices: Choices, pair: Pairs) -> np.ndarray:
    """Return how much higher the item's score as a choice is than without each of their pairs."""
    own, item = record.interactions[pair.users], pair.items[0]
    size = BLOCK_ENTRIES // (16 * own.entries.shape[1])
    lifts = np.full(own.entries.nnz, choices.scores(own, np.zeros(1, int))[0, item], float)
    for at in blocks(len(lifts), size) if len(lifts) else ():
        variants = own.without_each(np.arange(at.start, at.stop))
        lifts[at] -= choices.scores(variants, np.arange(at.stop - at.start))[:, item]
    return lifts
