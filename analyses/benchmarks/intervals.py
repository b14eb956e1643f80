"""How often 89% intervals hold the true expected rating: ``intervals.py [RATINGS...]``.

Ratings are simulated on the pairs of ``datasets.simulate``, and a fifth is held out and judged.
Those "from its prior" draw every variable from the fitted model's own prior, so an exact posterior
would cover 89%. "Four factors" come from Gaussian rows, and are fitted with every default.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from splits import markdown

import bayesmf as bmf

PRIORS = bmf.Priors(noise_sd=0.8, user_sd=0.4, item_sd=0.4, interaction_sd=0.45)


def from_prior(model: bmf.AdaptivePMF, pairs: bmf.Ratings, repeats: int) -> Iterator[pd.DataFrame]:
    prior, (low, high) = model.sample_prior(pairs, draws=repeats), pairs.scale
    for k, ratings in enumerate(prior["prior_predictive"]["rating"][0].to_numpy()):
        truth = low + (high - low) * score(
            {x: y[0, k].data for x, y in prior["prior"].items()}, pairs
        )
        yield pairs.to_frame().assign(rating=ratings, truth=truth)


def four_factors(_: bmf.AdaptivePMF, pairs: bmf.Ratings, repeats: int) -> Iterator[pd.DataFrame]:
    for rng in np.random.default_rng(0).spawn(repeats):
        values = {"offset": 3.0}
        for side, ids in (("user", pairs.users), ("item", pairs.items)):
            values[f"{side}_factors"] = rng.normal(0, 0.55, (len(ids), 4))
            values[f"{side}_bias"] = rng.normal(0, 0.4, len(ids))
        truth = score(values, pairs)
        yield pairs.to_frame().assign(rating=rng.normal(truth, 0.7), truth=truth)


def score(x: dict, pairs: bmf.Ratings) -> np.ndarray:
    users, items = pairs.user_index, pairs.item_index
    levels = x["offset"] + x["user_bias"][users] + x["item_bias"][items]
    return levels + np.vecdot(x["user_factors"][users], x["item_factors"][items])


def covered(model: bmf.AdaptivePMF, table: pd.DataFrame, **options: object) -> float:
    test = table.sample(frac=0.2, random_state=0)
    train = bmf.Ratings.from_frame(table.drop(test.index)[["user", "item", "rating"]])
    fit = model.sample(train, progress=False, **options)
    found = fit.predict(test[["user", "item"]], include_noise=False)
    truth = test["truth"].clip(*train.scale).to_numpy()  # as the intervals are
    return float(np.mean((found["lower"] <= truth) & (truth <= found["upper"])))


def measured(size: int, **options: object) -> Iterator[dict[str, str]]:
    users, repeats = round(1.6 * size**0.6), round(250 / size**0.5)
    pairs = bmf.datasets.simulate(users=users, items=users // 2, ratings=size * 5 // 4)
    for kind in (bmf.AdaptivePMF, bmf.HierarchicalPMF):
        row = {"Ratings": f"{size:,}", "Repeats": str(repeats), "Model": f"`{kind.__name__}`"}
        for title, tables, model in (
            ("From its prior", from_prior, kind(priors=PRIORS)),
            ("Four factors", four_factors, kind()),
        ):
            each = [covered(model, x, **options) for x in tables(model, pairs, repeats)]
            row[title] = f"{np.mean(each):.1%}"
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--hyperparameters", choices=("tuned", "sampled"))
    parser.add_argument("--draws", type=int)
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore", bmf.FitWarning)
    logging.disable(logging.INFO)
    sizes = options.pop("sizes")
    print(markdown(pd.DataFrame([row for x in sizes for row in measured(x, **options)])))
