"""The quality, cost and scale of `Recommender`'s lists, beside EASE, ALS and an earlier release.

Every list is scored here by one plain function, which is checked against `Fit.score_ranking`.
"""

import argparse
import json
import os
import subprocess
import sys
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
from bayesmf.runtime.threads import thread_count

SPLITS = ["u1", "1M", "100K latest", "MT", "filmtrust", "book-crossing"]
ALS_START = {"factors": 32, "regularization": 20.0, "alpha": 2.0}
CLICKS = {"Gowalla": 20, "Beauty": 10, "MT by the calendar": 10}


def parts(name: str) -> tuple[bmf.Ratings, bmf.Ratings]:
    if name == "100K latest":
        return bmf.datasets.load("ml-100k").split(by="user_time")
    if (path := Path(os.environ["BAYESMF_DATA"], "field", f"{name}.csv")).exists():
        return bmf.read_ratings(path).split()
    return split(name)


def clicks(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    folder = Path(os.environ["BAYESMF_DATA"], "lists")
    if name == "Gowalla":
        return tuple(pd.read_parquet(folder / f"gowalla-{x}.parquet") for x in ("train", "test"))
    if name == "Beauty":
        frame = pd.read_parquet(folder / "beauty.parquet")
        last = frame["time"] == frame.groupby("user")["time"].transform("max")
        return frame[~last], frame[last]
    pairs = bmf.Ratings.from_pairs(bmf.datasets.load("movietweetings-100k").to_frame())
    return tuple(x.to_frame() for x in pairs.split(0.05, by="time"))


def default_threshold(scale: tuple[float, float]) -> float:
    return scale[0] + 0.75 * (scale[1] - scale[0])


def liked_in(ratings: bmf.Ratings) -> pd.DataFrame:
    frame = ratings.to_frame()
    return frame.loc[frame["rating"] >= default_threshold(ratings.scale), ["user", "item"]]


def ndcg(lists: pd.DataFrame, liked: pd.DataFrame, k: int = 10) -> pd.Series:
    """Return the NDCG at ``k`` of each user who liked a test item."""
    hits, wanted = lists.merge(liked), liked["user"].value_counts().clip(upper=k)
    discounts = 1 / np.log2(np.arange(k) + 2)
    gain = pd.Series(discounts[hits["rank"] - 1]).groupby(hits["user"]).sum()
    return gain.reindex(wanted.index, fill_value=0) / discounts.cumsum()[wanted - 1]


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


def of_clicks(name: str) -> dict[str, str]:
    """Score every test user's list. Recall is of all their test pairs."""
    (train, test), k = clicks(name), CLICKS[name]
    test, fit = test[["user", "item"]], bmf.Recommender().fit(train)
    lists, wanted = fit.recommend(test["user"], n=k), test["user"].value_counts()
    hits = lists.merge(test)["user"].value_counts().reindex(wanted.index, fill_value=0)
    each = {"Recall": hits / wanted, "NDCG": ndcg(lists, test, k)}
    row = {x: f"{y.mean():.4f} ± {y.sem():.4f}" for x, y in each.items()}
    print(row := {"Split": name, "k": str(k)} | row, flush=True)
    return row


def one_cost() -> None:
    """Print the cost of Gowalla, with whichever bayesmf this process has."""
    train, _ = clicks("Gowalla")
    bmf.Recommender().fit(train[:3000])  # compiles
    start = time.perf_counter()
    fit = bmf.Recommender().fit(train)
    found = {"Fit, s": time.perf_counter() - start}
    fit.recommend(n=20)
    found |= {"With everyone's top 20, s": time.perf_counter() - start, "Peak, GB": peak_memory()}
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "model.nc"))
        fit = bmf.load(path)
    each = [timeit.timeit(lambda x=x: fit.recommend(x, n=20), number=1) for x in fit.users[::100]]
    print(json.dumps(found | {"One list, ms": 1e3 * np.median(each)}))


def cost(release: str) -> None:
    """Time this checkout and another in turn. The targets for the ratios are 1.5 and, last, 2."""
    rows = {}
    for name, folder in (("This", Path(__file__).parents[2]), ("Other", release)):
        command, env = [sys.executable, __file__, "one"], os.environ | {"PYTHONPATH": str(folder)}
        rows[name] = json.loads(subprocess.check_output(command, env=env))
    print(pd.DataFrame(rows).eval("Ratio = This / Other").round(2))


def scale(pairs: int) -> None:
    """Fit simulated pairs alone, 50 for a user and 100 for an item, and list for 2,000 users."""
    sizes = {"users": pairs // 50, "items": pairs // 100, "ratings": pairs + pairs // 100}
    ratings = bmf.datasets.simulate(**sizes, rank=10)
    train, test = (x.to_frame()[["user", "item"]] for x in ratings.split(1 / 101))
    test = test[test["user"].isin(test["user"].drop_duplicates().sample(2000, random_state=0))]
    del ratings
    for model in (bmf.baselines.Popular(), bmf.Recommender()):
        start = time.perf_counter()
        fit = model.fit(train)
        seconds, row = time.perf_counter() - start, bmf.compare({"x": fit}, test).loc["x"]
        listing = time.perf_counter() - start - seconds
        print(fit, f"{seconds:.0f} s, lists {listing:.1f} s, peak {peak_memory():.2f} GB", sep="\n")
        print(f"NDCG@10 {row['ndcg']:.4f} ± {row['ndcg_se']:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("quality", "clicks", "cost", "one", "scale"))
    parser.add_argument("--splits", nargs="+", help="for quality or clicks")
    parser.add_argument("--release", help="for cost: a checkout of another commit")
    parser.add_argument("--pairs", type=int, default=10_000_000, help="for scale")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bmf.FitWarning)  # sparse ratings support no factors
    if args.part == "quality":
        print(markdown(pd.DataFrame(map(quality, args.splits or SPLITS))))
    elif args.part == "clicks":
        print(markdown(pd.DataFrame(map(of_clicks, args.splits or CLICKS))))
    elif args.part == "cost":
        cost(args.release or parser.error("cost needs --release"))
    elif args.part == "scale":
        scale(args.pairs)
    else:
        one_cost()


if __name__ == "__main__":
    main()
