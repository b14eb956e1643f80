"""A factor model of a table's latent Gaussian values, each known only to lie in an interval.

Its posterior is sampled as that of `AdaptivePMF` is, with a noise for each column. Given a draw of
the columns, any row's own posterior is a small regression.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesmf.data import Ratings
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.state import SINGLE, ChainState
from bayesmf.inference.start import start
from bayesmf.model.conditionals import RowSystem
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.location_scale import Link, between
from bayesmf.model.likelihoods.noise import side_weights
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.presets.pmf import AdaptivePMF
from bayesmf.runtime.progress import progress_bar

TUNE, DRAWS, THIN = 150, 40, 6

_PASSES, _DAMPING = 4, 0.7
"""Of expectation propagation, whose steps for a row's cells overshoot when taken together."""


class Cells(NamedTuple):
    """Each cell's lowest and highest latent value, which are NaN for a gap."""

    low: np.ndarray
    high: np.ndarray


class Draw(NamedTuple):
    """``row = mean + loadings @ z + noise``, for standard Gaussian ``z``."""

    mean: np.ndarray
    loadings: np.ndarray
    noise_variance: np.ndarray

    def given(self, cells: Cells) -> RowSystem:
        """Return each row's posterior of ``z``.

        A Gaussian observation stands in for an interval, and is found by expectation propagation
        (Minka, 2001): with the rest of its row, it gives the latent value its truncated moments.
        """
        is_exact, is_wide = cells.low == cells.high, cells.low < cells.high
        precisions = is_exact / self.noise_variance
        linear = precisions * np.where(is_exact, cells.low - self.mean, 0)
        column = np.nonzero(is_wide)[1]
        low, high = (x[is_wide] - self.mean[column] for x in cells)
        for done in range(_PASSES * is_wide.any()):
            mean, variance = (x[is_wide] for x in self.scores(self._system(precisions, linear)))
            variance = variance / (rest := 1 - precisions[is_wide] * variance)
            mean = mean / rest - variance * linear[is_wide]  # both are now without the cell itself
            total = variance + self.noise_variance[column]
            found = between(low, high, mean, np.sqrt(total), None)
            gain = np.clip(1 - found.variance / total, 1e-9, 1)
            new = 1 / (total / gain - variance)
            step = _DAMPING if done else 1
            precisions[is_wide] += step * (new - precisions[is_wide])
            linear[is_wide] += step * (
                new * (mean + (found.target - mean) / gain) - linear[is_wide]
            )
        return self._system(precisions, linear)

    def _system(self, precisions: np.ndarray, linear: np.ndarray) -> RowSystem:
        gram = self.loadings.T * precisions[:, None] @ self.loadings
        return RowSystem(gram + np.eye(gram.shape[1]), linear @ self.loadings)

    def scores(self, system: RowSystem) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of ``loadings @ z`` in each cell."""
        covariance = np.linalg.inv(system.gram)
        mean = np.einsum("rab,rb->ra", covariance, system.linear) @ self.loadings.T
        return mean, np.einsum("rac,ca->rc", covariance @ self.loadings.T, self.loadings)


def sample(cells: Cells, rank: int, rng: np.random.Generator, progress: bool | None) -> list[Draw]:
    """Run one chain, whose sweeps first draw the latent value of each cell that is an interval."""
    low, high = (x[~np.isnan(x)] for x in cells)
    wide, latents = np.flatnonzero(low < high), low.copy()
    latents[wide] = between(low[wide], high[wide], 0.0, 1.0, rng).target
    matrix = cells.low.copy()
    matrix[~np.isnan(matrix)] = latents
    model = _model(Ratings.from_dense(matrix, scale=(latents.min() - 1, latents.max() + 1)), rank)
    family: Any = model.likelihood
    moves, draws = gibbs.moves(model), []
    at = ChainState(model, start(model, rng))
    with progress_bar("Imputer", TUNE + DRAWS * THIN, progress) as bar:
        for done in range(TUNE + DRAWS * THIN):
            location, sd = family.location_and_sd(at.values, at.scores[wide], at.noise_weight[wide])
            latents[wide] = between(low[wide], high[wide], location, sd, rng).target
            at.working = Working(family.link.to_unit(latents).astype(SINGLE))
            at = gibbs.sweep(gibbs.due(moves, done), at, rng, exact=gibbs.is_exact(done, TUNE))
            if done >= TUNE and (done + 1 - TUNE) % THIN == 0:
                draws.append(_draw(model, family.link, at.values))
            bar.update()
    return draws


def _model(ratings: Ratings, rank: int) -> Model:
    model = AdaptivePMF(rank=rank)._model(ratings)
    assert model.likelihood.noise is not None
    noise = replace(model.likelihood.noise, sides=("item",), least_shape=1.0)
    return replace(model, likelihood=replace(model.likelihood, noise=noise))


def _draw(model: Model, link: Link, state: State) -> Draw:
    items = state["item_factors"]
    mean = link(state["offset"] + state["item_bias"] + items @ state["user_factors_mean"])
    shared = np.full(len(items), state["user_bias_precision"] ** -0.5)
    loadings = link.span * np.c_[items / np.sqrt(state["user_factors_precision"]), shared]
    return Draw(mean, loadings, 1 / (state["noise_precision"] * side_weights(state, model.item)))
