"""Time, memory and traffic on simulated, long-tailed ratings, up to the size of the Netflix Prize.

Each row has a process of its own, whose peak includes any ratings that it holds.
"""

import argparse
import logging
import pickle
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client, Future
from splits import markdown, peak_memory, process

import bayesmf as bmf
from bayesmf.inference.gibbs.chains import Chain

Row = dict[str, Any]

HIERARCHICAL = bmf.HierarchicalPMF(rank=30, likelihood="ordinal")
ADAPTIVE = bmf.AdaptivePMF(rank=30, likelihood="normal")
SWEEPS, ITERATIONS = 10, 10
FITS = {
    "`Biases`": bmf.baselines.Biases().fit,
    "`AdaptivePMF.fit`": partial(ADAPTIVE.fit, max_iter=ITERATIONS),
    "`HierarchicalPMF.sample`": partial(HIERARCHICAL.sample, chains=1, tune=SWEEPS - 2, draws=2),
    "`WSNM.fit`": partial(bmf.WSNM(rank=30, penalty=0.7).fit, max_iter=ITERATIONS, tol=None),
}


def simulate(millions: float) -> bmf.Ratings:
    """Ratings per user stay as at Netflix, and the catalogue grows more slowly than the users."""
    size, items = int(millions * 1e6), np.interp(millions, [0, 1, 10, 30], [1500, 3700, 1e4, 17770])
    return bmf.datasets.simulate(users=size // 208, items=int(items), ratings=size, rank=10)


def write(millions: float, folder: Path, as_table: bool) -> None:
    (folder / "ratings.pickle").write_bytes(pickle.dumps(ratings := simulate(millions)))
    if as_table:
        table = dd.from_pandas(ratings.to_frame().sample(frac=1, random_state=0), chunksize=10**6)
        table.to_parquet(folder / "table", write_index=False)


def read(folder: Path) -> bmf.Ratings:
    with (folder / "ratings.pickle").open("rb") as file:
        return pickle.load(file)


def alone(task: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    with process(**environment) as pool:
        return pool.submit(task, *arguments).result()


def meters() -> np.ndarray:
    """Traffic is all that crosses the loopback interface, so what is relayed counts twice."""
    return np.array([time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent])


def sweep(model: Any, ratings: bmf.Ratings, read_meters: Any = meters, count: int = 6) -> Any:
    """Return how far the meters move in a mean sweep of a warm-up, after the first."""
    seen, advance = [], Chain.advance

    def metered(*arguments: Any) -> None:
        seen.append(read_meters())
        advance(*arguments)

    with patch.object(Chain, "advance", metered):
        model.sample(ratings, chains=1, tune=count + 1, draws=1)
    return (seen[-1] - seen[1]) / count


def iteration(ratings: bmf.Ratings) -> np.ndarray:
    """Like `sweep`, for a point fit."""
    seen = [meters()]
    for count in (2, 2 + ITERATIONS):
        ADAPTIVE.fit(ratings, max_iter=count)
        seen.append(meters())
    return np.diff(seen, 2, axis=0)[0] / ITERATIONS


def fit(name: str, folder: Path) -> Row:
    FITS[name](bmf.datasets.simulate())  # compiles
    ratings, start = read(folder), time.perf_counter()
    history = FITS[name](ratings).history
    seconds, passes = time.perf_counter() - start, SWEEPS if "sample" in name else len(history)
    return {
        "Fit": name,
        "Ratings": f"{len(ratings) / 1e6:g}M",
        "Iterations": passes,
        "Time": f"{seconds:.1f} s",
        "Per rating and iteration": f"{seconds / passes / len(ratings) * 1e9:.0f} ns",
        "Peak memory": f"{peak_memory():.2f} GB",
    }


def fits(folder: Path) -> Iterator[Row]:
    """Whole calls with few iterations, so the times include their starts and checks."""
    return (alone(fit, name, folder) for name in FITS)


WORK = {
    "`HierarchicalPMF` sweep": partial(sweep, HIERARCHICAL),
    "`AdaptivePMF` sweep": partial(sweep, ADAPTIVE),
    "`AdaptivePMF` iteration": iteration,
}


def cluster() -> Client:
    # Without a limit nothing is spilled to disk, which would flatter the peaks.
    options = {"memory_limit": None, "dashboard_address": None, "silence_logs": logging.ERROR}
    return Client(n_workers=2, threads_per_worker=1, **options)


def locally(folder: Path) -> list[float]:
    ADAPTIVE.fit(bmf.datasets.simulate(), max_iter=2)  # compiles
    ratings = read(folder)
    return [work(ratings)[0] for work in WORK.values()]


def remotely(folder: Path) -> list[tuple[float, ...]]:
    with cluster() as client:
        small = dd.from_pandas(bmf.datasets.simulate().to_frame(), 2)
        ADAPTIVE.fit(bmf.Ratings.from_dask(small), max_iter=2)  # compiles
        start, ratings = (
            time.perf_counter(),
            bmf.Ratings.from_dask(dd.read_parquet(folder / "table")),
        )
        print(f"{ratings} took {time.perf_counter() - start:.0f} s", flush=True)
        return [
            (*work(ratings), max(client.run(peak_memory).values()), peak_memory())
            for work in WORK.values()
        ]


def sharded(folder: Path) -> Iterator[Row]:
    """Two workers of one thread each, beside two threads of one process."""
    local, remote = alone(locally, folder, BAYESMF_THREADS="2"), alone(remotely, folder)
    for name, here, (there, sent, worker, client) in zip(WORK, local, remote, strict=True):
        yield {
            "Work": name,
            "Local": f"{here:.2f} s",
            "Sharded": f"{there:.2f} s",
            "Ratio": f"{there / here:.2f}",
            "Traffic": f"{sent / 1e6:.0f} MB",
            "A worker's peak so far": f"{worker:.2f} GB",
            "The client's": f"{client:.2f} GB",
        }


def count_calls(dask_worker: Any) -> None:
    """Count what workers ask of each other without a task."""
    handler, dask_worker.calls = dask_worker.handlers["actor_execute"], 0

    async def counted(**message: Any) -> Any:
        dask_worker.calls += 1
        return await handler(**message)

    dask_worker.handlers["actor_execute"] = counted


def tasks(folder: Path) -> Iterator[Row]:
    """A round trip is the client's wait for a result, after it has submitted more tasks."""
    seen, submit, result = Counter[str](), Client.submit, Future.result

    def submitting(*arguments: Any, **options: Any) -> Future:
        seen.update(tasks=1, unanswered=1)
        return submit(*arguments, **options)

    def waiting(*arguments: Any) -> Any:
        seen["trips"] += bool(seen.pop("unanswered", 0))
        return result(*arguments)

    def counts() -> np.ndarray:
        calls = sum(client.run(lambda dask_worker: dask_worker.calls).values())
        return np.array([seen["tasks"], seen["trips"], calls, time.perf_counter()])

    names = "Tasks", "Client's round trips", "Round trips between workers", "Seconds"
    with (
        cluster() as client,
        patch.object(Client, "submit", submitting),
        patch.object(Future, "result", waiting),
    ):
        client.run(count_calls)
        ratings = bmf.Ratings.from_dask(dd.read_parquet(folder / "table"))
        for model in (HIERARCHICAL, ADAPTIVE):
            found = sweep(model, ratings, counts, 25).round(2).tolist()
            yield {"Model": f"`{type(model).__name__}`"} | dict(zip(names, found, strict=True))


def main() -> None:
    parser, rows = argparse.ArgumentParser(description=__doc__), []
    commands = parser.add_subparsers(required=True)
    for run, millions in {fits: [1, 10, 100], sharded: [30], tasks: [0.1]}.items():
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.add_argument("--millions", type=float, nargs="+", default=millions)
        command.set_defaults(run=run)
    args = parser.parse_args()
    for millions in args.millions:
        with tempfile.TemporaryDirectory() as folder:
            alone(write, millions, Path(folder), args.run is not fits)
            for row in args.run(Path(folder)):
                print(row, flush=True)
                rows.append(row)
    print(markdown(pd.DataFrame(rows)))


warnings.simplefilter("ignore", bmf.FitWarning)  # the runs are cut short on purpose

if __name__ == "__main__":
    main()
