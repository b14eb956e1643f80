"""A scientist's tables: ``tables.py rubin|assays|loadings [REPEATS]``."""

import os
import sys
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import linear_sum_assignment
from splits import markdown

import bayesmf as bmf

SLOPE = 0.5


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


def rubin(repeats: int = 200) -> list[dict[str, str]]:
    studies = (study(np.random.default_rng(seed)) for seed in range(repeats))
    slopes, halves = np.transpose([pooled(bmf.Imputer().fit(x).sample(x, n=20)) for x in studies])
    covered = np.mean(np.abs(slopes - SLOPE) < halves)
    return [{"Repeats": repeats, "Mean slope": f"{slopes.mean():.3f}", "Covered": f"{covered:.1%}"}]


def assays(folds: int = 10) -> list[dict[str, str]]:
    """Each fold hides a tenth of all four assays at once."""
    cells = pd.read_csv(Path(os.environ["BAYESMF_DATA"], "tables", "four-assays.csv"))
    cells["item"] = cells["assay"] + " " + cells["drug"].astype(str)
    cells = cells.rename(columns={"cell_line": "user", "response": "rating"})
    fold, errors = np.random.default_rng(0).permutation(len(cells)) % 10, []
    for k in range(folds):
        train, test = cells[fold != k], cells[fold == k]
        means = bmf.HierarchicalPMF().sample(train).predict(test)["mean"]
        errors.append(((means - test["rating"]) ** 2).groupby(test["assay"]).mean())
    return [{assay: f"{x:.4f}" for assay, x in pd.concat(errors, axis=1).mean(axis=1).items()}]


def loadings(repeats: int = 1) -> list[dict[str, str]]:
    """600 people answer six questions on each trait, with a tenth of the answers missing."""
    rows = []
    for count, seed in ((x, y) for x in (3, 5, 8) for y in range(repeats)):
        rng = np.random.default_rng(seed)
        truth = np.eye(count).repeat(6, 0) * rng.uniform(0.5, 0.9, (6 * count, 1))
        truth *= rng.choice([-1, 1], (len(truth), 1), p=[0.25, 0.75])
        answers = rng.normal(rng.normal(size=(600, count)) @ truth.T, 0.65)
        answers[rng.random(answers.shape) < 0.1] = np.nan
        fit = bmf.HierarchicalPMF().sample(bmf.Ratings.from_dense(answers))
        found = fit.loadings()
        each = np.abs(np.corrcoef(truth.T, found.mean(("chain", "draw")).T)[:count, count:])
        rows.append(
            {
                "Planted": count,
                "Found": fit.components()["supported"].sum(),
                "Least correlation": f"{each[linear_sum_assignment(-each)].min():.3f}",
                "Median R-hat": f"{az.rhat(found).median():.3f}",
            }
        )
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    part = {x.__name__: x for x in (rubin, assays, loadings)}[sys.argv[1]]
    print(markdown(pd.DataFrame(part(*map(int, sys.argv[2:])))))
