"""Test RMSE on films of u1 that are folded in with their ratings, beside a refit.

They are the films with 30 or more training ratings whose id is a multiple of 10.
"""

from functools import partial

import pandas as pd
from splits import RANKS, markdown, split

import bayesmf as bmf

RANK = RANKS["u1"]
FITS = {
    "`PMF`": bmf.PMF(rank=RANK).fit,
    "`ConstrainedPMF`": bmf.ConstrainedPMF(rank=RANK).fit,
    "`AdaptivePMF`": bmf.AdaptivePMF(rank=RANK).fit,
    "`HierarchicalPMF`": bmf.HierarchicalPMF(rank=RANK).fit,
    "`HierarchicalPMF`, sampled": partial(bmf.HierarchicalPMF(rank=RANK).sample, tune=20, draws=30),
}

if __name__ == "__main__":
    train, test = (x.to_frame() for x in split("u1"))
    counts = train["item"].value_counts()
    films = counts.index[(counts >= 30) & (counts.index % 10 == 0)]
    new, test, rows = train["item"].isin(films), test[test["item"].isin(films)], []
    for name, fit in FITS.items():
        folded = fit(train[~new]).fold_in(train[new], new_items=True).score(test)["rmse"]
        refit = fit(train).score(test)["rmse"]
        rows.append((name, f"{folded:.4f}", f"{refit:.4f}", f"{folded / refit - 1:+.1%}"))
    print(markdown(pd.DataFrame(rows, columns=["Fit", "Folded in", "Refitted", "Higher by"])))
