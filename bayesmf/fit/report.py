"""What a fit says of itself: its repr, its summary, and whether to rely on it."""

import re
from dataclasses import dataclass, replace
from html import escape

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.feedback import has_values
from bayesmf.data.pairs import Pairs
from bayesmf.fit.effects import effect_sds
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Recipe, Record
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.context import Covariate
from bayesmf.runtime import options

MAX_RHAT, MIN_ESS = 1.05, 100

_SUMMARY_PAIRS, _WATCHED_PAIRS = 4000, 200
"""Fixed samples of so many pairs are enough for a mean or an sd, and to judge the chains."""

_ROUTINE = (
    "Each chain is",
    "The priors' parameters were",
    "The model of choices was tuned",
    "Iteration ",
    "Then ",
)
"""How the sentences of a message start that a fit's repr leaves to `diagnose`."""


def describe(record: Record) -> str:
    """Return the text of a fit's repr."""
    facts = _facts(record)
    lines = facts["Fit of"], f"{facts['Method']}, from {facts['Data']}"
    return "<Fit of " + "\n ".join((*lines, *_sentences(facts["Status"]))) + ">"


def html(record: Record) -> str:
    """Return a fit's repr for a notebook. A loaded file's text is never markup or mathematics."""
    rows = "".join(
        f'<tr><th>{name}</th><td style="text-align: left">{escape(text)}</td></tr>'
        for name, text in _facts(record).items()
    ).replace("$", "<span>$</span>")
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _facts(record: Record) -> dict[str, str]:
    train, size = record.train, record.counts("user").sum()
    kind = f"{record.predictor.draws:,} draws" if record.is_posterior else "point estimate"
    kind = "compact posterior" if record.compact else "compact " * record.is_compact + kind
    who = f"by {len(train.users):,} users of {len(train.items):,} items"
    data = f"{size:,} ratings {who}"
    if record.units is not None:
        data += ", each item in its own units"
    said = record.message.startswith(record.status)
    news = (x for x in _sentences(record.message) if not x.startswith(_ROUTINE))
    return {
        "Fit of": _title(record.recipe),
        "Method": f"{kind} by {record.method}",
        "Data": data if has_values(train) else f"{size:,} pairs {who}",
        "Status": f"{record.status}: " * (not said) + " ".join(news),
    }


def _title(recipe: Recipe) -> str:
    """Name a model, with its rank and likelihood. `Fit.model` has its other options."""
    own = recipe.options or {}
    if isinstance(inner := own.get("rating_model"), Recipe):
        return f"{recipe.name} with {_title(inner)}"
    parts = [recipe.name]
    if "rank" in own:
        parts.append(f"rank {own['rank']}")
    if likelihood := own.get("likelihood"):
        parts.append(f"{likelihood if isinstance(likelihood, str) else 'your own'} likelihood")
    return ", ".join(parts)


def _sentences(message: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])", message)


def summary(record: Record) -> pd.DataFrame:
    """Return a row for each of `identified`, with ArviZ's columns for a posterior."""
    quantities = identified(record)
    if record.is_posterior:
        import arviz as az

        return az.summary(quantities, round_to="none").round(4)
    values = {name: x.item() for name, x in _by_row(quantities).items()}
    values |= record.predictor.coefficients()
    return pd.DataFrame({"mean": values | {"expected_rmse": record.error_sd}}).round(4)


def identified(record: Record) -> xr.Dataset:
    """Return each draw's mean rating, sizes and noise, and any parameters of the user's choice."""
    if (predictor := record.factor_model) is None:
        return xr.Dataset()
    train, likelihood, values = record.train, predictor.likelihood, predictor.values
    pairs = record.training_pairs[np.random.default_rng(0).permutation(len(train))[:_SUMMARY_PAIRS]]
    scores = predictor.scores(pairs)
    expected = predictor.expected(scores, pairs)
    sizes = effect_sds(record, predictor) | _contributions(predictor, train, pairs)
    if likelihood.noise and "sigma" in values:
        sizes["sigma"] = noise_sd(predictor, record.training_pairs) / likelihood.unit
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


