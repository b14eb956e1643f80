"""Race bayesmf against other libraries on MovieLens 1M, and write the docs' tables and plot.

Each contender has a process of its own. Its first call includes imports and loading compiled
code. Warm calls of a pair alternate, and the median of their ratios is reported.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from contenders import CONTENDERS
from splits import markdown, peak_memory, split

DOCS = Path(__file__).parents[2] / "docs"
RACES = {
    "A Gibbs sweep of Bayesian PMF": ("bayesmf, 50 sweeps", "SMURFF, 50 sweeps"),
    "Reaching RMSE 0.829": ("bayesmf, short HierarchicalPMF run", "myFM"),
    "Reaching RMSE 0.850": ("bayesmf, short AdaptivePMF run", "cmfrec, quick"),
}


def run(name: str, frames: list[pd.DataFrame], *, scored: bool = False) -> dict[str, float]:
    train, test = frames
    start = time.perf_counter()
    predict = CONTENDERS[name](train, test)
    result = {"seconds": time.perf_counter() - start}
    result["peak"] = peak_memory()
    if scored:
        result["rmse"] = np.sqrt(np.mean((np.clip(predict(), 1, 5) - test["rating"]) ** 2))
    return result


@contextmanager
def process(**environment: str) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield pool


def time_together(
    names: tuple[str, ...], frames: list[pd.DataFrame], repeats: int
) -> dict[str, dict]:
    results = {}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(process()) for name in names}
        for name, pool in pools.items():
            results[name] = pool.submit(run, name, frames, scored=True).result() | {"warm": []}
        for name, pool in list(pools.items()) * repeats:
            results[name]["warm"].append(pool.submit(run, name, frames).result()["seconds"])
    for name in (name for name in names if name.startswith("bayesmf") and "sweeps" not in name):
        with (
            tempfile.TemporaryDirectory() as empty,
            process(NUMBA_CACHE_DIR=empty, PYTENSOR_FLAGS=f"base_compiledir={empty}") as pool,
        ):
            results[name]["cold"] = pool.submit(run, name, frames).result()["seconds"]
    print(results, flush=True)
    return results


def time_gradient() -> dict[str, float]:
    from gradient import measure

    return measure()


def tables(results: dict[str, dict], gradient: dict[str, float]) -> dict[str, pd.DataFrame]:
    warm = {name: statistics.median(result["warm"]) for name, result in results.items()}
    races = [
        (
            work,
            theirs.split(",")[0],
            warm[theirs],
            warm[ours],
            np.median(np.divide(results[theirs]["warm"], results[ours]["warm"])),
        )
        for work, (ours, theirs) in RACES.items()
    ]
    races[0] = (*races[0][:2], races[0][2] / 50, races[0][3] / 50, races[0][4])
    plain = gradient.pop("plain PyMC")
    races += [
        (f"Log density and gradient, {way}", "plain PyMC", plain, ours, plain / ours)
        for way, ours in gradient.items()
    ]
    ratios = pd.DataFrame(
        [
            (work, peer, duration(a), duration(b), f"{ratio:.1f}")
            for work, peer, a, b, ratio in races
        ],
        columns=["Work", "Peer", "Its time", "bayesmf's time", "Times as fast"],
    )
    each = pd.DataFrame(
        [
            (
                name,
                f"{x['rmse']:.4f}",
                *map(duration, (warm[name], x["seconds"], x.get("cold"))),
                f"{x['peak']:.2f} GB",
            )
            for name, x in results.items()
            if "sweeps" not in name
        ],
        columns=["Fit", "Test RMSE", "Warm", "First call", "Cold cache", "Peak memory"],
    )
    return {"races": ratios, "fits": each}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def plot(results: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        if "sweeps" not in name:
            point, mine = (statistics.median(result["warm"]), result["rmse"]), "bayesmf" in name
            color = "C0" if mine else "0.35"
            left = mine and "Constrained" not in name  # it all but coincides with AdaptivePMF
            axes.plot(*point, "o" if mine else "s", color=color)
            axes.annotate(
                name.removeprefix("bayesmf, "),
                point,
                xytext=(-6 if left else 6, 0),
                textcoords="offset points",
                ha="right" if left else "left",
                va="center",
                color=color,
                fontsize=9,
            )
    axes.set(
        xscale="log",
        xlabel="Seconds from a DataFrame to a fitted model",
        ylabel="Test RMSE, in stars",
    )
    axes.set_title("MovieLens 1M: bayesmf (blue) and other libraries (grey)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.set_xlim(left=axes.get_xlim()[0] / 4)  # room for the labels
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls of each pair")
    args = parser.parse_args()
    # Every library threads its own loops, and is slowed if BLAS adds threads inside them.
    os.environ.update(
        BAYESMF_THREADS=args.threads,
        OMP_NUM_THREADS=args.threads,
        OPENBLAS_NUM_THREADS="1",
        TQDM_DISABLE="1",
    )
    frames, results = [part.to_frame()[["user", "item", "rating"]] for part in split("1M")], {}
    for pair in RACES.values():
        results |= time_together(pair, frames, args.repeats)
    for name in [name for name in CONTENDERS if name not in results]:
        results |= time_together((name,), frames, 1)
    with process() as pool:
        gradient = pool.submit(time_gradient).result()
    page = (DOCS / "benchmarks.md").read_text()
    for name, table in tables(results, gradient).items():
        print(text := markdown(table))
        page = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{text}\n\2", page)
    (DOCS / "benchmarks.md").write_text(page)
    plot(results, DOCS / "images" / "rmse-against-time.png")


if __name__ == "__main__":
    main()
