"""The benchmark splits, and what the scripts here have in common."""

import os
from functools import cache
from pathlib import Path

import pandas as pd

import bayesmf as bmf

RANKS = {"u1": 10, "1M": 30, "1M 90/10": 30, "MT": 10}


@cache
def split(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    """Return the train and test ratings of one of `RANKS`, from ``$BAYESMF_DATA``."""
    if name == "u1":
        folder = Path(os.environ["BAYESMF_DATA"], "ml-100k")
        return bmf.read_ratings(folder / "u1.base"), bmf.read_ratings(folder / "u1.test")
    ratings = bmf.datasets.load("movietweetings-100k" if name == "MT" else "ml-1m")
    return ratings.split(test_size=0.1 if name == "1M 90/10" else 0.2, seed=0)


def markdown(table: pd.DataFrame) -> str:
    """Return a table of text as the docs show it."""
    rows = [list(table.columns), ["---"] * table.shape[1], *table.fillna("").to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def peak_memory() -> float:
    """Return this process's peak in GB, on Linux. ``getrusage`` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
