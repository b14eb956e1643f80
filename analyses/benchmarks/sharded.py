"""Memory and traffic of fits and posteriors on sharded ratings.

The ratings are simulated, and written to Parquet in random order. Traffic is all that crosses the
loopback interface, so it counts both legs of what passes through the scheduler.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client
from peers import process
from splits import markdown, peak_memory, split

import bayesmf as bmf
from bayesmf.inference.gibbs.chains import Chain

FEW, MANY = 5, 25


def write(millions: int, each: int, folder: Path) -> None:
    size = millions * 1_000_000
    frame = bmf.datasets.simulate(
        users=size // each, items=17_770, ratings=size, rank=10
    ).to_frame()
    for k, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(size), millions)):
        frame.take(rows).to_parquet(folder / f"{k}.parquet", index=False)


def meters() -> np.ndarray:
    return np.array([time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent])


def iteration(model: Any, ratings: bmf.Ratings) -> np.ndarray:
    """Return the seconds and the bytes of one iteration of a point fit."""
    seen = [meters()]
    for iterations in (FEW, MANY):
        model.fit(ratings, max_iter=iterations)
        seen.append(meters())
    return np.diff(seen, 2, axis=0)[0] / (MANY - FEW)


def sweep(model: Any, ratings: bmf.Ratings) -> np.ndarray:
    """Like `iteration`, for the median sweep of a warm-up."""
    seen, advance = [], Chain.advance

    def metered(*args: Any) -> None:
        seen.append(meters())
        advance(*args)

    with patch.object(Chain, "advance", metered):
        model.sample(ratings, chains=1, tune=FEW, draws=1)
    return np.median(np.diff(seen, axis=0), axis=0)


WORK = {
    "iteration": (iteration, [bmf.AdaptivePMF(rank=30), bmf.ConstrainedPMF(rank=30)]),
    "sweep": (sweep, [bmf.AdaptivePMF(rank=30), bmf.HierarchicalPMF(rank=30)]),
}


def cluster(workers: int) -> Client:
    # Without a limit nothing is spilled to disk, which would flatter the peaks.
    return Client(
        n_workers=workers, threads_per_worker=1, memory_limit=None, dashboard_address=None
    )


def costs(work: str, workers: int, folder: Path) -> dict[str, Any]:
    warnings.simplefilter("ignore", bmf.FitWarning)  # the fits are cut short on purpose
    cost, models = WORK[work]
    with cluster(workers) as client:
        small = bmf.Ratings.from_dask(dd.from_pandas(bmf.datasets.simulate().to_frame(), 2))
        for model in models:
            cost(model, small)  # compiles
        idle = max(client.run(peak_memory).values())
        start = time.perf_counter()
        ratings = bmf.Ratings.from_dask(dd.read_parquet(folder))
        row = {"Workers": workers, "Users": f"{len(ratings.users):,}"}
        row["Sharding"] = f"{time.perf_counter() - start:.0f} s"
        for model in models:
            seconds, sent = cost(model, ratings)
            row[f"`{type(model).__name__}` {work}"] = f"{seconds:.1f} s, {sent / 1e6:.0f} MB"
        peaks = sorted(client.run(peak_memory).values())
        sizes = dict(zip((x.key for x in ratings.parts.futures), shard_sizes(ratings), strict=True))
        held = [sum(sizes.get(key, 0) for key in keys) for keys in client.has_what().values()]
    print(f"{ratings}; a worker without ratings peaks at {idle:.2f} GB; with, {peaks}")
    return row | {
        "Most ratings on a worker": f"{max(held) / len(ratings):.0%}",
        "Largest worker's peak": f"{peaks[-1]:.2f} GB",
        "Client's peak": f"{peak_memory():.2f} GB",
    }


def shard_sizes(ratings: Any) -> list[int]:
    return [ratings._counts["user"][run].sum() for run in ratings.parts.runs]


def accuracy(workers: int, seeds: int) -> pd.DataFrame:
    """Return the test RMSE on u1 of a sharded chain, beside that of local ones."""
    (train, test), rows = split("u1"), []
    with cluster(workers):
        sharded = bmf.Ratings.from_dask(dd.from_pandas(train.to_frame(), workers))
        for kind in (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF):
            there, *here = (
                kind(rank=10).sample(x, seed=seed, chains=1, tune=15, draws=35).score(test)["rmse"]
                for seed, x in enumerate([sharded, *[train] * seeds])
            )
            local = f"{np.mean(here):.4f} ± {np.std(here, ddof=1):.4f}"
            rows.append({"Model": f"`{kind.__name__}`", "Sharded": f"{there:.4f}", "Local": local})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=[*WORK, "accuracy"])
    parser.add_argument("--millions", type=int, default=30)
    parser.add_argument("--workers", type=int, nargs="+", default=[2])
    parser.add_argument("--each", type=int, nargs="+", default=[208], help="ratings a user")
    args, rows = parser.parse_args(), []
    if args.work == "accuracy":
        print(markdown(accuracy(args.workers[0], seeds=6)))
        return
    for each in args.each:
        with tempfile.TemporaryDirectory() as folder:
            with process() as pool:
                pool.submit(write, args.millions, each, Path(folder)).result()
            for workers in args.workers:
                with process() as pool:
                    rows.append(pool.submit(costs, args.work, workers, Path(folder)).result())
                print(rows[-1], flush=True)
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
