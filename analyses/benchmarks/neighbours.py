"""The share of the ten neighbours of the 100 most rated items that have five ratings or fewer."""

import warnings

import pandas as pd
from defaults import POINTS as MODELS
from splits import markdown, ratings_of

import bayesmf as bmf


def little_known(fit: bmf.Fit) -> str:
    counts = fit.ratings.to_frame()["item"].value_counts()
    neighbours = fit.similar_items(counts.index[:100])["similar_item"]
    return f"{(neighbours.map(counts) <= 5).mean():.1%}"


def measured(train: bmf.Ratings) -> dict[str, str]:
    row = {}
    for name in MODELS:
        model = getattr(bmf, name)()
        row[f"`{name}`"] = little_known(model.fit(train))
        if hasattr(model, "sample"):
            row[f"`{name}`, sampled"] = little_known(
                model.sample(train, chains=1, tune=20, draws=30)
            )
    return row | {"`baselines.SVD`": little_known(bmf.baselines.SVD().fit(train))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = pd.DataFrame({name: measured(ratings_of(name)[0]) for name in ("MT", "filmtrust")})
    print(markdown(table.reset_index(names="Fit")))
