"""Turn a finished run into what a `Fit` predicts from."""

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.completion.descent import Half, Solver
from bayesmf.completion.runs import Run
from bayesmf.fit.factors import FactorPredictor, population_group
from bayesmf.model.description import Description
from bayesmf.model.links import Link
from bayesmf.model.priors.base import Population
from bayesmf.model.terms import Interaction, Score


def predictor(solver: Solver, run: Run, offset: float) -> tuple[FactorPredictor, float]:
    """Return the predictor, and the RMSE to expect of it on new ratings."""
    ratings = solver.ratings
    history = run.outcome.history[: run.outcome.iteration]
    blocks = {
        side: Half(factors, ridge + np.eye(len(ridge)) / _distance(history, side))
        for side, (factors, ridge) in zip(
            ("user", "item"), solver.blocks(run.penalty, run.outcome.value), strict=True
        )
    }
    error = run.row.get("validation_rmse")
    if error is None:
        share = _fitted_share(blocks["user"], blocks["item"], solver.counts)
        error = run.row["train_rmse"] / (1 - share)  # generalised cross-validation
    spread = ratings.values.std()
    error = float(np.clip(error, 0.01 * spread, 2 * spread))

    variables, populations = {}, {}
    for (side, (factors, ridge)), counts in zip(blocks.items(), solver.counts, strict=True):
        # Ratings are not centred, so it is the mean row, not zero, that predicts a usual rating.
        mean = factors[counts > 0].mean(0)
        variables[f"{side}_factors"] = (side, "factor"), np.where(counts[:, None], factors, mean)
        populations[f"{side}_factors"] = Population.gaussian(mean, ridge / error**2)
    left, right = (np.linalg.qr(block.factors, mode="r") for block in blocks.values())
    posterior = xr.Dataset(
        variables
        | {
            "singular_values": ("factor", np.linalg.svdvals(left @ right.T)),
            "weights": ("factor", solver.weights),
            "penalty": run.penalty,
            "noise_precision": error**-2,
        },
        {"user": ratings.users, "item": ratings.items, "factor": np.arange(len(left))},
    )
    description = Description(Score((Interaction(len(left)),)), Link(low=offset))
    population = population_group([[populations]], description)
    return FactorPredictor(posterior.expand_dims(chain=[0], draw=[0]), population), error


def _distance(history: pd.DataFrame, side: str) -> float:
    """Return how far a constant gradient of 1 would have moved a row.

    Stopping there holds a row near its start as a ridge of the reciprocal would.
    """
    total = speed = 0.0
    for momentum, lipschitz in zip(history["momentum"], history[f"{side}_lipschitz"], strict=True):
        speed = momentum * speed + 1 / lipschitz
        total += speed
    return total


def _fitted_share(users: Half, items: Half, counts: tuple[np.ndarray, np.ndarray]) -> float:
    """Return the degrees of freedom per rating, as if each row faced typical rows opposite."""
    ratings, effective = counts[0].sum(), 0.0
    for block, other, (own, facing) in ((users, items, counts), (items, users, counts[::-1])):
        typical = other.factors.T * facing @ other.factors / ratings
        gains = np.linalg.eigvals(np.linalg.solve(block.ridge, typical)).real.clip(0)
        signal = np.outer(own, gains)
        effective += np.sum(signal / (signal + 1))
    return min(effective / ratings, 0.99)
