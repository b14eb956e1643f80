"""The benchmark splits, and what the scripts here have in common."""

import argparse
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesmf as bmf

type Rows = Iterator[dict[str, object]]

FIELD = ["amazon-music", "book-crossing", "ccle", "filmtrust", "insteval", "jester", "steam"]
FIELD += ["verbal-aggression"]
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
    """Return the train and test ratings of u1, 1M, "1M 90/10" or MT, from ``$BAYESMF_DATA``."""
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


def main(about: str, *parts: Callable[..., Rows]) -> None:
    """Print the rows of the part that the command line names, as they come."""
    named = {part.__name__: part for part in parts}
    listing = "\n".join(f"{name}: {part.__doc__}" for name, part in named.items())
    parser = argparse.ArgumentParser(
        description=about, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=named)
    parser.add_argument("arguments", nargs="*", help="such as the data sets to run")
    parser.add_argument("--validation", action="store_true", help="leave the test ratings alone")
    args, columns = parser.parse_intermixed_args(), None
    warnings.simplefilter("ignore")
    for row in named[args.part](*args.arguments, **{"validation": True} if args.validation else {}):
        lines = markdown(pd.DataFrame([row])).splitlines()
        print(*lines[2 if list(row) == columns else 0 :], sep="\n", flush=True)
        columns = list(row)
