"""Print the figures of ConvMF, MFMSR and MaxMargin in docs/papers.md.

BAYESMF_DATA names the folder that holds the data sets, with the films' plots in ml-1m/films.csv.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
from splits import split
from wsnm import report, timed

import bayesmf as bmf
from bayesmf.baselines import MFMSR, Biases, ConvMF, MaxMargin

READERS = {"ConvMF": ConvMF(), "MFMSR": MFMSR()}


def plots() -> pd.DataFrame:
    path = Path(os.environ["BAYESMF_DATA"], "ml-1m", "films.csv")
    return bmf.read_features(path, columns=[], text=["Plot"])


def text() -> None:
    """Default options on ml-1m, with the films' plots."""
    train, test = split("1M")
    for name, model in READERS.items():
        report(name, *timed(model, train.with_features(items=plots())), test)


def shuffled() -> None:
    """The same with the plots dealt to films at random, which leaves them nothing to say."""
    (train, test), films = split("1M"), plots()
    films.index = np.random.default_rng(0).permutation(films.index)
    for name, model in READERS.items():
        report(name, *timed(model, train.with_features(items=films)), test)


def new() -> None:
    """Every rating of a film whose id is a multiple of 5 is a test rating."""
    ratings = bmf.datasets.load("ml-1m")
    train, test = ratings.hold_out(ratings.to_frame().query("item % 5 == 0"))
    report("Biases", *timed(Biases(), train), test)
    for name, model in READERS.items():
        report(name, *timed(model, train.with_features(items=plots())), test)


def margin() -> None:
    """MaxMargin, beside other models whose predictions are also rounded to the levels."""
    models = {"MaxMargin": MaxMargin(), "Biases": Biases(), "WSNM, p = 1/2": bmf.WSNM()}
    for data in ("u1", "1M", "MT"):
        print(data)
        train, test = split(data)
        for name, model in models.items():
            fit, seconds = timed(model, train)
            report(name, fit, seconds, test)
            if name != "MaxMargin":
                rounded = fit.predict(test)["mean"].round()
                print(f"    rounded, MAE {np.abs(rounded - test.values).mean():.4f}")


def main() -> None:
    parts = {part.__name__: part for part in (text, shuffled, new, margin)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    for name in parser.parse_args().parts:
        print(parts[name].__doc__)
        parts[name]()


if __name__ == "__main__":
    main()
