"""Fit simulated ratings, and compare the lists and the predictions with the baselines'."""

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
        "more. A higher ndcg is a better top 10, and lower errors are better predictions."
    )
    models = (
        bmf.Recommender(rating_model=bmf.AdaptivePMF(rank=8)),
        bmf.baselines.EASE(),
        bmf.baselines.Popular(),
        bmf.AdaptivePMF(rank=8),
        bmf.ConstrainedPMF(rank=8),
        bmf.PMF(rank=8),
        bmf.baselines.Biases(),
        bmf.baselines.ItemMean(),
        bmf.baselines.GlobalMean(),
    )
    fits = {type(model).__name__: model.fit(train) for model in models}
    scores = {name: {**x.score_ranking(test), **x.score(test)} for name, x in fits.items()}
    table = pd.DataFrame(scores).T[["ndcg", "recall", "rmse", "mae"]]
    output.emit(table.reset_index(names="model"), args)
    best = fits["Recommender"].recommend(7, n=5)["item"]
    output.say(f"Recommender's first items for user 7 are {', '.join(map(str, best))}")
    output.say("for your own, run: bayesmf fit RATINGS --model recommender --out model.nc")
