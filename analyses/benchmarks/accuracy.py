"""Test RMSE of each model with default options, and the coverage of the flagship's intervals."""

import argparse
import time
import warnings

import pandas as pd
from splits import RANKS, markdown, split

import bayesmf as bmf

RUNS = {
    "`Biases`": lambda rank: bmf.baselines.Biases().fit,
    "`PMF`": lambda rank: bmf.PMF(rank=rank).fit,
    "`ConstrainedPMF`": lambda rank: bmf.ConstrainedPMF(rank=rank).fit,
    "`AdaptivePMF`": lambda rank: bmf.AdaptivePMF(rank=rank).fit,
    "`AdaptivePMF(rank=50)`": lambda rank: bmf.AdaptivePMF(rank=50).fit,
    "`HierarchicalPMF`": lambda rank: bmf.HierarchicalPMF(rank=rank).fit,
    '`AdaptivePMF(prior="full")`, sampled': lambda rank: (
        bmf.AdaptivePMF(rank=rank, prior="full").sample
    ),
    "`HierarchicalPMF`, sampled": lambda rank: bmf.HierarchicalPMF(rank=rank).sample,
}
ACTIVITY = {"0": 0, "1-4": 4, "5-19": 19, "20-99": 99, "100+": float("inf")}


def coverage(fit: bmf.Fit, train: bmf.Ratings, test: bmf.Ratings) -> dict[str, str]:
    """Return the share inside the 89% interval, overall and in groups of 500 or more ratings."""
    frame = fit.predict(test)
    inside = (frame["lower"] <= test.values) & (test.values <= frame["upper"])
    counts = frame["user"].map(train.to_frame()["user"].value_counts()).fillna(0)
    groups = inside.groupby(pd.cut(counts, [-1, *ACTIVITY.values()], labels=list(ACTIVITY)))
    shares = {"All": inside.mean()} | {name: x.mean() for name, x in groups if len(x) >= 500}
    return {name: f"{shares[name]:.1%}" if name in shares else "" for name in ("All", *ACTIVITY)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=RANKS, default=list(RANKS))
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bmf.FitWarning)  # each status is printed
    errors, covered = {}, {}
    for name in args.splits:
        train, test = split(name)
        for label in (label for label in RUNS if args.only in label):
            start = time.perf_counter()
            fit = RUNS[label](RANKS[name])(train)
            seconds, rmse = time.perf_counter() - start, fit.score(test)["rmse"]
            errors.setdefault(label, {})[name] = f"{rmse:.4f}"
            print(f"{name}, {label}: {rmse:.4f} in {seconds:.1f} s. {fit.diagnose()}", flush=True)
            if label == "`HierarchicalPMF`, sampled":
                covered[name] = coverage(fit, train, test)
    for title, rows in (("Model", errors), ("Split", covered)):
        print(
            "\n" + markdown(pd.DataFrame.from_dict(rows, orient="index").reset_index(names=title))
        )


if __name__ == "__main__":
    main()
