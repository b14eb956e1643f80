"""What any prior says about a user or an item once its own parameters are fixed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesmf.model.blocks import Axis, Block, Side
from bayesmf.model.parts import Data, Dims, State, Symbols


def activity(counts: np.ndarray | int) -> np.ndarray:
    """Return the log of each number of ratings, with none counted as one."""
    return np.log(np.maximum(counts, 1.0))


@dataclass(frozen=True)
class Population:
    """A mixture of Gaussians over one row of factors, or over one bias.

    Every prior reduces to this form. The optimisers take their curvature from it, the sampler
    its conditionals, and a fit its answers for unknown ids, so none of them knows any prior.
    A fit stacks the arrays along a leading axis of draws.

    Attributes
    ----------
    share : ndarray of shape (component,)
    mean : ndarray of shape (component, width)
    precision : ndarray of shape (component, width, width)
    count_power : float
        A row's precision is multiplied by its number of ratings to this power.
    slope : ndarray of shape (width,), or None
        If given, a row's mean is shifted by this times its `activity`. Withheld pairs then count
        as ratings, here and for ``count_power``.
    average_mean, average_covariance : ndarray of shape (width,) and (width, width), or None
        With prior means, the moments of a row whose pairs are not known: the prior, averaged over
        the training rows. It can be far from the prior at no pairs, which is an extrapolation.
    few_pairs : float or None
        With a slope, the number of pairs below which it is not trusted for a folded-in row.
    """

    share: np.ndarray
    mean: np.ndarray
    precision: np.ndarray
    count_power: float | np.ndarray = 0.0
    slope: np.ndarray | None = None
    average_mean: np.ndarray | None = None
    average_covariance: np.ndarray | None = None
    few_pairs: float | None = None

    @classmethod
    def gaussian(
        cls, mean: np.ndarray, precision: np.ndarray, power: float = 0.0, **more: Any
    ) -> "Population":
        """Return a population with one component."""
        return cls(np.ones(1), mean[None], precision[None], power, **more)

    def precision_scale(self, counts: np.ndarray | int) -> np.ndarray:
        """Return the multiplier of the precision for rows with these numbers of ratings."""
        return np.maximum(counts, 1.0) ** self.count_power

    def trend(self, counts: np.ndarray) -> np.ndarray | float:
        """Return what the mean of rows with these numbers of ratings is shifted by."""
        return 0.0 if self.slope is None else activity(counts)[..., None] * self.slope

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance of an unknown row. Draws may be stacked."""
        if self.average_mean is not None and self.average_covariance is not None:
            return self.average_mean, self.average_covariance
        share = self.share[..., None]
        mean = np.sum(share * self.mean, axis=-2)
        apart = self.mean - mean[..., None, :]
        each = np.linalg.inv(self.precision) + apart[..., None] * apart[..., None, :]
        return mean, np.sum(share[..., None] * each, axis=-3)

    def log_joint(self, rows: np.ndarray) -> np.ndarray:
        """Return the log density of each row and each component, up to a constant."""
        roots = np.linalg.cholesky(self.precision)
        heights = np.log(self.share) + np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(1)
        distances = [
            np.square((rows - mean) @ root).sum(1)
            for mean, root in zip(self.mean, roots, strict=True)
        ]
        return heights - 0.5 * np.column_stack(distances)

    def assign(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Draw each row's component or, without ``rng``, pick the most probable."""
        if len(self.share) == 1:
            return np.zeros(len(rows), dtype=np.intp)
        scores = self.log_joint(rows)
        return (scores if rng is None else scores + rng.gumbel(size=scores.shape)).argmax(1)


MEAN_WEIGHT = 2.0
"""How many rows' worth of evidence says that a learned mean is zero."""

type Sums = tuple[np.ndarray, ...]


class RowPrior(NamedTuple):
    """Row ``i`` is Gaussian, with ``mean[i]`` and ``scale[i] * precision[component[i]]``."""

    mean: np.ndarray
    precision: np.ndarray
    component: np.ndarray
    scale: np.ndarray

    def diagonal(self) -> np.ndarray:
        """Return the diagonal of each row's precision."""
        diagonals = np.diagonal(self.precision, axis1=1, axis2=2)
        return self.scale[:, None] * diagonals[self.component]

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Multiply each row by its precision."""
        product = rows @ self.precision[0]
        for k, precision in enumerate(self.precision[1:], 1):
            product[self.component == k] = rows[self.component == k] @ precision
        return product * self.scale[:, None]


@dataclass(frozen=True, eq=False)
class Spread(ABC):
    """How a block's rows lie around their prior means: its declaration, mode and Gibbs draw.

    Methods take ``rows`` as a matrix, less those means, and return new values for the spread's
    own variables without changing ``state``.
    """

    block: Block

    is_tied: ClassVar[bool] = False
    """Whether its precision is a multiple of the noise's, so that it has `noise_evidence`."""

    is_scalable: ClassVar[bool] = False
    """Whether its columns are independent, with a ``precision`` of the block's Gamma prior."""

    @abstractmethod
    def declare(self, model: Symbols, shift: Any = 0.0) -> Any:
        """Add its own variables and then the block to the PyMC model, and return the block."""

    @abstractmethod
    def population(self, state: State) -> Population:
        """Return the distribution of a row given its own variables."""

    def data(self) -> Data:
        """Return the ``pm.Data`` that `declare` reads."""
        return self.block.expected.data()

    def with_data(self, data: Symbols) -> Self:
        """Return the spread that the model has after ``pm.set_data``."""
        old = self.block.expected
        new = old.with_data({name: data.get(name, x) for name, (_, x) in old.data().items()})
        return replace(self, block=replace(self.block, expected=new))

    def on_shard(self, side: Side) -> Self:
        """Return the spread of one shard's rows, which has the same own variables."""
        return replace(self, block=replace(self.block, axis=side))

    def dims(self) -> Dims:
        """Return the dims of its own variables."""
        return {}

    @property
    def axes(self) -> list[Axis]:
        return [self.block.axis]

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        """Return starting values for its own variables. See `Block.start_precision`."""
        return {}

    def update(self, state: State, rows: np.ndarray, variances: np.ndarray) -> State:
        """Return the mode of its own variables, when each entry has this posterior variance."""
        return {}

    def sums(self, state: State, rows: np.ndarray, rng: np.random.Generator) -> Sums:
        """Return all that `draw` needs of the rows, as arrays that add up over any sets of them."""
        return ()

    def draw(self, state: State, sums: Sums, rng: np.random.Generator) -> State:
        """Draw its own variables from their conditional distribution."""
        return {}

    @property
    def regressors(self) -> State:
        """What each of its own variables that shift the rows' means is multiplied by in each row.

        This and `is_scalable` are optional, and give the sampler moves that make it mix faster.
        """
        return {}

    def regressor_precision(self, state: State) -> np.ndarray:
        """Return the precision matrix of the zero-mean Gaussian prior on each of `regressors`."""
        own = state[self.key("precision")]
        return MEAN_WEIGHT * (own if own.ndim == 2 else own * np.eye(self.block.width))

    def noise_evidence(self, rows: np.ndarray) -> tuple[float, float]:
        """Return the count and sum of squares that it adds to the noise's conditional."""
        return 0.0, 0.0

    @property
    def counts(self) -> np.ndarray:
        """The number of ratings that each row's prior goes by."""
        return self.block.axis.counts

    def key(self, parameter: str) -> str:
        """Return the model's name for one of its variables."""
        return f"{self.block.name}_{parameter}"

    def precision_scale(self, population: Population) -> np.ndarray:
        distinct, which = self._distinct_counts
        return population.precision_scale(distinct)[which]

    @cached_property
    def _distinct_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows share few counts, so what follows from a count is worked out once for each."""
        return np.unique(self.counts, return_inverse=True)

    def precisions(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Return a number for each column and one for each row, whose products are the precisions.

        That holds for one Gaussian with independent columns.
        """
        population = self.population(state)
        return np.diagonal(population.precision[0]), self.precision_scale(population)

    def conditional(self, state: State, shift: Any = 0.0, rng: Any = None) -> RowPrior:
        """Return each row's Gaussian prior. ``rng`` draws the components of a mixture."""
        population = self.population(state)
        distinct, which = self._distinct_counts
        if len(population.share) > 1:
            component = population.assign(self.block.rows(state[self.block.name]) - shift, rng)
            which = component * len(distinct) + which
        else:
            component = np.zeros(len(which), np.intp)
        means = np.empty((len(population.share), len(distinct), self.block.width))
        np.add(population.mean[:, None], population.trend(distinct), out=means)
        mean = means.reshape(-1, self.block.width).take(which, axis=0)
        if isinstance(shift, np.ndarray) or shift:
            mean += shift
        return RowPrior(mean, population.precision, component, self.precision_scale(population))
