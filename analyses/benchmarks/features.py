"""What features and time add, beside myFM and cmfrec with the same inputs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from splits import Rows, main, split

import bayesmf as bmf
from bayesmf.data import ids
from bayesmf.data.pairs import Pairs
from bayesmf.evaluation import inside
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.context import time_effects
from bayesmf.model.means import Features

type Split = tuple[bmf.Ratings, bmf.Ratings]


FILMS = Path(os.environ["BAYESMF_DATA"], "ml-1m", "films.csv")


def films() -> pd.DataFrame:
    tags = ["Genre", "Director", "Cast", "Languages"]
    return bmf.read_features(FILMS, tags=tags, text=["Plot"]).drop(columns="Title")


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


# The split, whether time is used, and whether the peers run too.
CASES = {
    "u1, ratings alone": (lambda: split("u1"), False, False),
    "u1, 20 columns of noise a side": (with_noise, False, False),
    "u1, features": (lambda: with_features("u1", "ml-100k"), False, True),
    "u1, features and time": (lambda: with_features("u1", "ml-100k"), True, True),
    "100K latest, ratings alone": (latest, False, False),
    "100K latest, time": (latest, True, True),
    "MT, features": (lambda: with_features("MT", "movietweetings-100k"), False, True),
    "1M new films, ids alone": (lambda: new_films(None), False, False),
    "1M new films, films.csv": (lambda: new_films(films()), False, True),
}


def all_items_new(train: bmf.Ratings, test: bmf.Ratings) -> bool:
    return not test.items.isin(train.items).any()


def cases(names: tuple[str, ...]) -> Iterator[tuple[str, Split, bool, bool]]:
    for name, (make, timed, with_peers) in CASES.items():
        if not names or any(x in name for x in names):
            train, test = make()
            yield name, (train if timed else replace(train, times=None), test), timed, with_peers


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


def inputs(*names: str) -> Rows:
    """The default posterior, with each case whose name contains one of these."""
    for name, (train, test), timed, _ in cases(names):
        fit = bmf.HierarchicalPMF(time=timed).sample(train, progress=False)
        if all_items_new(train, test):
            fit = fit.fold_in(item_features=pd.DataFrame(index=test.items))
        covered = inside(fit._record, test, [0.89]).mean()
        yield {"Case": name, "RMSE": f"{fit.score(test)['rmse']:.4f}", "Inside": f"{covered:.1%}"}


def peers(*names: str) -> Rows:
    """myFM and cmfrec on the same cases. cmfrec takes no times."""
    for name, (train, test), timed, with_peers in cases(names):
        if with_peers:
            yield {
                "Case": name,
                "myFM": f"{rmse(by_myfm(train, test, timed), test):.4f}",
                "cmfrec": "" if timed else f"{rmse(by_cmfrec(train, test), test):.4f}",
            }


if __name__ == "__main__":
    main(__doc__, inputs, peers)
