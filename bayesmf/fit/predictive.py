"""Draws of ratings from a fit: for some pairs, or in a tree for ArviZ."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.data.levels import nearest
from bayesmf.data.pairs import Pairs, pair_table
from bayesmf.errors import DataError, FitWarning, warn
from bayesmf.fit import estimates
from bayesmf.fit.factors import FactorPredictor
from bayesmf.fit.record import Record
from bayesmf.fit.report import identified, subsample
from bayesmf.fit.storage import read_only
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.runtime import memory, options


def draws(record: Record, asked: Any, include_noise: bool, seed: int | None) -> xr.DataArray:
    options.choice("include_noise", include_noise, (True, False))
    if not record.is_posterior or (predictor := record.factor_model) is None:
        raise DataError("A point fit has no draws. Use predict(), or sample the model.")
    pairs = estimates.locate(record, frame := pair_table(asked, predictor.columns))
    what = f"{predictor.draws:,} draws of {len(pairs):,} pairs"
    memory.room_for(32 * predictor.draws * len(pairs), what, "Ask for fewer pairs at a time.")
    if include_noise:
        table = _simulated(record, pairs, seed)
    else:
        table = estimates.over_predictive(record, pairs, lambda x, _: {"all": x.expected.T})[
            "all"
        ].T
    coords = {name: np.arange(predictor.posterior.sizes[name]) for name in ("chain", "draw")}
    ids = {side: ("pair", frame[side].to_numpy()) for side in SIDES}
    table = table.clip(*record.bounds).reshape(*map(len, coords.values()), len(pairs))
    coords["pair"] = np.arange(len(pairs))
    return xr.DataArray(table.astype(float), coords | ids, list(coords), "rating")


def _simulated(record: Record, pairs: Pairs, seed: int | None) -> np.ndarray:
    """Return a new rating for each draw and pair."""
    root = int(options.generator(seed).integers(1 << 62))

    def simulate(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        # Each block has its own stream, so the order in which threads run does not matter.
        new = predictive.sample(np.random.default_rng([root, *at[:1].tolist()]))
        return {"new": _as_given(record, new).T}

    return estimates.over_predictive(record, pairs, simulate)["new"].T


def to_arviz(
    record: Record, prior: xr.DataTree | None, size: int | None, seed: int | None, log_prior: bool
) -> xr.DataTree:
    train, draws = record.train, record.predictor.draws
    rows = subsample(len(train), size, seed)
    what = f"{draws:,} draws of {len(rows):,} ratings"
    memory.room_for(48 * draws * len(rows), what, "Pass a smaller size.")
    pairs, values = record.training_pairs[rows], train.values[rows]

    posterior, obs = identified(record), {"obs": rows}
    shape = posterior.sizes.get("chain", 1), posterior.sizes.get("draw", 1)
    samples = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    groups = {
        "posterior": posterior,
        "observed_data": xr.Dataset({"rating": ("obs", _as_given(record, values))}, obs),
        "constant_data": xr.Dataset(
            {"user": ("obs", train.users[pairs.users]), "item": ("obs", train.items[pairs.items])},
            obs,
        ),
    }

    def add(name: str, table: np.ndarray, rows: np.ndarray) -> None:
        rating = ("chain", "draw", "obs"), table.reshape(*shape, -1)
        groups[name] = xr.Dataset({"rating": rating}, samples | {"obs": rows})

    add("posterior_predictive", _simulated(record, pairs, seed), rows)
    if log_prior:
        groups["log_prior"] = _log_prior(record)
    if record.is_posterior:
        # Power-scaling sums over all the ratings, and az.loo takes no second variable for the rest.
        scored = np.arange(len(train)) if log_prior else rows
        add("log_likelihood", _log_likelihood(record, scored), scored)
    if "sample_stats" in record.groups:
        groups["sample_stats"] = read_only(record.groups["sample_stats"])
    if prior is not None:
        groups |= _prior_groups(record, prior, rows)
    return xr.DataTree.from_dict(groups)


def only_sizes(record: Record, tree: xr.DataTree) -> xr.DataTree:
    """Leave out a mean rating and shape parameters, which would squeeze the sds into a corner."""
    shapes = record.predictor.model.likelihood.start() if record.predictor.model else {}
    for group in {"posterior", "prior"} & tree.children.keys():
        own = tree[group].to_dataset()
        tree[group] = own.drop_vars(["mean_rating", "cutpoints", *shapes], errors="ignore")
    return tree


def _log_prior(record: Record) -> xr.Dataset:
    if not record.is_posterior or record.factor_model is None:
        raise DataError("Only a posterior has a log_prior. Sample the model.")
    if "log_prior" in record.groups:
        return record.groups["log_prior"]
    if record.totals is not None:
        raise DataError("Power-scaling needs all the ratings, and this fit's were on a cluster.")
    if record.fitted_item_counts is not None:
        raise DataError("A fold-in is no draw from one model's posterior. Use the fit before it.")
    if record.hyperparameters == "tuned":
        warn(
            "This run held its priors' parameters, so power-scaling cannot show how far their own "
            "priors sway it. For that, sample with hyperparameters='sampled'.",
            FitWarning,
        )
    return record.recipe.make()._log_prior(record)


def _log_likelihood(record: Record, rows: np.ndarray) -> np.ndarray:
    draws, values = record.predictor.draws, record.train.values[rows]
    what = f"The log-likelihood of {len(rows):,} ratings under {draws:,} draws"
    memory.room_for(8 * draws * len(rows), what, "Leave out log_prior, or keep fewer draws.")
    table = np.empty((draws, len(rows)))

    def fill(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        table[:, at] = predictive.log_likelihood(values[at], None)
        return {}

    estimates.over_predictive(record, record.training_pairs[rows], fill)
    return table


def _prior_groups(record: Record, prior: xr.DataTree, rows: np.ndarray) -> dict[str, xr.Dataset]:
    fitted = record.factor_model
    if not (
        fitted is not None
        and isinstance(prior, xr.DataTree)
        and {"prior", "prior_predictive", "observed_data"} <= set(prior.children)
        and np.array_equal(prior["observed_data"]["rating"], record.train.values)
    ):
        raise DataError(
            "prior must be what this fit's model returns from sample_prior, given the same "
            "training ratings."
        )
    unfitted = FactorPredictor(fitted.model, prior["prior"].to_dataset(), xr.Dataset())
    new = prior["prior_predictive"]["rating"].isel(obs=rows).assign_coords(obs=rows)
    return {
        "prior": identified(replace(record, predictor=unfitted)),
        "prior_predictive": new.copy(data=_as_given(record, new.to_numpy())).to_dataset(),
    }


def _as_given(record: Record, ratings: np.ndarray) -> np.ndarray:
    """Round to the levels. ArviZ takes only integers for discrete."""
    if (model := record.predictor.model) and model.likelihood.is_discrete:
        return ratings.round().astype(np.int64)
    if (levels := record.levels) is None:
        return ratings
    whole = np.all(levels == levels.round()) and np.abs(levels).max() < 2**31
    return levels.astype(np.int32 if whole else float)[nearest(levels, ratings)]
