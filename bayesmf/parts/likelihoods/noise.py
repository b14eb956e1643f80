"""Noise levels that differ between users, or between items."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from bayesmf.parts.layout import Side, State, Symbols

# The prior on the log of the Gamma shape: from rows that differ widely to rows that are alike.
LOG_SHAPE_MEAN, LOG_SHAPE_SD = 2.5, 1.0


@dataclass(frozen=True, eq=False)
class RowNoise:
    """Multiplies the precision of a row's ratings by a weight ``~ Gamma(shape, shape)``.

    Methods take ``squares``: each rating's squared error times all of its precision but this.
    """

    side: Side

    @property
    def weight(self) -> str:
        return f"{self.side.name}_noise_weight"

    @property
    def shape(self) -> str:
        return f"{self.side.name}_noise_shape"

    def declare(self, model: Symbols) -> Any:
        """Add the weights to the PyMC model, and return each rating's."""
        shape = pm.LogNormal(self.shape, LOG_SHAPE_MEAN, LOG_SHAPE_SD)
        weight = pm.Gamma(self.weight, shape, shape, dims=self.side.name)
        return weight[model[f"{self.side.name}_index"]]

    def start(self) -> State:
        return {self.shape: np.exp(np.array(LOG_SHAPE_MEAN)), self.weight: np.ones(self.side.size)}

    def update(self, squares: np.ndarray) -> State:
        """Return the most probable shape with the weights integrated out, and their means."""
        counts, totals = self.side.counts / 2, self.side.total(squares) / 2
        best = minimize_scalar(lambda x: -_log_density(x, counts, totals), bounds=(-2, 8))
        shape = np.exp(np.array(best.x))
        return {self.shape: shape, self.weight: (shape + counts) / (shape + totals)}


def _log_density(log_shape: float, counts: np.ndarray, totals: np.ndarray) -> float:
    """The conditional of the log shape, up to a constant, with the weights integrated out."""
    shape = np.exp(log_shape)
    rows = gammaln(shape + counts) - (shape + counts) * np.log(shape + totals)
    prior = -0.5 * ((log_shape - LOG_SHAPE_MEAN) / LOG_SHAPE_SD) ** 2
    return rows.sum() + len(rows) * (shape * log_shape - gammaln(shape)) + prior
