"""Print the figures of docs/wsnm.md. BAYESMF_DATA names the folder that holds the data sets."""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import bayesmf as bmf
from bayesmf.baselines import SVT, WNNM, ItemMean

MODELS = {"WSNM, p = 1/2": bmf.WSNM(), "WSNM, p = 2/3": bmf.WSNM(p=2 / 3)}


def timed(model, train, **options) -> tuple[bmf.Fit, float]:
    began = time.process_time()
    return model.fit(train, **options), time.process_time() - began


def report(name: str, fit: bmf.Fit, seconds: float, test: bmf.Ratings) -> None:
    score = fit.score(test)
    line = f"  {name:14} RMSE {score['rmse']:.4f}  MAE {score['mae']:.4f}  {seconds:5.1f} CPU s"
    if "penalty" in fit.idata.posterior:
        rank = fit.history["effective_rank"].iloc[-1]
        line += f"  penalty {fit.idata.posterior['penalty'].item():g}"
        line += f"  {len(fit.history)} iterations  rank {rank}"
    print(line, flush=True)


def accuracy() -> None:
    """Default options on three data sets."""
    folder = Path(os.environ["BAYESMF_DATA"], "ml-100k")
    splits = {"ml-100k u1": [bmf.read_ratings(folder / f"u1.{part}") for part in ("base", "test")]}
    for name in ("ml-1m", "movietweetings-100k"):
        splits[name] = bmf.datasets.load(name).split(0.2, seed=0)
    for data, (train, test) in splits.items():
        print(data)
        for name, model in (MODELS | {"ItemMean": ItemMean()}).items():
            report(name, *timed(model, train), test)


def comparators() -> None:
    """Default options on ml-1m, split 49.86 / 50.14."""
    train, test = bmf.datasets.load("ml-1m").split(0.5014, seed=0)
    for name, model in (MODELS | {"WNNM": WNNM(), "SVT": SVT()}).items():
        report(name, *timed(model, train), test)


def acceleration() -> None:
    """1,000 plain iterations on ml-1m at rank 80, then the accelerated solver to that objective."""
    train, test = bmf.datasets.load("ml-1m").split(0.2, seed=0)
    for name, model in MODELS.items():
        model = replace(model, rank=80, penalty=0.7)
        plain, slow = timed(replace(model, accelerate=False), train, max_iter=1000, tol=None)
        report(name, plain, slow, test)
        history = model.fit(train, max_iter=200, tol=None).history
        reached = history["iteration"][history["objective"] <= plain.history["objective"].iloc[-1]]
        if reached.empty:
            print("  accelerated    not there after 200 iterations")
            continue
        fit, fast = timed(model, train, max_iter=reached.iloc[0], tol=None)
        report("accelerated", fit, fast, test)
        print(f"  {slow / fast:.1f} times sooner")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, comparators, acceleration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for model in (bmf.WSNM(), WNNM()):  # so that no figure includes compiling
        model.fit(bmf.datasets.simulate())
    for name in [only] if only else parts:
        print(parts[name].__doc__)
        parts[name]()


if __name__ == "__main__":
    main()
