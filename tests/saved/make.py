"""Save a small model of each kind in today's format, with its answers.

Run ``python -m tests.saved.make [KIND...]`` when a format version or a kind is added. It never
replaces a file: what a release wrote is what later releases must open.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import bayesmf as bmf
from bayesmf.fit.storage import FORMAT_VERSION

PAIRS = [(user, item) for user in ("u0", "u7", "nobody") for item in (0, 5, 999)]
OCCASION = {"time": 50, "price": 0.3, "device": "tv"}


def answers(fit):
    """Return tables that between them read every part of a saved model."""
    tables = {"history": fit.history, "recommend": _listed(fit)}
    if fit.idata.attrs["predictor"] != "no ratings":
        tables |= {"predict": fit.predict(PAIRS), "levels": fit.predict_proba(PAIRS)}
    if "population" in fit.idata and "user_factors_mean" in fit.idata["population"]:
        tables["similar"] = _correlated(fit)
        if "sd" not in tables["predict"]:  # a posterior's fold-in is random
            new = pd.DataFrame({"user": "nobody", "item": [0, 3], "rating": [5, 1]})
            new = new.assign(**OCCASION) if "tables" in fit.idata else new
            tables["fold_in"] = fit.fold_in(new).predict(PAIRS)
    if "tables" in fit.idata:
        tables["informed"] = fit.predict(tables["predict"][["user", "item"]].assign(**OCCASION))
    if "compact" in fit.idata:
        tables["similar"] = fit.similar_items(0, n=3)
    elif "tables" in fit.idata:
        tables["summary"] = fit.summary()[["mean"]].reset_index()
    return {name: table.to_dict("split", index=False) for name, table in tables.items()}


def _listed(fit):
    """Return a user's list. A sharded fit refuses, but must predict what its release ranked."""
    data = fit.idata["constant_data"]
    if "user_total" not in data:
        return fit.recommend("u7", n=3)
    kept = data["item_index"].to_numpy()[data["user_index"] == fit.users.get_loc("u7")]
    best = fit.predict([("u7", item) for item in fit.items.delete(kept)]).nlargest(3, "mean")
    best.insert(1, "rank", [1, 2, 3])
    return best.drop(columns="known_item")


def _correlated(fit):
    """Return the items whose factor terms correlate most with item 0's.

    Format 1's release gave these as `similar_items`, without taking out the users' effects or
    allowing for doubt. They show that the factors are whole.
    """
    posterior = fit.idata["posterior"].to_dataset().stack(each=("chain", "draw"))
    users, items = (posterior[f"{x}_factors"].transpose("each", ...).data for x in ("user", "item"))
    each = [np.corrcoef(scores)[fit.items.get_loc(0)] for scores in items @ users.mT]
    best = pd.Series(np.mean(each, axis=0), fit.items).drop(0).nlargest(3)
    return pd.DataFrame(
        {"item": 0, "rank": [1, 2, 3], "similar_item": best.index, "similarity": best.array}
    )


def _sharded(frame, fit):
    import dask.dataframe as dd
    from distributed import Client

    from bayesmf.distributed import shuffle

    shuffle.SAMPLE_SIZE = 100
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
        return fit(bmf.Ratings.from_dask(dd.from_pandas(frame, 2)))


def _from_trace(model, train):
    import pymc as pm

    with model.build(train):
        trace = pm.sample(4, tune=10, step=bmf.Gibbs(), cores=1, compute_convergence_checks=False)
    return model.from_trace(train, trace)


def _informed(frame):
    rng, items = np.random.default_rng(0), np.arange(32)
    frame = frame.assign(time=rng.integers(100, size=len(frame)), price=rng.random(len(frame)))
    frame["device"] = rng.choice(["tv", "phone"], len(frame))
    films = {"year": items % 7, "genres": [list("abc"[: 1 + k % 3]) for k in items]}
    films = pd.DataFrame(films | {"plot": list(rng.normal(size=(32, 3)))}, items)
    return bmf.Ratings.from_frame(frame, context=["price", "device"]).with_features(items=films)


def _described(frame):
    plots = [["a", "b", "c", "d"][k % 3 :] for k in range(32)]
    return bmf.Ratings.from_frame(frame).with_features(items=pd.DataFrame({"plot": plots}))


