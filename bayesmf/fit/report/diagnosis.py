"""Whether a fit can be relied on, and what to do if not."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.fit.record import Record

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
        the log density and of every scalar. Factors are left out, since good chains rotate them.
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
    table = _table(_identified(record, predictor), split=chains == 1)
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
    stats = record.groups.get("sample_stats", xr.Dataset())
    if divergent := int(np.sum(stats.get("diverging", 0))):
        problems.append(f"NUTS diverged {divergent} times. Use sampler='gibbs', or raise tune.")
    good = "The chains agree" if chains > 1 else "The halves of the one chain agree"
    return Diagnosis(not problems, " ".join(problems) or f"{good}.", table)


def needs_more(record: Record, room: int) -> bool:
    """Return whether chains have not mixed, and might if they ran ``room`` times as long.

    A small effective sample size is a rough estimate, so it may fall well short. That of a run
    which is still short says nothing.
    """
    if record.predictor.draws < 2 * MIN_ESS or (table := diagnose(record).table).empty:
        return False
    might = room > 4 or 3 * room * table["ess_bulk"].min() >= MIN_ESS
    return might and not _passes(table).all()


def _passes(table: pd.DataFrame) -> pd.Series:
    return (table["r_hat"] <= MAX_RHAT) & (table["ess_bulk"] >= MIN_ESS)


def _identified(record: Record, predictor: FactorPredictor) -> xr.Dataset:
    """Return draws of expected ratings, half for pairs not trained on, and of varying scalars."""
    train, rng = record.train, np.random.default_rng(0)
    first, second = rng.integers(len(train), size=(2, PAIRS))
    second[::2] = first[::2]
    pairs = replace(record.training_pairs[first], items=train.item_index[second])
    expected = predictor.link(predictor.scores(pairs, spread=False))
    shape = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    draws = xr.Dataset({"predictions": (("chain", "draw", "pair"), expected.reshape(*shape, -1))})
    draws["noise"] = ("chain", "draw"), predictor.values["sigma"].reshape(shape)
    for name, values in predictor.posterior.data_vars.items():
        if values.ndim == 2 and name not in ("sigma", "noise_precision"):
            draws[name] = ("chain", "draw"), values.to_numpy()
    stats = record.groups.get("sample_stats", xr.Dataset())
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
        row if "_" in row else f"the {row.partition(' (')[0]}" for row in rows
    )
    return f"{', '.join(others)} and {last}" if others else last
