"""A learned Gaussian that changes with how many ratings a row has."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.sparse import csr_array

from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import update_scalar
from bayesmf.model.parts import Data, Dims, State, Symbols, pm, pt
from bayesmf.model.priors.base import NewRowPrior, Prior, Sums, activity


class _Posterior(NamedTuple):
    """Given the power: the Gaussian of the mean and slope, and the squares left around them."""

    weight: np.ndarray
    coefficients: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True, eq=False)
class Activity(Prior):
    """``row ~ Normal(mean + slope * a, 1 / (precision * exp(power * a)))``, column by column.

    ``a`` is the log of the row's number of pairs, rated or withheld, less its average. Popular
    items tend to be better liked, and the history of a busy user leaves less of their taste
    unexplained. A bias has no ``mean``, since the offset is that.

    The slope is no `MeanFunction`, because it is drawn jointly with the precision and the power.
    """

    kind = "activity"
    is_scalable = True
    power_sd: float = 0.5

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
        return np.stack([a, np.ones_like(a)])[:count], self.mean_weight * np.eye(count)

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

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        columns = self.block.column_dims or None
        a = model[f"{self.block.axis.name}_activity"]
        a = a[:, None] if columns else a
        sigma = self.block.hyperprior.declare(model, self.block.column_dims) ** -0.5
        for term, feature in zip(self._terms, (a, 1.0), strict=False):
            mean_term += feature * pm.Normal(
                self.key(term), 0, sigma / self.mean_weight**0.5, dims=columns
            )
        sigma *= pt.exp(-pm.Normal(self.key("power"), 0, self.power_sd) * a / 2)
        return pm.Normal(self.block.name, mean_term, sigma, dims=self.block.dims)

    def new_row(self, state: State) -> NewRowPrior:
        slope, power = np.atleast_1d(state[self.key("slope")]), float(state[self.key("power")])
        mean = state.get(self.key("mean"), 0.0) - slope * self._average
        precision = np.atleast_1d(state[self.key("precision")]) * np.exp(-power * self._average)
        return NewRowPrior.gaussian(
            mean, np.diag(precision), power, slope=slope, few_pairs=self._few_pairs
        )

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        zeros = np.zeros((len(self._terms), self.block.width))
        return self._state(zeros, self.block.start_precision(tapered), 0.0)

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        members = self._classes[1]
        return np.diff(members.indptr), members @ rows, members @ (rows**2 + variances)

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        count, power = self.block.axis.size, float(state[self.key("power")])
        width = min(1.5, 10 / np.sqrt(count * self.block.width))
        power = update_scalar(lambda x: self._log_density(x, sums), power, (-2, 2), width, rng)
        weight, coefficients, squares = self._posterior(power, sums)
        count += len(self._terms) * (rng is None)
        precision = self.block.hyperprior.update(count, squares, rng)
        if rng is not None:
            noise = rng.standard_normal(coefficients.shape) / np.sqrt(precision)
            coefficients = coefficients + np.linalg.solve(np.linalg.cholesky(weight).T, noise)
        return self._state(coefficients, precision, power)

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
        shape, rate = self.block.hyperprior.given(self.block.axis.size, squares)
        volume = self.block.width * np.log(np.linalg.det(weight)) / 2
        return -shape * np.log(rate).sum() - volume - (power / self.power_sd) ** 2 / 2

    def _state(self, coefficients: np.ndarray, precision: np.ndarray, power: float) -> State:
        columns = zip((*self._terms, "precision"), (*coefficients, precision), strict=True)
        state = {self.key(name): self.block.unrows(values) for name, values in columns}
        return state | {self.key("power"): np.array(power)}
