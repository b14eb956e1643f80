"""Short descriptions of a fit."""

from html import escape

import pandas as pd

from bayesmf.data.feedback import has_values
from bayesmf.fit.record import Record
from bayesmf.fit.report.identified import by_row, identified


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
    values = {name: x.item() for name, x in by_row(quantities).items()}
    values |= record.predictor.coefficients()
    return pd.DataFrame({"mean": values | {"expected_rmse": record.error_sd}}).round(4)
