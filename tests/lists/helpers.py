from functools import cache

import numpy as np
import pandas as pd

import bayesmf as bmf

RATINGS = bmf.datasets.simulate(users=300, items=150, ratings=7000, rank=3, seed=2)
TRAIN, TEST = RATINGS.split()
PAIRS, TEST_PAIRS = (x.to_frame()[["user", "item"]] for x in (TRAIN, TEST))
MODEL = bmf.Recommender(rating_model=bmf.AdaptivePMF(rank=3))
OVER_BIASES = bmf.Recommender(rating_model=bmf.baselines.Biases())


@cache
def fitted(name):
    return {
        "point": lambda: MODEL.fit(TRAIN),
        "posterior": lambda: MODEL.sample(TRAIN, draws=20, tune=20),
        "timed": lambda: MODEL.fit(in_time(TRAIN)),
        "pairs": lambda: bmf.Recommender().fit(PAIRS),
        "ease": lambda: bmf.baselines.EASE().fit(TRAIN),
        "ease of pairs": lambda: bmf.baselines.EASE().fit(PAIRS),
        "popular": lambda: bmf.baselines.Popular().fit(TRAIN),
        "over biases": lambda: OVER_BIASES.fit(TRAIN),
        "ratings": lambda: MODEL.rating_model.fit(TRAIN),
    }[name]()


def in_time(ratings):
    frame = ratings.to_frame()
    days = np.random.default_rng(0).integers(100, size=len(frame))
    return frame.assign(time=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))


def all_scores(fit, users=None, **options):
    lists = fit.recommend(users, n=len(fit.items), **options)
    return lists.pivot(index="user", columns="item", values="score")
