"""What predictions are made of: each row's main effect, and one pair's terms or ratings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import is_list_like, is_scalar

from bayesmf.choice import Search
from bayesmf.data.feedback import has_values
from bayesmf.data.ids import locate
from bayesmf.data.pairs import Pairs, pair_table
from bayesmf.data.units import standardised
from bayesmf.errors import DataError
from bayesmf.fit import estimates, rows
from bayesmf.fit.entries import Entries, at_hand
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.predictors import BLOCK_ENTRIES
from bayesmf.fit.record import Record
from bayesmf.fit.rows import Histories
from bayesmf.fit.top import look_up_known
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks, share_out

_CACHE_ENTRIES = 1 << 18


class MainEffects:
    """Averages of the scores, under each draw, as in a two-way analysis of variance.

    A bias alone is not identified: a factor that all items share acts as a user bias too. Rows
    count by their training ratings, since the rarely rated ones follow the prior and mix slowly.
    """

    def __init__(self, record: Record, purpose: str) -> None:
        self.predictor = terms_of(record, purpose)
        self.centres = {x: moments(self.predictor, x, record.counts(x))[0] for x in SIDES}
        self.overall = np.vecdot(*self.centres.values())[:, None]

    def of(self, side: str, index: np.ndarray) -> np.ndarray:
        """Return these rows' effects on the score, with the axes (draw, row)."""
        predictor, other = self.predictor, self.centres[OTHER[side]][..., None]
        parts = blocks(len(index), BLOCK_ENTRIES // (predictor.draws * (predictor.rank + 2)))
        means = [(predictor.packed(side, index[at]) @ other)[..., 0] for at in parts]
        return np.hstack(means) - self.overall

    def in_rating_units(self, side: str, index: np.ndarray) -> np.ndarray:
        """Return what `of` adds to an average pair's expected rating, on a usual occasion."""
        predictor = self.predictor
        base = self.overall + predictor.usual_occasion()
        return predictor.expected(base + self.of(side, index)) - predictor.expected(base)


def effect_sds(record: Record, predictor: FactorPredictor) -> dict[str, np.ndarray]:
    """Return, for each draw, the sds of the `MainEffects` and of the interaction.

    With ``U0`` and ``V0`` the means of the factors, and every mean and sd taken over the ratings::

        user_sd         the sd of  b_i + u_i . V0        item_sd, likewise
        interaction_sd  the sd of  (u_i - U0) . (v_j - V0),  for a user and an item drawn apart
    """
    means, covariances = {}, {}
    for x in SIDES:
        means[x], covariances[x] = moments(predictor, x, record.counts(x), covariance=True)
    variances = {
        f"{x}_sd": np.einsum("sd,sde,se->s", means[OTHER[x]], covariances[x], means[OTHER[x]])
        for x in SIDES
    }
    users, items = (x[:, : predictor.rank, : predictor.rank] for x in covariances.values())
    variances["interaction_sd"] = np.sum(users * items, axis=(1, 2))
    return {name: np.sqrt(x.clip(0)) for name, x in variances.items()}


def moments(
    predictor: FactorPredictor, side: str, counts: np.ndarray, *, covariance: bool = False
) -> list[np.ndarray]:
    """Return each draw's mean over the ratings of a side's packed rows, and any ``covariance``."""
    index = np.flatnonzero(counts)

    def of_draws(draws: slice) -> list[np.ndarray]:
        rows = predictor.packed(side, index, draws)
        share = (counts[index] / counts.sum()).astype(rows.dtype)
        mean = share @ rows
        if not covariance:
            return [mean]
        rows -= mean[:, None]
        rows *= np.sqrt(share)[:, None]
        return [mean, rows.mT @ rows]

    size = _CACHE_ENTRIES // (len(index) * (predictor.rank + 2))
    each = share_out(of_draws, blocks(predictor.draws, size))
    return [np.concatenate(x, dtype=float) for x in zip(*each, strict=True)]


def terms_of(record: Record, purpose: str) -> FactorPredictor:
    """Return the predictor, or refuse a fit that is not a sum of terms."""
    if (predictor := record.factor_model) is None:
        raise DataError(
            f"{record.recipe} does not predict from biases and factors, so it has no {purpose}. "
            "Fit a factor model to ratings."
        )
    return predictor


def table(record: Record, side: str, ids: object, ci_prob: float | None) -> pd.DataFrame:
    asked, index = look_up_known(record, ids, side)
    estimates.warn_if_no_interval(record, ci_prob)
    effects, parts = MainEffects(record, "effects"), []
    for at in blocks(len(index), BLOCK_ENTRIES // record.predictor.draws):
        draws = effects.in_rating_units(side, index[at])
        parts.append({"mean": draws.mean(0)})
        if record.is_posterior:
            lower, upper = np.quantile(draws, estimates.tails_of(ci_prob), axis=0)
            parts[-1] |= {"sd": draws.std(0), "lower": lower, "upper": upper}
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return pd.DataFrame(columns | {"n_ratings": record.counts(side)[index]}, asked.rename(side))


def draws_tree(record: Record, side: str, ids: object, titles: object) -> xr.DataTree:
    if not record.is_posterior:
        raise DataError("A point fit has no draws. Use effects(), or sample the model.")
    asked, index = look_up_known(record, ids, side)
    if titles is not None:
        asked = _titled(asked, titles)
    asked, effects = asked.map(escaped), MainEffects(record, "effects")
    size = 32 * record.predictor.draws * len(index)
    memory.room_for(size, f"The draws of {len(index):,} effects", "Ask for fewer ids.")
    chains, count = (effects.predictor.posterior.sizes[x] for x in ("chain", "draw"))
    draws = effects.in_rating_units(side, index).reshape(chains, count, len(index))
    coords = {"chain": np.arange(chains), "draw": np.arange(count), side: asked.to_numpy()}
    posterior = xr.Dataset({"effect": (tuple(coords), draws)}, coords)
    return xr.DataTree.from_dict({"posterior": posterior})


def escaped(name: Any) -> Any:
    """Return what Matplotlib draws as this. It takes text between two dollar signs as a formula."""
    is_markup = isinstance(name, str) and (name.count("$") > 1 or r"\$" in name)
    return name.replace("$", r"\$") if is_markup else name


def _titled(asked: pd.Index, titles: object) -> pd.Index:
    if not isinstance(titles, pd.Series | Mapping):
        raise DataError("titles must be a Series indexed by id, or a dict from id to text.")
    known = pd.Series(titles).dropna()
    if known.index.has_duplicates:
        raise DataError(f"titles has the id {known.index[known.index.duplicated()][0]} twice.")
    at = locate(known.index, asked)
    if (at < 0).all():
        raise DataError("titles has none of these ids. Index it by id.")
    own = asked.astype(str)
    text = own.where(at < 0, known.iloc[at].astype(str).to_numpy())
    return text.where(~text.duplicated(keep=False), text + " (" + own + ")")


def explain(
    record: Record, user: Any, item: Any, by: str, n: int | None, context: Mapping[str, Any] | None
) -> pd.DataFrame:
    options.choice("by", by, ("term", "rating"))
    if n is not None:
        options.whole("n", n)
        if by == "term":
            raise DataError(
                "n counts the user's ratings, which are not listed.", "Pass {by:'rating'}."
            )
    if any(map(is_list_like, (user, item))):
        raise DataError("explain takes one user and one item.")
    context = {} if context is None else context
    if not (hasattr(context, "items") and all(map(is_scalar, dict(context).values()))):
        raise DataError("context must give one value for each column, such as {'device': 'tv'}.")
    columns, context = record.predictor.columns, dict(context)
    if unused := sorted(map(str, context.keys() - set(columns))):
        raise DataError(f"This model does not read {unused[0]!r}. Leave it out of context.")
    look_up_known(record, user, "user")
    look_up_known(record, item, "item")
    frame = pd.DataFrame([{"user": user, "item": item} | context])
    pair = estimates.locate(record, pair_table(frame, columns))
    return _by_term(record, pair) if by == "term" else _by_rating(record, pair).head(n or 10)


def _by_term(record: Record, pair: Pairs) -> pd.DataFrame:
    """Add the terms in turn. Under a nonlinear link or a limit, their order matters."""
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
    totals = {name: record.restored(x, pair.items).item() for name, x in totals.items()}
    mean = estimates.estimates(record, pair, None, False)["mean"].item()
    last = next(reversed(totals))
    is_limited = abs(mean - totals[last]) > 1e-5 * np.ptp(record.train.scale)
    totals["limits" if is_limited else last] = mean  # so the sum is exact, whatever the rounding
    steps = np.diff([*totals.values()], prepend=0)
    return pd.DataFrame({"term": list(totals), "contribution": steps})


def _by_rating(record: Record, pair: Pairs) -> pd.DataFrame:
    record = at_hand(record, pair.users)
    train = record.train
    own = record.interactions[pair.users].entries
    found = pd.DataFrame({"item": train.items[own.indices], "rating": own.data}, own.indices)
    if record.choices is None or (record.factor_model and _regresses(record.factor_model)):
        influence = _influences(record, terms_of(record, "ratings that account for it"), pair)
        found["influence"] = influence.reindex(found.index, fill_value=0.0)
        order = found["influence"].abs()
    if record.choices is not None:
        order = found["lift"] = pd.Series(_lifts(record, pair), found.index)
    found = found if has_values(train) else found.drop(columns="rating")
    return found.loc[order.sort_values(ascending=False, kind="stable").index].reset_index(drop=True)


def _regresses(predictor: FactorPredictor) -> bool:
    """Return whether each user's row is a known regression on their ratings."""
    return "user_factors" in predictor.new_rows and "extra_score" not in predictor.columns


def _influences(record: Record, predictor: FactorPredictor, pair: Pairs) -> pd.Series:
    """Return how much higher the prediction is than with each of the user's ratings withheld."""
    if not _regresses(predictor):
        raise DataError(f"{record.recipe} has no regression of a user's factors on their ratings.")
    train, user = record.train, int(pair.users[0])
    theirs = Entries.of(train, pair.users).ratings(train)
    histories = Histories(predictor, standardised(theirs, record.units))
    scores = predictor.scores(pair, spread=False)
    without = scores - rows.influences(histories, user, pair.items)
    change = record.spread(pair.items) * (predictor.expected(scores) - predictor.expected(without))
    return pd.Series(change.mean(0, dtype=float), histories.ratings(user)[0].items)


def _lifts(record: Record, pair: Pairs) -> np.ndarray:
    """Return how much higher the item's score as a choice is than without each of their pairs."""
    choices, own, item = record.serving[0], record.interactions[pair.users], pair.items[0]
    search = Search(1, np.arange(own.entries.shape[1]) == item)
    size = BLOCK_ENTRIES // (32 * own.entries.shape[1])
    lifts = np.full(own.entries.nnz, choices.scores(own, search)[0, item], float)
    for at in blocks(len(lifts), size) if len(lifts) else ():
        variants = own.without_each(np.arange(at.start, at.stop))
        lifts[at] -= choices.scores(variants, search)[:, item]
    return lifts
