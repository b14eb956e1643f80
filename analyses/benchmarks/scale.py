"""Time and peak memory on simulated, long-tailed ratings, up to the size of the Netflix Prize.

Each fit has a process of its own, whose peak includes the ratings themselves.
"""

import argparse
import pickle
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from peers import process
from splits import markdown, peak_memory

import bayesmf as bmf
from bayesmf.inference.gibbs.chains import Chain

# Ratings per user stay as at Netflix, and the catalogue grows more slowly than the audience.
SIZES = {1: (4_802, 3_700), 10: (48_019, 10_000), 100: (480_189, 17_770)}
FITS = {
    "`Biases`": lambda train: bmf.baselines.Biases().fit(train),
    "`ConstrainedPMF.fit`": lambda train: bmf.ConstrainedPMF(rank=30).fit(train),
    "`AdaptivePMF.fit`": lambda train: bmf.AdaptivePMF(rank=30).fit(train),
    "`HierarchicalPMF.sample`": lambda train: bmf.HierarchicalPMF(rank=30).sample(
        train, chains=1, tune=15, draws=15, thin=3
    ),
    "`WSNM.fit`": lambda train: bmf.WSNM(rank=30, penalty=0.7).fit(train, max_iter=30, tol=None),
}


def simulate(millions: int, path: Path) -> None:
    users, items = SIZES[millions]
    ratings = bmf.datasets.simulate(users=users, items=items, ratings=millions * 1_005_000, rank=10)
    with path.open("wb") as file:
        pickle.dump(ratings.split(test_size=5 / 1005), file)


def run(name: str, path: Path) -> dict[str, str]:
    warnings.simplefilter("ignore", bmf.FitWarning)  # the status is in the table
    FITS[name](bmf.datasets.simulate())  # compiles
    with path.open("rb") as file:
        train, test = pickle.load(file)
    start = time.perf_counter()
    fit = FITS[name](train)
    seconds = time.perf_counter() - start
    passes = 30 if "sample" in name else len(fit.history)
    return {
        "Fit": name,
        "Ratings": f"{len(train) / 1e6:.0f}M",
        "Iterations": f"{passes}, {fit.status}",
        "Time": f"{seconds:.1f} s",
        "Per rating and iteration": f"{seconds / passes / len(train) * 1e9:.0f} ns",
        "Peak memory": f"{peak_memory():.2f} GB",
        "Held-out RMSE": f"{fit.score(test)['rmse']:.4f}",
    }


def sweep(path: Path) -> dict[str, str]:
    """Time the sweeps of `HierarchicalPMF` alone, without the start of a chain."""
    with path.open("rb") as file:
        train, _ = pickle.load(file)
    starts, advance = [], Chain.advance

    def timed(*args: object) -> None:
        starts.append(time.perf_counter())
        advance(*args)

    with patch.object(Chain, "advance", timed):
        tune = 5 if len(train) > 2e7 else 40
        bmf.HierarchicalPMF(rank=30).sample(train, chains=1, tune=tune, draws=1)
    seconds = np.median(np.diff(starts))
    return {
        "Fit": "A sweep",
        "Ratings": f"{len(train) / 1e6:.0f}M",
        "Time": f"{seconds:.2f} s",
        "Per rating and iteration": f"{seconds / len(train) * 1e9:.0f} ns",
        "Peak memory": f"{peak_memory():.2f} GB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", default="", help="run the fits whose name contains this")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.pickle")
        for millions in args.millions:
            with process() as pool:
                pool.submit(simulate, millions, path).result()
            for name in (name for name in [*FITS, "sweep"] if args.only in name):
                task = partial(run, name) if name in FITS else sweep
                with process() as pool:
                    rows.append(pool.submit(task, path).result())
                print(rows[-1], flush=True)
    print(markdown(pd.DataFrame(rows).sort_values("Fit", kind="stable")))


if __name__ == "__main__":
    main()
