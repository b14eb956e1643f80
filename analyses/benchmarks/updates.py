"""``update`` beside a refit on 1M: for the last 5% of the training ratings, and in twenty steps.

The ratings arrive in a random order, and the twenty steps start from four fifths of them. With
``--validation``, a fifth of the training ratings stands in for the test ratings.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from splits import markdown, split

import bayesmf as bmf

FITS = {
    "`PMF`": bmf.PMF().fit,
    "`AdaptivePMF`": bmf.AdaptivePMF().fit,
    "`HierarchicalPMF`, 30 draws": partial(bmf.HierarchicalPMF().sample, chains=1, draws=30),
}


def timed(call: Callable[[], bmf.Fit]) -> tuple[bmf.Fit, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measured(fit: Callable[..., bmf.Fit], train: pd.DataFrame, test: bmf.Ratings) -> dict[str, str]:
    most, step = int(len(train) / 1.05), len(train) // 100
    early, living = fit(train[:most]), fit(train[: -20 * step])
    updated, seconds = timed(lambda: early.update(train[most:]))
    refit, refit_seconds = timed(lambda: fit(train))
    for start in len(train) - step * np.arange(20, 0, -1):
        living = living.update(train[start : start + step])
    fits = {"Refit": refit, "One update": updated, "Twenty updates": living}
    row = {name: f"{x.score(test)['rmse']:.4f}" for name, x in fits.items()}
    return row | {"One update's share of the refit's time": f"{seconds / refit_seconds:.0%}"}


if __name__ == "__main__":
    train, test = split("1M")
    train, test = train.split(seed=1) if "--validation" in sys.argv else (train, test)
    frame = train.to_frame().sample(frac=1, random_state=0)
    rows = [{"Fit": name} | measured(fit, frame, test) for name, fit in FITS.items()]
    print(markdown(pd.DataFrame(rows)))
