"""The default posterior of 1M beside its compact form: ``compact.py [CHECKPOINT]``.

With a file's name, the posterior is kept there, and a second run does not sample it again.
``compact.py lists`` measures a compact `Recommender` of MovieTweetings instead.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from serving import best_time
from splits import markdown, split

import bayesmf as bmf


def file_size(fit: bmf.Fit) -> str:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "model.nc"))
        return f"{path.stat().st_size / 1e6:,.1f} MB"


def measured(fit: bmf.Fit, test: bmf.Ratings) -> dict[str, str]:
    score = fit.score(test)
    return {
        "File": file_size(fit),
        "Test RMSE": f"{score['rmse']:.4f}",
        "Inside 89%": f"{score['coverage']:.2%}",
        "Log score a rating": f"{score['elpd'] / len(test):.4f}",
        "Everyone's top 10": f"{best_time(fit.recommend, 3):.2f} s",
    }


def of_lists(method: str) -> dict[str, str]:
    """The targets are 10 MB and 90%. The newcomers have the ratings of 300 known users."""
    ratings = bmf.datasets.load("movietweetings-100k")
    short = {"draws": 40, "tune": 100, "chains": 1} if method == "sample" else {}
    whole = getattr(bmf.Recommender(), method)(ratings, **short)
    small, frame = whole.compact(), ratings.to_frame()
    new = frame[frame["user"].isin(whole.users[::55])].assign(user=lambda x: -x["user"])

    def same(fits: list[bmf.Fit], users: pd.Index) -> str:
        one, other = (fit.recommend(users)[["user", "item"]] for fit in fits)
        return f"{len(one.merge(other)) / len(one):.1%}"

    row = {
        "Fit": f"`{method}`",
        "Whole": file_size(whole),
        "Compact": file_size(small),
        "Same entries": same([whole, small], whole.users[::16]),
        "For newcomers": same([x.fold_in(new) for x in (whole, small)], new["user"]),
    }
    print(row, flush=True)
    return row


def of_ratings() -> None:
    train, test = split("1M")
    whole = bmf.HierarchicalPMF().sample(train, checkpoint=next(iter(sys.argv[1:]), None))
    start = time.perf_counter()
    small = whole.compact()
    print(f"{small}\nCompacted in {time.perf_counter() - start:.0f} s\n")
    rows = [{"Form": x} | measured(y, test) for x, y in (("Whole", whole), ("Compact", small))]
    print(markdown(pd.DataFrame(rows)))
    for method in ("recommend", "similar_items"):
        lists = [getattr(fit, method)().iloc[:, [0, 2]] for fit in (whole, small)]
        print(f"{method}: {len(pd.merge(*lists)) / len(lists[0]):.1%} of the entries are the same")


if __name__ == "__main__":
    if sys.argv[1:] == ["lists"]:
        print(markdown(pd.DataFrame(map(of_lists, ("fit", "sample")))))
    else:
        of_ratings()
