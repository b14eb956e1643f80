"""A scientist's tables: filling them, imputing many times, and reading their factors."""

import os
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from quality import POINTS
from scipy import stats
from scipy.optimize import linear_sum_assignment
from splits import Rows, main

import bayesmf as bmf

TABLES = ["colleges", "cars", "batters", "biopsies"]
SLOPE = 0.5


def table_of(name: str, validation: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table with 15% of its cells hidden, and the whole. ``validation`` hides 10% more."""
    path = Path(os.environ["BAYESMF_DATA"], "tables", f"{name}.csv")
    whole = pd.read_csv(path, index_col=0).astype(float)
    seen = whole.mask(np.random.default_rng(0).random(whole.shape) < 0.15)
    if validation:
        return seen.mask(np.random.default_rng(1).random(whole.shape) < 0.1), seen
    return seen, whole


def table_error(filled: np.ndarray, seen: pd.DataFrame, whole: pd.DataFrame) -> float:
    """Return the RMSE over the hidden cells, with each column in its own sds."""
    errors = ((np.asarray(filled) - whole) / whole.std()).where(seen.isna())
    return float(np.sqrt(np.nanmean(errors**2)))


def iterative_imputer(seen: pd.DataFrame) -> np.ndarray:
    """Return the table as scikit-learn fills it, in standardised columns."""
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    mean, sd = seen.mean().to_numpy(), seen.std().to_numpy()
    return mean + sd * IterativeImputer(random_state=0).fit_transform((seen.to_numpy() - mean) / sd)


def errors(*names: str, validation: bool = False) -> Rows:
    """Every way to fill a table, with no options."""
    for name in names or TABLES:
        seen, whole = table_of(name, validation)
        ratings = bmf.Ratings.from_dense(seen)
        filled = {
            "Column means": seen.fillna(seen.mean()),
            "`IterativeImputer`": iterative_imputer(seen),
            **{f"`{x}`": getattr(bmf, x)().fit(ratings, progress=False).to_dense() for x in POINTS},
            "The posterior": bmf.HierarchicalPMF().sample(ratings, progress=False).to_dense(),
            "`Imputer`": bmf.Imputer(progress=False).fit_transform(seen),
        }
        yield {"Table": name} | {x: f"{table_error(y, seen, whole):.3f}" for x, y in filled.items()}


def study(rng: np.random.Generator, rows: int = 300) -> pd.DataFrame:
    """An outcome and four covariates. The first is missing more where the outcome is high."""
    x, size, flag, mark = rng.multivariate_normal(np.zeros(4), 0.4 + 0.6 * np.eye(4), rows).T
    table = pd.DataFrame({"x": x, "size": 900 + 200 * size, "flag": 1.0 * (flag > 0.5)})
    table["mark"] = np.round(3 + mark).clip(1, 5)
    table["y"] = y = SLOPE * x + 0.3 * size + 0.5 * table["flag"] + rng.normal(size=rows)
    table = table.mask(rng.random(table.shape) < [0, 0.15, 0.15, 0.15, 0])
    return table.assign(x=table["x"].mask(rng.random(rows) < stats.norm.cdf(y / 2 - 0.7)))


def pooled(tables: list[pd.DataFrame]) -> tuple[float, float]:
    """Return the slope of x, and half the width of its 95% interval, by Rubin's rules."""
    slopes, variances = [], []
    for table in tables:
        design = table.drop(columns="y").assign(one=1.0).to_numpy()
        coefficients, (squares,), *_ = np.linalg.lstsq(design, table["y"])
        slopes.append(coefficients[0])
        variances.append(
            squares / np.subtract(*design.shape) * np.linalg.inv(design.T @ design)[0, 0]
        )
    within, between = np.mean(variances), (1 + 1 / len(tables)) * np.var(slopes, ddof=1)
    freedom = (len(tables) - 1) * (1 + within / between) ** 2
    return np.mean(slopes), stats.t.ppf(0.975, freedom) * np.sqrt(within + between)


def rubin(repeats: str = "200") -> Rows:
    """How often the 95% interval from 20 sampled tables holds the planted slope."""
    studies = (study(np.random.default_rng(seed)) for seed in range(int(repeats)))
    slopes, halves = np.transpose([pooled(bmf.Imputer().fit(x).sample(x, n=20)) for x in studies])
    covered = np.mean(np.abs(slopes - SLOPE) < halves)
    yield {"Repeats": repeats, "Mean slope": f"{slopes.mean():.3f}", "Covered": f"{covered:.1%}"}


def assays() -> Rows:
    """Each fold hides a tenth of all four assays at once."""
    cells = pd.read_csv(Path(os.environ["BAYESMF_DATA"], "tables", "four-assays.csv"))
    cells["item"] = cells["assay"] + " " + cells["drug"].astype(str)
    cells = cells.rename(columns={"cell_line": "user", "response": "rating"})
    fold, errors = np.random.default_rng(0).permutation(len(cells)) % 10, []
    for k in range(10):
        train, test = cells[fold != k], cells[fold == k]
        means = bmf.HierarchicalPMF().sample(train).predict(test)["mean"]
        errors.append(((means - test["rating"]) ** 2).groupby(test["assay"]).mean())
    yield {assay: f"{x:.4f}" for assay, x in pd.concat(errors, axis=1).mean(axis=1).items()}


def loadings(repeats: str = "1") -> Rows:
    """600 people answer six questions on each trait, with a tenth of the answers missing."""
    for count, seed in ((x, y) for x in (3, 5, 8) for y in range(int(repeats))):
        rng = np.random.default_rng(seed)
        truth = np.eye(count).repeat(6, 0) * rng.uniform(0.5, 0.9, (6 * count, 1))
        truth *= rng.choice([-1, 1], (len(truth), 1), p=[0.25, 0.75])
        answers = rng.normal(rng.normal(size=(600, count)) @ truth.T, 0.65)
        answers[rng.random(answers.shape) < 0.1] = np.nan
        fit = bmf.HierarchicalPMF().sample(bmf.Ratings.from_dense(answers))
        found = fit.loadings()
        each = np.abs(np.corrcoef(truth.T, found.mean(("chain", "draw")).T)[:count, count:])
        yield (
            {
                "Planted": count,
                "Found": fit.components()["supported"].sum(),
                "Least correlation": f"{each[linear_sum_assignment(-each)].min():.3f}",
                "Median R-hat": f"{az.rhat(found).median():.3f}",
            }
        )


if __name__ == "__main__":
    main(__doc__, errors, rubin, assays, loadings)
