"""Alternate closed-form rows with an epoch of the network that gives the items' prior means."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from bayesmf.baselines.text.network import Network
from bayesmf.data import Ratings
from bayesmf.fit.factors import FactorPredictor, population_group
from bayesmf.kernels import row_draws
from bayesmf.kernels.products import sampled_dot
from bayesmf.kernels.simd import aligned_zeros
from bayesmf.model.blocks import SIDES, Side
from bayesmf.model.description import Description
from bayesmf.model.links import Link
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Population
from bayesmf.model.terms import Bias, Interaction, Score
from bayesmf.runtime.threads import in_parallel

BIAS_PENALTY = 3.0
COUNT_POWER = 0.5
SWEEPS = 2
"""Of the rows for each epoch of the network, which costs far more."""

_START_SD = 0.1


class Factorization:
    """Rows of ``rank`` factors and a bias, which predict ratings that are standardised."""

    def __init__(self, train: Ratings, rank: int, penalty: float) -> None:
        self.train, self.rank, self.penalty = train, rank, penalty
        self.link = Link(low=float(train.values.mean()), span=float(train.values.std()))
        self._targets = self.link.to_unit(train.values).astype(np.float32)
        self._sides = {name: Side(name, train) for name in SIDES}

    def penalties(self, side: str) -> np.ndarray:
        """Return the penalty on each entry's distance from its prior mean."""
        scale = self.penalty * np.maximum(self._sides[side].counts, 1) ** COUNT_POWER
        return np.column_stack([*[scale] * self.rank, np.full(len(scale), BIAS_PENALTY)])

    def solve(self, name: str, facing: np.ndarray, means: np.ndarray | float) -> np.ndarray:
        """Return a side's best rows: draws from their conditional distributions, without noise."""
        side, penalties, none = self._sides[name], self.penalties(name), np.empty(0, np.float32)
        design = aligned_zeros(len(facing), self.rank + 2, none)
        design[:, : self.rank], design[:, self.rank] = facing[:, :-1], 1
        own, other = np.ones(side.size, np.float32), np.ones(len(facing), np.float32)
        shift = facing[:, -1].astype(np.float32)
        evidence = row_draws.Evidence(design, shift, own, other, self._targets, none, none)
        identity = np.diag(np.arange(design.shape[1]) < self.rank)
        shared, scale, bias = (
            np.ascontiguousarray(x, np.float32)
            for x in (identity[None], penalties[:, 0], penalties[:, -1])
        )
        mean, rows = np.zeros((2, *penalties.shape), np.float32)
        mean += means
        priors = row_draws.Priors(shared, np.zeros(side.size, np.intp), scale, bias, mean)

        def solve(piece: slice) -> None:
            noise = np.zeros_like(rows[piece])
            row_draws.draw_rows(piece.start, side.groups, evidence, priors, rows, noise, 0.0)

        in_parallel(solve, side.groups.pieces(cost_of_a_row=60, cost_of_a_piece=200_000))
        return rows.astype(float)

    def epochs(self, network: Network, rng: np.random.Generator) -> Iterator[State]:
        """Yield the ``"user"`` and ``"item"`` rows, and the items' prior ``"means"``."""
        rated = self._sides["item"].counts > 0
        importance = self.penalties("item") * rated[:, None]
        means = np.zeros_like(importance)
        items = rng.normal(0, _START_SD, means.shape) * rated[:, None]
        while True:
            for _ in range(SWEEPS):
                users = self.solve("user", items, 0.0)
                items = self.solve("item", users, means)
            yield {"user": users, "item": items, "means": means}
            network.train(items, importance / importance.mean())
            means = network.outputs()

    def progress(self, state: State) -> dict[str, float]:
        """Return a row of history."""
        users, items, pairs = state["user"], state["item"], self.train
        scores = sampled_dot(
            users[:, :-1].copy(), items[:, :-1].copy(), pairs.user_index, pairs.item_index
        )
        scores += users[pairs.user_index, -1] + items[pairs.item_index, -1]
        squares = np.sum((scores - self._targets) ** 2)
        penalty = np.sum(self.penalties("user") * users**2)
        penalty += np.sum(self.penalties("item") * (items - state["means"]) ** 2)
        rmse = self.link.span * np.sqrt(squares / len(pairs))
        return {"objective": squares + penalty, "train_rmse": rmse}

    def predictor(self, state: State, error: float) -> FactorPredictor:
        """Return the predictor of a fit whose RMSE on new ratings is ``error``."""
        precision = (
            self.link.span / error
        ) ** 2  # of the noise, which the penalties are relative to
        counts = self._sides["item"].counts
        centres = {"user": np.zeros(self.rank + 1), "item": counts @ state["item"] / counts.sum()}
        # A new item's ratings come mostly if it proves popular, and popular items rate higher.
        new = centres["item"] + state["means"] - state["means"][counts > 0].mean(0)
        state = state | {"item": np.where(counts[:, None], state["item"], new)}
        variables: dict[str, object] = {"noise_precision": error**-2}
        populations = {}
        for side, centre in centres.items():
            variables[f"{side}_factors"] = (side, "factor"), state[side][:, :-1]
            variables[f"{side}_bias"] = side, state[side][:, -1]
            populations[f"{side}_factors"] = Population.gaussian(
                centre[:-1], precision * self.penalty * np.eye(self.rank), COUNT_POWER
            )
            populations[f"{side}_bias"] = Population.gaussian(
                centre[-1:], precision * BIAS_PENALTY * np.eye(1)
            )
        ids = {"user": self.train.users, "item": self.train.items, "factor": np.arange(self.rank)}
        posterior = xr.Dataset(variables, ids).expand_dims(chain=[0], draw=[0])
        score = Score((Interaction(self.rank), Bias("user"), Bias("item")))
        population = population_group([[populations]], Description(score, self.link))
        return FactorPredictor(posterior, population)
