"""Each user's and each item's main effect: how far their average score is from everyone's."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data.ids import locate
from bayesmf.errors import DataError
from bayesmf.fit.predict import estimates
from bayesmf.fit.predictors.base import BLOCK_ENTRIES
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.recommend.top import known_request
from bayesmf.fit.record import Record
from bayesmf.fit.report.labels import escaped
from bayesmf.model.blocks import FACING, SIDES
from bayesmf.runtime import memory, options
from bayesmf.runtime.threads import blocks


class MainEffects:
    """Averages of the scores, under each draw, as in a two-way analysis of variance.

    A bias alone is not identified: a factor that all items share acts as a user bias too. Rows
    count by their training ratings, since the rarely rated ones follow the prior and mix slowly.
    """

    def __init__(self, record: Record, purpose: str) -> None:
        self.predictor = terms_of(record, purpose)
        self.shares = {side: record.counts(side) / record.counts(side).sum() for side in SIDES}
        self.centres = {
            side: np.vstack([share @ rows for _, rows in self._everyone(side)])
            for side, share in self.shares.items()
        }
        self.overall = np.vecdot(*self.centres.values())[:, None]

    def of(self, side: str, index: np.ndarray) -> np.ndarray:
        """Return these rows' effects on the score, with the axes (draw, row)."""
        predictor, facing = self.predictor, self.centres[FACING[side]][..., None]
        parts = blocks(len(index), BLOCK_ENTRIES // (predictor.draws * (predictor.rank + 2)))
        means = [(predictor.packed(side, index[at]) @ facing)[..., 0] for at in parts]
        return np.hstack(means) - self.overall

    def in_rating_units(self, side: str, index: np.ndarray) -> np.ndarray:
        """Return what `of` adds to an average pair's expected rating, on a usual occasion."""
        predictor = self.predictor
        base = self.overall + predictor.usual_occasion()
        return predictor.expected(base + self.of(side, index)) - predictor.expected(base)

    def _everyone(self, side: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield runs of draws, and all of a side's packed rows under them."""
        predictor, index = self.predictor, np.arange(len(self.shares[side]))
        for at in blocks(predictor.draws, BLOCK_ENTRIES // (len(index) * (predictor.rank + 2))):
            yield at, predictor.packed(side, index, at)


def terms_of(record: Record, purpose: str) -> FactorPredictor:
    """Return the predictor, or refuse a fit that is not a sum of terms."""
    if (predictor := record.factor_model) is None:
        raise DataError(
            f"{record.model} does not predict from biases and factors, so it has no {purpose}. "
            "Fit a factor model to ratings."
        )
    return predictor


def table(record: Record, side: str, ids: object, ci_prob: float | None) -> pd.DataFrame:
    asked, index = _request(record, side, ids)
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


def tree(record: Record, side: str, ids: object, titles: object) -> xr.DataTree:
    if not record.is_posterior:
        raise DataError("A point fit has no draws. Use effects(), or sample the model.")
    asked, index = _request(record, side, ids)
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


def _request(record: Record, side: str, ids: object) -> tuple[pd.Index, np.ndarray]:
    options.choice("side", side, SIDES)
    return known_request(getattr(record.train, f"{side}s"), ids, side)
