"""A learned Gaussian that changes with how many ratings a row has."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array

from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import slice_step
from bayesmf.model.parts import Data, Dims, State, Symbols
from bayesmf.model.priors.base import MEAN_WEIGHT, Population, Spread, Sums, activity

POWER_SD = 0.5


class _Posterior(NamedTuple):
    """Given the power: the Gaussian of the mean and slope, and the squares left around them."""

    weight: np.ndarray
    coefficients: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True, eq=False)
class ActivitySpread(Spread):
    """``row ~ Normal(mean + slope * a, 1 / (precision * exp(power * a)))``, column by column.

    ``a`` is the log of the row's number of pairs, rated or withheld, less its average. Popular
    items tend to be better liked, and the history of a busy user leaves less of their taste
    unexplained. A bias has no ``mean``, since the offset is that.

    The slope is no `PriorMean`, because it is drawn jointly with the precision and the power.
    """

    is_scalable = True

    @property
    def counts(self) -> np.ndarray:
        return cast(Side, self.block.axis).history_counts

    @cached_property
    def _average(self) -> float:
        return activity(self._all_counts).mean()

    @cached_property
    def _few_pairs(self) -> float:
        return float(np.quantile(self._all_counts, 0.25))

    @property
    def _all_counts(self) -> np.ndarray:
        return cast(Side, self.block.axis).whole.history_counts

    @cached_property
    def _classes(self) -> tuple[np.ndarray, csr_array]:
        """Each distinct ``a``, and the matrix that sums rows into them."""
        distinct, size = np.unique(np.maximum(self._all_counts, 1)), len(self.counts)
        at = distinct.searchsorted(self.counts), np.arange(size)
        members = csr_array((np.ones(size), at), (len(distinct), size))
        return activity(distinct) - self._average, members

    @cached_property
    def _regression(self) -> tuple[np.ndarray, np.ndarray]:
        """What multiplies each of `_terms` in each class, and the weight of their prior."""
        a, count = self._classes[0], len(self._terms)
        return np.stack([a, np.ones_like(a)])[:count], MEAN_WEIGHT * np.eye(count)

    @property
    def _terms(self) -> tuple[str, ...]:
        return ("slope",) if not self.block.column_dims else ("slope", "mean")

    @cached_property
    def regressors(self) -> State:
        each = activity(self.counts) - self._average, np.ones(len(self.counts))
        return dict(zip(self._terms, each, strict=False))

    def data(self) -> Data:
        side = self.block.axis.name
        return super().data() | {f"{side}_activity": ((side,), self.regressors["slope"])}

    def dims(self) -> Dims:
        return dict.fromkeys(map(self.key, (*self._terms, "precision")), self.block.column_dims)

    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        columns = self.block.column_dims or None
        a = model[f"{self.block.axis.name}_activity"]
        a = a[:, None] if columns else a
        sigma = self.block.expected.declare(model, self.block.column_dims) ** -0.5
        for term, feature in zip(self._terms, (a, 1.0), strict=False):
            shift += feature * pm.Normal(self.key(term), 0, sigma / MEAN_WEIGHT**0.5, dims=columns)
        sigma *= pt.exp(-pm.Normal(self.key("power"), 0, POWER_SD) * a / 2)
        return pm.Normal(self.block.name, shift, sigma, dims=self.block.dims)

    def population(self, state: State) -> Population:
        slope, power = np.atleast_1d(state[self.key("slope")]), float(state[self.key("power")])
        mean = state.get(self.key("mean"), 0.0) - slope * self._average
        precision = np.atleast_1d(state[self.key("precision")]) * np.exp(-power * self._average)
        return Population.gaussian(
            mean, np.diag(precision), power, slope=slope, few_pairs=self._few_pairs
        )

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        zeros = np.zeros((len(self._terms), self.block.width))
        return self._state(zeros, self.block.start_precision(tapered), 0.0)

    def update(self, state: State, rows: np.ndarray, variances: np.ndarray) -> State:
        sums = self._sums(rows, rows**2 + variances)
        power = minimize_scalar(lambda x: -self._log_density(x, sums), bounds=(-2, 2)).x
        _, coefficients, squares = self._posterior(power, sums)
        precision = self.block.expected.mode(len(rows) + len(self._terms), squares)
        return self._state(coefficients, precision, power)

    def sums(self, state: State, rows: np.ndarray, rng: np.random.Generator) -> Sums:
        return self._sums(rows, rows**2)

    def draw(self, state: State, sums: Sums, rng: np.random.Generator) -> State:
        count = self.block.axis.size
        width = min(1.5, 10 / np.sqrt(count * self.block.width))
        power = slice_step(
            lambda x: self._log_density(x, sums), float(state[self.key("power")]), width, rng
        )
        weight, coefficients, squares = self._posterior(power, sums)
        precision = self.block.expected.draw(count, squares, rng)
        error = np.linalg.solve(
            np.linalg.cholesky(weight).T, rng.standard_normal(coefficients.shape)
        )
        return self._state(coefficients + error / np.sqrt(precision), precision, power)

    def _sums(self, rows: np.ndarray, squares: np.ndarray) -> Sums:
        members = self._classes[1]
        return np.diff(members.indptr), members @ rows, members @ squares

    def _posterior(self, power: float, sums: Sums) -> _Posterior:
        (features, prior), (counts, rows, squares) = self._regression, sums
        weighted = features * (scale := np.exp(power * features[0]))
        weight, linear = weighted * counts @ features.T + prior, weighted @ rows
        coefficients = np.linalg.solve(weight, linear)
        left = scale @ squares - (coefficients * linear).sum(0)
        return _Posterior(weight, coefficients, left)

    def _log_density(self, power: float, sums: Sums) -> float:
        """The power's conditional, with the mean, the slope and the precision integrated out."""
        weight, _, squares = self._posterior(power, sums)
        shape, rate = self.block.expected.given(self.block.axis.size, squares)
        volume = self.block.width * np.log(np.linalg.det(weight)) / 2
        return -shape * np.log(rate).sum() - volume - (power / POWER_SD) ** 2 / 2

    def _state(self, coefficients: np.ndarray, precision: np.ndarray, power: float) -> State:
        columns = zip((*self._terms, "precision"), (*coefficients, precision), strict=True)
        state = {self.key(name): self.block.unrows(values) for name, values in columns}
        return state | {self.key("power"): np.array(power)}
