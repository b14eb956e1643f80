"""Predictions from a restricted Boltzmann machine."""

from typing import Self

import numpy as np
import xarray as xr
from scipy.special import expit, softmax

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.base import Predictor
from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 18


class RBMPredictor(Predictor):
    """The expected level, given the probabilities of the user's ``hidden`` units.

    The levels' logits are ``level_bias + terms @ (weights[item] + shared_weights) @ hidden[user]``.
    """

    kind = "rbm"

    def __init__(self, posterior: xr.Dataset) -> None:
        self.posterior = posterior
        point = {str(name): x.to_numpy()[0, 0] for name, x in posterior.data_vars.items()}
        self._levels, self._level_bias = posterior["level"].to_numpy(), point["level_bias"]
        # The last rows serve an unknown id's -1. Term 0 is the same at every level, and cancels.
        idle = np.r_[1, expit(point["hidden_bias"][1:])]
        self._hidden = np.vstack([point["hidden"], idle], dtype=np.float32)
        shared = point["shared_weights"][None, 1:]
        self._weights = np.vstack([point["weights"][:, 1:] + shared, shared])
        self._terms = point["terms"][:, 1:]

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        for side, known in (("user", train.users), ("item", train.items)):
            if not known.equals(posterior.indexes[side]):
                raise ValueError(f"its {side}s are not those of its ratings")
        return cls(posterior)

    def mean(self, pairs: Pairs) -> np.ndarray:
        users, items, expected = pairs.users, pairs.items, np.empty(len(pairs))
        for at in blocks(len(users), _CACHE_ENTRIES // self._weights[0].size):
            scores = np.einsum("ptu,pu->pt", self._weights[items[at]], self._hidden[users[at]])
            expected[at] = self._expected(scores)
        return expected

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        expected, hidden = np.empty((len(users), len(items))), self._hidden[users]
        for at in blocks(len(items), _CACHE_ENTRIES // max(len(users) * len(self._levels), 1)):
            expected[:, at] = self._expected(np.tensordot(hidden, self._weights[items[at]], (1, 2)))
        return expected

    def _expected(self, scores: np.ndarray) -> np.ndarray:
        logits = self._level_bias + scores.astype(float) @ self._terms.T
        return softmax(logits, axis=-1) @ self._levels
