"""A fit in service: updated, given new items, and compacted."""

import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from splits import Rows, main, split

import bayesmf as bmf

MODELS = ["PMF", "ConstrainedPMF", "AdaptivePMF", "HierarchicalPMF"]


def timed[T](call: Callable[..., T], *arguments: object) -> tuple[T, float]:
    start = time.process_time()
    return call(*arguments), time.process_time() - start


def updates(*names: str) -> Rows:
    """The excess of an update's RMSE over a refit's, as ratings arrive in a random order."""
    for name, model in ((x, y) for x in names or ("u1", "1M") for y in MODELS):
        (train, test), fit = split(name), getattr(bmf, model)().fit
        train = train.to_frame().sample(frac=1, random_state=0)
        few, most = int(0.15 * len(train)), int(len(train) / 1.05)
        living, early = fit(train[:few]), fit(train[:most])  # these also do any compiling
        (updated, seconds), (refit, whole) = timed(early.update, train[most:]), timed(fit, train)
        for start, stop in pairwise(np.linspace(few, len(train), 11).astype(int)):
            living = living.update(train[start:stop])
        rmse, last, steps = (x.score(test)["rmse"] for x in (refit, updated, living))
        yield {
            "Split": name,
            "Fit": f"`{model}`",
            "Last 5%": f"{last / rmse - 1:+.2%}",
            "Its share of a refit's processor time": f"{seconds / whole:.0%}",
            "From 15%, in ten steps": f"{steps / rmse - 1:+.2%}",
        }


def items() -> Rows:
    """Films of u1 with 30 or more ratings and an id that is a multiple of 10, folded in."""
    train, test = (x.to_frame() for x in split("u1"))
    counts = train["item"].value_counts()
    films = counts.index[(counts >= 30) & (counts.index % 10 == 0)]
    new, test = train["item"].isin(films), test[test["item"].isin(films)]
    for model, method in [*((x, "fit") for x in MODELS), (MODELS[-1], "sample")]:
        fit = getattr(getattr(bmf, model)(), method)
        folded = fit(train[~new]).fold_in(train[new], new_items=True).score(test)["rmse"]
        excess = folded / fit(train).score(test)["rmse"] - 1
        yield {"Fit": f"`{model}.{method}`", "Above a refit": f"{excess:+.1%}"}


def file_size(fit: bmf.Fit) -> str:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "model.nc"))
        return f"{path.stat().st_size / 1e6:,.1f} MB"


def same(fits: list[bmf.Fit], users: pd.Index) -> str:
    one, other = (fit.recommend(users)[["user", "item"]] for fit in fits)
    return f"{len(one.merge(other)) / len(one):.1%}"


def compact() -> Rows:
    """The default posterior of 1M beside its compact form. Lists are of every tenth user."""
    train, test = split("1M")
    whole = bmf.HierarchicalPMF().sample(train)
    for form, fit in (("Whole", whole), ("Compact", whole.compact())):
        score, users = fit.score(test), whole.users[::10]
        yield {
            "Form": form,
            "File": file_size(fit),
            "Test RMSE": f"{score['rmse']:.4f}",
            "Log score a rating": f"{score['elpd'] / len(test):.4f}",
            "Processor time for the lists": f"{timed(fit.recommend, users)[1]:.2f} s",
            "List entries kept": same([whole, fit], users),
        }


def lists() -> Rows:
    """A `Recommender` of MovieTweetings. The newcomers have the ratings of 300 known users."""
    ratings = bmf.datasets.load("movietweetings-100k")
    for method, options in (("fit", {}), ("sample", {"draws": 40, "tune": 100, "chains": 1})):
        whole = getattr(bmf.Recommender(), method)(ratings, **options)
        small, frame = whole.compact(), ratings.to_frame()
        new = frame[frame["user"].isin(whole.users[::55])].assign(user=lambda x: -x["user"])
        yield {
            "Fit": f"`{method}`",
            "Whole file": file_size(whole),
            "Compact file": file_size(small),
            "List entries kept": same([whole, small], whole.users[::16]),
            "For folded-in users": same([x.fold_in(new) for x in (whole, small)], new["user"]),
        }


if __name__ == "__main__":
    main(__doc__, updates, items, compact, lists)