def _makers():
    frame = bmf.datasets.simulate(users=40, items=30, ratings=900, rank=2).to_frame()
    frame["user"] = "u" + frame["user"].astype(str)
    train, held = bmf.Ratings.from_frame(frame).split()
    train, short = train.with_withheld(held), {"draws": 4, "tune": 20}
    points = {
        "pmf": bmf.PMF(rank=2, link="logistic", biases=False),
        "adaptive": bmf.AdaptivePMF(rank=2, prior="mixture"),
        "constrained": bmf.ConstrainedPMF(rank=2),
        "wsnm": bmf.WSNM(rank=3),
        "svt": bmf.baselines.SVT(rank=3),
        "biases": bmf.baselines.Biases(),
        "rbm": bmf.baselines.RBM(),
        "max-margin": bmf.baselines.MaxMargin(rank=2),
        "popular": bmf.baselines.Popular(),
        "ease": bmf.baselines.EASE(penalty=5),
    }
    sizes, informed = bmf.Priors(noise_sd=0.5), _informed(frame)
    ordinal = bmf.HierarchicalPMF(rank=2, likelihood="ordinal")
    counts = bmf.AdaptivePMF(rank=2, likelihood="negative_binomial")
    return {name: lambda x=x: x.fit(train) for name, x in points.items()} | {
        "bayesian": lambda: bmf.AdaptivePMF(rank=2, prior="full").sample(train, **short),
        "nuts": lambda: bmf.PMF(rank=2).sample(train, sampler="nuts", **short),
        "ordinal": lambda: ordinal.sample(train, **short),
        "hierarchical-folded": lambda: (
            bmf.HierarchicalPMF(rank=2).sample(train, **short).fold_in([("new", 0, 5)])
        ),
        "blend": lambda: bmf.blend({x: points[x].fit(train) for x in ("wsnm", "rbm")}, held),
        "student": lambda: bmf.PMF(rank=2, likelihood="student", priors=sizes).fit(train),
        "censored": lambda: bmf.PMF(rank=2, likelihood="censored").sample(train, **short),
        "lognormal": lambda: bmf.PMF(rank=2, likelihood="lognormal").sample(train, **short),
        "lognormal-point": lambda: bmf.AdaptivePMF(rank=2, likelihood="lognormal").fit(train),
        "negative-binomial": lambda: counts.sample(train, **short),
        "auto": lambda: bmf.HierarchicalPMF(rank=2, likelihood="auto").sample(train, **short),
        "shared-noise": lambda: bmf.HierarchicalPMF(rank=2, noise="shared").fit(train),
        "ordinal-point": lambda: ordinal.fit(train),
        "trace": lambda: _from_trace(bmf.PMF(rank=2), train),
        "informed": lambda: bmf.HierarchicalPMF(rank=2, time=True).sample(informed, **short),
        "informed-point": lambda: bmf.PMF(rank=2, time=True).fit(informed),
        "recommender": lambda: bmf.Recommender(rating_model=bmf.PMF(rank=2)).fit(train),
        "pairs": lambda: bmf.Recommender().fit(frame[["user", "item"]]),
        "dual-ease": lambda: points["ease"].fit(frame[frame["user"].str.len() == 2]),
        "text": lambda: bmf.baselines.MFMSR(rank=2).fit(_described(frame), max_iter=2),
        "resumable": lambda: bmf.HierarchicalPMF(rank=2).sample(train, **short),
        "compact": lambda: replace(ordinal, time=True).sample(informed, **short).compact(),
        "compact-recommender": lambda: (
            bmf.Recommender(rating_model=bmf.PMF(rank=2)).sample(train, **short).compact()
        ),
        "sharded": lambda: _sharded(frame, bmf.AdaptivePMF(rank=2).fit),
        "sharded-posterior": lambda: _sharded(
            frame, lambda x: ordinal.sample(x.with_withheld([("u1", 77)]), draws=4, tune=4)
        ),
    }


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    folder.mkdir(exist_ok=True)
    for name, make in _makers().items():
        if name in (sys.argv[1:] or [name]) and not (path := folder / f"{name}.nc").exists():
            (fit := make()).save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(fit)) + "\n")
