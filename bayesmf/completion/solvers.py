"""Proximal gradient descent on a low-rank matrix, with a penalty on its singular values."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from scipy.linalg import qr, svd

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.inference.baseline import PENALTY, FittedBiases
from bayesmf.inference.training import Iterate, Run, factor_predictor
from bayesmf.kernels import graph
from bayesmf.kernels.products import sampled_dot, sparse_dot
from bayesmf.model.blocks import SIDES
from bayesmf.model.likelihoods.location_scale import Link
from bayesmf.model.priors.base import NewRowPrior

_OVERSAMPLING, _PASSES = 10, 8  # of the starting SVD
_WINDOW = 10  # the iterations over which convergence is judged
# Nesterov has 3. More keeps closer to the plain path, whose early iterates predict better.
_FRICTION = 12
# A Gram matrix cannot tell singular values below this share of the largest from zero.
_RESOLUTION = 1e-7
_TINY = 1e-100  # keeps a factor that has shrunk to zero from dividing by zero

_lock = threading.Lock()  # a compiled function keeps its arguments in itself

type Base = float | FittedBiases
"""What is taken off the ratings before the matrix is completed."""


class Point(NamedTuple):
    """The matrix ``left @ right.T``."""

    left: np.ndarray
    right: np.ndarray


class Solver(ABC):
    """An objective on the ratings less a ``base``, with a step that lowers it.

    Lambda is ``penalty * unit``, and the singular values' ``weights`` are ``C / (values + eps)``.
    Both are measured against noise, so that a penalty means about the same at any size, density
    and unit of rating.
    """

    method: str

    def __init__(self, ratings: Ratings, rank: int, p: float, base: Base = 0) -> None:
        self.ratings, self.p, self.base = ratings, p, base
        self._targets = ratings.values - self._base(Pairs.of(ratings)) if base else ratings.values
        self._targets.flags.writeable = False  # like the ratings, or numba would compile again
        self._counted = np.full(len(ratings), ratings._relative_weights)
        self._counts = [ratings._counts[side] for side in SIDES]
        self._rated = [np.sign(counts, dtype=float) for counts in self._counts]
        # The row of each id, and of the unknown id's -1, if the mean row is put last.
        self._rows = [
            np.where(np.r_[x, 0], np.arange(len(x) + 1, dtype=np.int32), len(x))
            for x in self._rated
        ]
        left, values, right = (x[..., :rank] for x in self._filled_svd(rank + _OVERSAMPLING))
        self.start = Point(left * values**p, right * values ** (1 - p))
        density = len(ratings) / (len(left) * len(right))
        # The largest singular value that noise as wide as the ratings would have on as many pairs.
        noise = self._targets.std() * np.sqrt(density) * np.sqrt([len(left), len(right)]).sum()
        self.unit, self.weights = noise * (noise / density) ** (1 - p), 1 / (values / noise + 1e-8)

    @abstractmethod
    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Iterate[Point]:
        """Step from ``point + momentum * (point - last)``.

        The users' and the items' step constants are multiplied by ``shares``. With no momentum
        and shares of the largest weight, the objective cannot rise.
        """

    @abstractmethod
    def _as_ridge(self, penalty: float, point: Point) -> tuple[Point, list[np.ndarray]]:
        """Return the point with its largest factor first, and the ridge of each side.

        A row's penalty has the gradient ``row @ ridge`` there.
        """

    def iterates(
        self, penalty: float, accelerate: bool, tol: float | None = None
    ) -> Iterator[Iterate[Point]]:
        """Yield points whose objective never rises."""
        shares = safe = np.full(2, self._counted.max())
        if accelerate:
            # The safe step constants assume a full matrix. The fullest row has this share of them.
            indexes = self.ratings.user_index, self.ratings.item_index
            users, items = (
                np.bincount(x, self._counted, len(n))
                for x, n in zip(indexes, self._counts, strict=True)
            )
            shares = np.array([users.max() / len(items), items.max() / len(users)])
        point = last = self.start
        streak, objectives = 0, deque([np.inf], maxlen=_WINDOW + 1)
        while True:
            momentum = streak / (streak + _FRICTION) if accelerate else 0.0
            new = self.step(penalty, point, last, momentum, shares)
            streak += 1
            if accelerate and not new.row["objective"] <= objectives[-1]:
                # Either the momentum or the longer steps overshot: drop the one, shorten the other.
                streak, shares = 0, np.minimum(1.5 * shares, safe)
                new = self.step(penalty, point, last, 0.0, safe)
            last, point = point, new.value
            objectives.append(objective := new.row["objective"])
            converged = tol is not None and objectives[0] - objective <= tol * objective
            yield new._replace(status="converged" if converged else None)

    def means(self, point: Point, pairs: Pairs) -> np.ndarray:
        """Predict as the fit will: an id with no rating takes the mean row."""
        left, right = (
            np.concatenate([factors, [rated @ factors / rated.sum()]])
            for factors, rated in zip(point, self._rated, strict=True)
        )
        users, items = self._rows[0].take(pairs.users), self._rows[1].take(pairs.items)
        return self._base(pairs) + sampled_dot(left, right, users, items)

    def _base(self, pairs: Pairs) -> Any:
        return self.base.means(pairs) if isinstance(self.base, FittedBiases) else self.base

    def predictor(self, penalty: float, run: Run[Point]) -> tuple[FactorPredictor, float]:
        """Return the predictor, and the RMSE to expect of it on new ratings."""
        history = run.history[: run.iteration]
        point, ridges = self._as_ridge(penalty, run.value)
        # Stopping early holds a row near its start, as a ridge would.
        ridges = [
            ridge + np.eye(len(ridge)) / _distance(history, side)
            for side, ridge in zip(SIDES, ridges, strict=True)
        ]
        last, sd = history.iloc[-1], self.ratings.values.std()
        if (error := last.get("validation_rmse")) is None:  # generalised cross-validation
            error = last["train_rmse"] / (1 - self._fitted_share(point, ridges))
        error = np.clip(error, 0.01 * sd, 2 * sd)

        state, new_rows = {}, {}
        for side, factors, ridge, counts in zip(SIDES, point, ridges, self._counts, strict=True):
            # Ratings are not centred, so a usual one is predicted by the mean row, not by zero.
            mean = factors[counts > 0].mean(0)
            state[f"{side}_factors"] = np.where(counts[:, None], factors, mean)
            new_rows[f"{side}_factors"] = NewRowPrior.gaussian(mean, ridge / error**2)
        left, right = (np.linalg.qr(factors, mode="r") for factors in point)
        state |= {"singular_values": np.linalg.svdvals(left @ right.T), "weights": self.weights}
        state |= {"penalty": np.array(penalty), "noise_precision": error**-2}
        if not isinstance(self.base, FittedBiases):
            return factor_predictor(self.ratings, state, new_rows, Link(low=self.base)), float(
                error
            )
        prior = NewRowPrior.gaussian(np.zeros(1), np.full((1, 1), PENALTY / error**2))
        new_rows |= {f"{side}_bias": prior for side in SIDES}
        return factor_predictor(self.ratings, state | self.base.state, new_rows), float(error)

    def _fitted_share(self, point: Point, ridges: list[np.ndarray]) -> float:
        """Return the degrees of freedom per rating, as if each row faced typical rows opposite."""
        freedom = 0.0
        for own, other in ((0, 1), (1, 0)):
            typical = point[other].T * self._counts[other] @ point[other] / len(self.ratings)
            gains = np.linalg.eigvals(np.linalg.solve(ridges[own], typical)).real.clip(0)
            signal = np.outer(self._counts[own], gains)
            freedom += np.sum(signal / (signal + 1))
        return min(freedom / len(self.ratings), 0.99)

    def _row(
        self, errors: Any, cost: float, lipschitz: Any, momentum: float, rank: int
    ) -> dict[str, float]:
        """Return a step's row of history, given its sums of squared and of absolute ``errors``."""
        return {
            "objective": errors[0] / 2 + cost,
            "train_rmse": np.sqrt(errors[0] / len(self.ratings)),
            "train_mae": errors[1] / len(self.ratings),
            "user_lipschitz": lipschitz[0],
            "item_lipschitz": lipschitz[1],
            "momentum": momentum,
            "effective_rank": rank,
        }

    def _filled_svd(self, rank: int) -> tuple[np.ndarray, ...]:
        """Return the truncated SVD of the matrix of ratings with their mean in its gaps."""
        (users, items), mean = map(len, self._counts), self._targets.mean()
        parts = Point(np.full((users, 1), mean), np.ones((items, 1))), self._targets - mean
        # The seed is fixed because this only approximates a deterministic quantity.
        right = np.random.default_rng(0).standard_normal((items, min(rank, users, items)))
        for _ in range(_PASSES):
            left, values, right = self._refine(*parts, right)
        return left, values, right

    def _refine(
        self, point: Point, sparse: np.ndarray, guess: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the SVD of a point plus ``sparse`` at the rated pairs, from a guess of its right.

        It is one pass of subspace iteration. `leading_directions` would drop the values that
        the mean dwarfs, which on very sparse ratings are all the others.
        """
        (left, right), users, items = point, self.ratings.user_index, self.ratings.item_index
        image = left @ (right.T @ guess) + sparse_dot(sparse, guess, users, items, len(left))
        basis = np.ascontiguousarray(qr(image, mode="economic")[0])
        image = right @ (left.T @ basis) + sparse_dot(sparse, basis, items, users, len(right))
        vectors, values, rotation = svd(image, full_matrices=False)
        return basis @ rotation.T, values, np.ascontiguousarray(vectors)


def _distance(history: pd.DataFrame, side: str) -> float:
    """Return how far a constant gradient of 1 would have moved a row."""
    total = speed = 0.0
    for momentum, lipschitz in zip(history["momentum"], history[f"{side}_lipschitz"], strict=True):
        speed = momentum * speed + 1 / lipschitz
        total += speed
    return total


class Palm(Solver):
    """Alternating proximal gradient steps on the two factors."""

    method = "palm"

    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Iterate[Point]:
        data = self.ratings.user_index, self.ratings.item_index, self._targets, self._counted
        ahead = [new + momentum * (new - old) for new, old in zip(point, last, strict=True)]
        thresholds, ridges = self._penalties(penalty)
        with _lock:
            left, right, values, lipschitz, errors = _palm_step()(
                *data, *ahead, point.right, thresholds, ridges, shares
            )
        cost = np.sum(thresholds * values) + np.sum(ridges @ values**2) / 2
        rank = np.count_nonzero(values, axis=1).min()
        return Iterate(Point(left, right), self._row(errors, cost, lipschitz, momentum, rank))

    def _as_ridge(self, penalty: float, point: Point) -> tuple[Point, list[np.ndarray]]:
        # Rotating both sides alike changes neither the product nor the objective.
        rotation = np.linalg.svd(point.left, full_matrices=False).Vh.T
        point, ridges = Point(point.left @ rotation, point.right @ rotation), []
        for factors, thresholds, ridge in zip(point, *self._penalties(penalty), strict=True):
            _, values, axes = np.linalg.svd(factors, full_matrices=False)
            # At zero the penalty has a corner, for which a steep ridge stands in.
            slopes = thresholds / np.maximum(values, 1e-3 * (values[0] or 1)) + ridge
            ridges.append(axes.T * slopes @ axes)
        return point, ridges

    def _penalties(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each side's thresholds, and each side's ridge."""
        strength = self.p * penalty * self.unit
        frobenius = np.array([0.0, self.p != 1 / 2])
        return strength * np.outer(1 - frobenius, self.weights), strength * frobenius


@cache
def _palm_step() -> Callable[..., list[np.ndarray]]:
    """Compile one step for both values of p, which differ only in thresholds and ridges."""
    users, items, targets, weights = pt.ivector(), pt.ivector(), pt.dvector(), pt.dvector()
    left_from, right_from, right = pt.dmatrix(), pt.dmatrix(), pt.dmatrix()
    thresholds, ridges, shares = pt.dmatrix(), pt.dvector(), pt.dvector()

    def update(side: int, own: Any, other: Any, *pairs: Any) -> tuple[Any, ...]:
        lipschitz = pt.maximum(shares[side] * pt.linalg.eigh(other.T @ other)[0][-1], _TINY)
        residuals = weights * (graph.sampled_dot(own, other, *pairs) - targets)
        moved = own - graph.sparse_dot(residuals, other, *pairs, own.shape[0]) / lipschitz
        return *shrink(moved, thresholds[side] / lipschitz, ridges[side] / lipschitz), lipschitz

    a, *of_a = update(0, left_from, right, users, items)
    b, *of_b = update(1, right_from, a, items, users)
    values, lipschitz = map(pt.stack, zip(of_a, of_b, strict=True))
    residuals = graph.sampled_dot(a, b, users, items) - targets
    errors = pt.stack([(weights * residuals**2).sum(), (weights * abs(residuals)).sum()])
    inputs = [users, items, targets, weights, left_from, right_from, right]
    inputs += [thresholds, ridges, shares]
    outputs = [a, b, values, lipschitz, errors]
    return pytensor.function(inputs, outputs, mode="NUMBA", trust_input=True)


def shrink(matrix: Any, thresholds: Any, ridge: Any) -> tuple[Any, Any]:
    """Return a matrix's proximal point, and that point's singular values ``s``.

    The penalty is ``thresholds @ s + ridge / 2 * s @ s``. The thresholds must not descend.
    """
    energy, rotation = pt.linalg.eigh(matrix.T @ matrix)
    old = pt.sqrt(pt.maximum(energy, _TINY))  # smallest first
    new = pt.maximum(old - thresholds[::-1], 0) * (old > _RESOLUTION * old[-1]) / (1 + ridge)
    return matrix @ (rotation * (new / old) @ rotation.T), new[::-1]


class WholeMatrix(Solver):
    """Proximal gradient steps on a matrix that is kept as its SVD, with the values on the left."""

    method = "proximal gradient"

    def __init__(self, ratings: Ratings, rank: int, weighted: bool, base: Base = 0) -> None:
        super().__init__(ratings, rank, 1, base)
        if not weighted:
            self.weights = np.ones_like(self.weights)

    def step(
        self, penalty: float, point: Point, last: Point, momentum: float, shares: np.ndarray
    ) -> Iterate[Point]:
        lipschitz, thresholds = shares.max(), penalty * self.unit * self.weights
        left = np.hstack([(1 + momentum) * point.left, -momentum * last.left])
        ahead = Point(left, np.hstack([point.right, last.right]))
        downhill = self._residuals(*ahead)
        downhill *= self._counted
        downhill /= -lipschitz
        # The last singular vectors are so close that one pass is enough.
        left, values, right = self._refine(ahead, downhill, point.right)
        values = np.maximum(values - thresholds / lipschitz, 0)
        new, rank = Point(left * values, right), int(np.count_nonzero(values))
        residuals = self._residuals(*new)
        weighted = self._counted * residuals
        errors = weighted @ residuals, np.abs(weighted, out=weighted).sum()
        return Iterate(new, self._row(errors, thresholds @ values, [lipschitz] * 2, momentum, rank))

    def _residuals(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        residuals = sampled_dot(left, right, self.ratings.user_index, self.ratings.item_index)
        residuals -= self._targets
        return residuals

    def _as_ridge(self, penalty: float, point: Point) -> tuple[Point, list[np.ndarray]]:
        # A singular value is half the squared length of its two balanced factors.
        roots = np.sqrt(np.linalg.norm(point.left, axis=0))
        balanced = Point(point.left / np.where(roots > 0, roots, 1), point.right * roots)
        return balanced, [np.diag(penalty * self.unit * self.weights)] * 2
