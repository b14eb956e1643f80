"""Fit three models to simulated ratings, and compare them with the baselines."""

import argparse

import bayesmf as bmf
from bayesmf.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    train, test = bmf.datasets.simulate(users=600, items=300, ratings=30_000, seed=0).split()
    output.say(
        f"fitting {len(train):,} simulated ratings of 1 to 5 stars, and testing on {len(test):,} "
        "more. Lower errors are better."
    )
    models = (
        bmf.baselines.GlobalMean(),
        bmf.baselines.ItemMean(),
        bmf.baselines.Biases(),
        bmf.PMF(rank=8),
        bmf.ConstrainedPMF(rank=8),
        bmf.AdaptivePMF(rank=8),
    )
    scores = {type(model).__name__: model.fit(train).score(test) for model in models}
    output.emit(pd.DataFrame(scores).T[["rmse", "mae"]].reset_index(names="model"), args)
    output.say("for ratings of your own, run: bayesmf fit RATINGS --out model.nc")
