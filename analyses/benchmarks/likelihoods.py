"""Coverage and cost of the likelihoods that are known by their logp: ``likelihoods.py``.

Scores are planted with biases and three factors. Each figure of coverage is the mean of `REPEATS`
data sets. A sweep's cost is the difference of a long and a short chain, on the pairs of 1M.
"""

import logging
import time
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from scipy.special import expit
from splits import markdown, split

import bayesmf as bmf

REPEATS = 4
GAMMA = bmf.Likelihood(
    lambda score, shape: pm.Gamma.dist(shape, shape / pm.math.exp(score)),
    shape=pm.HalfNormal.dist(5),
)
TRUTHS = {
    "normal": lambda score: stats.norm(score, 0.7),
    "poisson": lambda score: stats.poisson(2 * np.exp(score)),
    "negative_binomial": lambda score: stats.nbinom(3, 3 / (3 + 2 * np.exp(score))),
    "bernoulli": lambda score: stats.bernoulli(expit(2 * score)),
    GAMMA: lambda score: stats.gamma(4, scale=np.exp(score) / 2),
}


def planted(likelihood: object, pairs: bmf.Ratings, seed: int) -> pd.DataFrame:
    rng, sds = np.random.default_rng(seed), [0.4, 0.55, 0.55, 0.55]
    users = rng.normal(0, sds, (len(pairs.users), 4))[pairs.user_index]
    items = rng.normal(0, sds, (len(pairs.items), 4))[pairs.item_index]
    truth = TRUTHS[likelihood](users[:, 0] + items[:, 0] + np.vecdot(users[:, 1:], items[:, 1:]))
    table = pairs.to_frame()[["user", "item"]]
    return table.assign(rating=truth.rvs(random_state=rng), truth=truth.mean())


def covered(model: bmf.AdaptivePMF, seed: int) -> float:
    pairs = bmf.datasets.simulate(users=300, items=150, ratings=12_000, seed=seed)
    table = planted(model.likelihood, pairs, seed)
    test = table.sample(frac=0.2, random_state=0)
    fit = model.sample(table.drop(index=test.index, columns="truth"), progress=False)
    found = fit.predict(test[["user", "item"]], include_noise=False)
    return test["truth"].between(found["lower"], found["upper"]).mean()


def sweep(model: bmf.AdaptivePMF, pairs: bmf.Ratings) -> float:
    train = bmf.Ratings.from_frame(planted(model.likelihood, pairs, 0).drop(columns="truth"))

    def seconds(draws: int) -> float:
        start = time.perf_counter()
        model.sample(train, chains=1, tune=15, draws=draws, thin=5, progress=False)
        return time.perf_counter() - start

    seconds(5)  # compiles
    return (seconds(45) - seconds(5)) / 40


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    rows, (pairs, _) = [], split("1M")
    for likelihood in TRUTHS:
        model = bmf.AdaptivePMF(likelihood=likelihood)
        row = {"Likelihood": str(likelihood), "A sweep": f"{1000 * sweep(model, pairs):.0f} ms"}
        for rank in 3, 30:
            each = [covered(replace(model, rank=rank), seed) for seed in range(REPEATS)]
            row[f"Rank {rank}"] = f"{np.mean(each):.1%}"
        rows.append(row)
    print(markdown(pd.DataFrame(rows)))
