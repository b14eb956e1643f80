"""What features and time add, beside myFM and cmfrec with the same inputs, and what they cost."""

import argparse
import os
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from splits import RANKS, markdown, split

import bayesmf as bmf
from bayesmf.data import ids
from bayesmf.data.pairs import Pairs
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.context import time_effects
from bayesmf.model.means import Features

type Split = tuple[bmf.Ratings, bmf.Ratings]


def films() -> pd.DataFrame:
    path = Path(os.environ["BAYESMF_DATA"], "ml-1m", "films.csv")
    tags = ["Genre", "Director", "Cast", "Languages"]
    return bmf.read_features(path, tags=tags, text=["Plot"]).drop(columns="Title")


def with_features(name: str, data_set: str) -> Split:
    (train, test), source = split(name), bmf.datasets.load(data_set, features=True)
    return train.with_features(users=source.user_features, items=source.item_features), test


def with_noise() -> Split:
    (train, test), rng = split("u1"), np.random.default_rng(0)
    users, items = (
        pd.DataFrame(rng.normal(size=(len(x), 20)), x) for x in (train.users, train.items)
    )
    return train.with_features(users=users, items=items), test


def latest() -> Split:
    return bmf.datasets.load("ml-100k").split(0.2, by="user_time")


def new_films(table: pd.DataFrame | None) -> Split:
    ratings = bmf.datasets.load("ml-1m")
    train, test = ratings.hold_out(ratings.to_frame().query("item % 5 == 0"))
    return train.with_features(items=table), test


# The split, its rank, whether time is used, and whether the peers run too.
CASES = {
    "u1, ratings alone": (lambda: split("u1"), 10, False, False),
    "u1, 20 columns of noise a side": (with_noise, 10, False, False),
    "u1, features": (lambda: with_features("u1", "ml-100k"), 10, False, True),
    "u1, features and time": (lambda: with_features("u1", "ml-100k"), 10, True, True),
    "100K latest, ratings alone": (latest, 10, False, False),
    "100K latest, time": (latest, 10, True, True),
    "MT, features": (lambda: with_features("MT", "movietweetings-100k"), 10, False, True),
    "1M new films, ids alone": (lambda: new_films(None), 30, False, False),
    "1M new films, films.csv": (lambda: new_films(films()), 30, False, True),
}


def all_items_new(train: bmf.Ratings, test: bmf.Ratings) -> bool:
    return not test.items.isin(train.items).any()


def ours(train: bmf.Ratings, test: bmf.Ratings, rank: int, timed: bool) -> pd.Series:
    fit = bmf.HierarchicalPMF(rank=rank, time=timed).sample(train)
    if all_items_new(train, test):
        fit = fit.fold_in(item_features=pd.DataFrame(index=test.items))
    return fit.score(test)


def coded(train: bmf.Ratings, test: bmf.Ratings) -> tuple[list, list, list]:
    """Return, for each side, the training and test positions among all ids, and any features."""
    seen, asked, designs = [], [], []
    for side in (Side(name, train) for name in SIDES):
        theirs = getattr(test, f"{side.name}s")
        everyone = ids.extend(side.ids, theirs)
        seen.append(side.index)
        asked.append(ids.locate(everyone, theirs)[getattr(test, f"{side.name}_index")])
        design = sparse.csr_array((len(everyone), 0)), np.zeros(0, int)
        if mean := Features.of(side):
            design = mean.matrix(train._features(side.name), everyone), mean.groups
        designs.append(design)
    return seen, asked, designs


def by_myfm(train: bmf.Ratings, test: bmf.Ratings, timed: bool) -> np.ndarray:
    """Implicit features on both sides, our encodings, and a one-hot for each of our periods."""
    import myfm

    seen, asked, designs = coded(train, test)
    shape = tuple(design.shape[0] for design, _ in designs)
    rated = sparse.csr_array((np.ones(len(train)), tuple(seen)), shape)
    effects = time_effects(train) if timed else []
    blocks, sizes = [], [effect.groups for effect in effects]
    for pairs, (design, groups) in zip((rated, rated.T), designs, strict=True):
        history = pairs * np.maximum(pairs.sum(1), 1)[:, None] ** -0.5
        if pairs is not rated and all_items_new(train, test):  # they have no audience to lean on
            history = 0 * history
            history.eliminate_zeros()
        blocks.append(
            sparse.csr_matrix(sparse.hstack([sparse.eye(len(pairs.sum(1))), history, design]))
        )
        sizes += [*pairs.shape, *np.bincount(groups)]

    def inputs(ratings: bmf.Ratings, positions: list) -> dict:
        pairs, hots = Pairs.locate(train, ratings, ["time"]), []
        for effect in effects:
            rows = np.flatnonzero((at := effect.locate(pairs)) >= 0)
            hots.append(
                sparse.csr_matrix((np.ones(len(rows)), (rows, at[rows])), (len(at), effect.groups))
            )
        relations = list(map(myfm.RelationBlock, positions, blocks))
        return {"X": sparse.hstack(hots, "csr") if hots else None, "X_rel": relations}

    quiet = {"callback": lambda *_: (False, None), "n_iter": 200, "n_kept_samples": 195}
    model = myfm.MyFMRegressor(rank=10).fit(
        y=train.values, group_shapes=sizes, **inputs(train, seen), **quiet
    )
    return model.predict(**inputs(test, asked))


