"""Test RMSE on u1 when 4% of the training ratings are wildly wrong."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from splits import RANKS, markdown, split

import bayesmf as bmf

SHARE, ERROR = 0.04, 20


def main() -> None:
    warnings.simplefilter("ignore", bmf.FitWarning)
    (train, test), rng = split("u1"), np.random.default_rng(0)
    errors = rng.choice([-ERROR, ERROR], len(train)) * (rng.random(len(train)) < SHARE)
    train = replace(train, values=train.values + errors, scale=(1 - ERROR, 5 + ERROR))
    rows = []
    for kind in (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF):
        for method, options in (("fit", {}), ("sample", {"draws": 100, "tune": 50})):
            models = (kind(rank=RANKS["u1"], likelihood=x) for x in ("normal", "student"))
            normal, student = (
                getattr(x, method)(train, **options).score(test)["rmse"] for x in models
            )
            name = f"`{kind.__name__}.{method}`"
            rows.append([name, f"{normal:.4f}", f"{student:.4f}", f"{1 - student / normal:.0%}"])
    print(markdown(pd.DataFrame(rows, columns=["Fit", "Normal", "Student-t", "Lower by"])))


if __name__ == "__main__":
    main()