def _by_row(quantities: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return each number of `identified`, under the name that ArviZ gives its row in a table."""
    rows = {str(name): x for name, x in quantities.items() if name != "cutpoints"}
    for each in quantities.get("cutpoints", xr.DataArray([])).T:
        rows[f"cutpoints[{each['cutpoint'].item()}]"] = each.T.drop_vars("cutpoint")
    return rows


def noise_sd(predictor: FactorPredictor, pairs: Pairs) -> np.ndarray:
    """Return its root mean square over the pairs, since rows' weights trade against ``sigma``."""
    pairs = replace(pairs[:: 1 + len(pairs) // (5 * _SUMMARY_PAIRS)], columns={})  # no own weights
    weight = predictor.pair_weight(pairs)
    return predictor.values["sigma"] * np.sqrt(np.mean(1 / weight, axis=1))


def _contributions(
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
    """A feature adds to a row's bias, and to its factors, which the other side's multiply."""
    if not (mean := predictor.model.features(side)).encodings:
        return []
    own, other = (getattr(pairs, f"{x}s") for x in (side, OTHER[side]))
    design = mean.matrix(train._features(side), getattr(train, f"{side}s")[own])
    found, values = [], predictor.values
    for number, encoding in enumerate(mean.encodings):
        columns = np.flatnonzero(mean.groups == number)
        matrix, sds = design[:, columns].astype(np.float32), np.empty(predictor.draws)
        for draw in range(predictor.draws):
            factors = matrix @ values[f"{side}_factors_features"][draw, columns]
            factors -= factors.mean(0)  # what all rows share is the other side's own effect
            share = np.vecdot(factors, values[f"{OTHER[side]}_factors"][draw, other])
            if f"{side}_bias_features" in values:
                share += matrix @ values[f"{side}_bias_features"][draw, columns]
            sds[draw] = share.std()
        found.append((f"{side}_{encoding.column}_sd", sds))
    return found


@dataclass(frozen=True)
class Diagnosis:
    """The verdict of `Fit.diagnose`.

    Attributes
    ----------
    ok : bool
    message : str
        What was found, and what to do about it.
    table : DataFrame
        For a posterior, R-hat and the bulk effective sample size of a sample of predictions, of
        each row of `Fit.summary` and of the log density. Unless the priors' parameters were held,
        it also has their scalars. Factors are left out, since good chains rotate them.
    """

    ok: bool
    message: str
    table: pd.DataFrame

    def __repr__(self) -> str:
        lines = _sentences(f"{'OK' if self.ok else 'Not OK'}: {self.message}")
        if not self.table.empty:
            r_hat, size = self.table["r_hat"].max(), self.table["ess_bulk"].min()
            lines.append(f"The worst R-hat is {r_hat:.3f}, and ESS {size:,.0f}. See .table.")
        return "\n".join(lines)


def diagnose(record: Record) -> Diagnosis:
    """Judge a point fit by how it stopped, and a posterior by how its chains mixed."""
    nothing = pd.DataFrame(columns=["r_hat", "ess_bulk"])
    if compact := record.compact:
        return Diagnosis(bool(compact.group.attrs["ok"]), record.message, nothing)
    if not record.is_posterior or (predictor := record.factor_model) is None:
        return Diagnosis(record.ok, record.message, nothing)
    chains, draws = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    if draws < 8:
        message = f"{draws} draws a chain are too few to judge. Raise draws."
        return Diagnosis(False, message, nothing)
    stats = record.groups.get("sample_stats", xr.Dataset())
    table = _mixing(_watched(record, predictor, stats), split=chains == 1)
    problems = [] if record.ok else [record.message]
    if len(apart := table.index[~(table["r_hat"] <= MAX_RHAT)]):
        problems.append(
            f"The chains disagree on {_in_words(apart)}. Raise tune and draws, with thin to save "
            "memory."
        )
    elif len(few := table.index[~(table["ess_bulk"] >= MIN_ESS)]):
        problems.append(
            f"There are fewer than {MIN_ESS} effective draws of {_in_words(few)}. Raise draws, "
            "with thin to save memory."
        )
    if not (passed := _passes(table)).all() and passed.iloc[:2].all():
        problems.append("The predictions themselves have mixed.")
    if divergent := int(np.sum(stats.get("diverging", 0))):
        problems.append(f"NUTS diverged {divergent} times. Use sampler='gibbs', or raise tune.")
    good = "The chains agree" if chains > 1 else "The halves of the one chain agree"
    routine = (x for x in _sentences(record.message) if x.startswith(_ROUTINE))
    said = (*(problems or [f"{good}."]), how_sampled(stats), *routine)
    each_once = dict.fromkeys(_sentences(" ".join(filter(None, said))))
    return Diagnosis(not problems, " ".join(each_once), table)


def how_sampled(stats: xr.Dataset) -> str:
    """Say how long a Gibbs run was, and whether it held the priors' parameters."""
    if "sweeps" not in stats.attrs:
        return ""
    held = (
        " The priors' parameters were tuned in the warm-up and then held (empirical Bayes)."
        if stats.attrs["hyperparameters"] == "tuned"
        else ""
    )
    return f"Each chain is {stats.attrs['sweeps']:,} sweeps long, with its warm-up.{held}"


def needs_more(record: Record) -> bool:
    """Return whether chains have not mixed, and keep enough draws to show it if they do."""
    return record.predictor.draws >= 2 * MIN_ESS and not _passes(diagnose(record).table).all()


def _passes(table: pd.DataFrame) -> pd.Series:
    return (table["r_hat"] <= MAX_RHAT) & (table["ess_bulk"] >= MIN_ESS)


def _watched(record: Record, predictor: FactorPredictor, stats: xr.Dataset) -> xr.Dataset:
    """Return draws of scores, half for pairs not trained on, and of what else varies."""
    train, rng = record.train, np.random.default_rng(0)
    first, second = rng.integers(len(train), size=(2, _WATCHED_PAIRS))
    second[::2] = first[::2]
    pairs = replace(record.training_pairs[first], items=train.item_index[second])
    scores = predictor.scores(pairs, spread=False)
    shape = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    draws = xr.Dataset({"predictions": (("chain", "draw", "pair"), scores.reshape(*shape, -1))})
    rows = _by_row(identified(record))
    if record.hyperparameters in (None, "sampled"):
        scalars = {str(name): x for name, x in predictor.posterior.items() if x.ndim == 2}
        rows |= {x: y for x, y in scalars.items() if x not in {*rows, "sigma", "noise_precision"}}
    draws = draws.assign({name: (("chain", "draw"), x.to_numpy()) for name, x in rows.items()})
    for name in ("lp", "data_log_density"):
        if name in stats:
            draws["log density"] = ("chain", "draw"), stats[name].to_numpy()
    return draws.drop_vars([x for x in list(draws)[1:] if not np.ptp(draws[x].data)]).astype(float)


def _mixing(draws: xr.Dataset, *, split: bool) -> pd.DataFrame:
    from arviz_stats import ess, rhat

    if split:  # ArviZ has no R-hat for one chain
        halves = draws.isel(chain=0).coarsen(draw=draws.sizes["draw"] // 2, boundary="trim")
        draws = halves.construct(draw=("chain", "draw"))
    r_hat, size = rhat(draws), ess(draws)
    each = r_hat["predictions"].to_numpy(), size["predictions"].to_numpy()
    rows = {
        "predictions (median)": (np.median(each[0]), np.median(each[1])),
        "predictions (worst tenth)": (np.quantile(each[0], 0.9), np.quantile(each[1], 0.1)),
    }
    rows |= {str(name): (r_hat[name].item(), size[name].item()) for name in list(draws)[1:]}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["r_hat", "ess_bulk"])


def _in_words(rows: pd.Index) -> str:
    *others, last = dict.fromkeys(
        f"the {row.partition(' (')[0]}" if " " in row else row for row in rows
    )
    return f"{', '.join(others)} and {last}" if others else last


def subsample(total: int, size: int | None, seed: int | None) -> np.ndarray:
    """Return ``size`` of ``total`` positions at random, in order. None asks for all."""
    if size is not None:
        options.whole("size", size)
    if size is None or size >= total:
        return np.arange(total)
    return np.sort(options.generator(seed).choice(total, size, replace=False))
