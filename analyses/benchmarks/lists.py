"""The quality, cost and scale of `Recommender`'s lists, beside EASE and implicit's ALS.

Every list is scored here by one plain function, which is checked against `Fit.score_ranking`.
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from splits import markdown, peak_memory, split
from threadpoolctl import threadpool_limits

import bayesmf as bmf
from bayesmf.choice.logit import fit_choices
from bayesmf.data.feedback import default_threshold
from bayesmf.runtime.threads import thread_count

SPLITS = ["u1", "1M", "100K latest", "MT", "filmtrust", "book-crossing"]
ALS_START = {"factors": 32, "regularization": 20.0, "alpha": 2.0}
DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


def parts(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    if name == "100K latest":
        return bmf.datasets.load("ml-100k").split(by="user_time")
    if (path := Path(os.environ["BAYESMF_DATA"], "field", f"{name}.csv")).exists():
        return bmf.read_ratings(path).split()
    return split(name)


def liked_in(ratings: bmf.Ratings) -> pd.DataFrame:
    frame = ratings.to_frame()
    return frame.loc[frame["rating"] >= default_threshold(ratings.scale), ["user", "item"]]


def ndcg(lists: pd.DataFrame, liked: pd.DataFrame) -> pd.Series:
    """Return the NDCG@10 of each user who liked a test item."""
    hits, wanted = lists.merge(liked), liked["user"].value_counts().clip(upper=10)
    gain = pd.Series(DISCOUNTS[hits["rank"] - 1]).groupby(hits["user"]).sum()
    return gain.reindex(wanted.index, fill_value=0) / DISCOUNTS.cumsum()[wanted - 1]


def matrix(train: bmf.Ratings, values: np.ndarray) -> sparse.csr_matrix:
    """Return a row for each user, and an empty one for the unknown user."""
    cells, shape = (train.user_index, train.item_index), (len(train.users) + 1, len(train.items))
    rows = sparse.csr_matrix((values, cells), shape, np.float32)
    rows.eliminate_zeros()
    return rows


def fit_als(liked: sparse.csr_matrix, settings: dict) -> tuple[np.ndarray, np.ndarray]:
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):  # as implicit asks
        model = AlternatingLeastSquares(
            **settings, iterations=15, num_threads=thread_count(), random_state=0
        )
        model.fit(liked, show_progress=False)
    return model.user_factors, model.item_factors


def als_ndcg(train: bmf.Ratings, test: bmf.Ratings, settings: dict) -> pd.Series:
    """Fit the liked pairs. As in our EASE, popularity ranks for a user who has none."""
    rated, liked = matrix(train, np.ones(len(train))), liked_in(test)
    left, right = fit_als(matrix(train, train.values >= default_threshold(train.scale)), settings)
    users, popularity, lists = liked["user"].unique(), rated.mean(0).A1, []
    for some in np.array_split(users, len(users) // 500 + 1):
        rows = train.users.get_indexer(some)
        scores = left[rows] @ right.T + 1e-6 * popularity
        scores[rated[rows].nonzero()] = -np.inf
        best = np.argpartition(scores, -10)[:, -10:]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
        picks = {"user": some.repeat(10), "item": train.items[best.ravel()]}
        lists.append(pd.DataFrame(picks).assign(rank=np.tile(np.arange(10) + 1, len(some))))
    return ndcg(pd.concat(lists), liked)


def tune_als(train: bmf.Ratings) -> dict:
    """Double or halve each setting in turn, up to twice, while a validation slice gains."""
    rest, validation = train.split(0.15, by="user")

    @cache
    def merit(**settings: float) -> float:
        return als_ndcg(rest, validation, settings).mean()

    best = ALS_START
    for name in ("regularization", "alpha", "factors"):
        for factor in (2, 0.5):
            for _ in range(2):
                trial = best | {name: type(best[name])(best[name] * factor)}
                if merit(**trial) <= merit(**best):
                    break
                best = trial
    return best


def quality(name: str) -> dict[str, str]:
    train, test = parts(name)
    liked, each = liked_in(test), {}
    models = {
        "`Popular`": bmf.baselines.Popular(),
        "`EASE`": bmf.baselines.EASE(),
        "`Recommender`": bmf.Recommender(),
    }
    for label, model in models.items():
        fit = model.fit(train)
        each[label] = ndcg(fit.recommend(liked["user"]), liked)
        np.testing.assert_allclose(each[label].mean(), fit.score_ranking(test)["ndcg"], atol=1e-4)
    ours, settings = each.pop("`Recommender`"), tune_als(train)
    each |= {"ALS": als_ndcg(train, test, settings), "`Recommender`": ours}
    lead = ours - max(each["`EASE`"], each["ALS"], key=np.mean)
    row = {"Split": name} | {label: f"{x.mean():.4f}" for label, x in each.items()}
    row["Lead"] = f"{lead.mean():+.4f} ± {lead.sem():.4f}"
    print(row, settings, flush=True)
    return row


def cost(pairs: int = 5) -> None:
    """Time the model of choices and ALS in turn, and then one user's list."""
    train, _ = split("1M")
    liked = matrix(train, train.values >= 4)
    tasks = (
        lambda: fit_choices(train, 4, np.random.default_rng(0)),
        lambda: fit_als(liked, ALS_START),
    )
    first, *warm = [[timeit.timeit(task, number=1) for task in tasks] for _ in range(pairs + 1)]
    ours, theirs = np.median(warm, axis=0)
    ratio = statistics.median(a / b for a, b in warm)
    print(f"choices {ours:.2f} s, ALS {theirs:.2f} s: {ratio:.2f} times; target 3")
    print(f"first calls: {first[0]:.2f} s and {first[1]:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        bmf.Recommender().fit(train).save(path := Path(folder, "model.nc"))
        fit = bmf.load(path)
    first, *warm = [
        1e3 * timeit.timeit(lambda user=user: fit.recommend(user), number=1)
        for user in train.users[::20]
    ]
    median, slow = np.quantile(warm, [0.5, 0.95])
    print(f"one list: median {median:.1f} ms, 95% under {slow:.1f}, first {first:.0f}; target 10")


def scale() -> None:
    """Fit 10 million pairs alone, and score the lists of 2,000 users."""
    ratings = bmf.datasets.simulate(users=200_000, items=100_000, ratings=10_100_000, rank=10)
    train, test = (x.to_frame()[["user", "item"]] for x in ratings.split(1 / 101))
    test = test[test["user"].isin(test["user"].drop_duplicates().sample(2000, random_state=0))]
    del ratings
    for model in (bmf.baselines.Popular(), bmf.Recommender()):
        start = time.perf_counter()
        fit = model.fit(train)
        seconds, row = time.perf_counter() - start, bmf.compare({"x": fit}, test).loc["x"]
        print(fit, f"{seconds:.0f} s, peak {peak_memory():.2f} GB; target 6", sep="\n")
        print(f"NDCG@10 {row['ndcg']:.4f} ± {row['ndcg_se']:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("quality", "cost", "scale"))
    parser.add_argument("--splits", nargs="+", default=SPLITS, help="for quality")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bmf.FitWarning)  # sparse ratings support no factors
    if args.part == "quality":
        print(markdown(pd.DataFrame(map(quality, args.splits))))
    else:
        {"cost": cost, "scale": scale}[args.part]()


if __name__ == "__main__":
    main()
