"""The time of a sweep and of a point fit's iteration, beside another install of bayesmf."""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from splits import split

import bayesmf as bmf


def work() -> dict:
    """Return functions that each make a given number of steps."""
    train = split("1M")[0]
    books = bmf.read_ratings(Path(os.environ["BAYESMF_DATA"], "field", "book-crossing.csv"))
    books, _ = books.split()

    def sweeps(model: bmf.PMF, ratings: bmf.Ratings, first: int, steps: int) -> None:
        model.sample(ratings, chains=1, tune=first + steps, draws=1)

    def iterations(model: bmf.PMF, steps: int) -> None:
        model.fit(train, max_iter=5 + steps, tol=0)

    full, best = bmf.AdaptivePMF(prior="full"), bmf.HierarchicalPMF()
    return {
        "Bayesian PMF, sweep": partial(sweeps, full, train, 12),
        "HierarchicalPMF, sweep": partial(sweeps, best, train, 12),
        "Bayesian PMF, sweep of books": partial(sweeps, full, books, 12),
        "HierarchicalPMF, sweep of books": partial(sweeps, best, books, 12),
        "PMF, iteration": partial(iterations, bmf.PMF()),
        "AdaptivePMF, iteration": partial(iterations, bmf.AdaptivePMF()),
    }


def serve() -> None:
    """Answer each line that names some work with the seconds for one of its steps."""
    warnings.simplefilter("ignore")
    tasks, steps = work(), 30
    for task in tasks.values():
        task(0)
    print(json.dumps(list(tasks)), flush=True)
    for line in sys.stdin:
        seconds = []
        for count in (0, steps):
            start = time.perf_counter()
            tasks[line.strip()](count)
            seconds.append(time.perf_counter() - start)
        print((seconds[1] - seconds[0]) / steps, flush=True)


def race(other: str, repeats: int) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([python, __file__], **pipes) for python in (sys.executable, other)]
    names, _ = (json.loads(process.stdout.readline()) for process in both)

    def timed(process: subprocess.Popen, name: str) -> float:
        print(name, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    for name in names:
        ours, theirs = np.transpose([[timed(x, name) for x in both] for _ in range(repeats)])
        print(
            f"{name}: {np.median(ours):.4f} s, {np.median(ours / theirs):.2f} of the other's time"
        )
    for process in both:
        process.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="the other install's interpreter")
    parser.add_argument("--repeats", type=int, default=5)
    if (args := parser.parse_args()).python:
        race(args.python, args.repeats)
    else:
        serve()