def by_cmfrec(train: bmf.Ratings, test: bmf.Ratings) -> np.ndarray:
    """With the 500 commonest features, and the best of six settings on a tenth of the training."""
    from cmfrec import CMF

    def predict(train: bmf.Ratings, test: bmf.Ratings, penalty: float, weight: float) -> np.ndarray:
        seen, asked, designs = coded(train, test)
        shape = tuple(design.shape[0] for design, _ in designs)
        sides = {
            name: x[:, np.argsort(-x.count_nonzero(axis=0))[:500]].toarray()
            for name, (x, _) in zip("UI", designs, strict=True)
            if x.shape[1]
        }
        model = CMF(k=30, lambda_=penalty, w_user=weight, w_item=weight, verbose=False)
        return model.fit(sparse.coo_matrix((train.values, tuple(seen)), shape), **sides).predict(
            *asked
        )

    inner = train.split(0.1)
    if all_items_new(train, test):
        inner = train.hold_out(train.to_frame().query("item % 10 == 1"))
    grid = [(penalty, weight) for penalty in (10, 30) for weight in (1, 8, 60)]
    return predict(train, test, *min(grid, key=lambda x: rmse(predict(*inner, *x), inner[1])))


def rmse(predictions: np.ndarray, test: bmf.Ratings) -> float:
    return float(np.sqrt(np.mean((predictions.clip(*test.scale) - test.values) ** 2)))


def sweep(model: bmf.HierarchicalPMF, train: bmf.Ratings, sweeps: int) -> float:
    """Return the seconds for one sweep of both chains, less the set-up."""
    seconds = []
    for more in (0, sweeps):
        start = time.perf_counter()
        model.sample(train, tune=20 + more, draws=1)
        seconds.append(time.perf_counter() - start)
    return (seconds[1] - seconds[0]) / sweeps


def costs() -> None:
    u1, large, model = split("u1")[0], split("1M")[0], bmf.HierarchicalPMF
    people = bmf.datasets.load("ml-1m", features=True).user_features
    informed = large.with_features(users=people, items=films().reindex(large.items))
    for name, plain, full, sweeps in (
        ("u1, time", (model(rank=RANKS["u1"]), u1), (model(rank=RANKS["u1"], time=True), u1), 150),
        ("1M, all features", (model(), large), (model(), informed), 30),
    ):
        sweep(*full, 1)
        ratios = [sweep(*full, sweeps) / sweep(*plain, sweeps) for _ in range(3)]
        print(f"{name} adds {np.median(ratios) - 1:.0%} to a sweep: {np.round(ratios, 2)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--by", nargs="+", default=["bayesmf", "myFM", "cmfrec"])
    parser.add_argument("--costs", action="store_true", help="time the sweeps instead")
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    if args.costs:
        costs()
        return
    for name in (name for name in CASES if args.only in name):
        make, rank, timed, with_peers = CASES[name]
        (train, test), row = make(), {"Split and inputs": name}
        if not timed:
            train = replace(train, times=None)
        if "bayesmf" in args.by:
            scores = ours(train, test, rank, timed)
            row |= {"bayesmf": f"{scores['rmse']:.4f}", "Coverage": f"{scores['coverage']:.1%}"}
        if with_peers and "myFM" in args.by:
            row["myFM"] = f"{rmse(by_myfm(train, test, timed), test):.4f}"
        if with_peers and "cmfrec" in args.by and not timed:  # it takes no times
            row["cmfrec"] = f"{rmse(by_cmfrec(train, test), test):.4f}"
        rows.append(row)
        print(row, flush=True)
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
