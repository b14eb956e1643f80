"""Memory and traffic of fits on sharded ratings, as workers are added.

The ratings are simulated, and written to Parquet in random order. Traffic is all that crosses the
loopback interface, so it counts both legs of what passes through the scheduler.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from peers import process
from splits import markdown, peak_memory

import bayesmf as bmf

FEW, MANY = 5, 25


def write(millions: int, folder: Path) -> None:
    size = millions * 1_000_000
    frame = bmf.datasets.simulate(users=size // 208, items=17_770, ratings=size, rank=10).to_frame()
    for k, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(size), millions)):
        frame.take(rows).to_parquet(folder / f"{k}.parquet", index=False)


def cost(model: bmf.PMF | bmf.AdaptivePMF, ratings: bmf.Ratings, iterations: int) -> np.ndarray:
    """Return the seconds and the bytes of a fit."""

    def meters() -> np.ndarray:
        return np.array([time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent])

    before = meters()
    model.fit(ratings, max_iter=iterations)
    return meters() - before


def run(workers: int, folder: Path) -> dict[str, str]:
    import dask.dataframe as dd
    from distributed import Client

    warnings.simplefilter("ignore", bmf.FitWarning)  # the fits are cut short on purpose
    models = bmf.AdaptivePMF(rank=30), bmf.ConstrainedPMF(rank=30)
    # Without a limit nothing is spilled to disk, which would flatter the peaks.
    options = {"threads_per_worker": 1, "memory_limit": None, "dashboard_address": None}
    with Client(n_workers=workers, **options) as client:
        small = bmf.Ratings.from_dask(dd.from_pandas(bmf.datasets.simulate().to_frame(), 2))
        for model in models:
            cost(model, small, FEW)  # compiles
        idle = max(client.run(peak_memory).values())
        start = time.perf_counter()
        ratings = bmf.Ratings.from_dask(dd.read_parquet(folder))
        row = {"Workers": workers, "Shards": ratings.describe()["shards"]}
        row["Sharding"] = f"{time.perf_counter() - start:.0f} s"
        for model in models:
            few, many = cost(model, ratings, FEW), cost(model, ratings, MANY)
            seconds, sent = (many - few) / (MANY - FEW)
            row[f"`{type(model).__name__}` iteration"] = f"{seconds:.1f} s, {sent / 1e6:.0f} MB"
        peaks = sorted(client.run(peak_memory).values())
    print(f"{ratings}; a worker without ratings peaks at {idle:.2f} GB; with, {peaks}")
    return row | {
        "Largest worker's peak": f"{peaks[-1]:.2f} GB",
        "Client's peak": f"{peak_memory():.2f} GB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=30)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        with process() as pool:
            pool.submit(write, args.millions, Path(folder)).result()
        for workers in args.workers:
            with process() as pool:
                rows.append(pool.submit(run, workers, Path(folder)).result())
            print(rows[-1], flush=True)
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
