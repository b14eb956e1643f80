"""Short descriptions of a fit."""

from html import escape

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data.feedback import has_values
from bayesmf.fit.record import Record
from bayesmf.fit.report.contributions import contributions
from bayesmf.fit.report.effects import MainEffects


def describe(record: Record) -> str:
    """Return the text of a fit's repr."""
    facts = _facts(record)
    return f"<Fit of {record.model}\n {facts['Method']}, from {facts['Data']}\n {facts['Status']}>"


def html(record: Record) -> str:
    """Return a fit's repr for a notebook. A loaded file's text is never markup or mathematics."""
    rows = "".join(
        f'<tr><th>{name}</th><td style="text-align: left">{escape(text)}</td></tr>'
        for name, text in ({"Fit of": record.model} | _facts(record)).items()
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
    values = {str(name): value.item() for name, value in quantities.data_vars.items()}
    values |= record.predictor.coefficients()
    return pd.DataFrame({"mean": values | {"expected_rmse": record.error_sd}}).round(4)


def identified(record: Record) -> xr.Dataset:
    """Return the noise and the size of each term for each draw, in rating units."""
    if (predictor := record.factor_model) is None:
        return xr.Dataset()
    values, train = predictor.values, record.train
    # A fixed sample of the training pairs is enough for a mean and an sd.
    at = (
        np.random.default_rng(0).permutation(len(train))[:2000]
        if len(train) > 2000
        else slice(None)
    )
    pairs = record.training_pairs[at]
    likelihood, location = predictor.likelihood, predictor.link(predictor.scores(pairs))
    expected = predictor.predictive(pairs).expected if likelihood.is_bounded else location
    slope = np.mean(predictor.link.slope(location))
    effects = MainEffects(record, "effects").sds() | contributions(predictor, train, pairs)
    sizes = {"prediction_sd": location.std(1)} | {name: slope * x for name, x in effects.items()}
    sizes |= {"sigma": values["sigma"]} if "sigma" in values else {}
    others = "user_noise_shape", "item_noise_shape", *predictor.description.reported
    quantities = {"mean_rating": expected.mean(1)} | likelihood.for_summary(sizes)
    quantities |= {name: values[name] for name in others if name in values}
    shape = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    return xr.Dataset(
        {
            name: (("chain", "draw"), x.astype(float).reshape(shape))
            for name, x in quantities.items()
        },
        {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])},
    )
