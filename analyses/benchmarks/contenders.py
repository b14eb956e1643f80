"""How each library gets from a DataFrame of ratings to a fitted model.

A contender takes the train and test frames, fits, and returns a function that predicts the test
pairs. Only SMURFF is shown the test pairs while it fits, since it predicts as it samples.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

type Predict = Callable[[], np.ndarray]


def threads() -> int:
    return int(os.environ["BAYESMF_THREADS"])


def coded(train: pd.DataFrame, test: pd.DataFrame) -> tuple[sparse.coo_matrix, Callable]:
    """Return the ratings as a matrix whose last row and column are empty, for unknown ids."""
    (rows, users), (columns, items) = pd.factorize(train["user"]), pd.factorize(train["item"])
    shape = len(users) + 1, len(items) + 1

    def test_cells() -> tuple[np.ndarray, np.ndarray]:
        row, column = users.get_indexer(test["user"]), items.get_indexer(test["item"])
        return row % shape[0], column % shape[1]

    return sparse.coo_matrix((train["rating"], (rows, columns)), shape), test_cells


def ours(
    train: pd.DataFrame, test: pd.DataFrame, model: str, options: dict | None = None, **sample: int
) -> Predict:
    import bayesmf as bmf

    described = getattr(bmf, model)(**options or {})
    fit = described.sample(train, **sample) if sample else described.fit(train)
    return lambda: fit.predict(test, include_noise=False)["mean"].to_numpy()


def surprise_svd(train: pd.DataFrame, test: pd.DataFrame) -> Predict:
    import surprise

    data = surprise.Dataset.load_from_df(train, surprise.Reader()).build_full_trainset()
    model = surprise.SVD(
        n_epochs=40, reg_all=0.05, lr_all=0.01, init_std_dev=0.02, random_state=0
    ).fit(data)
    return lambda: np.array([model.predict(u, i).est for u, i, _ in test.itertuples(index=False)])


def cornac_mf(train: pd.DataFrame, test: pd.DataFrame) -> Predict:
    import cornac

    data = cornac.data.Dataset.from_uir(list(train.itertuples(index=False, name=None)))
    # Cornac uses one thread if it is given a seed.
    model = cornac.models.MF(
        k=100, max_iter=80, learning_rate=0.005, lambda_reg=0.05, num_threads=threads()
    ).fit(data)
    return lambda: np.array(
        [
            model.rate(data.uid_map.get(u, data.num_users), data.iid_map.get(i, data.num_items))
            for u, i, _ in test.itertuples(index=False)
        ]
    )


def cmfrec_implicit(train: pd.DataFrame, test: pd.DataFrame) -> Predict:
    from cmfrec import CMF

    matrix, test_cells = coded(train, test)
    shared = {"scale_lam": True, "add_implicit_features": True, "w_implicit": 1.0}
    model = CMF(k=50, lambda_=0.08, nthreads=threads(), verbose=False, **shared).fit(matrix)
    return lambda: model.predict(*test_cells())


def myfm_implicit(train: pd.DataFrame, test: pd.DataFrame, sweeps: int, rank: int = 30) -> Predict:
    import myfm

    matrix, test_cells = coded(train, test)
    matrix = matrix.tocsr().tocoo()  # myFM is quicker on sorted ratings
    pairs = sparse.coo_matrix((np.ones(matrix.nnz), (matrix.row, matrix.col)), matrix.shape)
    features = []
    for rated in (pairs.tocsr(), pairs.T.tocsr()):
        history = sparse.diags(np.maximum(rated.getnnz(axis=1), 1) ** -0.5) @ rated
        features.append(sparse.hstack([sparse.identity(rated.shape[0]), history], format="csr"))
    model = myfm.MyFMRegressor(rank=rank).fit(
        None,
        matrix.data,
        X_rel=list(map(myfm.RelationBlock, (matrix.row, matrix.col), features)),
        n_iter=sweeps,
        n_kept_samples=sweeps - 5,
        group_shapes=[*matrix.shape, *matrix.shape[::-1]],
        callback=lambda *_: (False, None),
    )
    return lambda: model.predict(None, list(map(myfm.RelationBlock, test_cells(), features)))


def smurff_bpmf(train: pd.DataFrame, test: pd.DataFrame, burn: int, draws: int) -> Predict:
    import smurff

    matrix, test_cells = coded(train, test)
    cells, mean = test_cells(), matrix.data.mean()
    matrix.data = matrix.data - mean
    asked = sparse.coo_matrix((np.ones(len(test)), cells), matrix.shape)
    asked.sum_duplicates()
    session = smurff.TrainSession(
        num_latent=30, burnin=burn, nsamples=draws, num_threads=threads(), seed=0, verbose=0
    )
    session.addTrainAndTest(matrix, asked, smurff.FixedNoise(1.5))
    session.init()
    for _ in range(burn + draws):
        session.step()

    def predict() -> np.ndarray:
        found = {tuple(cell.coords): cell.pred_avg for cell in session.getTestPredictions()}
        return mean + np.array([found[cell] for cell in zip(*cells, strict=True)])

    return predict


def pymc_gathered(fused: Any) -> Any:
    """Write PMF as a PyMC user would, on the data of the fused model."""
    import pymc as pm

    data = {variable.name: variable.get_value() for variable in fused.data_vars}
    with pm.Model(coords={dim: fused.coords[dim] for dim in ("user", "item", "factor")}) as model:
        i, j, y = (
            pm.Data(name, data[name]) for name in ("user_index", "item_index", "rating_data")
        )
        tau = pm.Gamma("noise_precision", 2, 2 * data["noise_spread"] ** 2)

        def block(name: str, dims: tuple[str, ...]) -> object:
            ratio = pm.Data(f"{name}_ratio", data[f"{name}_penalty"] * data[f"{name}_count_scale"])
            return pm.Normal(
                name, 0, tau=tau * (ratio[:, None] if len(dims) == 2 else ratio), dims=dims
            )

        u, b = block("user_factors", ("user", "factor")), block("user_bias", ("user",))
        v, c = block("item_factors", ("item", "factor")), block("item_bias", ("item",))
        score = pm.Normal("offset", data["offset_mean"], data["offset_sd"]) + b[i] + c[j]
        mean = data["scale_low"] + data["scale_span"] * (score + (u[i] * v[j]).sum(1))
        pm.Normal("rating", mean, tau=tau, observed=y)
    return model


SWEEPS = {
    "bayesmf": partial(
        ours, model="AdaptivePMF", options={"prior": "full"}, chains=1, tune=49, draws=1
    ),
    "SMURFF": partial(smurff_bpmf, burn=49, draws=1),
}
CONTENDERS = {
    "bayesmf, `HierarchicalPMF().sample`": partial(ours, model="HierarchicalPMF", seed=0),
    **{
        f"bayesmf, `{model}().fit`": partial(ours, model=model)
        for model in ("HierarchicalPMF", "AdaptivePMF", "ConstrainedPMF", "PMF")
    },
    "myFM": partial(myfm_implicit, sweeps=50),
    "SMURFF": partial(smurff_bpmf, burn=10, draws=190),
    "cmfrec": cmfrec_implicit,
    "Cornac": cornac_mf,
    "Surprise": surprise_svd,
}
