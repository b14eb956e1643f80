"""What any prior says about a user or an item once its own parameters are fixed."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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
