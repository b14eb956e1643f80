"""The benchmark splits, and what the scripts here have in common."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesmf as bmf

RANKS = {"u1": 10, "1M": 30, "1M 90/10": 30, "MT": 10}
FIELD = ["amazon-music", "book-crossing", "ccle", "filmtrust", "insteval", "jester", "steam"]
FIELD += ["verbal-aggression"]
TABLES = ["colleges", "cars", "batters", "biopsies"]
SIMULATED = {
    "counts": lambda score, rng: rng.poisson(2 * np.exp(score)),
    "amounts": lambda score, rng: rng.lognormal(2 + score, 0.7),
    "zero-inflated": lambda score, rng: (
        rng.lognormal(2 + score, 0.7) * (rng.random(len(score)) < expit(score))
    ),
    "fives": lambda score, rng: np.minimum(
        1 + np.floor(40 * pd.Series(rng.normal(score, 0.7)).rank(pct=True)), 5
    ),
}
"""How each value arises from its score. Of the last, 90% are five stars."""


@cache
def split(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    """Return the train and test ratings of one of `RANKS`, from ``$BAYESMF_DATA``."""
    if name == "u1":
        folder = Path(os.environ["BAYESMF_DATA"], "ml-100k")
        return bmf.read_ratings(folder / "u1.base"), bmf.read_ratings(folder / "u1.test")
    ratings = bmf.datasets.load("movietweetings-100k" if name == "MT" else "ml-1m")
    return ratings.split(test_size=0.1 if name == "1M 90/10" else 0.2, seed=0)


def planted_scores(pairs: bmf.Ratings, rng: np.random.Generator) -> np.ndarray:
    """Return a score for each pair, from biases and three factors."""
    sds = [0.4, 0.55, 0.55, 0.55]
    users = rng.normal(0, sds, (len(pairs.users), 4))[pairs.user_index]
    items = rng.normal(0, sds, (len(pairs.items), 4))[pairs.item_index]
    return users[:, 0] + items[:, 0] + np.vecdot(users[:, 1:], items[:, 1:])


def ratings_of(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    if name in FIELD:
        return bmf.read_ratings(Path(os.environ["BAYESMF_DATA"], "field", f"{name}.csv")).split()
    if name not in SIMULATED:
        return split(name)
    pairs = bmf.datasets.simulate(users=600, items=300, ratings=20_000)
    rng = np.random.default_rng(0)
    values = SIMULATED[name](planted_scores(pairs, rng), rng)
    return bmf.Ratings.from_frame(pairs.to_frame().assign(rating=values)).split()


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


def markdown(table: pd.DataFrame) -> str:
    """Return a table of text as the docs show it."""
    rows = [list(table.columns), ["---"] * table.shape[1], *table.fillna("").to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


@contextmanager
def process(**environment: str) -> Iterator[ProcessPoolExecutor]:
    """A fresh process, so that its imports, caches and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield pool


def peak_memory() -> float:
    """Return this process's peak in GB, on Linux. ``getrusage`` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
