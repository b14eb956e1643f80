"""Maximum-margin matrix factorization."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings
from bayesmf.data.levels import levels_or_quantiles, nearest
from bayesmf.data.pairs import Pairs
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import ThresholdPredictor
from bayesmf.inference.objective import Evaluation
from bayesmf.inference.optimizers import lbfgs
from bayesmf.inference.training import Iterate, Trainer, one_draw, stop_early
from bayesmf.kernels.products import pair_sum, sampled_dot, sparse_dot
from bayesmf.kernels.simd import kernel
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State
from bayesmf.runtime import memory, options
from bayesmf.runtime.brief import Brief

# Chosen on validation slices of ten sets of ratings.
BIAS_PENALTY = 2.0
THRESHOLD_PENALTY = 16.0

_START_SD = 0.1
_TOLERANCE = 0.003
_DIMS = {
    "user_factors": ("user", "factor"),
    "item_factors": ("item", "factor"),
    "item_bias": ("item",),
    "user_thresholds": ("user", "threshold"),
    "thresholds": ("threshold",),
}


@dataclass(frozen=True, kw_only=True)
class MaxMargin(Brief):
    """Maximum-margin matrix factorization (Rennie and Srebro, ICML 2005).

    A pair's score is ``x_ij = c_j + u_i . v_j``, and user ``i`` has a threshold
    ``t_ik = t_k - b_i + d_ik`` between levels ``k`` and ``k + 1``. The prediction is the level
    just above as many thresholds as the score reaches. It aims at the median rating, so judge it
    by MAE. L-BFGS minimises::

        sum_ij sum_k h(s_ijk (x_ij - t_ik)) / z
            + penalty / 2 * (sum_i sqrt(n_i) |u_i|^2 + sum_j sqrt(n_j) |v_j|^2)
            + |b|^2 + |c|^2 + 8 |d|^2

    ``s_ijk`` is 1 if the rating is above level ``k`` and -1 if not, ``n`` counts ratings, and
    ``z`` is the sd of the ratings' positions among the levels, or 1/2 if that is more. The smooth
    hinge ``h(m)`` is ``1/2 - m`` up to 0, then ``(1 - m)^2 / 2`` up to 1, then 0.

    Unlike the original, it has item biases, shrinks users' thresholds towards shared ones, and
    weights each row's penalty. An unknown id has zero factors and biases. Continuous ratings are
    rounded to 21 of their quantiles. In a list, items of one level are in order of score.

    Parameters
    ----------
    rank : int
    penalty : float
        On the factors.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split()
    >>> fit = bmf.baselines.MaxMargin().fit(train)
    >>> sorted(set(fit.predict(test)["mean"]))
    [1.0, 2.0, 3.0, 4.0, 5.0]
    """

    rank: int = 30
    penalty: float = 1.6

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)
        options.number("penalty", self.penalty, 0, 10**12, ends=False)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        max_iter: int = 300,
        patience: int | None = 30,
    ) -> Fit:
        """Minimise the objective. Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, validation, progress, patience
            As in `RBM.fit`.
        max_iter : int
            The most iterations of L-BFGS.

        Returns
        -------
        Fit
        """
        train, rng = training_ratings(train), options.generator(seed)
        levels = levels_or_quantiles(train)
        rows = len(train.users) + len(train.items)
        size = 8 * (20 * rows * (self.rank + len(levels)) + 4 * len(train))
        memory.room_for(size, f"A fit of rank {self.rank}", "Lower the rank.")
        trainer = Trainer(self, train, validation, rng, progress, tunes=True)
        algorithm = partial(MarginProblem, self, levels_or_quantiles(trainer.train), rng)
        return stop_early(trainer, algorithm, "L-BFGS", max_iter, patience)


class MarginProblem:
    """The objective of `MaxMargin` over one vector, in the form that `lbfgs` takes.

    A user's thresholds are ``thresholds - user_bias + user_deviations``.
    """

    adapts = False

    def __init__(
        self, model: MaxMargin, levels: np.ndarray, rng: np.random.Generator, train: Ratings
    ) -> None:
        self._users, self._items = users, items = Side("user", train), Side("item", train)
        self._levels, self._rated = levels, nearest(levels, train.values).astype(np.int32)
        # The loss grows with the number of thresholds that ratings are spread over.
        self._weight = 1 / max(self._rated.std(), 0.5)
        cuts = len(levels) - 1
        below = np.bincount(self._rated, minlength=cuts + 1).cumsum()[:-1] / len(train)
        start = {
            "thresholds": 2 * below - 1,
            "user_bias": np.zeros(users.size),
            "item_bias": np.zeros(items.size),
            "user_deviations": np.zeros((users.size, cuts)),
        }
        penalties: dict[str, Any] = {"thresholds": 0, "user_deviations": THRESHOLD_PENALTY}
        for side in (users, items):
            name, counts = f"{side.name}_factors", side.counts[:, None]
            start[name] = rng.normal(0, _START_SD, (side.size, model.rank)) * (counts > 0)
            penalties[name] = model.penalty * np.maximum(counts, 1) ** 0.5
            penalties[f"{side.name}_bias"] = BIAS_PENALTY
        self._shapes = {name: x.shape for name, x in start.items()}
        self.start, self._penalties = self._flatten(start), self._flatten(penalties)
        self.refresh(self.start)

    def iterates(self) -> Iterator[Iterate[State]]:
        for vector, evaluation, converged in lbfgs(self, _TOLERANCE):
            rmse = np.sqrt(evaluation.squared_error / len(self._rated))
            row = {"objective": evaluation.loss, "train_rmse": rmse}
            yield Iterate(self.state(vector), row, "converged" if converged else None)

    def means(self, state: State, pairs: Pairs) -> np.ndarray:
        return self.predictor(state).mean(pairs)

    def predictor(self, state: State, error_sd: float | None = None) -> ThresholdPredictor:
        variables = {name: (dims, state[name]) for name, dims in _DIMS.items()}
        labels = {"user": self._users.ids, "item": self._items.ids, "level": self._levels}
        return ThresholdPredictor(one_draw(variables, **labels))

    def _flatten(self, state: State) -> np.ndarray:
        parts = [np.broadcast_to(state[name], shape) for name, shape in self._shapes.items()]
        return np.concatenate(parts, axis=None)

    def state(self, vector: np.ndarray) -> State:
        """Return the vector's parts, and the ``user_thresholds`` that they make."""
        ends = np.cumsum([np.prod(shape) for shape in self._shapes.values()])
        parts = dict(zip(self._shapes, np.split(vector, ends[:-1]), strict=True))
        state = {name: x.reshape(self._shapes[name]) for name, x in parts.items()}
        own = state["user_deviations"] - state["user_bias"][:, None]
        return state | {"user_thresholds": state["thresholds"] + own}

    def __call__(self, vector: np.ndarray) -> Evaluation:
        state, users, items = self.state(vector), self._users.index, self._items.index
        left, right = state["user_factors"], state["item_factors"]
        scores = sampled_dot(left, right, users, items) + state["item_bias"][items]
        data = users, self._rated, self._levels
        loss, error, slopes, thresholds = _hinge(scores, state["user_thresholds"], *data)
        gradient = {
            "user_factors": sparse_dot(slopes, right, users, items, len(left)),
            "item_factors": sparse_dot(slopes, left, items, users, len(right)),
            "item_bias": np.bincount(items, slopes, len(right)),
            "thresholds": thresholds.sum(0),
            "user_bias": -thresholds.sum(1),
            "user_deviations": thresholds,
        }
        decay = self._penalties * vector
        loss = self._weight * loss + decay @ vector / 2
        return Evaluation(loss, self._weight * self._flatten(gradient) + decay, error)

    finite = __call__

    def refresh(self, vector: np.ndarray) -> None:
        """Estimate each entry's curvature, as if each score's were 1 and each hinge's 1/2."""
        state, share = self.state(vector), self._weight / 2
        curvature = {
            "thresholds": np.array(share * len(self._rated)),
            "user_deviations": share * self._users.counts[:, None],
        }
        for side in (self._users, self._items):
            squares = state[f"{side.other.name}_factors"] ** 2
            sums = pair_sum(squares, side.index, side.other.index, side.size)
            curvature |= {f"{side.name}_factors": sums, f"{side.name}_bias": side.counts}
        self._curvature = self._flatten(curvature) + self._penalties

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return gradient / self._curvature

    def distance(self, gradient: np.ndarray) -> float:
        """Return the length of a Newton step in the curvature's own norm, for each rating."""
        return float(np.sqrt(gradient @ self.solve(gradient) / len(self._rated)))

    def pruned(self, vector: np.ndarray) -> np.ndarray | None:
        return None


@kernel
def _hinge(
    scores: np.ndarray,
    thresholds: np.ndarray,
    users: np.ndarray,
    rated: np.ndarray,
    levels: np.ndarray,
) -> tuple[float, float, np.ndarray, np.ndarray]:
    """Return the loss, the squared error, and the loss's gradients in the first two arguments."""
    loss = error = 0.0
    by_score, by_threshold = np.zeros_like(scores), np.zeros_like(thresholds)
    for n, user in enumerate(users):
        reached = 0
        for k in range(thresholds.shape[1]):
            above, sign = scores[n] - thresholds[user, k], 1.0 if rated[n] > k else -1.0
            shortfall = max(1 - sign * above, 0.0)
            slope = min(shortfall, 1.0)
            loss += slope * (shortfall - slope / 2)
            by_score[n] -= sign * slope
            by_threshold[user, k] += sign * slope
            reached += above >= 0
        error += (levels[reached] - levels[rated[n]]) ** 2
    return loss, error, by_score, by_threshold
