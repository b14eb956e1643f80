"""Fits made from given numbers, so that the right answers are known and nothing compiles."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

import bayesmf as bmf
from bayesmf.fit.factors import FactorPredictor, population_group
from bayesmf.fit.record import Recipe, Record
from bayesmf.model.blocks import SIDES, Axis, Block, Hyperprior
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.likelihoods.noise import Noise
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.means import History
from bayesmf.model.model import Model
from bayesmf.model.priors.base import NewRowPrior, Prior
from bayesmf.model.terms import Bias, Interaction, Offset

DIMS = {
    "user_factors": ("user", "factor"),
    "item_factors": ("item", "factor"),
    "user_bias": ("user",),
    "item_bias": ("item",),
    "user_factors_history": ("item", "factor"),
    "user_bias_history": ("item",),
    "item_factors_history": ("user", "factor"),
    "user_noise_weight": ("user",),
    "item_noise_weight": ("item",),
    "cutpoints": ("cutpoint",),
}
KINDS = ("point", "logistic point", "posterior", "logistic posterior", "hierarchical", "ordinal")


def by_hand(
    train, values, *, populations=None, link="identity", low=0.0, span=1.0, chains=1, history=None
):
    """Each of ``values`` starts with an axis of draws. One draw makes a point fit.

    ``history`` is the power of each of the users' blocks that has history weights.
    """
    train = train if isinstance(train, bmf.Ratings) else bmf.Ratings.from_frame(train, scale=(1, 5))
    values = {name: np.asarray(x, getattr(x, "dtype", float)) for name, x in values.items()}
    draws, _, rank = values["user_factors"].shape
    values.setdefault("noise_precision", np.full(draws, 4.0))
    values["sigma"] = values["noise_precision"] ** -0.5
    posterior = xr.Dataset(
        {
            name: (("chain", "draw", *DIMS.get(name, ())), x.reshape(chains, -1, *x.shape[1:]))
            for name, x in values.items()
        },
        {"user": train.users, "item": train.items},
    )
    standard = {
        name: NewRowPrior.gaussian(np.zeros(width), np.eye(width))
        for name in ("user_factors", "item_factors", "user_bias", "item_bias")
        if name in values and (width := rank if "factors" in name else 1)
    }
    each = [[standard | (populations or {})] * (draws // chains)] * chains
    terms = [Interaction(rank), *(Bias(x) for x in SIDES if f"{x}_bias" in values)]
    noise = Noise(sides=tuple(x for x in SIDES if f"{x}_noise_weight" in values))
    family = partial(Ordinal, levels=(1.0, 2.0, 3.0, 4.0, 5.0)) if "cutpoints" in values else Normal
    link = Link(link, low, span)
    priors = [
        Prior(Block(Hyperprior(name), Axis("user")), means=(History(history),))
        for name in ("user_factors", "user_bias")
        if history is not None and f"{name}_history" in values
    ]
    model = Model(
        (*terms, *[Offset()] * ("offset" in values)),
        family(link=link, noise=noise, unit=span * link.slope(link.to_unit(train.values.mean()))),
        tuple(priors),
    )
    return bmf.Fit(
        Record(
            predictor=FactorPredictor(model, posterior, population_group(each)),
            train=train,
            recipe=Recipe("ByHand", {}),
            method="hand",
            status="completed",
            message="As given.",
            is_posterior=draws > 1,
            error_sd=0.5 if draws == 1 else None,
            history=pd.DataFrame({"iteration": [1]}),
        )
    )


def random_fit(kind, train=None):
    """A fit of one of `KINDS`, with random numbers in it."""
    if train is None:
        train = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1)
    rng, draws = np.random.default_rng(0), 1 if "point" in kind else 20
    sizes = {"user": len(train.users), "item": len(train.items), "factor": 3}
    names, populations = ["user_factors", "item_factors", "user_bias", "item_bias"], {}
    values = {"offset": np.full(draws, 0.0 if "logistic" in kind else 0.5)}
    if kind in ("hierarchical", "ordinal"):
        names += ["user_factors_history", "item_factors_history"]
        populations["user_factors"] = NewRowPrior(np.ones(1), np.zeros((1, 3)), 9 * np.eye(3)[None])
        for side in ("user", "item"):
            values[f"{side}_noise_weight"] = rng.gamma(5, 1 / 5, (draws, sizes[side]))
            values[f"{side}_noise_shape"] = np.full(draws, 5.0)
    if kind == "ordinal":
        values["cutpoints"] = np.tile([1.5, 2.3, 3.4, 4.5], (draws, 1))
    for name in names:
        shape = [sizes[dim] for dim in DIMS[name]]
        values[name] = rng.normal(0, 0.08, shape) + rng.normal(0, 0.02, (draws, *shape))
    link = "logistic" if "logistic" in kind else "identity"
    low, high = train.scale
    return by_hand(
        train,
        values,
        populations=populations,
        link=link,
        low=low,
        span=high - low,
        chains=min(draws, 2),
        history=0.5,
    )


def all_pairs(users, items):
    return pd.MultiIndex.from_product([users, items], names=["user", "item"]).to_frame(index=False)
