"""The benchmark splits, and what the scripts here have in common."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import bayesmf as bmf

RANKS = {"u1": 10, "1M": 30, "1M 90/10": 30, "MT": 10}
FIELD = ["amazon-music", "book-crossing", "ccle", "filmtrust", "insteval", "jester", "steam"]
FIELD += ["verbal-aggression"]


@cache
def split(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    """Return the train and test ratings of one of `RANKS`, from ``$BAYESMF_DATA``."""
    if name == "u1":
        folder = Path(os.environ["BAYESMF_DATA"], "ml-100k")
        return bmf.read_ratings(folder / "u1.base"), bmf.read_ratings(folder / "u1.test")
    ratings = bmf.datasets.load("movietweetings-100k" if name == "MT" else "ml-1m")
    return ratings.split(test_size=0.1 if name == "1M 90/10" else 0.2, seed=0)


def mostly_fives(share: float) -> bmf.Ratings:
    """Simulate ratings, and cut them again so that this share is five stars."""
    frame = bmf.datasets.simulate(users=1000, items=500, ratings=20_000).to_frame()
    place = (frame["rating"] + np.random.default_rng(0).normal(0, 0.7, len(frame))).rank(pct=True)
    stars = np.minimum(1 + np.floor(4 * place / (1 - share)), 5)
    return bmf.Ratings.from_frame(frame.assign(rating=stars))


def ratings_of(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    if name in FIELD:
        return bmf.read_ratings(Path(os.environ["BAYESMF_DATA"], "field", f"{name}.csv")).split()
    return mostly_fives(int(name[:2]) / 100).split() if "%" in name else split(name)


def markdown(table: pd.DataFrame) -> str:
    """Return a table of text as the docs show it."""
    rows = [list(table.columns), ["---"] * table.shape[1], *table.fillna("").to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def peak_memory() -> float:
    """Return this process's peak in GB, on Linux. ``getrusage`` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
