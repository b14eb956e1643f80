"""What the ratings identify, in their own units: all that is summarised, plotted and diagnosed.

A bias alone is not identified, since a factor that all items share acts as a user bias too. So the
sizes are those of a two-way analysis of variance of the scores. With ``U0`` and ``V0`` the means of
the factors, and every mean and sd taken over the training ratings::

    user_sd         the sd of  b_i + u_i . V0        item_sd, likewise
    interaction_sd  the sd of  (u_i - U0) . (v_j - V0),  for a user and an item drawn apart
"""

import numpy as np
import xarray as xr

from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.report.contributions import contributions
from bayesmf.model.blocks import FACING, SIDES
from bayesmf.model.part import State
from bayesmf.runtime.threads import blocks, share_out

_PAIRS = 4000
"""A fixed sample of so many training pairs is enough for a mean or an sd."""

_CACHE_ENTRIES = 1 << 18


def identified(record: Record) -> xr.Dataset:
    """Return each draw's mean rating, sizes and noise, and any parameters of the user's choice."""
    if (predictor := record.factor_model) is None:
        return xr.Dataset()
    train, likelihood, values = record.train, predictor.likelihood, predictor.values
    pairs = record.training_pairs[np.random.default_rng(0).permutation(len(train))[:_PAIRS]]
    location = predictor.link(predictor.scores(pairs))
    expected = predictor.predictive(pairs).expected if likelihood.is_bounded else location
    slope = np.mean(predictor.link.slope(location))
    sizes = _sizes(record, predictor) | contributions(predictor, train, pairs)
    sizes = {name: slope * x for name, x in sizes.items()}
    if "sigma" in values:
        sizes["sigma"] = _noise_sd(predictor, record.training_pairs)
    # A latent rating's scale is barely identified, so sizes are shrunk as its spread is.
    sds = expected.std(1), location.std(1)
    gain = np.divide(*sds, out=np.ones(predictor.draws), where=sds[1] > 0)
    found = {"mean_rating": expected.mean(1)} | likelihood.for_summary(sizes, gain)
    found |= {name: values[name] for name in predictor.description.reported}
    posterior, samples = predictor.posterior, ("chain", "draw")
    coords = {name: np.arange(posterior.sizes[name]) for name in samples}
    shape = tuple(map(len, coords.values()))
    table = xr.Dataset({x: (samples, y.reshape(shape)) for x, y in found.items()}, coords)
    if posterior.sizes.get("cutpoint", 0) > 2:  # the outer two are fixed
        table["cutpoints"] = posterior["cutpoints"].isel(cutpoint=slice(1, -1))
    return table.astype(float)


def by_row(quantities: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return each number of `identified`, under the name that ArviZ gives its row in a table."""
    rows = {str(name): x for name, x in quantities.items() if name != "cutpoints"}
    for each in quantities.get("cutpoints", xr.DataArray([])).T:
        rows[f"cutpoints[{each['cutpoint'].item()}]"] = each.T.drop_vars("cutpoint")
    return rows


def _sizes(record: Record, predictor: FactorPredictor) -> State:
    means, covariances = {}, {}
    for side in SIDES:
        means[side], covariances[side] = _moments(predictor, side, record.counts(side))
    variances = {
        f"{x}_sd": np.einsum("sd,sde,se->s", means[FACING[x]], covariances[x], means[FACING[x]])
        for x in SIDES
    }
    users, items = (x[:, : predictor.rank, : predictor.rank] for x in covariances.values())
    variances["interaction_sd"] = np.sum(users * items, axis=(1, 2))
    return {name: np.sqrt(x.clip(0)) for name, x in variances.items()}


def _moments(predictor: FactorPredictor, side: str, counts: np.ndarray) -> list[np.ndarray]:
    """Return each draw's mean and covariance, over the ratings, of a side's packed rows."""
    index = np.flatnonzero(counts)

    def moments(draws: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = predictor.packed(side, index, draws)
        share = (counts[index] / counts.sum()).astype(rows.dtype)
        mean = share @ rows
        rows -= mean[:, None]
        rows *= np.sqrt(share)[:, None]
        return mean, rows.mT @ rows

    size = _CACHE_ENTRIES // (len(index) * (predictor.rank + 2))
    each = share_out(moments, blocks(predictor.draws, size))
    return [np.concatenate(x, dtype=float) for x in zip(*each, strict=True)]


def _noise_sd(predictor: FactorPredictor, pairs: Pairs) -> np.ndarray:
    """Return its root mean square over the pairs. Rows' weights trade against the overall level."""
    pairs = pairs[:: 1 + len(pairs) // (5 * _PAIRS)]
    weight = predictor.noise_weight("user", pairs.users) * predictor.noise_weight(
        "item", pairs.items
    )
    return predictor.values["sigma"] * np.sqrt(np.mean(1 / weight, axis=1))
