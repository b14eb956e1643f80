"""``update`` beside a refit: for the last 5% of the training ratings, and from their first 15%.

The ratings arrive in a random order. Each update's RMSE is given as its excess over the refit's.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from splits import markdown, split

import bayesmf as bmf

FITS = {
    "PMF": bmf.PMF().fit,
    "ConstrainedPMF": bmf.ConstrainedPMF().fit,
    "AdaptivePMF": bmf.AdaptivePMF().fit,
    "HierarchicalPMF": bmf.HierarchicalPMF().fit,
    "Recommender": bmf.Recommender().fit,
    "HierarchicalPMF.sample": partial(bmf.HierarchicalPMF().sample, chains=1, draws=30),
}


def measured(
    fit: Callable[..., bmf.Fit], train: pd.DataFrame, test: bmf.Ratings, args: argparse.Namespace
) -> dict[str, str]:
    def timed(call: Callable[[], bmf.Fit]) -> tuple[bmf.Fit, float]:
        start = args.clock()
        return call(), args.clock() - start

    def excess(updated: bmf.Fit) -> str:
        return f"{updated.score(test)['rmse'] / rmse - 1:+.2%}"

    few, most = int(0.15 * len(train)), int(len(train) / 1.05)
    small, early = fit(train[:few]), fit(train[:most])  # these also do any compiling
    updated, seconds = timed(lambda: early.update(train[most:]))
    refit, refit_seconds = timed(lambda: fit(train))
    rmse = refit.score(test)["rmse"]
    row = {
        "Refit": f"{rmse:.4f}",
        "Last 5%": excess(updated),
        "Its share of the refit's time": f"{seconds / refit_seconds:.0%} of {refit_seconds:.1f} s",
    }
    for steps in args.steps:
        living = small
        for start, stop in pairwise(np.linspace(few, len(train), steps + 1).astype(int)):
            living = living.update(train[start:stop])
        row[f"From 15% in {steps}"] = excess(living)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--splits", nargs="+", default=["u1", "1M"])
    add("--fits", nargs="*", choices=FITS, default=list(FITS))
    add("--steps", nargs="*", type=int, default=[1, 10], help="numbers of updates from 15%%")
    add("--validation", action="store_true", help="judge on a fifth of the training ratings")
    cpu = {"action": "store_const", "const": time.process_time, "default": time.perf_counter}
    add("--cpu", dest="clock", **cpu, help="compare processor times, for a busy machine")
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", bmf.FitWarning)  # so few ratings may not beat Biases
    for name in args.splits:
        train, test = split(name)
        train, test = train.split(seed=1) if args.validation else (train, test)
        frame = train.to_frame().sample(frac=1, random_state=0)
        for fit in args.fits:
            rows.append({"Split": name, "Fit": f"`{fit}`"} | measured(FITS[fit], frame, test, args))
    print(markdown(pd.DataFrame(rows)))
