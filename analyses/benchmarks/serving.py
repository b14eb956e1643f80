"""Time recommendation and fold-in on MovieLens 1M.

The targets: everyone's top 10 from a point fit in at most three times a bare matrix product with
argpartition, which knows no ids, biases or rated items; and a fold-in within 1% of a refit.
"""

import argparse
import time
import timeit
from collections.abc import Callable

import numpy as np

import bayesmf as bmf


def best_time(task: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(task, number=1, repeat=repeats))


def time_fold_in(fit: bmf.Fit, refit: float, ratings: bmf.Ratings, repeats: int) -> None:
    frame = ratings.to_frame()
    counts = frame["user"].value_counts()
    theirs = frame[frame["user"] == counts.index[len(counts) // 2]]
    print(f"refit                       {refit:8.3f} s")
    for label, new in (("new", theirs.assign(user=-1)), ("known", theirs.head(1))):
        seconds = best_time(lambda new=new: fit.fold_in(new), repeats)
        share = f"{seconds / refit:.2%} of a refit; target 1%"
        print(f"fold in a {label:5} user        {seconds:8.3f} s  ({share})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sample", action="store_true", help="also time a posterior")
    args = parser.parse_args()
    ratings, model = bmf.datasets.load("ml-1m"), bmf.PMF(rank=args.rank)
    print(f"{ratings}, rank {args.rank}, best of {args.repeats}")

    fit = model.fit(ratings)  # compiles
    posterior = fit.idata["posterior"]
    users, items = (posterior[f"{side}_factors"].to_numpy()[0, 0] for side in ("user", "item"))
    bare = best_time(lambda: np.argpartition(users @ items.T, -10)[:, -10:], args.repeats)
    first, ours = best_time(fit.recommend, 1), best_time(fit.recommend, args.repeats)
    print(f"product and argpartition    {bare:8.3f} s")
    print(f"top 10 for all, first call  {first:8.3f} s  ({first / bare:.2f} times that; target 3)")
    print(f"top 10 for all              {ours:8.3f} s  ({ours / bare:.2f} times that)")
    print(f"top 10 for one              {best_time(lambda: fit.recommend(1), args.repeats):8.3f} s")
    time_fold_in(fit, best_time(lambda: model.fit(ratings), 1), ratings, args.repeats)

    if args.sample:
        start = time.perf_counter()
        fit = model.sample(ratings)
        refit = time.perf_counter() - start
        print(f"\n{fit}")
        print(f"top 10 for all              {best_time(fit.recommend, 1):8.3f} s")
        print(f"top 10 for one              {best_time(lambda: fit.recommend(1), 3):8.3f} s")
        time_fold_in(fit, refit, ratings, args.repeats)


if __name__ == "__main__":
    main()
