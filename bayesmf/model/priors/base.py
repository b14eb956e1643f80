"""What the engines and a fit need from a prior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesmf.model.blocks import Axis, Block
from bayesmf.model.means import MeanFunction
from bayesmf.model.parts import Data, Dims, Part, State, Symbols

type Sums = tuple[np.ndarray, ...]


def activity(counts: np.ndarray | int) -> np.ndarray:
    """Return the log of each number of ratings, with none counted as one."""
    return np.log(np.maximum(counts, 1.0))


@dataclass(frozen=True)
class NewRowPrior:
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
        With mean functions, the moments of a row whose pairs are unknown: the prior, averaged over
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
    ) -> "NewRowPrior":
        """Return the prior with one component."""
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
class Prior(Part):
    """How a block's rows lie around the sum of their mean functions.

    A subclass needs a ``kind``, `declare` and `new_row`. If it has variables of its own, it also
    needs `start`, `statistics`, `update` and any `dims`. Name those by `key`. The size to expect
    of an entry is ``block.hyperprior.sd``, which `declare` reads as ``model[self.key("spread")]``.
    A subclass of `AdaptivePMF` takes it by returning it from ``_prior(block)``.

    This class itself stands for a prior of which a file in format 1 or 2 kept only the means.
    """

    kind = "unstated"
    block: Block
    means: tuple[MeanFunction, ...] = field(default=(), kw_only=True)
    mean_weight: float = field(default=20.0, kw_only=True)
    """How many rows' worth of evidence says that a learned mean is zero."""

    is_scalable: ClassVar[bool] = False
    """Whether its columns are independent, with a ``precision`` of the block's hyperprior."""

    def declare(self, model: Symbols, mean_term: Any = 0.0) -> Any:
        """Add its own variables and then the block to the PyMC model, and return the block."""
        raise NotImplementedError

    def new_row(self, state: State) -> NewRowPrior:
        """Return the distribution of a row given its own variables."""
        raise NotImplementedError

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        """Return starting values for its own variables. See `Block.start_precision`."""
        return {}

    def statistics(self, state: State, rows: np.ndarray, variances: np.ndarray, rng: Any) -> Sums:
        """Return all that `update` needs of some rows, as arrays that add up over any sets of them.

        ``rows`` are less their `mean_term`, and ``variances`` are their posterior's in a point fit.
        """
        return ()

    def update(self, state: State, sums: Sums, rng: np.random.Generator | None) -> State:
        """Draw its own variables from their conditional or, without ``rng``, return their mode."""
        return {}

    def data(self) -> Data:
        """Return the ``pm.Data`` that `declare` reads."""
        return self.block.hyperprior.data()

    def dims(self) -> Dims:
        """Return the dims of its own variables."""
        return {}

    @property
    def axes(self) -> list[Axis]:
        return [self.block.axis]

    @property
    def regressors(self) -> State:
        """What each of its own variables that shift the rows' means is multiplied by in each row.

        This and `is_scalable` are optional, and give the sampler moves that make it mix faster.
        """
        return {}

    def regressor_precision(self, state: State) -> np.ndarray:
        """Return the precision matrix of the zero-mean Gaussian prior on each of `regressors`."""
        own = state[self.key("precision")]
        return self.mean_weight * (own if own.ndim == 2 else own * np.eye(self.block.width))

    def noise_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Return the count and the sum of squares that it adds to the noise's, if it `is_tied`."""
        raise NotImplementedError

    @property
    def is_tied(self) -> bool:
        """Whether its precision is a multiple of the noise's."""
        return False

    @property
    def counts(self) -> np.ndarray:
        """The number of ratings that each row's prior goes by."""
        return self.block.axis.counts

    # No subclass needs to change the rest.

    def key(self, parameter: str) -> str:
        """Return the model's name for one of its variables."""
        return f"{self.block.name}_{parameter}"

    @cached_property
    def variables(self) -> list[str]:
        return list(self.start(np.random.default_rng(0)))

    def with_mean(self, mean: MeanFunction, prior_of: Callable[[Block], "Prior"]) -> Self:
        """A new one comes first, so a chain credits features before history's far freer weights."""
        mean = replace(mean, side=self.block.axis)
        hyperprior = replace(self.block.hyperprior, name=self.key(mean.kind))
        prior = prior_of(replace(self.block, hyperprior=hyperprior, axis=mean.design.axis))
        return replace(self, means=(replace(mean, prior=prior), *self.means))

    def rows(self, state: State) -> np.ndarray:
        return self.block.rows(state[self.block.name])

    def mean_term(self, state: State) -> Any:
        """Return what the mean functions add to each row's mean."""
        return sum(x.design.times(x.weights(state)) for x in self.means)

    def variances(self, variances: State) -> np.ndarray:
        """Return the posterior variance of each entry's distance from its mean."""
        of_means = (x.design.times(variances[x.name], 2) for x in self.means)
        return sum(of_means, variances[self.block.name])

    @cached_property
    def _distinct_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows share few counts, so what follows from a count is worked out once for each."""
        return np.unique(self.counts, return_inverse=True)

    def precisions(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Return a number for each row and one for each column, whose products are the precisions.

        That holds for one Gaussian with independent columns.
        """
        new, (distinct, which) = self.new_row(state), self._distinct_counts
        return new.precision_scale(distinct)[which], np.diagonal(new.precision[0])

    def of_rows(self, state: State, mean_term: Any = 0.0, rng: Any = None) -> RowPrior:
        """Return each row's Gaussian prior. ``rng`` draws the components of a mixture."""
        new, (distinct, which) = self.new_row(state), self._distinct_counts
        scale, component = new.precision_scale(distinct)[which], np.zeros(len(which), np.intp)
        if len(new.share) > 1:
            component = new.assign(self.rows(state) - mean_term, rng)
            which = component * len(distinct) + which
        means = np.empty((len(new.share), len(distinct), self.block.width))
        np.add(new.mean[:, None], new.trend(distinct), out=means)
        mean = means.reshape(-1, self.block.width).take(which, axis=0)
        if self.means:
            mean += mean_term
        return RowPrior(mean, new.precision, component, scale)

    def of_unknown_row(self, state: State, mean_term: Any = None) -> NewRowPrior:
        """Return `new_row` with, if there are mean functions, its average over the rows."""
        if not self.means:
            return self.new_row(state)
        rows = self.of_rows(state, self.mean_term(state) if mean_term is None else mean_term)
        mean, size = rows.mean.mean(0), len(rows.mean)
        apart, shares = rows.mean - mean, np.bincount(rows.component, 1 / rows.scale) / size
        within = np.tensordot(shares, np.linalg.inv(rows.precision[: len(shares)]), 1)
        covariance = apart.T @ apart / size + within
        return replace(self.new_row(state), average_mean=mean, average_covariance=covariance)
