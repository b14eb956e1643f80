"""Predictions from the moments of a posterior, without its draws."""

from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import ndtri

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors import BLOCK_ENTRIES, Predictor
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.model.model import Model
from bayesmf.runtime.threads import blocks


def _nodes(count: int) -> np.ndarray:
    """Return evenly spaced quantiles of a standard normal, stretched to have its variance."""
    quantiles = ndtri((np.arange(count) + 0.5) / count)
    return (quantiles / quantiles.std()).astype(np.float32)[:, None]


_SCORE_NODES = _nodes(32)
# In this order, and mirrored, they are unrelated to the sign and the size of the score's nodes.
_NOISE_NODES = _nodes(16)[(3 * np.r_[0:16, 15:-1:-1] + 10) % 16]


class CompactPredictor(Predictor):
    """A pair's score, and the log of its noise's sd, are independent Gaussians.

    Quantiles of those stand in for draws. An array's last row serves an unknown id or group.
    """

    kind = "compact"
    draws = len(_SCORE_NODES)
    model: Model

    def __init__(self, model: Model, group: xr.Dataset) -> None:
        self.group, self.model = group, model
        self.arrays = {str(name): x.to_numpy() for name, x in group.data_vars.items()}
        self.columns = self.model.score.columns
        self.averaged = frozenset(self.columns)

    def groups(self) -> dict[str, xr.Dataset]:
        return {"compact": self.group}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        group = tree["compact"].to_dataset()
        if any(group.sizes[f"{x}_row"] != len(getattr(train, f"{x}s")) + 1 for x in SIDES):
            raise ValueError("its rows are not those of its ids")
        return cls(Model.from_dataset(group), group)

    def mean(self, pairs: Pairs) -> np.ndarray:
        return self.predictive(pairs).mean()

    def predictive(self, pairs: Pairs) -> Predictive:
        return self._at(pairs, _SCORE_NODES, _NOISE_NODES)

    def credible(self, pairs: Pairs, predictive: Predictive, tails: Any) -> np.ndarray:
        """The expected rating rises or falls with the score, so its quantiles are the score's."""
        nodes = ndtri(np.reshape(tails, (-1, 1)))
        one, other = (self._at(pairs, x, 0 * x).expected for x in (nodes, -nodes))
        ends = np.where(nodes < 0, np.minimum(one, other), np.maximum(one, other))
        return ends.reshape(*np.shape(tails), len(pairs))

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        if (likelihood := self.model.likelihood).line:
            scores = self.arrays["user_mean"][users] @ self.arrays["item_mean"][items].T
            return likelihood.expected({}, scores, 1.0)
        pairs = Pairs(users.repeat(len(items)), np.tile(items, len(users)))
        parts = blocks(len(pairs), BLOCK_ENTRIES // 16 // self.draws)
        return np.hstack([self.mean(pairs[at]) for at in parts]).reshape(len(users), len(items))

    def _at(self, pairs: Pairs, score_nodes: np.ndarray, noise_nodes: np.ndarray) -> Predictive:
        arrays = self.arrays | {"noise_precision": np.ones(1, np.float32)}
        mean, variance = self._moments(pairs)
        scores = mean + np.sqrt(variance) * score_nodes
        mean, variance = (arrays["user_noise"][pairs.users] + arrays["item_noise"][pairs.items]).T
        weight = np.exp(-2 * (mean + np.sqrt(variance) * noise_nodes))
        return self.model.likelihood.predictive(arrays, scores, weight)

    def _moments(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each pair's score."""
        mean, log_variance = (
            np.vecdot(self.arrays[f"user_{x}"][pairs.users], self.arrays[f"item_{x}"][pairs.items])
            for x in ("mean", "log_variance")
        )
        variance = np.exp(log_variance)
        for effect in self.model.score.effects:
            usual, spread = self.arrays[f"{effect.name}_average"]
            if set(effect.columns) <= pairs.columns.keys():
                index, value = effect.design(pairs)
                coefficient, doubt = self.arrays[f"{effect.name}_moments"][index].T
                mean += coefficient * value - usual
                spread = doubt * value**2
            variance += spread
        return mean, variance
