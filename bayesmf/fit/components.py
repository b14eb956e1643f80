"""What the factors mean: their shares of the variance, and loadings that can be read.

Factors rotate freely from draw to draw, but the covariance that they give the items does not::

    covariance = V cov(U) V' = W W'

So each draw's ``W`` is turned to match one reference, which is the leading eigenvectors of the mean
covariance, rotated by varimax. Rows count by their ratings, and no array is items by items.
"""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayesmf.errors import DataError
from bayesmf.fit import estimates
from bayesmf.fit.effects import moments, terms_of
from bayesmf.fit.record import Record
from bayesmf.fit.report import noise_sd
from bayesmf.kernels import leading_directions
from bayesmf.model.blocks import SIDES
from bayesmf.runtime import memory, options

_REFERENCE_DRAWS = 40

_CLEAR = 3.0
"""A supported factor is so many times as strong as the weakest that can be told from noise.
The priors alone hold some up to twice that."""

_IDLE = 0.2
"""A factor below this strength is as the priors would have it without any ratings."""

_SIMPLER = 0.1
"""The gain in `_simplicity` for which the users' main effect counts as a factor."""


class _Factors:
    """A fit's factors, in rating units. If ``centred``, they leave out what all items share."""

    def __init__(self, record: Record, *, centred: bool) -> None:
        self.record, self.predictor, self.centred = record, terms_of(record, "factors"), centred
        if not self.predictor.rank:
            raise DataError(f"{record.recipe} has no factors. Fit a factor model.")
        self.counts = {side: record.counts(side) for side in SIDES}
        (self.user_mean, users), (self.item_mean, items) = (
            moments(self.predictor, side, self.counts[side], covariance=True) for side in SIDES
        )
        values, vectors = np.linalg.eigh(users)
        sds = np.sqrt(values * (values > 1e-10 * values[:, -1:]))[:, None]
        self.root = vectors * sds * self.predictor.likelihood.unit
        self.whitening = np.divide(vectors, sds, out=np.zeros_like(vectors), where=sds > 0)
        whole = items + self.item_mean[..., None] * self.item_mean[:, None]
        self.variances = np.linalg.eigvalsh(
            self.root.mT @ (items if centred else whole) @ self.root
        )
        self.total = np.sum(self.root * (whole @ self.root), axis=(1, 2)) + self.noise

    @cached_property
    def noise(self) -> np.ndarray:
        predictor, likelihood = self.predictor, self.predictor.likelihood
        if not self.record.is_posterior:
            return np.full(1, np.square(self.record.error_sd or 0.0))
        if likelihood.noise:
            return noise_sd(predictor, self.record.training_pairs) ** 2
        return np.full(predictor.draws, likelihood.unit**2 / likelihood.precision({}))

    def of_items(self, draw: int) -> np.ndarray:
        """Return ``W``."""
        rows = self._rows("item", draw) - self.centred * self.item_mean[draw]
        return rows @ self.root[draw]

    def of_users(self, draw: int) -> np.ndarray:
        return (self._rows("user", draw) - self.user_mean[draw]) @ self.whitening[draw]

    def _rows(self, side: str, draw: int) -> np.ndarray:
        index = np.arange(len(self.counts[side]))
        return self.predictor.packed(side, index, slice(draw, draw + 1))[0]

    @cached_property
    def weights(self) -> np.ndarray:
        return (self.counts["item"] / self.counts["item"].sum())[:, None]

    @cached_property
    def principal(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean covariance's leading loadings, and its diagonal."""
        draws = np.unique(np.linspace(0, self.predictor.draws - 1, _REFERENCE_DRAWS).astype(int))
        wide = np.hstack([self.of_items(x) for x in draws], dtype=np.float32) / len(draws) ** 0.5
        root, rng = np.sqrt(self.weights), np.random.default_rng(0)
        _, _, right = leading_directions(
            lambda x: root * (wide @ x.astype(np.float32)),
            lambda x: (wide.T @ (root * x).astype(np.float32)).astype(float),
            (wide.shape[0], wide.shape[1]),
            self.root.shape[-1],
            rng,
        )
        return wide @ right, np.vecdot(wide, wide)[:, None]

    @cached_property
    def supported(self) -> int:
        return int(np.cumprod(self.strengths > _CLEAR).sum())

    @cached_property
    def strengths(self) -> np.ndarray:
        """How far each principal factor stands out from the noise, beyond what is one item's own.

        Of ``N`` ratings in an ``m`` by ``n`` matrix, one is lost in noise of variance ``s`` unless
        its own is above ``s sqrt(m n) / N`` (Baik, Ben Arous and Peche, 2005).
        """
        squares, diagonal = self.weights * self.principal[0] ** 2, self.weights * self.principal[1]
        variances, size = squares.sum(0), self.counts["item"].sum()
        shares = squares / variances
        # What earlier factors leave of an item's variance, allowing for the part that they took.
        left, room = (x + y - y.cumsum(1) for x, y in ((diagonal, squares), (1, shares)))
        own = np.sum(shares * left / np.maximum(room, 1e-6), axis=0)
        users, items = (size**2 / np.sum(np.square(x, dtype=float)) for x in self.counts.values())
        later = np.maximum(diagonal.sum() - variances.cumsum(), 0)
        return (variances - own) / ((self.noise.mean() + later) * np.sqrt(users * items) / size)

    def reference(self, count: int) -> np.ndarray:
        """Return so many rotated loadings, the largest first, and each mostly positive."""
        leading = self.principal[0][:, :count]
        rotated = leading @ varimax(np.sqrt(self.weights) * leading)
        rotated *= np.where(np.sum(self.weights * rotated**3, axis=0) < 0, -1, 1)
        return rotated[:, np.argsort(-np.sum(self.weights * rotated**2, axis=0))]

    def _simplicity(self) -> float:
        """Return 1 if each item loads on one factor, and 0 if they point anywhere."""
        if (count := self.supported) < 2:
            return 0.5 * count
        squares = self.reference(count) ** 2
        shares = np.sum(self.weights * squares**2) / np.sum(
            self.weights[:, 0] * squares.sum(1) ** 2
        )
        return float((shares - (chance := 3 / (count + 2))) / (1 - chance))

    @staticmethod
    def of(record: Record) -> "_Factors":
        """What all items share may be the users' generosity, or the sum of the items' traits."""
        whole, centred = (_Factors(record, centred=x) for x in (False, True))
        is_extra = whole.supported > centred.supported
        return (
            centred
            if is_extra and whole._simplicity() < centred._simplicity() + _SIMPLER
            else whole
        )


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation that most spreads each column's squares (Kaiser, 1958)."""
    rotation = np.eye(loadings.shape[1])
    for _ in range(500):
        turned = loadings @ rotation
        last, rotation = (
            rotation,
            _polar(loadings.T @ (turned * (turned**2 - np.mean(turned**2, 0)))),
        )
        if np.abs(rotation - last).max() < 1e-7:
            break
    return rotation


def _polar(matrix: np.ndarray) -> np.ndarray:
    """Return the nearest matrix with orthonormal columns, which solves Procrustes' problem."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def shares(record: Record, ci_prob: float | None) -> pd.DataFrame:
    estimates.warn_if_no_interval(record, ci_prob)
    factors = _Factors.of(record)
    count = max(min(factors.predictor.rank, *map(len, factors.counts.values())), factors.supported)
    each = factors.variances[:, ::-1][:, :count].clip(0) / factors.total[:, None]
    table = pd.DataFrame({"share": each.mean(0)}).rename_axis("factor")
    if record.is_posterior:
        table["lower"], table["upper"] = np.quantile(each, estimates.tails_of(ci_prob), axis=0)
    return table.assign(supported=table.index < factors.supported)


def loadings(record: Record, side: str, count: int | None) -> xr.DataArray:
    options.choice("side", side, SIDES)
    factors, ids = _Factors.of(record), getattr(record.train, f"{side}s")
    most, draws = factors.principal[0].shape[1], factors.predictor.draws
    if not most or (count is None and not factors.supported):
        cure = "Pass {factors} to see the strongest all the same." * bool(most)
        raise DataError("These ratings support no factor beyond the averages.", cure)
    options.whole("factors", count := factors.supported if count is None else count, high=most)
    what = f"{draws:,} draws of {len(ids):,} loadings on {count} factors"
    memory.room_for(4 * draws * len(ids) * count, what, "Ask for fewer factors.")
    target = factors.weights * factors.reference(count)
    aligned, share = np.empty((draws, len(ids), count), np.float32), np.zeros(count)
    for draw in range(draws):
        turn = _polar((items := factors.of_items(draw)).T @ target)
        aligned[draw] = (items if side == "item" else factors.of_users(draw)) @ turn
        share += factors.weights[:, 0] @ (items @ turn) ** 2 / factors.total[draw] / draws
    sizes = factors.predictor.posterior.sizes
    coords = {name: np.arange(sizes[name]) for name in ("chain", "draw")}
    coords |= {side: ids.to_numpy(), "factor": np.arange(count)}
    aligned = aligned.reshape(*map(len, coords.values()))
    return xr.DataArray(aligned, coords | {"share": ("factor", share)}, list(coords), "loading")


def in_use(record: Record) -> int:
    """Return how many factors the ratings bear on at all. Far fewer are clear enough to read."""
    return int(np.sum(_Factors(record, centred=True).strengths > _IDLE))
