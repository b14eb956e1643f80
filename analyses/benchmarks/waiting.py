"""The wait for a first fit on u1, and for intervals on 1M, beside another version of bayesmf.

Both versions run with this interpreter and its libraries, one process at a time and in turn.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from splits import split

import bayesmf as bmf


def sample() -> None:
    """Save a posterior with as many draws as the default keeps. Its warm-up does not matter."""
    warnings.simplefilter("ignore")
    bmf.HierarchicalPMF().sample(split("1M")[0], chains=2, tune=20, draws=200).save("posterior.nc")


def predict() -> None:
    """Save the answers for 1M's test pairs, with the seconds that they took."""
    fit, pairs = bmf.load("posterior.nc"), split("1M")[1].to_frame()
    fit.predict(pairs[:10])
    start = time.perf_counter(), time.process_time()
    answers = fit.predict(pairs)[["mean", "sd", "lower", "upper"]]
    seconds = np.subtract((time.perf_counter(), time.process_time()), start)
    np.savez("answers.npz", answers=answers, seconds=seconds)


def clocks() -> np.ndarray:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), used.ru_utime + used.ru_stime])


def run(version: Path, folder: Path, caches: str, *arguments: object) -> np.ndarray:
    """Run Python on a version with the caches of this name, and return its wall and CPU time."""
    settings = {
        "PYTHONPATH": str(version),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "NUMBA_CACHE_DIR": str(folder / caches / "numba"),
        "PYTENSOR_FLAGS": f"base_compiledir={folder / caches / 'pytensor'}",
    }
    start, command = clocks(), [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, capture_output=True)
    return clocks() - start


def report(work: str, seconds: list) -> None:
    """``seconds`` has the axes (repeat, version, clock)."""
    ours, theirs = np.transpose(seconds, (1, 0, 2))
    (wall, _), (before, _), ratios = (np.median(x, 0) for x in (ours, theirs, theirs / ours))
    print(
        f"{work}: {wall:.2f} s against {before:.2f} s, {ratios[0]:.2f}x ({ratios[1]:.2f}x in CPU)"
    )


def race(other: Path, folder: Path, repeats: int) -> None:
    versions = {"ours": Path(bmf.__file__).parents[1], "theirs": other}
    ratings = Path(os.environ["BAYESMF_DATA"], "ml-100k", "u1.base").resolve()

    def fits(caches: str) -> list[np.ndarray]:
        command = "-m", "bayesmf", "fit", ratings, "--out", "model.nc"
        return [run(path, folder, f"{name}-{caches}", *command) for name, path in versions.items()]

    def intervals(name: str) -> dict[str, np.ndarray]:
        run(versions[name], folder, f"{name}-warm", Path(__file__).resolve(), "--task", "predict")
        return dict(np.load(folder / "answers.npz"))

    fits("warm")  # this also writes the bytecode, as an install does
    report("bayesmf fit, cold caches", [fits(f"cold-{k}") for k in range(repeats)])
    report("bayesmf fit, warm caches", [fits("warm") for _ in range(repeats)])
    run(other, folder, "theirs-warm", Path(__file__).resolve(), "--task", "sample")
    rounds = [[intervals(name) for name in versions] for _ in range(repeats)]
    report("predict with intervals", [[x["seconds"] for x in both] for both in rounds])
    ours, theirs = (x["answers"] for x in rounds[0])
    print(f"The largest difference between the answers is {np.abs(ours - theirs).max():.1e}.")


if __name__ == "__main__":
    tasks = {"sample": sample, "predict": predict}
    parser = argparse.ArgumentParser(description=__doc__)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("other", nargs="?", type=Path, help="a folder with an older bayesmf/ in it")
    either.add_argument("--task", choices=tasks, help=argparse.SUPPRESS)
    parser.add_argument("--repeats", type=int, default=3)
    if (args := parser.parse_args()).task:
        tasks[args.task]()
    elif not (args.other / "bayesmf").is_dir():
        parser.error(f"{args.other} has no folder bayesmf")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            race(args.other.resolve(), Path(scratch), args.repeats)
