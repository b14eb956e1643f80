"""What the ratings identify, in their own units: all that is summarised, plotted and diagnosed.

A bias alone is not identified, since a factor that all items share acts as a user bias too. So the
sizes are those of a two-way analysis of variance of the scores. With ``U0`` and ``V0`` the means of
the factors, and every mean and sd taken over the training ratings::

    user_sd         the sd of  b_i + u_i . V0        item_sd, likewise
    interaction_sd  the sd of  (u_i - U0) . (v_j - V0),  for a user and an item drawn apart
"""

import re
from html import escape

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.context import Covariate
from bayesmf.model.parts import State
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
    scores = predictor.scores(pairs)
    expected = predictor.expected(scores, pairs)
    sizes = _sizes(record, predictor) | contributions(predictor, train, pairs)
    if likelihood.noise and "sigma" in values:
        sizes["sigma"] = _noise_sd(predictor, record.training_pairs) / likelihood.unit
    gain = np.full(predictor.draws, likelihood.unit)
    if not likelihood.line:
        np.divide(expected.std(1), scores.std(1), out=gain, where=scores.std(1) > 0)
    found = {"mean_rating": expected.mean(1)} | likelihood.for_summary(sizes, gain)
    scalars = (name for name, x in likelihood.start().items() if not x.ndim)
    found |= {name: values[name] for name in (*scalars, *predictor.model.reported)}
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
        f"{x}_sd": np.einsum("sd,sde,se->s", means[OTHER[x]], covariances[x], means[OTHER[x]])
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
    weight = predictor.pair_weight(pairs)
    return predictor.values["sigma"] * np.sqrt(np.mean(1 / weight, axis=1))


def contributions(
    predictor: FactorPredictor, train: Ratings, pairs: Pairs
) -> dict[str, np.ndarray]:
    """Return, for each draw, the sd over these pairs of each one's share of the score.

    A numeric covariate also has its slope, for one of its own units.
    """
    found, values = [], predictor.values
    for effect in predictor.score.effects:
        index, value = effect.design(pairs)
        share = values[effect.name][:, index] * np.where(index < 0, 0, value)
        found.append((f"{effect.title}_sd", share.std(1)))
        if isinstance(effect, Covariate):
            found.append((f"{effect.title}_slope", values[effect.name][:, 0] / effect.sd))
    for side in SIDES:
        found += _of_features(predictor, train, side, pairs)
    named: dict[str, np.ndarray] = {}
    for title, draws in found:
        name = re.sub(r"(?:[^\w.]|_)+", "_", title)  # plots and NetCDF would read other characters
        while name in named:
            name += "_"
        named[name] = draws
    return named


def _of_features(
    predictor: FactorPredictor, train: Ratings, side: str, pairs: Pairs
) -> list[tuple[str, np.ndarray]]:
    """A feature adds to a row's bias, and to its factors, which the facing row's multiply."""
    if not (mean := predictor.model.features(side)).encodings:
        return []
    own, facing = (getattr(pairs, f"{x}s") for x in (side, OTHER[side]))
    design, values = (
        mean.matrix(train._features(side), getattr(train, f"{side}s")[own]),
        predictor.values,
    )
    found = []
    for number, encoding in enumerate(mean.encodings):
        columns = np.flatnonzero(mean.groups == number)
        matrix, sds = design[:, columns].astype(np.float32), np.empty(predictor.draws)
        for draw in range(predictor.draws):
            factors = matrix @ values[f"{side}_factors_features"][draw, columns]
            factors -= factors.mean(0)  # what all rows share is the facing row's own effect
            share = np.vecdot(factors, values[f"{OTHER[side]}_factors"][draw, facing])
            if f"{side}_bias_features" in values:
                share += matrix @ values[f"{side}_bias_features"][draw, columns]
            sds[draw] = share.std()
        found.append((f"{side}_{encoding.column}_sd", sds))
    return found


def describe(record: Record) -> str:
    """Return the text of a fit's repr."""
    facts = _facts(record)
    return f"<Fit of {record.recipe}\n {facts['Method']}, from {facts['Data']}\n {facts['Status']}>"


def html(record: Record) -> str:
    """Return a fit's repr for a notebook. A loaded file's text is never markup or mathematics."""
    rows = "".join(
        f'<tr><th>{name}</th><td style="text-align: left">{escape(text)}</td></tr>'
        for name, text in ({"Fit of": repr(record.recipe)} | _facts(record)).items()
    ).replace("$", "<span>$</span>")
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _facts(record: Record) -> dict[str, str]:
    train, size = record.train, record.counts("user").sum()
    kind = f"{record.predictor.draws:,} draws" if record.is_posterior else "point estimate"
    kind = "compact posterior" if record.compact else kind
    who = f"by {len(train.users):,} users of {len(train.items):,} items"
    data = f"{size:,} ratings {who}, on a scale of {train.scale[0]:g} to {train.scale[1]:g}"
    said = record.message.startswith(record.status)
    return {
        "Method": f"{kind} by {record.method}",
        "Data": data if has_values(train) else f"{size:,} pairs {who}",
        "Status": f"{record.status}: " * (not said) + record.message,
    }


def table(record: Record) -> pd.DataFrame:
    """Return a row for each of `identified`, with ArviZ's columns for a posterior."""
    quantities = identified(record)
    if record.is_posterior:
        import arviz as az

        return az.summary(quantities, round_to="none").round(4)
    values = {name: x.item() for name, x in by_row(quantities).items()}
    values |= record.predictor.coefficients()
    return pd.DataFrame({"mean": values | {"expected_rmse": record.error_sd}}).round(4)
