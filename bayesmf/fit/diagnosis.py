"""Whether a fit can be relied on, and what to do if not."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.summary import by_row, identified

PAIRS = 200
MAX_RHAT = 1.05
MIN_ESS = 100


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
        verdict = f"{'OK' if self.ok else 'Not OK'}: {self.message}"
        return verdict if self.table.empty else f"{verdict}\n\n{self.table.round(3)}"


def diagnose(record: Record) -> Diagnosis:
    """Judge a point fit by how it stopped, and a posterior by how its chains mixed."""
    nothing = pd.DataFrame(columns=["r_hat", "ess_bulk"])
    if compact := record.compact:
        return Diagnosis(bool(compact.group.attrs["ok"]), record.message, nothing)
    if not record.is_posterior or (predictor := record.factor_model) is None:
        return Diagnosis(record.ok, record.message, nothing)
    chains, draws = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    if draws < 8:
        return Diagnosis(
            False, f"{draws} draws a chain are too few to judge. Raise draws.", nothing
        )
    stats = record.groups.get("sample_stats", xr.Dataset())
    table = _table(_watched(record, predictor, stats), split=chains == 1)
    problems = [] if record.ok else [record.message]
    if len(apart := table.index[~(table["r_hat"] <= MAX_RHAT)]):
        problems.append(
            f"The chains disagree on {_listed(apart)}. Raise tune and draws, with thin to save "
            "memory."
        )
    elif len(few := table.index[~(table["ess_bulk"] >= MIN_ESS)]):
        problems.append(
            f"There are fewer than {MIN_ESS} effective draws of {_listed(few)}. Raise draws, with "
            "thin to save memory."
        )
    if not (passed := _passes(table)).all() and passed.iloc[:2].all():
        problems.append("The predictions themselves have mixed.")
    if divergent := int(np.sum(stats.get("diverging", 0))):
        problems.append(f"NUTS diverged {divergent} times. Use sampler='gibbs', or raise tune.")
    good = "The chains agree" if chains > 1 else "The halves of the one chain agree"
    message, how = " ".join(problems) or f"{good}.", how_sampled(stats)
    return Diagnosis(not problems, message if how in message else f"{message} {how}", table)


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
    first, second = rng.integers(len(train), size=(2, PAIRS))
    second[::2] = first[::2]
    pairs = replace(record.training_pairs[first], items=train.item_index[second])
    expected = predictor.scores(pairs, spread=False)
    shape = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    draws = xr.Dataset({"predictions": (("chain", "draw", "pair"), expected.reshape(*shape, -1))})
    rows = by_row(identified(record))
    if record.hyperparameters in (None, "sampled"):
        scalars = {str(name): x for name, x in predictor.posterior.items() if x.ndim == 2}
        rows |= {x: y for x, y in scalars.items() if x not in {*rows, "sigma", "noise_precision"}}
    draws = draws.assign({name: (("chain", "draw"), x.to_numpy()) for name, x in rows.items()})
    for name in ("lp", "data_log_density"):
        if name in stats:
            draws["log density"] = ("chain", "draw"), stats[name].to_numpy()
    return draws.drop_vars([x for x in list(draws)[1:] if not np.ptp(draws[x].data)]).astype(float)


def _table(draws: xr.Dataset, *, split: bool) -> pd.DataFrame:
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


def _listed(rows: pd.Index) -> str:
    *others, last = dict.fromkeys(
        f"the {row.partition(' (')[0]}" if " " in row else row for row in rows
    )
    return f"{', '.join(others)} and {last}" if others else last
